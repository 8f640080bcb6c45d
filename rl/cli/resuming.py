"""`rl resume`."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl.agent.agent import AnyAgent
from rl.agent.compiled import has_compilable_step
from rl.cli import arguments, players, running, seeds
from rl.common.limits import require_sizes
from rl.common.machine import resolve_device, thread_limit
from rl.common.settings import Positive, Schedule, checked
from rl.common.spaces import space_from_json
from rl.common.validation import require
from rl.compiling.backend import require_compiler
from rl.errors import UsageError
from rl.files.atomic import write_json
from rl.run import launch
from rl.run.checkpoint.agents import make_agent, restore, set_players
from rl.run.checkpoint.description import stored_config
from rl.run.checkpoint.format import CHECKPOINTS, Checkpoint, find_checkpoint, numbered_checkpoints
from rl.run.checkpoint.groups import require_players
from rl.run.init_policy import init_from
from rl.run.loop_position import has_work_left
from rl.run.run_folder import (
    BOOKMARKS,
    RUN_FILE,
    after_trials,
    as_last_told,
    locked,
    new_bookmark,
    read_run,
    seed_folders,
    tell_run,
)
from rl.run.tuning import tune_process


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("resume", help="go on from a run's last whole checkpoint")
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.add_argument("--steps", type=arguments.count, help="the new total (default: the run's)")
    parser.add_argument("--lr", help="a new learning rate or schedule, for a run that outlasts its own")
    parser.add_argument("--device", help="(default: the run's)")
    parser.add_argument("--threads", type=arguments.count, help="(default: the run's)")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="(default: as the run has it)")
    parser.add_argument("--demos", metavar="FOLDER", help="the demonstrations, if they have moved or changed")
    arguments.add_own_class(parser)
    arguments.add_stored_env(parser)
    players.add_flag(parser)
    seeds.add_flags(parser)
    parser.set_defaults(run=resume)


def resume(args: argparse.Namespace) -> int:
    folder: Path = args.dir
    checked("lr", args.lr, Positive | Schedule | None, parse=True)
    require_sizes(vars(args))
    folders = seed_folders(folder)
    run = read_run(folders[0] if folders else folder)
    args.steps = args.steps and after_trials(args.steps, run.get("auto"))
    if folders:
        return _resume_seeds(folders, args)
    steps = args.steps or run["steps"]
    require(steps, f"{folder} was trained in a loop of your own: give the new total with --steps")
    with restored(args) as (agent, threads):
        if not has_work_left(folder, agent, steps):  # no mistake: a script may resume a run that has finished
            warnings.filterwarnings("ignore", "the agent has already taken")
            message = f"{folder} has already taken {agent.steps:,} steps: give a larger total with --steps"
            print(message, file=sys.stderr)
        return running.run_agent(agent, steps, folder, run["train"], threads, args.results)


@contextlib.contextmanager
def restored(args: argparse.Namespace) -> Iterator[tuple[AnyAgent, int]]:
    """The run's agent as it was last saved, with the command's changes, and its threads."""
    folder: Path = args.dir
    run, distributed = read_run(folder), launch.is_under_torchrun()
    # Locked already, so as to find out before a second copy of a live game starts.
    with contextlib.nullcontext() if distributed else locked(folder):
        checkpoint, told = _read(folder, args, only=None)
        algo, env = arguments.own_code_of(told, args, to_train=True)
        prepare = arguments.prepare_of(args)
        if not distributed:
            _tell(folder, told, args)
    with launch.process_group(told["device"]) as device:
        tune_process(1)
        try:
            given = players.players_of(args, device)
            if checkpoint:
                agent = restore(
                    checkpoint, told, env, device, algo, None, None, distributed, args.demos, prepare, given
                )
            else:
                require_players(told, given)
                agent = make_agent(told, env, device, algo, distributed=distributed, demos=args.demos)
                set_players(agent, given)
                BOOKMARKS[agent] = {run["id"]: new_bookmark()}
                if init := told.get("init"):
                    require(
                        init["run"],
                        f"{folder} was stopped before it had saved the policy that it was given: start anew",
                    )
                    init_from(agent, init["run"], critic_warm_up=init["critic_warm_up"], keep_lr=True)
        except UsageError:
            if not distributed and read_run(folder) != run:  # a refused command has told the run nothing
                write_json(folder / RUN_FILE, run)
            raise
        with contextlib.closing(agent):
            saved, threads = checkpoint.manifest if checkpoint else told, told["threads"]
            if (threads, agent.peers.size) != (saved["threads"], saved["world_size"]):
                warnings.warn("the number of threads or ranks has changed, so the resume is not exact", stacklevel=1)
            if told["config"].get("compile", False) != saved["config"].get("compile", False):
                warnings.warn("compiled steps round differently, so the resume is not exact", stacklevel=1)
            if args.threads is None and threads > thread_limit():
                warnings.warn(
                    f"an exact resume needs the run's {threads} threads, though this machine or OMP_NUM_THREADS allows "
                    f"{thread_limit()}: give --threads {thread_limit()} to keep to that",
                    stacklevel=1,
                )
            read_run(folder)  # it may have been moved meanwhile
            yield agent, threads


def _resume_seeds(folders: list[Path], args: argparse.Namespace) -> int:
    require(not launch.is_under_torchrun(), "seeds start their own processes: resume them without torchrun")
    arguments.own_code_of(read_run(folders[0]), args, to_train=True)
    if args.steps or args.lr or args.device or args.threads or args.compile is not None:
        for folder in folders:  # now, because a seed that waits for a core may never start
            with locked(folder):
                _tell(folder, _read(folder, args, only="policy")[1], args)
    flags = [
        f"--{name}={value}"
        for name in ("steps", "threads", "env", "algo", "demos", "prepare")
        if (value := vars(args)[name])
    ]
    flags += players.flags_of(args)
    return seeds.run_seeds(folders, flags + [f"--env-arg={pair}" for pair in args.env_arg], args)


def _read(folder: Path, args: argparse.Namespace, only: str | None) -> tuple[Checkpoint | None, dict[str, Any]]:
    """The run's latest checkpoint, and its description with the command's changes."""
    run, has_checkpoints = read_run(folder), numbered_checkpoints(folder / CHECKPOINTS)
    require(has_checkpoints or _has_not_begun(folder, run), f"{folder} has lost its checkpoints: restore them")
    checkpoint = find_checkpoint(folder, only) if has_checkpoints else None
    told = dict(as_last_told(folder, checkpoint) if checkpoint else run)
    told["config"] = told["config"] | {
        name: value for name in ("lr", "compile") if (value := vars(args)[name]) is not None
    }
    told["threads"], told["device"] = args.threads or told["threads"], args.device or told["device"]
    if args.device == "auto":
        config = stored_config(told, arguments.own_code_of(told, args, to_train=True)[0], to_train=False)
        space, background = space_from_json(told["observation_space"]), run["train"].get("background", False)
        told["device"], choice = running.device_of("auto", config, lambda: (space, None), background=background)
        print(choice, file=sys.stderr)
    return checkpoint, told


def _tell(folder: Path, told: Mapping[str, Any], args: argparse.Namespace) -> None:
    """Store the command's changes, but none that can't work."""
    algo, device = arguments.own_code_of(told, args, to_train=True)[0], resolve_device(told["device"])
    stored_config(told, algo, to_train=True)
    if args.compile:
        require(has_compilable_step(algo), f"{algo.__name__} has no step to compile: leave out --compile")
        require_compiler(device)
    tell_run(folder, told, args.steps if (args.steps or 0) > (told["steps"] if "files" in told else 0) else None)


def _has_not_begun(folder: Path, run: Mapping[str, Any]) -> bool:
    """Whether the run was stopped before its first checkpoint was whole, so that its seed gives all there was."""
    metrics = folder / "metrics.csv"
    return run["first_step"] == 0 and not (metrics.exists() and len(metrics.read_bytes().splitlines()) > 1)
