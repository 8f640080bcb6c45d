"""`rl train --resume`, which goes on with the run that the same command has started."""

import argparse
import contextlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl.algos.discrete_sac import DiscreteSAC
from rl.algos.sac import SAC
from rl.cli import arguments, choosing, players, starting
from rl.cli.quoting import path_argument
from rl.common.settings import checked, setting_to_json
from rl.common.validation import require
from rl.errors import UsageError
from rl.eval.curves import read_metrics
from rl.run.algorithms import algorithm
from rl.run.auto.algorithms import CANDIDATES
from rl.run.checkpoint.env_arguments import to_json
from rl.run.config_file import read_config
from rl.run.run_folder import RUN_FILE, after_trials, copy_plan, locked, read_run, seed_folders, tell_run


def asked_settings(args: argparse.Namespace) -> dict[str, Any]:
    """What the command and its config file say about the run, however they spell it."""
    is_auto = args.algo.lower() == choosing.AUTO
    algos = list(CANDIDATES) if is_auto else [algorithm(args.algo)]
    name = choosing.AUTO if is_auto else algos[0].name
    groups = arguments.setting_groups(*(algo.config_class for algo in [DiscreteSAC] * (algos == [SAC]) + algos))
    groups.append({flag: str for flag in starting.FLAGS if flag not in groups[0]})
    file, asked = read_config(args.config, None), {"algo": name, "env": args.env}
    flags = arguments.read_setting_flags(args.rest, groups, name)
    env_args = file.env.pop("args", {}) | arguments.env_args(args)
    for kinds, in_file, given in zip(groups, (file.agent, file.env, file.train, {}), flags, strict=True):
        for key, value in (in_file | given).items():
            require(key in kinds, f"{args.config}: {name} has no setting {key!r}")
            asked[key] = setting_to_json(checked(key, value, kinds[key], parse=True))
    return asked | {"args": {key: to_json(value) for key, value in env_args.items()}}


def holds_runs(folder: Path) -> bool:
    return (folder / RUN_FILE).exists() or bool(seed_folders(folder))


def go_on(args: argparse.Namespace) -> int:
    """Seeds that the folder lacks are added to it."""
    file, found = read_config(args.config, None), seed_folders(args.out)
    content = "several seeds: give" if found else "a single run: leave out"
    require(bool(found) == bool(args.seeds), f"{args.out} holds {content} --seeds, or choose another folder")
    first = found[0] if found else args.out
    run, asked = read_run(first), asked_settings(args)
    require("sequence" not in run, f"{args.out} holds a sequence: go on with rl resume, or choose another folder")
    before = run.get("asked") or _as_stored(run, asked)
    if not found:
        asked["seed"], before["seed"] = file.run.get("seed", 0) if args.seed is None else args.seed, run["seed"]
    for name in {**asked, **before}:
        then, now = (repr(side[name]) if name in side else "not given" for side in (before, asked))
        require(
            before.get(name, ...) == asked.get(name, ...),
            f"{args.out} holds another run: {name} was {then}, and is now {now}. Give the command that started it, "
            "change it with rl resume, or choose another folder",
        )
    steps = after_trials(args.steps or file.run.get("steps") or 0, run.get("auto"))
    for seed in args.seeds or ():
        if not (args.out / f"seed{seed}" / RUN_FILE).exists():
            planned = max(read_run(folder)["steps"] for folder in found)  # one may have reached its target early
            copy_plan(first, args.out / f"seed{seed}", seed=seed, steps=steps or planned)
    if steps and run["train"].get("target_reward") is not None:  # a total would reopen a run that has reached it
        for folder in itertools.filterfalse(_has_reached_target, found or [first]):
            if steps > read_run(folder)["steps"]:
                with locked(folder):
                    tell_run(folder, read_run(folder), steps)
        steps = 0
    device = args.device or file.run.get("device")
    given = {"steps": steps, "threads": args.threads, "device": device != "auto" and device, "env": args.env}
    given["algo"] = ":" in args.algo and args.algo
    words = [f"--{name}={value}" for name, value in given.items() if value] + arguments.env_arg_flags(asked["args"])
    words += players.flags_of(args)
    own = argparse.Namespace(argv=args.argv, results=args.results, slurm=vars(args).get("slurm"))
    resume = args.commands.choices["resume"].parse_args([path_argument(args.out), *words], own)
    return int(resume.run(resume))


def _as_stored(run: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """For a run that doesn't hold its command's settings: one from Python, or of format 1 or 2."""
    env = run["env"] or {}
    is_same_algo = asked["algo"] == choosing.AUTO or (asked["algo"], run["algo"]) == (SAC.name, DiscreteSAC.name)
    stored = run["train"] | env | run["config"] | {"env": env.get("id"), "algo": run["algo"]}
    return {name: asked[name] if name == "algo" and is_same_algo else stored.get(name, asked[name]) for name in asked}


def _has_reached_target(folder: Path) -> bool:
    with contextlib.suppress(UsageError, IndexError):
        table, target = read_metrics(folder / "metrics.csv"), read_run(folder)["train"]["target_reward"]
        sides = [column.removesuffix("lr") for column in table.columns if column.endswith("/lr")]  # groups that learn
        return all(table.numbers(f"{side}eval_reward")[-1] >= target for side in sides or [""])
    return False
