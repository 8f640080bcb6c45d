"""`rl train` and `rl resume`."""

import argparse
import contextlib
import re
import shlex
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces

from rl.algos.discrete_sac import DiscreteSAC
from rl.algos.sac import SAC
from rl.cli import arguments
from rl.cli.inspection import summary
from rl.common.settings import Positive, Schedule, checked
from rl.common.validation import require
from rl.envs.ensure import ensure_vec_env
from rl.envs.recipe import EnvRecipe
from rl.eval.evaluate import evaluate_unless_endless
from rl.run import launch
from rl.run.algorithms import ALGORITHMS, AnyAgent, algorithm, preset, preset_steps
from rl.run.checkpoint_format import CHECKPOINTS, find_checkpoint, numbered_checkpoints
from rl.run.checkpoints import restore
from rl.run.config_file import read_config
from rl.run.description import EnvNeeded, describe, stored_algorithm, stored_config, stored_env, stored_networks
from rl.run.evaluator import EVALUATION_SEED
from rl.run.run_folder import BOOKMARKS, RUN_FILE, join_run, locked, new_bookmark, read_run, require_unused
from rl.run.train import TrainConfig
from rl.run.train import train as train_agent
from rl.run.tuning import best_threads, tune_process

FINAL_EPISODES, FINAL_LIVE_EPISODES = 20, 3


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "train", help="train an agent", add_help=False, description="Any setting is a flag too."
    )
    parser.add_argument("algo", nargs="?", metavar="ALGO", help=", ".join(ALGORITHMS))
    parser.add_argument("env", nargs="?", metavar="ENV", help="a Gymnasium id, module:Id or module:factory")
    parser.add_argument("-h", "--help", action="store_true", help="show this, with the settings of ALGO on ENV")
    parser.add_argument("--steps", type=arguments.count, help="how many transitions (default: the preset's)")
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--seed", type=arguments.whole_number, help="(default: 0)")
    seeds.add_argument("--seeds", type=arguments.whole_number, nargs="+", help="one run for each, side by side")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one in runs/)")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="settings, which flags override")
    parser.add_argument("--device", help="cpu, cuda, mps or auto (the default)")
    parser.add_argument("--threads", type=arguments.count, help="torch's threads (default: what suits the agent)")
    arguments.add_env_args(parser)
    parser.set_defaults(run=train, parser=parser)

    parser = commands.add_parser("resume", help="go on from a run's last whole checkpoint")
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.add_argument("--steps", type=arguments.count, help="the new total (default: the run's)")
    parser.add_argument("--lr", help="a new learning rate or schedule, for a run that outlasts its own")
    parser.add_argument("--device", help="(default: the run's)")
    parser.add_argument("--threads", type=arguments.count, help="(default: the run's)")
    arguments.add_stored_env(parser)
    parser.set_defaults(run=resume)


