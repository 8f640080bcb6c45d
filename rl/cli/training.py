"""`rl train`."""

import argparse
import contextlib
import dataclasses
import functools
import io
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from gymnasium import spaces

from rl.agent.compiled import compiled_if_it_pays
from rl.agent.defaults import FEW_LANES, for_lanes
from rl.algos.discrete_sac import DiscreteSAC
from rl.algos.sac import SAC
from rl.cli import arguments, choosing, continuing, players, running, seeds, starting
from rl.common.limits import networks_within_memory, require_sizes
from rl.common.spaces import Space, action_kinds
from rl.common.validation import require
from rl.envs.ensure import ensure_vec_env
from rl.envs.recipe import EnvRecipe
from rl.run import launch
from rl.run.algorithms import BUILT_IN, AnyAgent, algorithm, preset, preset_steps
from rl.run.auto.choice import Choice, code_grids_of
from rl.run.checkpoint.agents import set_players
from rl.run.checkpoint.description import describe
from rl.run.checkpoint.env_arguments import is_unsaved
from rl.run.config_file import read_config
from rl.run.run_folder import CHOICES, join_run, locked, require_unused
from rl.run.signals import STOPPED
from rl.run.train import evaluator_for, require_can_train, try_before_training
from rl.run.train_config import TrainConfig, options_for
from rl.run.tuning import best_threads, tune_process

Adapter: TypeAlias = Callable[[type[AnyAgent]], type[AnyAgent]]
CODE_GRIDS_REMARK = "the observation looks like a grid of codes, so code_grids is on; --no-code-grids turns that off"


class NewRun(NamedTuple):
    agent: AnyAgent
    steps: int
    out: Path
    options: TrainConfig
    given_options: dict[str, Any]
    threads: int
    remark: str


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "train", help="train an agent", add_help=False, description="Any setting is a flag too."
    )
    names = ", ".join([choosing.AUTO, *BUILT_IN, "or module:Class"])
    parser.add_argument("algo", nargs="?", metavar="ALGO", help=names)
    parser.add_argument("env", nargs="?", metavar="ENV", help="a Gymnasium id, module:Id or module:factory")
    add_run_flags(parser)
    text = f"go on if --out holds this command's run already, and end with status {STOPPED} if stopped"
    parser.add_argument("--resume", action="store_true", help=text)
    parser.set_defaults(run=train, parser=parser, commands=commands)


def add_run_flags(parser: arguments.Parser) -> None:
    parser.add_argument("-h", "--help", action="store_true", help="show this, with the settings of ALGO on ENV")
    parser.add_argument("--steps", type=arguments.count, help="how many transitions (default: by preset and lanes)")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--seed", type=arguments.whole_number, help="(default: 0)")
    either.add_argument("--seeds", type=arguments.whole_number, nargs="+", help="one run for each, side by side")
    seeds.add_flags(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one in runs/)")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="settings, which flags override")
    parser.add_argument("--device", help="cpu, cuda, mps, or auto (the default): a GPU for images or large networks")
    parser.add_argument("--threads", type=arguments.count, help="torch's threads (default: what suits the agent)")
    arguments.add_env_args(parser)
    players.add_flag(parser)


def train(args: argparse.Namespace) -> int:
    if args.help:
        return print_help(args)
    require(
        args.argv[1:3] == [args.algo, args.env],
        "give an algorithm and an environment, and then any flags, as in: rl train ppo CartPole-v1",
    )
    require(args.out or not args.resume, "--resume needs the run's folder: give --out")
    if args.resume and continuing.holds_runs(args.out):
        return continuing.go_on(args)
    choice = _tried_choice(args) if args.algo.lower() == choosing.AUTO else None
    with new_run(argparse.Namespace(**vars(args)), choice) as run:  # a copy, since flags are taken out of it
        asked = continuing.asked_settings(args)
        if not args.seeds:
            options = run.options.to_dict()
            return running.run_agent(
                run.agent, run.steps, run.out, options, run.threads, args.results, run.remark, asked=asked
            )
        env_args = describe(run.agent)["env"]["args"]
        folders = lay_out_seeds(args, run, asked=asked)
    if run.remark and run.options.progress:
        print(run.remark, file=sys.stderr)
    flags = [f"--env={args.env}", *arguments.env_arg_flags(env_args), *[f"--algo={args.algo}"] * (":" in args.algo)]
    return seeds.run_seeds(folders, flags + players.flags_of(args), args)


