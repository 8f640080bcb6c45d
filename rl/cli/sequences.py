"""`rl sequence`, and `rl resume` on a sequence's folder."""

import argparse
import contextlib
import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from rl.agent.agent import AnyAgent
from rl.agent.warm_start import LEAST_UPDATES, describe_warm_start
from rl.cli import arguments, resuming, seeds, tasks, training
from rl.cli.quoting import command_line, path_argument
from rl.common.limits import require_sizes
from rl.common.validation import require
from rl.continual import Method, PackNet
from rl.envs.recipe import EnvRecipe
from rl.eval.statistics import as_text
from rl.files.atomic import write_json
from rl.run.checkpoint.description import describe, stored_algorithm
from rl.run.checkpoint.env_arguments import is_unsaved
from rl.run.checkpoint.methods import METHODS, find_method
from rl.run.run_folder import RUN_FILE, discarded_if_it_fails_at_once, join_run, locked, read_run, seed_folders
from rl.run.sequence.plan import Plan, Task, plan_of, require_tasks_fit, stored_recipe
from rl.run.sequence.results import RESULTS_FILE, identity_of, with_baselines
from rl.run.sequence.training import train_sequence
from rl.run.signals import STOPPED, Terminated
from rl.run.train_config import TrainConfig

EVALUATIONS_PER_TASK, FINAL_EPISODES = 10, 30
METHOD_HELP = ", ".join([*METHODS, "or module:Class"])


def add_commands(commands: Any) -> None:
    """After `resuming`'s, whose command it extends."""
    parser = commands.add_parser(
        "sequence",
        help="train one agent on one task after another",
        add_help=False,
        description="Takes the flags and settings of rl train. --steps is for each task, and --env-arg 1:NAME=VALUE "
        f"for task 1 alone. By default each task is evaluated {EVALUATIONS_PER_TASK} times while one trains.",
    )
    parser.add_argument("algo", nargs="?", metavar="ALGO", help="as for rl train")
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="environments, or a COOM sequence such as CO8")
    parser.add_argument("--method", default="finetune", help=f"{METHOD_HELP} (default: finetune)")
    parser.add_argument(
        "--final-episodes",
        type=arguments.count,
        default=FINAL_EPISODES,
        help=f"for a task at the end of its training and of the run (default: {FINAL_EPISODES})",
    )
    _add_baselines(parser)
    training.add_run_flags(parser)
    parser.set_defaults(run=sequence, parser=parser)

    group = commands.choices["resume"].add_argument_group("for a sequence, where --steps is for each task to come")
    group.add_argument("--tasks", nargs="+", metavar="TASK", help="all its tasks again, and then any to add")
    group.add_argument("--method", metavar="MODULE:CLASS", help="the method's class; needed again if it is your own")
    _add_baselines(group)
    commands.choices["resume"].set_defaults(run=resume)


def _add_baselines(parser: Any) -> None:
    text = "runs of rl train on each task alone, for forward transfer"
    parser.add_argument("--baselines", type=Path, nargs="+", metavar="DIR", help=text)


def sequence(args: argparse.Namespace) -> int:
    method, named = find_method(args.method), tasks.expand(args.tasks)
    args.env = named[0][0] if named else None
    if args.help:
        return training.print_help(args, method.on)
    require(
        named and args.argv[1 : 2 + len(args.tasks)] == [args.algo, *args.tasks],
        "give an algorithm and the tasks, and then any flags, as in: rl sequence sac CO4 --method packnet",
    )
    require(
        not (args.out and (args.out / RUN_FILE).exists() and "sequence" in read_run(args.out)),
        f"{args.out} already holds a sequence: resume it, with --tasks to add one, or choose another folder",
    )
    require(
        not (args.out and (args.out / RESULTS_FILE).exists()),
        f"{args.out} has a {RESULTS_FILE}, which the sequence would overwrite: move it, or choose another folder",
    )
    given = tasks.EnvArgs(args.env_arg, len(named))
    args.env_arg = given.pairs_for(0, named[0][1])
    defaults = {"capacity": len(named)} if issubclass(method, PackNet) else {}
    with training.new_run(args, adapt=method.on, defaults=defaults, tasks=len(named)) as run:
        agent = run.agent
        assert isinstance(agent, Method)
        recipes, common = given.recipes(named, agent.env.source, args.config)
        run = run._replace(options=_options(run, is_coom=len(named) != len(args.tasks)))
        listed = [Task(env=stored_recipe(recipe), steps=run.steps) for recipe in recipes]
        listed = with_baselines(listed, args.baselines) if args.baselines else listed
        plan = Plan(tasks=listed, env_args=stored_recipe(common)["args"], final_episodes=args.final_episodes)
        agent.check_task_count(len(recipes))
        _require_warm_start_ends(agent, run.steps, len(recipes))
        require_tasks_fit(agent, recipes, to_try=range(len(recipes)) if run.options.eval_period else ())
        if not args.seeds:
            with contextlib.ExitStack() as stack:
                with locked(run.out):
                    stack.enter_context(discarded_if_it_fails_at_once(run.out, agent))
                    options = run.options.to_dict()
                    join_run(run.out, agent, steps=run.steps, train=options, threads=run.threads, sequence=plan)
                return _run(agent, recipes, plan, run.out, options, run.threads, args, run.remark)
        is_data = not any(is_unsaved(value) for task in listed for value in task["env"]["args"].values())
        require(is_data, "--seeds needs environment arguments that are data")
        folders = training.lay_out_seeds(args, run, sequence=plan)
    if run.remark and run.options.progress:
        print(run.remark, file=sys.stderr)
    return seeds.run_seeds(folders, _flags_to_resume(agent, plan), args)


