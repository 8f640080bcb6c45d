"""Searches for better settings, and tests the winner against the defaults on fresh seeds."""

import contextlib
import functools
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from rl.algos.discrete_sac import DiscreteSAC
from rl.algos.sac import SAC
from rl.common.machine import available_cores
from rl.common.settings import Count, Positive, checked
from rl.common.validation import import_extra, require
from rl.envs.recipe import EnvRecipe
from rl.errors import EnvError, UsageError
from rl.files.locks import locked
from rl.files.text import PathLike
from rl.run.algorithms import algorithm
from rl.run.checkpoint.env_arguments import from_json
from rl.run.config_file import fits_in_file, write_config
from rl.run.flags import env_arg_flags, setting_flags
from rl.run.run_folder import EVALUATION_FILE, RUN_FILE, read_run
from rl.run.train_config import TrainConfig
from rl.study.comparison import Comparison, compare
from rl.study.jobs import Executor, Jobs
from rl.study.report import write_report
from rl.study.search import Search
from rl.study.seeds import Training, threads_each
from rl.study.space import Choices, Range, default_space, given_space
from rl.study.trials import STUDY_FILE, Trial, Trials

TRIALS, TRIAL_SEEDS, FINAL_SEEDS, REMOTE_JOBS = 30, 2, 5, 8
NOT_IN_A_FILE = "demos", "init", "critic_warm_up", "threads"
FREE_TO_CHANGE = "device", "threads"


@dataclass(frozen=True)
class Tuned:
    """What `tune` found."""

    settings: dict[str, Any]
    """The winner's values of the searched settings."""
    config_file: Path
    command: list[str]
    """The words of the command that trains with the winner."""
    comparison: Comparison
    """Of the groups "tuned" and "defaults", on fresh seeds and episodes."""
    trials: list[Trial]


