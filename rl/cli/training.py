"""`rl train`."""

import argparse
import contextlib
import dataclasses
import functools
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces

from rl.algos.agent import AgentConfig
from rl.algos.compiled import gains_from_compiling
from rl.algos.discrete_sac import DiscreteSAC
from rl.algos.sac import SAC
from rl.cli import arguments, running
from rl.common.limits import networks_within_memory, require_sizes
from rl.common.spaces import Space
from rl.common.validation import require
from rl.compiling.backend import obstacle
from rl.envs.ensure import ensure_vec_env
from rl.envs.recipe import EnvRecipe
from rl.run import launch
from rl.run.algorithms import ALGORITHMS, AnyAgent, algorithm, preset, preset_steps
from rl.run.config_file import read_config
from rl.run.description import describe
from rl.run.env_arguments import is_unsaved
from rl.run.run_folder import join_run, locked, require_unused
from rl.run.train import require_can_train
from rl.run.train_config import TrainConfig
from rl.run.tuning import best_threads, tune_process


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "train", help="train an agent", add_help=False, description="Any setting is a flag too."
    )
    parser.add_argument("algo", nargs="?", metavar="ALGO", help=", ".join([*ALGORITHMS, "or module:Class"]))
    parser.add_argument("env", nargs="?", metavar="ENV", help="a Gymnasium id, module:Id or module:factory")
    parser.add_argument("-h", "--help", action="store_true", help="show this, with the settings of ALGO on ENV")
    parser.add_argument("--steps", type=arguments.count, help="how many transitions (default: the preset's)")
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--seed", type=arguments.whole_number, help="(default: 0)")
    seeds.add_argument("--seeds", type=arguments.whole_number, nargs="+", help="one run for each, side by side")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one in runs/)")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="settings, which flags override")
    parser.add_argument("--device", help="cpu, cuda, mps, or auto (the default): a GPU for images or large networks")
    parser.add_argument("--threads", type=arguments.count, help="torch's threads (default: what suits the agent)")
    arguments.add_env_args(parser)
    parser.set_defaults(run=train, parser=parser)


def train(args: argparse.Namespace) -> int:
    if args.help:
        return _print_help(args)
    require(
        args.argv[1:3] == [args.algo, args.env],
        "give an algorithm and an environment, and then any flags, as in: rl train ppo CartPole-v1",
    )
    algo = _algorithm_of(args)
    file = read_config(args.config, algo.config_class)
    kinds = arguments.setting_kinds
    groups = kinds(algo.config_class), kinds(EnvRecipe, leave_out=("id", "args")), kinds(TrainConfig)
    owner = args.algo if ":" in args.algo else algo.name
    agent_flags, env_flags, train_flags = arguments.read_setting_flags(args.rest, groups, owner)
    config = preset(algo, args.env, **file.agent | agent_flags)
    recipe = arguments.recipe_of(args, file.env | env_flags)
    options = TrainConfig.from_dict(file.train | train_flags)
    require_sizes(vars(config) | vars(recipe) | vars(args))
    steps = args.steps or file.run.get("steps") or preset_steps(algo, args.env)
    seed = file.run.get("seed", 0) if args.seed is None else args.seed
    if args.seeds:
        require(len(set(args.seeds)) == len(args.seeds), "--seeds has the same seed twice")
        require(not launch.is_under_torchrun(), "--seeds starts its own processes: run it without torchrun")
    require(args.out or not launch.is_under_torchrun(), "all ranks must write to one folder: give --out")
    out = args.out or _new_folder(algo.name, args.env)
    require_unused(out)
    asked, look_at_env = args.device or file.run.get("device", "auto"), functools.partial(_look_at, recipe)
    device_name, choice = running.device_of(asked, config, look_at_env, background=options.background)
    with launch.process_group(device_name) as device:
        if "compile" not in file.agent | agent_flags:
            config, remark = _compiled_if_it_pays(algo, config, steps // launch.world_size(), device)
            choice = "\n".join(filter(None, [choice, remark]))
        tune_process(1)  # the first weights depend on the thread count
        with networks_within_memory():
            agent = algo(recipe, config, seed=seed, device=device, distributed=launch.is_under_torchrun())
        with contextlib.closing(agent):
            require_can_train(agent, options)
            cores = max(launch.own_cores() // len(args.seeds or [seed]) - options.background, 1)
            threads = args.threads or best_threads(agent, cores)
            # Every seed's run is laid out now, so that a resume also finds those that were still waiting for a core.
            folders = {seed: out / f"seed{seed}" for seed in args.seeds or ()}
            env_args = describe(agent)["env"]["args"] if folders else {}
            require(not any(map(is_unsaved, env_args.values())), "--seeds needs environment arguments that are data")
            for seed, folder in folders.items():
                with locked(folder):
                    join_run(folder, agent, steps=steps, train=options.to_dict(), seed=seed, threads=threads)
            if not folders:
                return running.run_agent(agent, steps, out, options.to_dict(), threads, args.results, choice)
    if choice and options.progress:
        print(choice, file=sys.stderr)
    flags = [f"--env={recipe.id}", *arguments.env_arg_flags(env_args), *[f"--algo={args.algo}"] * (":" in args.algo)]
    return running.resume_side_by_side(list(folders.values()), flags, args.results)


def _compiled_if_it_pays(algo: type[AnyAgent], config: Any, steps: int, device: torch.device) -> tuple[Any, str]:
    """The config, and a line that explains it. A class whose config declares `compile` decides for itself."""
    is_ours = config.__dataclass_fields__["compile"] is AgentConfig.__dataclass_fields__["compile"]
    if not is_ours or config.compile or not gains_from_compiling(algo, config, steps, device):
        return config, ""
    if problem := obstacle(device):
        return config, f"{problem}; running eagerly"
    remark = "compiling the gradient step, which pays in a run this long; --no-compile turns that off"
    return dataclasses.replace(config, compile=True), remark


def _look_at(recipe: EnvRecipe) -> tuple[Space, torch.device | None]:
    with contextlib.closing(ensure_vec_env(recipe)) as env:
        return env.single_observation_space, env.traits.device


def _algorithm_of(args: argparse.Namespace) -> type[AnyAgent]:
    """`sac` means discrete SAC where the actions are Discrete."""
    if (algo := algorithm(args.algo)) is not SAC:
        return algo
    recipe = arguments.recipe_of(args, {"args": read_config(args.config, None).env.get("args", {})})
    with contextlib.closing(ensure_vec_env(recipe)) as env:
        return DiscreteSAC if isinstance(env.single_action_space, spaces.Discrete) else SAC


def _new_folder(algo: str, env: str) -> Path:
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", f"{algo}-{env}-{time.strftime('%Y%m%d-%H%M%S')}")
    names = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in range(1, 1000))
    return next(path for path in names if not path.exists())


def _print_help(args: argparse.Namespace) -> int:
    parts = [args.parser.format_help().rstrip()]
    if args.algo:
        config = preset(args.algo, args.env or "")
        other = " (on Discrete actions, those of discrete-sac apply)" * (type(config) is SAC.config_class)
        parts.append(arguments.settings_help(f"settings of {args.algo}{other * (':' not in args.algo)}", config))
    parts.append(arguments.settings_help("preprocessing", EnvRecipe(id=""), arguments.WRAPPER_SETTINGS))
    parts.append(arguments.settings_help("logs, evaluation and checkpoints", TrainConfig()))
    print(*parts, sep="\n", file=args.results)
    return 0
