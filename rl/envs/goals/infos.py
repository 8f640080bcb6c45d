"""Tells the infos that depend on the goal, such as `is_success`, from those that hold for any goal, such as a cost."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from rl.common.goals import Question, flat
from rl.common.tree import Array, Tree

Path: TypeAlias = tuple[Any, ...]
"""The keys that lead to a value in nested infos."""

FLAG_OF_THE_GOAL = re.compile("success|goal|reached|arrived|solved", re.IGNORECASE)
FEWEST_STEPS, MANY_STEPS, FEWEST_TELLING_STEPS, OTHER_PAIRINGS = 20, 100, 5, 20


def name_of(path: Path) -> str:
    return "info" + "".join(f"[{key!r}]" for key in path)


def paths_in(infos: Array) -> list[Path]:
    return list(dict.fromkeys(path for info in infos for path, _ in _items(info)))


def with_other_values(infos: Array, path: Path) -> Array:
    """Copies with 0 in place of each number at `path`, and 1 in place of 0."""

    def changed(value: Any, keys: Path) -> Any:
        if keys:
            has_key = isinstance(value, Mapping) and keys[0] in value
            return {**value, keys[0]: changed(value[keys[0]], keys[1:])} if has_key else value
        if isinstance(value, list | tuple):
            return [changed(item, ()) for item in value]
        if isinstance(value, np.ndarray | np.generic):
            return (value == np.zeros_like(value)).astype(value.dtype)
        return type(value)(not value) if isinstance(value, int | float | str) else value

    return np.array([changed(info, path) for info in infos], object)


def depends_on_the_goal(path: Path, real: Question, achieved_before: Tree) -> bool:
    """Whether the value at `path` is a flag that is named after the goal, follows the real goal, or can't be judged."""
    columns = _columns([dict(_items(info)).get(path, 0) for info in real.infos])
    if FLAG_OF_THE_GOAL.search(str(path[-1])) and ("success" in str(path[-1]) or np.isin(columns, (0, 1)).all()):
        return True  # even if it has never been true
    if len(columns) >= FEWEST_STEPS and not columns.any():
        return True  # it may be a bonus for a goal that has not been reached yet
    before, after, goals = map(flat, (achieved_before, real.achieved, real.desired))
    # A value that follows the place alone is ordered just as well by the goals of other episodes.
    shifts = np.linspace(0.1, 0.9, OTHER_PAIRINGS) * len(goals)
    own, *others = (_measures(before, after, np.roll(goals, int(shift), 0)) for shift in (0, *shifts))
    for column in columns.T:
        telling = len(column) - np.unique(column, return_counts=True)[1].max()
        if not telling or (telling < FEWEST_TELLING_STEPS and len(column) < MANY_STEPS):
            continue
        if len(column) >= MANY_STEPS and _is_explained_by_goals(column, before, after, goals, shifts):
            return True
        for index, measure in enumerate(own):
            is_the_distance = index < len(own) // 2 and np.allclose(np.abs(column), measure, 1e-4, 1e-6)
            if is_the_distance or (_follows(column, measure) and not any(_follows(column, o[index]) for o in others)):
                return True
    return False


def _is_explained_by_goals(column: Array, before: Array, after: Array, goals: Array, shifts: Array) -> bool:
    """Whether a linear fit does far better with each step's own goal than with that of any other pairing."""
    move = after - before
    heading = move / (np.linalg.norm(move, axis=1, keepdims=True) + 1e-9)

    def error(goals: Array) -> float:
        gap, measures = goals - after, _measures(before, after, goals).T
        facing = (heading * (goals - before)).sum(1, keepdims=True) / (
            np.linalg.norm(goals - before, axis=1)[:, None] + 1e-9
        )
        inputs = np.hstack([np.ones_like(facing), after, move, move**2, gap, abs(gap), gap**2, measures, facing])
        return float(np.square(inputs @ np.linalg.lstsq(inputs, column, rcond=None)[0] - column).sum())

    others = min(error(np.roll(goals, int(shift), 0)) for shift in shifts)
    return others > 1e-6 * len(column) * column.var() and error(goals) < others / 2


def _items(info: Mapping[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in info.items():
        yield from _items(value, (*path, key)) if isinstance(value, Mapping) else [((*path, key), value)]


def _columns(values: list[Any]) -> Array:
    """A row of numbers for each value. Text, and whatever else is no array of one size, gets a flag for each kind."""
    try:
        return np.array(values, float).reshape(len(values), -1)
    except (TypeError, ValueError):
        texts = np.array(list(map(str, values)))
        return np.asarray(texts[:, None] == np.unique(texts), float)


def _measures(before: Array, after: Array, goals: Array) -> Array:
    """A row for each usual distance to the goal, and then one for the step's progress by each."""

    def distances(places: Array) -> Array:
        gaps = np.abs(places - goals)
        leading = [np.linalg.norm(gaps[:, :size], axis=1) for size in (2, 3, None)]  # a position may come first
        return np.stack([*leading, gaps.sum(1), gaps.max(1)])

    return np.vstack([distances(after), distances(before) - distances(after)])


def _follows(values: Array, measure: Array) -> bool:
    """Whether `values` only rise with `measure`, or only fall."""
    slack = 1e-3 * np.ptp(values)
    return any((np.diff(each[np.lexsort((-each, measure))]) >= -slack).all() for each in (values, -values))
