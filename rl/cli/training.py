"""`rl train` and `rl resume`."""

import argparse
import contextlib
import re
import shlex
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces

from rl._support import require
from rl.algos.discrete_sac import DiscreteSAC
from rl.algos.sac import SAC
from rl.cli import arguments
from rl.cli.inspection import summary
from rl.envs.ensure import ensure_vec_env
from rl.envs.recipe import EnvRecipe
from rl.eval.evaluate import rl_evaluate
from rl.run import launch
from rl.run.algorithms import ALGORITHMS, AnyAgent, algorithm, preset, preset_steps
from rl.run.checkpoint_format import CHECKPOINTS, find_checkpoint, numbered_checkpoints
from rl.run.checkpoints import BOOKMARKS, restore
from rl.run.config_file import read_config
from rl.run.description import stored_algorithm, stored_config, stored_networks
from rl.run.evaluator import EVALUATION_SEED
from rl.run.run_folder import RUN_FILE, locked, new_bookmark, read_run, require_unused
from rl.run.train import TrainConfig
from rl.run.train import train as train_agent
from rl.run.tuning import available_cores, best_threads, tune_process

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
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="settings; flags come before them")
    parser.add_argument("--device", help="cpu, cuda, mps or auto (the default)")
    parser.add_argument("--threads", type=arguments.count, help="torch's threads (default: what suits the agent)")
    arguments.add_env_args(parser)
    parser.set_defaults(run=train, parser=parser)

    parser = commands.add_parser("resume", help="go on from a run's last whole checkpoint")
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.add_argument("--steps", type=arguments.count, help="the new total (default: the run's)")
    parser.add_argument("--device", help="(default: the run's)")
    parser.add_argument("--threads", type=arguments.count, help="(default: the run's)")
    arguments.add_stored_env(parser)
    parser.set_defaults(run=resume)


def train(args: argparse.Namespace) -> int:
    if args.help:
        return _print_help(args)
    require(args.algo and args.env, "give an algorithm and an environment, as in: rl train ppo CartPole-v1")
    algo = algorithm(args.algo)
    if algo is SAC and _has_discrete_actions(args):
        algo = DiscreteSAC
    file = read_config(args.config, algo.config_class)
    groups = (algo.config_class.__dataclass_fields__, arguments.WRAPPER_SETTINGS, TrainConfig.__dataclass_fields__)
    agent_flags, env_flags, train_flags = arguments.read_setting_flags(args.rest, groups, algo.name)
    config = preset(algo.name, args.env, **file.agent | agent_flags)
    recipe = _recipe(args, file.env | env_flags)
    options = TrainConfig.from_dict(file.train | train_flags).to_dict()
    steps = args.steps or file.run.get("steps") or preset_steps(algo.name, args.env)
    seed = file.run.get("seed", 0) if args.seed is None else args.seed
    require(args.out or not launch.is_under_torchrun(), "all ranks must write to one folder: give --out")
    out = args.out or _new_folder(algo.name, args.env)
    require_unused(out)
    with launch.process_group(args.device or file.run.get("device", "auto")) as device:
        tune_process(1)  # the first weights depend on the thread count
        if args.seeds:
            algo(recipe, config, device=device).close()  # so that a mistake is reported once
            return _train_seeds(args, out)
        agent = algo(recipe, config, seed=seed, device=device, distributed=launch.is_under_torchrun())
        cores = max(launch.own_cores() - options["background"], 1)
        return _run(agent, steps, out, options, args.threads or best_threads(agent, cores))


def resume(args: argparse.Namespace) -> int:
    folder: Path = args.dir
    if seeds := sorted(path.parent for path in folder.glob(f"seed*/{RUN_FILE}")):
        arguments.env_of(read_run(seeds[0]), args)
        flags = [word for word in args.argv[1:] if Path(word) != folder]
        return _side_by_side({seed.name: ["resume", str(seed.absolute()), *flags] for seed in seeds})
    run = read_run(folder)
    if not launch.is_under_torchrun():
        with locked(folder):  # find out before a second copy of a live game starts
            pass
    with launch.process_group(args.device or run["device"]) as device:
        tune_process(1)
        distributed = launch.is_under_torchrun()
        if numbered_checkpoints(folder / CHECKPOINTS) or any(folder.glob(f"{CHECKPOINTS}/*.unreadable-*")):
            checkpoint = find_checkpoint(folder)
            agent = restore(checkpoint, arguments.env_of(checkpoint.manifest, args), device, distributed=distributed)
        else:
            agent = _start_again(folder, run, args, device)
        if args.threads not in (None, run["threads"]) or agent.peers.size != run["world_size"]:
            warnings.warn("the number of threads or ranks has changed, so the resume is not exact", stacklevel=1)
        steps = args.steps or run["steps"]
        if agent.steps >= steps:
            print(
                f"{folder} has already taken {agent.steps:,} steps: give a larger total with --steps", file=sys.stderr
            )
        return _run(agent, steps, folder, run["train"], args.threads or run["threads"])