def train(args: argparse.Namespace) -> int:
    if args.help:
        return _print_help(args)
    require(
        args.argv[1:3] == [args.algo, args.env],
        "give an algorithm and an environment, and then any flags, as in: rl train ppo CartPole-v1",
    )
    algo = _algorithm_of(args)
    file = read_config(args.config, algo.config_class)
    groups = (algo.config_class.__dataclass_fields__, arguments.WRAPPER_SETTINGS, TrainConfig.__dataclass_fields__)
    agent_flags, env_flags, train_flags = arguments.read_setting_flags(args.rest, groups, algo.name)
    config = preset(algo.name, args.env, **file.agent | agent_flags)
    recipe = arguments.recipe_of(args, file.env | env_flags)
    options = TrainConfig.from_dict(file.train | train_flags).to_dict()
    steps = args.steps or file.run.get("steps") or preset_steps(algo.name, args.env)
    seed = file.run.get("seed", 0) if args.seed is None else args.seed
    if args.seeds:
        require(len(set(args.seeds)) == len(args.seeds), "--seeds has the same seed twice")
        require(not launch.is_under_torchrun(), "--seeds starts its own processes: run it without torchrun")
    require(args.out or not launch.is_under_torchrun(), "all ranks must write to one folder: give --out")
    out = args.out or _new_folder(algo.name, args.env)
    require_unused(out)
    with launch.process_group(args.device or file.run.get("device", "auto")) as device:
        tune_process(1)  # the first weights depend on the thread count
        agent = algo(recipe, config, seed=seed, device=device, distributed=launch.is_under_torchrun())
        cores = max(launch.own_cores() // len(args.seeds or [seed]) - options["background"], 1)
        threads = args.threads or best_threads(agent, cores)
        if not args.seeds:
            return _run(agent, steps, out, options, threads)
    # Every seed's run is laid out now, so that a resume also finds those that were still waiting for a core.
    folders = {seed: out / f"seed{seed}" for seed in args.seeds}
    with contextlib.closing(agent):
        require(describe(agent)["env"], "--seeds needs environment arguments that JSON can hold")
        for seed, folder in folders.items():
            with locked(folder):
                join_run(folder, agent, steps=steps, train=options, seed=seed, threads=threads)
    return _resume_side_by_side(list(folders.values()), ["--env", recipe.id, *arguments.env_arg_flags(recipe.args)])


def resume(args: argparse.Namespace) -> int:
    folder: Path = args.dir
    changes = {} if args.lr is None else {"lr": args.lr}
    checked("lr", args.lr, Positive | Schedule | None, parse=True)
    if seeds := sorted(path.parent for path in folder.glob(f"seed*/{RUN_FILE}")):
        arguments.env_of(read_run(seeds[0]), args)
        given = {name: getattr(args, name) for name in ("steps", "lr", "device", "threads", "env")}
        flags = [f"--{name}={value}" for name, value in given.items() if value]
        return _resume_side_by_side(seeds, flags + arguments.env_arg_flags(arguments.env_args(args)))
    run = read_run(folder)
    steps = args.steps or run["steps"]
    require(steps, f"{folder} was trained in a loop of your own: give the new total with --steps")
    distributed = launch.is_under_torchrun()
    if not distributed:
        with locked(folder):  # find out before a second copy of a live game starts
            pass
    with launch.process_group(args.device or run["device"]) as device:
        tune_process(1)
        has_checkpoints = numbered_checkpoints(folder / CHECKPOINTS)
        require(has_checkpoints or _has_not_begun(folder, run), f"{folder} has lost its checkpoints: restore them")
        checkpoint = find_checkpoint(folder) if has_checkpoints else None
        stored = checkpoint.manifest if checkpoint else run
        algo, env = stored_algorithm(stored, None, to_train=True), arguments.env_of(stored, args)
        config = stored_config({"config": stored["config"] | changes}, algo, to_train=True)
        if checkpoint:
            agent = restore(checkpoint, env, device, config=config, distributed=distributed)
        else:
            networks = stored_networks(run, None)
            agent = algo(env, config, seed=run["seed"], device=device, networks=networks, distributed=distributed)
            BOOKMARKS[agent] = {run["id"]: new_bookmark()}
        if args.threads not in (None, run["threads"]) or agent.peers.size != run["world_size"]:
            warnings.warn("the number of threads or ranks has changed, so the resume is not exact", stacklevel=1)
        if agent.steps >= steps:  # no mistake here: a script may resume a run whether or not it finished
            warnings.filterwarnings("ignore", "the agent has already taken")
            print(
                f"{folder} has already taken {agent.steps:,} steps: give a larger total with --steps", file=sys.stderr
            )
        return _run(agent, steps, folder, run["train"], args.threads or run["threads"])


def _has_not_begun(folder: Path, run: Mapping[str, Any]) -> bool:
    """Whether the run was stopped before its first checkpoint was whole, so that its seed gives all there was."""
    metrics = folder / "metrics.csv"
    return run["first_step"] == 0 and not (metrics.exists() and len(metrics.read_bytes().splitlines()) > 1)


def _run(agent: AnyAgent, steps: int, out: Path, options: Mapping[str, Any], threads: int) -> int:
    torch.set_num_threads(threads)
    is_first, is_live = agent.peers.rank == 0, agent.data.collector.is_live
    with contextlib.closing(agent):
        try:
            train_agent(agent, steps, out, **options)
        except (KeyboardInterrupt, SystemExit) as stop:
            if getattr(stop, "code", None):  # the environment's own sys.exit
                raise
            if is_first:
                print(f"stopped; go on with: {_resume_command(agent, out)}", file=sys.stderr)
            return 0
        if is_first:
            result = evaluate_unless_endless(
                agent.env,
                agent.policy,
                FINAL_LIVE_EPISODES if is_live else FINAL_EPISODES,
                save_info=bool(agent.env.metadata.get("info_keys")),
                seed=2 * EVALUATION_SEED,
                deterministic=TrainConfig.from_dict(options).eval_deterministic,
            )
            print(f"{out}: {agent.steps:,} steps" + (f"; {summary(result, agent.env)}" if result else ""))
    return 0


def _resume_command(agent: AnyAgent, out: Path) -> str:
    words = ["rl", "resume", str(out)]
    try:
        stored_env(describe(agent))
    except EnvNeeded as needed:
        words += ["--env", needed.env_id, *arguments.env_arg_flags(needed.env_args)]
    return shlex.join(words)


def _algorithm_of(args: argparse.Namespace) -> type[AnyAgent]:
    """`sac` means discrete SAC where the actions are Discrete."""
    if (algo := algorithm(args.algo)) is not SAC:
        return algo
    recipe = arguments.recipe_of(args, {"args": read_config(args.config, None).env.get("args", {})})
    with contextlib.closing(ensure_vec_env(recipe)) as env:
        return DiscreteSAC if isinstance(env.single_action_space, spaces.Discrete) else SAC


def _new_folder(algo: str, env: str) -> Path:
    stem = f"{algo}-{re.sub(r'[^A-Za-z0-9_.-]+', '_', env)}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in range(1, 1000))
    return next(path for path in names if not path.exists())


def _resume_side_by_side(folders: Sequence[Path], flags: Sequence[str]) -> int:
    worst = 0
    commands = {str(folder): ["resume", *flags, "--", str(folder)] for folder in folders}
    for name, status, output in launch.side_by_side(commands):
        print(output, end="", flush=True)
        if status:
            print(f"rl: error: {name} ended with status {status}", file=sys.stderr)
            worst = max(worst, status, 1)
    return worst


def _print_help(args: argparse.Namespace) -> int:
    args.parser.print_help()
    if args.algo:
        config = preset(args.algo, args.env or "")
        other = " (on Discrete actions, those of discrete-sac apply)" * isinstance(config, SAC.config_class)
        print(arguments.settings_help(f"settings of {args.algo}{other}", config))
    print(arguments.settings_help("preprocessing", EnvRecipe(id=""), arguments.WRAPPER_SETTINGS))
    print(arguments.settings_help("logs, evaluation and checkpoints", TrainConfig()))
    return 0