def _tried_choice(args: argparse.Namespace) -> Choice:
    """`auto`'s choice, after any trials. The run is first made without them, so that a mistake is found at once."""
    _require_can_start(args)
    choice = choosing.choice_for(args)
    if not choice.has_room_for_trials or args.player or launch.is_under_torchrun():  # ranks could disagree
        return choice
    with new_run(argparse.Namespace(**vars(args)), choice) as run:
        _try_required_keys(run)
        seed, device, stream = run.agent.seed, run.agent.device, sys.stderr if run.options.progress else io.StringIO()
    return choice.after_trials(seed, device, functools.partial(print, file=stream))


def _require_can_start(args: argparse.Namespace) -> None:
    if args.seeds:
        require(len(set(args.seeds)) == len(args.seeds), "--seeds has the same seed twice")
        require(not launch.is_under_torchrun(), "--seeds starts its own processes: run it without torchrun")
    require(args.out or not launch.is_under_torchrun(), "all ranks must write to one folder: give --out")
    if args.out:
        require_unused(args.out)


@contextlib.contextmanager
def new_run(
    args: argparse.Namespace,
    choice: Choice | None = None,
    *,
    adapt: Adapter = lambda algo: algo,
    defaults: Mapping[str, Any] | None = None,
    tasks: int = 1,
) -> Iterator[NewRun]:
    """The agent that the command asks for, once nothing has been refused. `defaults` go under the user's settings."""
    _require_can_start(args)
    if choice is None and args.algo.lower() == choosing.AUTO:
        choice = choosing.choice_for(args, adapt)
    algo = adapt(choice.plan.algo if choice else _algorithm_of(args))
    file, start = read_config(args.config, algo.config_class), starting.Start(args, algo)
    owner = args.algo if ":" in args.algo else algo.name
    agent_flags, env_flags, train_flags = arguments.read_setting_flags(
        args.rest, arguments.setting_groups(algo.config_class), owner
    )
    given, given_options = {**(defaults or {}), **file.agent, **agent_flags}, file.train | train_flags
    options = TrainConfig.from_dict(given_options)
    if choice:
        asked_config, asked_recipe = choice.config(algo, given), choice.env
    else:
        asked_config, asked_recipe = preset(algo, args.env, **given), arguments.recipe_of(args, file.env | env_flags)
    asked_steps = choice.plan.steps if choice else args.steps or file.run.get("steps") or start.default_steps
    steps, chosen = asked_steps or preset_steps(algo, args.env), {*given, *file.env, *env_flags}
    config, recipe = start.adapt(asked_config, asked_recipe, steps, chosen)
    require_sizes(vars(config) | vars(recipe) | vars(args))
    seed = file.run.get("seed", 0) if args.seed is None else args.seed
    out = args.out or _new_folder(algo.name, args.env)
    asked, look_at_env = args.device or file.run.get("device", "auto"), functools.partial(_look_at, recipe)
    device_name, remark = running.device_of(asked, config, look_at_env, background=options.background)
    remarks = {"auto": choosing.explanation(choice, args.env) if choice else "", "device": remark}
    with launch.process_group(device_name) as device, contextlib.ExitStack() as stack:

        def make_agent(config: Any) -> AnyAgent:
            with networks_within_memory():
                agent = start.make_agent(
                    recipe, config, seed=seed, device=device, distributed=launch.is_under_torchrun()
                )
            return stack.enter_context(contextlib.closing(agent))

        if "compile" not in given:
            config, remarks["compile"] = compiled_if_it_pays(algo, config, steps * tasks // launch.world_size(), device)
        tune_process(1)  # the first weights depend on the thread count
        agent = make_agent(config)
        if (lanes := agent.env.num_envs) > FEW_LANES:  # only now is it known how long the run is, and what it costs
            steps = asked_steps or for_lanes(steps, lanes)
            first, config = config, start.adapt(asked_config, asked_recipe, steps, chosen)[0]
            if "compile" not in given:
                cost = dataclasses.replace(agent.config, num_envs=lanes, compile=config.compile)
                cost, remarks["compile"] = compiled_if_it_pays(algo, cost, steps * tasks // launch.world_size(), device)
                config = dataclasses.replace(config, compile=cost.compile)
            if config != first:
                stack.close()
                agent = make_agent(config)
        options = options_for(agent, given_options)
        may_have_codes = not (choice or config.code_grids or "code_grids" in given or agent.networks.encoder)
        may_have_codes &= not start.takes_a_policy
        if may_have_codes and (grids := code_grids_of(agent.env)):
            stack.close()
            agent = make_agent(dataclasses.replace(config, code_grids=grids))
            remarks["grids"] = CODE_GRIDS_REMARK
        if choice:
            CHOICES[agent] = choice.evidence()
        set_players(agent, players.players_of(args, device))
        require_can_train(agent, options)
        cores = max(launch.own_cores() // len(args.seeds or [seed]) - options.background, 1)
        threads = args.threads or best_threads(agent, cores)
        yield NewRun(agent, steps, out, options, given_options, threads, "\n".join(filter(None, remarks.values())))


def lay_out_seeds(args: argparse.Namespace, run: NewRun, **plan: Any) -> list[Path]:
    """Every seed's run is laid out now, so that a resume also finds those that were still waiting for a core."""
    env_args = describe(run.agent)["env"]["args"]
    require(not any(map(is_unsaved, env_args.values())), "--seeds needs environment arguments that are data")
    _try_required_keys(run)  # now, or each seed would fail by itself
    folders = [run.out / f"seed{seed}" for seed in args.seeds]
    for seed, folder in zip(args.seeds, folders, strict=True):
        with locked(folder):
            train = run.options.to_dict()
            join_run(folder, run.agent, steps=run.steps, train=train, seed=seed, threads=run.threads, **plan)
    return folders


def _try_required_keys(run: NewRun) -> None:
    has_keys = run.options.required_keys and not run.agent.data.collector.is_live
    if has_keys and (evaluator := evaluator_for(run.agent, None, run.out, run.options)):
        with contextlib.closing(evaluator):
            try_before_training(evaluator, run.options)


def _look_at(recipe: EnvRecipe) -> tuple[Space, torch.device | None]:
    with contextlib.closing(ensure_vec_env(recipe)) as env:
        return env.single_observation_space, env.properties.device


def _algorithm_of(args: argparse.Namespace) -> type[AnyAgent]:
    """`sac` means discrete SAC where the actions are Discrete."""
    if (algo := algorithm(args.algo)) is not SAC:
        return algo
    recipe = arguments.recipe_of(args, {"args": read_config(args.config, None).env.get("args", {})})
    with contextlib.closing(ensure_vec_env(recipe)) as env:
        return DiscreteSAC if action_kinds(env.single_action_space) == {spaces.Discrete} else SAC


def _new_folder(algo: str, env: str) -> Path:
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", f"{algo}-{env}-{time.strftime('%Y%m%d-%H%M%S')}")
    names = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in range(1, 1000))
    return next(path for path in names if not path.exists())


def print_help(args: argparse.Namespace, adapt: Adapter = lambda algo: algo) -> int:
    parts = [args.parser.format_help().rstrip()]
    if args.algo == choosing.AUTO:
        parts.append(choosing.HELP)
    elif args.algo:
        config = preset(adapt(algorithm(args.algo)), args.env or "")
        other = " (on Discrete actions, those of discrete-sac apply)" * (type(config) is SAC.config_class)
        parts.append(arguments.settings_help(f"settings of {args.algo}{other * (':' not in args.algo)}", config))
    parts.append(starting.HELP)
    parts.append(arguments.settings_help("preprocessing", EnvRecipe(id=""), arguments.WRAPPER_SETTINGS))
    parts.append(arguments.settings_help("logs, evaluation and checkpoints", TrainConfig()))
    print(*parts, sep="\n", file=args.results)
    return 0