def _start_again(folder: Path, run: Mapping[str, Any], args: argparse.Namespace, device: torch.device) -> AnyAgent:
    """The agent of a run that was killed before its first checkpoint was whole."""
    metrics = folder / "metrics.csv"
    has_trained = metrics.exists() and len(metrics.read_bytes().splitlines()) > 1
    require(not has_trained, f"{folder} has lost its checkpoints: restore them, or train in another folder")
    algo, networks = stored_algorithm(run, None, to_train=True), stored_networks(run, None)
    env, config = arguments.env_of(run, args), stored_config(run, algo, to_train=True)
    agent = algo(
        env, config, seed=run["seed"], device=device, networks=networks, distributed=launch.is_under_torchrun()
    )
    BOOKMARKS[agent] = new_bookmark(run["id"])
    return agent


def _run(agent: AnyAgent, steps: int, out: Path, options: Mapping[str, Any], threads: int) -> int:
    torch.set_num_threads(threads)
    is_first, is_live = agent.peers.rank == 0, agent.data.collector.is_live
    with contextlib.closing(agent):
        try:
            train_agent(agent, steps, out, **options)
        except (KeyboardInterrupt, SystemExit):
            if is_first:
                print(f"stopped; go on with: {shlex.join(['rl', 'resume', str(out)])}", file=sys.stderr)
            return 0
        if is_first:
            episodes, deterministic = (
                FINAL_LIVE_EPISODES if is_live else FINAL_EPISODES,
                options["eval_deterministic"],
            )
            result = rl_evaluate(
                agent.env,
                agent.policy,
                episodes,
                save_info=bool(agent.env.metadata.get("info_keys")),
                seed=2 * EVALUATION_SEED,
                deterministic=deterministic,
            )
            assert result is not None
            print(f"{out}: {agent.steps:,} steps; {summary(result, agent.env)}")
    return 0


def _recipe(args: argparse.Namespace, values: Mapping[str, Any]) -> EnvRecipe:
    return EnvRecipe.from_dict(
        {**values, "id": args.env, "args": {**values.get("args", {}), **arguments.env_args(args)}}
    )


def _has_discrete_actions(args: argparse.Namespace) -> bool:
    recipe = _recipe(args, {"args": read_config(args.config, None).env.get("args", {})})
    with contextlib.closing(ensure_vec_env(recipe)) as env:
        return isinstance(env.single_action_space, spaces.Discrete)


def _new_folder(algo: str, env: str) -> Path:
    stem = f"{algo}-{re.sub(r'[^A-Za-z0-9_.-]+', '_', env)}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in range(1, 1000))
    return next(path for path in names if not path.exists())


def _train_seeds(args: argparse.Namespace, out: Path) -> int:
    require(len(set(args.seeds)) == len(args.seeds), "--seeds has the same seed twice")
    require(not launch.is_under_torchrun(), "--seeds starts its own processes: run it without torchrun")
    shared = ["train", args.algo, args.env, *(f"--env-arg={pair}" for pair in args.env_arg)]
    shared += [
        f"--{name}={value}" for name in ("steps", "config", "device", "threads") if (value := getattr(args, name))
    ]
    if not args.threads and available_cores() < 2 * len(args.seeds):
        shared.append("--threads=1")
    return _side_by_side(
        {f"seed{seed}": [*shared, f"--seed={seed}", f"--out={out / f'seed{seed}'}", *args.rest] for seed in args.seeds}
    )


def _side_by_side(commands: Mapping[str, list[str]]) -> int:
    worst = 0
    for name, status, output in launch.side_by_side(commands):
        print(output, end="", flush=True)
        if status:
            print(f"rl: error: {name} ended with status {status}", file=sys.stderr)
            worst = max(worst, status, 1)
    return worst


def _print_help(args: argparse.Namespace) -> int:
    args.parser.print_help()
    if args.algo:
        print(arguments.settings_help(f"settings of {args.algo}", preset(args.algo, args.env or "")))
    print(arguments.settings_help("preprocessing", EnvRecipe(id=""), arguments.WRAPPER_SETTINGS))
    print(arguments.settings_help("logs, evaluation and checkpoints", TrainConfig()))
    return 0