def tune(
    algo: Any,
    env: Any,
    out: PathLike | None = None,
    *,
    trials: int | None = None,
    minutes: float | None = None,
    search: Mapping[str, Any] | None = None,
    default_search: bool = True,
    trial_seeds: int = TRIAL_SEEDS,
    final_seeds: int = FINAL_SEEDS,
    executor: Executor | None = None,
    parallel: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Tuned:
    """Search with Optuna, in the folder `out`. Called again, it goes on from where it was, also with a larger budget.

    The budget is `trials` (30 by default), or `minutes`, or whichever of both ends first. `search` adds to the
    algorithm's space, as in `{"lr": "1e-4..1e-2", "hidden": [(64, 64), (256, 256)]}`. `algo`, `env`, `executor` and the
    `settings`, which are not searched, are as for `train_seeds`. `parallel` runs are under way at a time.
    Ctrl-C and SIGTERM save them, and raise KeyboardInterrupt.
    """
    import_extra("optuna", "tune")
    training = Training.of(algo, env, settings)
    trials, minutes = checked("trials", trials, Count | None), checked("minutes", minutes, Positive | None)
    trial_seeds, final_seeds = checked("trial_seeds", trial_seeds, Count), checked("final_seeds", final_seeds, Count)
    parallel = checked("parallel", parallel, Count | None) or (REMOTE_JOBS if executor else available_cores())
    require(trials != 1, "the first trial has the defaults: give 2 or more")
    given = _given_space(training, search or {})
    require(given or default_search, "there is nothing to search: name a setting with --search")
    plan = {"algo": training.algo, "env": training.env, "env_args": training.env_args, "trial_seeds": trial_seeds}
    plan |= {"search": {name: str(part) for name, part in given.items()}, "default_search": default_search}
    plan |= {name: value for name, value in training.settings.items() if name not in FREE_TO_CHANGE}

    def space_for(run: Mapping[str, Any]) -> dict[str, Range | Choices]:
        returns = [f"{name}/eval_reward" for name in run.get("groups", ())]
        require(
            not returns or training.settings.get("metric") in (*returns, "length"),
            f"the groups of a game are scored apart: choose one, with --metric {' or '.join(returns)}",
        )
        usual = default_space(run["config"], run["steps"] / run["num_envs"]) if default_search else {}
        space = {name: part for name, part in usual.items() if name not in training.settings} | given
        require(space, "there is nothing left to search: name a setting with --search")
        return space

    folder = default_folder(training.algo, training.env) if out is None else Path(out)
    threads = None if executor else threads_each(parallel)
    with locked(folder), _discarded_if_mistaken(folder), Jobs[Path](executor, parallel) as jobs:
        work = Search(folder, training, Trials(folder, plan), space_for, jobs, trial_seeds, threads, progress)
        work.try_settings(trials or (None if minutes else TRIALS), minutes and 60 * minutes, parallel)
        if not jobs.signals.received:
            winner = _winner(work)
            groups = {"tuned": folder / "final" / f"trial{winner['number']}", "defaults": folder / "final" / "defaults"}
            work.confirm({groups["tuned"]: winner["settings"], groups["defaults"]: {}}, final_seeds)
    if jobs.signals.received:
        raise KeyboardInterrupt
    command = _write_winner(work, winner, folder / "best.toml")
    comparison = compare(groups)
    env_args = {name: from_json(value) for name, value in training.env_args.items()}
    own_class = training.algo if ":" in training.algo else None
    write_report(comparison, folder / "report.html", env=training.env, env_args=env_args, algo=own_class)
    return Tuned(winner["settings"], folder / "best.toml", command, comparison, work.trials.all)


def default_folder(algo: str, env: str) -> Path:
    """With no time in its name, so that the same command goes on in it."""
    return Path("runs", re.sub(r"[^A-Za-z0-9_.-]+", "_", f"tune-{algo}-{env}"))


def _given_space(training: Training, search: Mapping[str, Any]) -> dict[str, Range | Choices]:
    require(
        training.algo.lower() != "auto",
        "auto chooses its own settings: tune the algorithm that it prints, with its flags",
    )
    require(isinstance(search, Mapping), f"search takes a dict of settings, not {search!r}")
    options = TrainConfig.from_dict(
        {key: training.settings[key] for key in training.settings.keys() & vars(TrainConfig()).keys()}
    )
    require(options.eval_period, "trials are judged by their evaluations: leave out eval_period")
    algo = algorithm(training.algo)
    configs: list[Any] = [EnvRecipe, *[DiscreteSAC.config_class] * (algo is SAC), algo.config_class]
    hints = functools.partial(get_type_hints, include_extras=True)
    kinds = {name: hints(config)[name] for config in configs for name in config.__dataclass_fields__}
    space = given_space(
        search, {name: kind for name, kind in kinds.items() if name not in ("id", "args", "time_limit")}
    )
    for name in space:
        require(name not in training.settings, f"{name} is both given and searched: leave one out")
    return space


@contextlib.contextmanager
def _discarded_if_mistaken(folder: Path) -> Iterator[None]:
    """A new search in which nothing has been trained would only block the corrected command."""
    is_new = not any((folder / name).exists() for name in (STUDY_FILE, "trials"))
    try:
        yield
    except (UsageError, EnvError) as error:
        sign_of_work = EVALUATION_FILE if isinstance(error, UsageError) else RUN_FILE
        if is_new and not any(folder.glob(f"trials/*/*/{sign_of_work}")):
            shutil.rmtree(folder / "trials", ignore_errors=True)
            (folder / STUDY_FILE).unlink(missing_ok=True)
        raise


def _winner(work: Search) -> Trial:
    """The best of the searched settings. The defaults meet it anyway."""
    if not (ranked := [trial for trial in work.trials.ranked(work.minimize) if trial["number"]]):
        raise work.failure(work.trials.all[-1])
    return ranked[0]


def _write_winner(work: Search, winner: Trial, path: Path) -> list[str]:
    """Returns the command, which has what a config file can't hold."""
    training = work.training
    run = next(read_run(folder) for folder in work.runs_of(winner) if (folder / RUN_FILE).exists())
    steps = {} if "target_reward" in training.settings else {"steps": run["steps"]}
    settings = steps | training.settings | winner["settings"]
    flags = {name: settings.pop(name) for name in NOT_IN_A_FILE if name in settings and name not in run["config"]}
    args = {name: value for name, value in training.env_args.items() if fits_in_file(value)}
    others = env_arg_flags({name: value for name, value in training.env_args.items() if name not in args})
    others += setting_flags(flags)
    comment = f"This file can't hold these flags, so give them too: {shlex.join(others)}" * bool(others)
    write_config(path, settings | ({"args": args} if args else {}), comment)
    return ["rl", "train", training.algo, training.env, f"--config={path}", *others]