def _options(run: training.NewRun, is_coom: bool) -> TrainConfig:
    """With a sequence's defaults. COOM's results are of sampled actions."""
    require(run.options.target_reward is None, "every task of a sequence takes its --steps: leave out target_reward")
    is_evaluated = run.options.asks_for_evaluation or not run.agent.data.collector.is_live
    defaults: dict[str, Any] = {
        "eval_period": max(run.steps // EVALUATIONS_PER_TASK, 1) if is_evaluated else None,
        "eval_deterministic": not is_coom,
    }
    return dataclasses.replace(run.options, **{key: defaults[key] for key in defaults.keys() - run.given_options})


def _require_warm_start_ends(agent: Method, steps: int, count: int) -> None:
    """With `--init` the actor is frozen, and then held back for as long again. A method needs it free by then."""
    warm_up = (describe_warm_start(agent) or {}).get("critic_warm_up")
    is_pruned = isinstance(agent, PackNet) and agent.config.capacity > 1
    if warm_up and (count > 1 or is_pruned):
        data: Any = agent.data
        collection = (data.period or 1) * data.nenv
        end = 2 * max(math.ceil(warm_up / collection), LEAST_UPDATES) * collection
        end += data.warm_up_left
        require(
            end <= steps * (1 - agent.config.retrain_share if is_pruned else 1),
            f"--init holds the actor back until step {end:,}, which is after "
            f"{'PackNet prunes' if is_pruned else 'the first task ends'}: lower --critic-warm-up, or give more --steps",
        )


def resume(args: argparse.Namespace) -> int:
    folders = seed_folders(args.dir)
    folder = folders[0] if folders else args.dir
    if "sequence" not in (run := read_run(folder)):
        require(
            not (args.tasks or args.method or args.baselines),
            f"{args.dir} was not started by rl sequence: leave out --tasks, --method and --baselines",
        )
        return resuming.resume(args)
    require(not args.env, "a sequence has several environments: name them all with --tasks, in place of --env")
    require_sizes(vars(args))
    plan = plan_of(run, folder)
    lacking = arguments.flags_for_own_code(run | {"env": None, "method": None}, args.algo, "given", to_train=True)
    lacking += _method_flags(run) * (not args.method) + tasks.flags_for_own_tasks(plan, args.tasks, args.env_arg)
    arguments._require_named(args, lacking)
    if folders:
        return seeds.run_seeds(folders, _flags_given(args), args)

    recipes = tasks.stored_recipes(plan, args.tasks, args.env_arg)
    if args.method:
        method = find_method(args.method)
        require(
            method.__qualname__.lower() == run["method"].rpartition(":")[2].lower(),
            f"this sequence's method is {run['method']}, and it can't change: start another for {args.method}",
        )
        args.algo = method.on(stored_algorithm(run | {"method": None}, args.algo, to_train=True))
    with locked(folder):
        current = max(resuming._read(folder, args, only=None)[1]["task"], 0)
    added, plan = range(len(plan["tasks"]), len(recipes)), _changed_plan(plan, recipes, current, args)
    args.env, args.steps = recipes[current].id, None
    args.env_arg = tasks.EnvArgs(args.env_arg, len(recipes)).pairs_for(current, {})
    with resuming.restored(args) as (agent, threads):
        assert isinstance(agent, Method)
        agent.check_task_count(len(recipes))
        require_tasks_fit(agent, recipes, to_try=added if run["train"].get("eval_period") else ())
        with locked(folder):
            write_json(folder / RUN_FILE, read_run(folder) | {"sequence": plan})
        return _run(agent, recipes, plan, folder, run["train"], threads, args)


def _changed_plan(plan: Plan, recipes: Sequence[EnvRecipe], current: int, args: argparse.Namespace) -> Plan:
    require(
        not args.steps or current + 1 < len(recipes),
        "--steps is for the tasks that have not begun, and this sequence has none: add one with --tasks",
    )
    old, listed = plan["tasks"], []
    for index, recipe in enumerate(recipes):
        before = old[min(index, len(old) - 1)]
        task = Task(env=stored_recipe(recipe), steps=(index > current and args.steps) or before["steps"])
        require(
            index > current or _is_same_task(before["env"], task["env"]),
            f"task {index} has begun with the arguments {before['env']['args']}, and its results would be of two "
            f"tasks: give it the same ones. If only a path or an address has moved, change that in {RUN_FILE} first",
        )
        listed.append(before if (task["env"], task["steps"]) == (before["env"], before["steps"]) else task)
    listed = with_baselines(listed, args.baselines) if args.baselines else listed
    return Plan(tasks=listed, env_args=plan["env_args"], final_episodes=plan["final_episodes"])


def _is_same_task(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """An argument that could not be stored can't be compared."""
    unsaved = {name: value for name, value in before["args"].items() if is_unsaved(value)}
    return identity_of(before) == identity_of({**before, "args": now["args"] | unsaved})


def _run(
    agent: Method,
    recipes: Sequence[EnvRecipe],
    plan: Plan,
    out: Path,
    options: Mapping[str, Any],
    threads: int,
    args: argparse.Namespace,
    remark: str = "",
) -> int:
    torch.set_num_threads(threads)
    try:
        results = train_sequence(agent, recipes, plan, out, options, remark)
    except (KeyboardInterrupt, Terminated):
        words = ["rl", "resume", path_argument(out), *_flags_to_resume(agent, plan)]
        print(f"stopped; go on with: {command_line(words)}", file=sys.stderr)
        return STOPPED
    print(f"{out}: {agent.steps:,} steps", *_report(results), sep="\n", file=args.results)
    return 0


def _flags_to_resume(agent: AnyAgent, plan: Plan) -> list[str]:
    description = describe(agent)
    own_class = ["--algo", description["class_path"] or "MODULE:CLASS"] * bool(description["custom_class"])
    return own_class + _method_flags(description) + tasks.flags_for_own_tasks(plan, None, [])


def _method_flags(description: Mapping[str, Any]) -> list[str]:
    return [] if description["method"] in METHODS else ["--method", description["method"]]


def _flags_given(args: argparse.Namespace) -> list[str]:
    values = {name: vars(args)[name] for name in ("steps", "lr", "device", "threads", "algo", "method", "prepare")}
    flags = [f"--{name}={value}" for name, value in values.items() if value]
    flags += [f"--env-arg={pair}" for pair in args.env_arg]
    flags += [] if args.compile is None else ["--compile" if args.compile else "--no-compile"]
    flags += ["--tasks", *args.tasks] if args.tasks else []
    return flags + (["--baselines", *(str(path.absolute()) for path in args.baselines)] if args.baselines else [])


def _report(results: Mapping[str, Any]) -> list[str]:
    """The matrix, with a row for each task and a column for the end of each task's training, and the measures."""
    names, lines = {"success": "success", "reward": "return"}, []
    if results["matrix"]:
        measure, count = names[results["measure"]], len(results["tasks"])
        rows = [[f"{measure} after task", *map(str, range(count)), "score"]]
        for index, (label, values) in enumerate(zip(results["tasks"], results["matrix"], strict=True)):
            numbers = [*values, results["final_scores"][index]]
            rows.append([f"{index} {label}", *("" if value is None else as_text(value) for value in numbers)])
        rows = rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]
        first, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows]
    figures = {
        f"final {names[results['measure']]}": results["final_performance"],
        "average performance": results["average_performance"],
        "forgetting": results["forgetting"],
        "forward transfer" + " (in return)" * (results["transfer_measure"] == "reward"): results["forward_transfer"],
    }
    summary = ", ".join(f"{name} {as_text(value)}" for name, value in figures.items() if value is not None)
    return [*lines, summary or "no results, because not every task was evaluated"]
