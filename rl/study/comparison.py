"""Which of some runs' settings is better, and how sure that is."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rl.common.settings import checked
from rl.common.validation import require
from rl.errors import UsageError
from rl.eval.curves import Runs
from rl.files.text import PathLike
from rl.study.groups import Groups, differing, env_name, group_runs, named_groups
from rl.study.ranking import FEWEST_FOR_AN_INTERVAL, Ranking, rank
from rl.study.runs import MADE_IN_PYTHON, Run, runs_in
from rl.study.space import MOST_EXTRA_STEPS

MOST_LISTED = 5  # folders in a note


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. As text, it is what `rl compare` prints."""

    metric: str
    minimize: bool
    rankings: list[Ranking]
    """One for each environment. Before them, if the groups share several, one for all of those."""
    notes: list[str]
    groups: Groups
    scores: dict[Run, float]

    @property
    def verdict(self) -> str:
        """The answer, in words."""
        if len(self.rankings) == 1 or len(self.rankings[0].environments) > 1:
            return self.rankings[0].verdict
        return "\n".join(f"On {ranking.title}: {ranking.verdict}" for ranking in self.rankings)

    @property
    def measure(self) -> str:
        return f"{self.metric}, {'lower' if self.minimize else 'higher'} is better"

    def to_dict(self) -> dict[str, Any]:
        """What `rl compare --json` prints."""
        runs = [
            {"group": name, "environment": env, "seed": run.seed, "steps": run.steps, "score": self.scores[run]}
            | {"path": str(run.path)}
            for name, group in self.groups.items()
            for env in group
            for run in group[env]
        ]
        summary = {"metric": self.metric, "minimize": self.minimize, "verdict": self.verdict, "notes": self.notes}
        return summary | {"rankings": [dataclasses.asdict(ranking) for ranking in self.rankings], "runs": runs}

    def __str__(self) -> str:
        parts = []
        for ranking in self.rankings:
            title = ranking.title + f": {self.measure}" * (len(ranking.environments) == 1)
            parts.append(f"{title}\n" + "\n\n".join(map(aligned, ranking.tables())))
        return "\n\n".join(filter(None, [*parts, "\n".join(f"Note: {note}" for note in self.notes), self.verdict]))


def compare(runs: Runs, *, metric: str | None = None, minimize: bool | None = None) -> Comparison:
    """Group finished runs by the settings that differ, and rank the groups by their final evaluations.

    `runs` are runs' folders or folders of them; to choose the groups yourself, pass a mapping from names to those.
    `metric` and `minimize` are by default what the runs were trained with.
    """
    named = {str(name): runs_in(_paths(paths)) for name, paths in runs.items()} if isinstance(runs, Mapping) else {}
    found = [run for own in named.values() for run in own] if isinstance(runs, Mapping) else runs_in(_paths(runs))
    finished = [run for run in found if run.has_finished]
    require(found, "there is nothing to compare: give at least one folder")
    require(finished, f"no run has finished yet ({_listed(found)}): go on with rl resume")
    metric, minimize = _metric_of(
        finished, checked("metric", metric, str | None), checked("minimize", minimize, bool | None)
    )
    scores, notes = _scores_of(finished, metric)
    if unfinished := [run for run in found if not run.has_finished]:
        notes.append(f"Left out as unfinished, which flatters a group whose runs failed: {_listed(unfinished)}.")
    if named:
        kept = {name: _distinct([run for run in own if run in scores], scores, notes) for name, own in named.items()}
        groups = named_groups({name: own for name, own in kept.items() if own})
    else:
        groups = group_runs(_distinct(list(scores), scores, notes))

    def ranking(names: Sequence[str], envs: Sequence[str]) -> Ranking:
        arrays = {name: [np.array([scores[run] for run in groups[name][env]]) for env in envs] for name in names}
        return rank(arrays, envs, metric, minimize)

    scores = {run: scores[run] for group in groups.values() for own in group.values() for run in own}
    envs = sorted({env for group in groups.values() for env in group})
    shared = [env for env in envs if all(env in group for group in groups.values())]
    rankings = [ranking(list(groups), shared)] if len(shared) > 1 and len(groups) > 1 else []
    if rankings and (rest := [env for env in envs if env not in shared]):
        notes.append(f"The verdict leaves out what not every group ran on: {', '.join(rest)}.")
    rankings += [ranking([name for name in groups if env in groups[name]], [env]) for env in envs]
    return Comparison(metric, minimize, rankings, [*notes, *_cautions(groups, envs)], groups, scores)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows)


def _paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def _metric_of(runs: Sequence[Run], metric: str | None, minimize: bool | None) -> tuple[str, bool]:
    told = {run.metric for run in runs}
    names = sorted({name for name, _ in told})
    require(metric or len(names) == 1, f"the runs have the metrics {' and '.join(names)}: choose one with --metric")
    metric = metric or names[0]
    directions = {is_lower for name, is_lower in told if name == metric} if minimize is None else {minimize}
    require(len(directions) < 2, f"some runs minimise {metric}, and some don't: give --minimize or --no-minimize")
    return metric, any(directions) or (not directions and metric == "forgetting")


def _scores_of(runs: Sequence[Run], metric: str) -> tuple[dict[Run, float], list[str]]:
    """Training episodes explore, so they stand in for evaluations only if they do for all of an environment's runs."""
    by_env, scores, notes = defaultdict(list), dict[Run, float](), []
    for run in runs:
        by_env[run.task[0]].append(run)
    for env, own in by_env.items():
        found = {run: score for run in own if (score := run.evaluated(metric)) is not None}
        if len(found) < len(own):
            logged = {run: score for run in own if (score := run.logged(metric)) is not None}
            if len(logged) > len(found):
                found = logged
                notes.append(
                    f"Not every run on {env} has evaluated {metric}, so its scores are from the end of training."
                )
        scores |= found
    if not scores:
        known = ", ".join(sorted({name for run in runs for name in run.known_metrics()})) or "metrics.csv's columns"
        raise UsageError(f"no run has the metric {metric!r}: choose from {known}, or train with --info-keys")
    if lacking := [run for run in runs if run not in scores]:
        notes.append(f"Left out for having no {metric}: {_listed(lacking)}.")
    return scores, notes


def _distinct(runs: Sequence[Run], scores: Mapping[Run, float], notes: list[str]) -> list[Run]:
    """A copy or an exact repeat of a run is no further evidence."""
    seen, kept = set[str](), dict[Run, None]()
    for run in runs:
        result = scores[run], run.seed, run.task, run.settings
        # In another folder, the same seed and score may be of other code.
        identities = run.stored["id"], run.path if run.seed is None else run.path.resolve().parent
        keys = {repr((identity, result)) for identity in identities}
        if not keys & seen:
            kept[run] = None
        seen |= keys
    if repeats := [run for run in runs if run not in kept]:
        notes.append(f"Left out for repeating another run's settings, seed and score: {_listed(repeats)}.")
    return list(kept)


def _cautions(groups: Groups, envs: Sequence[str]) -> Iterator[str]:
    cells = [runs for group in groups.values() for runs in group.values()]
    if any(1 < len(runs) < FEWEST_FOR_AN_INTERVAL for runs in cells):
        yield f"An interval from fewer than {FEWEST_FOR_AN_INTERVAL} seeds is narrower than the real uncertainty."
    for env in envs:
        runs = [run for group in groups.values() for run in group.get(env, ())]
        planned = [run.settings["steps"] for run in runs if run.settings["steps"]]
        if planned and max(planned) > 1.05 * min(planned):
            yield f"The runs on {env} had unequal budgets, from {min(planned):,} to {max(planned):,} steps."
        elif (taken := [run.steps for run in runs if run.settings["steps"] and not run.is_sequence]) and (
            max(taken) > MOST_EXTRA_STEPS * min(taken)
        ):
            yield f"The runs on {env} took from {min(taken):,} to {max(taken):,} steps, since each ends a rollout."
        if env.startswith(MADE_IN_PYTHON) and len(runs) > 1:
            yield f"Runs on {env} don't record which one it was: see that it is the same for all."
        if len({*map(env_name, runs)}) > 1:
            names = ", ".join(differing([run.task[1] for run in runs]))
            yield f"The runs on {env} differ in the environment's {names}: see that the metric means the same in each."


def _listed(runs: Sequence[Run]) -> str:
    more = len(runs) - MOST_LISTED
    return ", ".join(str(run.path) for run in runs[:MOST_LISTED]) + f" and {more} more" * (more > 0)
