"""Finds the runs under some paths, decides which are seeds of one curve, and reads their points."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl.common.validation import require, suggest
from rl.envs.episode_files import monitor_files, read_episodes
from rl.errors import UsageError
from rl.files.tables import Table
from rl.files.text import PathLike, read_json, require_utf8

Runs = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]]

# With the algorithm, environment and config, these tell apart experiments that were set up in Python.
_SETUP = "custom_class", "custom_networks", "num_envs", "observation_space", "action_space", "world_size", "method"


@dataclass(frozen=True)
class Run:
    path: Path
    settings: str | None = None
    """Equal for runs that differ only by seed. None without a run.json."""
    seed: object = None
    description: str = ""
    world_size: int = 1
    tasks: tuple[str, ...] = ()
    """Of a sequence, each task's label."""
    groups: tuple[str, ...] = ()
    """Of a game with groups, those whose episodes count. `find_curves` gives each a curve of its own."""


class Series(NamedTuple):
    xs: NDArray[np.float64]
    ys: NDArray[np.float64]
    points: str
    """What a point is: "episodes", or "rows" of metrics.csv."""


def find_curves(runs: Runs) -> list[tuple[str, list[Run]]]:
    """Each curve's label and runs."""
    curves = []
    for label, seeds in _find_seeds(runs):
        require(len({run.groups for run in seeds}) == 1, f"the runs of {label!r} have different groups: part them")
        apart = [(f"{label}: {name}", [replace(run, groups=(name,)) for run in seeds]) for name in seeds[0].groups]
        curves += apart or [(label, seeds)]
    return curves


def _find_seeds(runs: Runs) -> list[tuple[str, list[Run]]]:
    if isinstance(runs, Mapping):
        labelled = [(str(key), [run for path in _paths(runs[key]) for run in find_runs(path)]) for key in runs]
        for label, group in labelled:
            require(group, f"the curve {label!r} has no runs: give it at least one path")
        return labelled
    groups: dict[tuple[bool, Path, object], list[Run]] = {}
    for path in _paths(runs):
        for run in find_runs(path):
            is_listed = run.path == path
            settings = run.settings or (path if is_listed else None)
            groups.setdefault((is_listed, _home(run.path).parent, settings), []).append(run)
    found = [(key[:2], part) for key, group in groups.items() for part in _split_repeated_seeds(group)]
    curves_in = Counter(place for place, _ in found)
    names = []
    for (is_listed, folder), group in found:
        first = group[0]
        if len(group) == 1:
            names.append((_home(first.path).name, str(first.path)))
        elif not is_listed and curves_in[is_listed, folder] == 1:
            names.append((folder.name, str(first.path.parent)))
        else:
            names.append((first.description or folder.name, f"{first.path}, ..."))
    uses = Counter(name for name, _ in names)
    return [
        ((name if uses[name] == 1 else longer) + (f" ({len(group)} runs)" if len(group) > 1 else ""), group)
        for (name, longer), (_, group) in zip(names, found, strict=True)
    ]


def curves_with(curves: list[tuple[str, list[Run]]], metric: str) -> list[tuple[str, list[Run]]]:
    """Without the groups that lack what another has, as a frozen one lacks losses, and an absent one episodes."""

    def is_anothers(run: Run) -> bool:
        file = _home(run.path) / "metrics.csv"
        columns = read_metrics(file).columns if run.groups and file.is_file() else []
        wanted = "episode_reward" if metric in ("r", "l") else metric
        owners = {column.partition("/")[0] for column in columns if wanted in (column, column.partition("/")[2])}
        return bool(owners - {wanted}) and run.groups[0] not in owners

    return [(label, seeds) for label, seeds in curves if not is_anothers(seeds[0])]


def read_series(run: Run, x: str, metric: str) -> Series:
    """A column of the episode log, or else of metrics.csv, over "steps" or "time"."""
    require(len(run.groups) < 2, f"{run.path} has the groups {', '.join(run.groups)}, whose returns can't be joined")
    episodes = read_episodes(run.path)
    columns: dict[str, NDArray[Any]] = {"r": episodes.rewards, "l": episodes.lengths}
    columns |= {name: episodes.extras[name] for name in episodes.extras if name == metric}
    names = ["r", "l", *episodes.extras]
    metrics_file = _home(run.path) / "metrics.csv"
    if metric not in columns and metrics_file.is_file():
        table = read_metrics(metrics_file)
        metric = next((own for name in run.groups if (own := f"{name}/{metric}") in table.columns), metric)
        _require_column(run, metric, [*names, *table.columns])
        xs, ys, points = numbers_in(table, "seconds" if x == "time" else "steps"), numbers_in(table, metric), "rows"
    else:
        require(episodes, f"{run.path} has no finished episode yet: train for longer or leave it out")
        _require_column(run, metric, names)
        require(columns[metric].dtype != object, f"{metric!r} in {run.path} holds text: choose a column of numbers")
        xs = episodes.times if x == "time" else np.cumsum(episodes.lengths, dtype=np.float64) * run.world_size
        ys, points = columns[metric].astype(np.float64), "episodes"
        if metric == "is_success":
            ys = np.nan_to_num(ys)  # as in every success rate, an episode that doesn't report success has failed
        if run.groups:
            _require_column(run, "group", names)
            ys = np.where(episodes.extras["group"] == run.groups[0], ys, np.nan)
    known = np.isfinite(xs) & np.isfinite(ys)
    require(known.any(), f"{metric!r} is blank in all {points} of {run.path}: choose another column")
    return Series(xs[known], ys[known], points)


def task_label(env: Mapping[str, Any]) -> str:
    """A stored environment's id, and the arguments that are not the folder of its maps."""
    args = ", ".join(f"{name}={value}" for name, value in env["args"].items() if name != "scenarios")
    return f"{env['id']} ({args})" if args else str(env["id"])


def _require_column(run: Run, name: str, known: list[str]) -> None:
    if name not in known:
        for each in () if name.isascii() else known:
            require_utf8(each, f"{run.path}, a column's name")
        raise UsageError(f"{run.path} has no column {name!r}: {suggest(name, known)}")


def read_metrics(path: Path) -> Table:
    """With its rows in the order that they were written in."""
    table = Table(path, expect="steps")
    if table.rows:
        table.sort_by("steps", "seconds")
    return table


def numbers_in(table: Table, name: str) -> NDArray[np.float64]:
    return np.array(table.numbers(name))


def _split_repeated_seeds(group: list[Run]) -> list[list[Run]]:
    """Runs with one seed are no independent samples, and probably differ in code that run.json can't show."""
    seeds = [repr(run.seed) for run in group if run.seed is not None]
    return [group] if len(set(seeds)) == len(seeds) else [[run] for run in group]


def _home(path: Path) -> Path:
    """The run's folder, or the file where that has a name of its own."""
    path = Path(os.path.abspath(path))
    return path.parent if path.name == "monitor.csv" else path


def _paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return list({Path(path).resolve(): Path(path) for path in listed}.values())


def find_runs(path: Path) -> list[Run]:
    require(path.exists(), f"{path} does not exist: give a run folder or a monitor file")
    if not path.is_dir() or monitor_files(path) or (path / "metrics.csv").is_file():
        return [_read_run(path)]
    folders = {folder for folder in path.glob("*/") if monitor_files(folder)}
    folders |= {folder for folder in path.glob("*/*/") if folder.parent not in folders and monitor_files(folder)}
    require(folders, f"no monitor.csv in {path} or in its folders: give a run folder or a folder of runs")
    return [_read_run(folder) for folder in sorted(folders)]


def _read_run(path: Path) -> Run:
    file = _home(path) / "run.json"
    if not file.is_file():
        return Run(path)
    try:
        run = read_json(file)
        tasks = [task["env"] for task in run["sequence"]["tasks"]] if "sequence" in run else []
        settings = json.dumps([run["algo"], tasks or run["env"], run["config"], *map(run.get, _SETUP)], sort_keys=True)
        subject = run["method"] if tasks else (run["env"] or {}).get("id") or ""
        description, labels = (
            f"{run.get('custom_class') or run['algo']} {subject}".strip(),
            tuple(map(task_label, tasks)),
        )
        world_size, groups = run.get("world_size", 1), tuple(run.get("groups", ()))
        if not isinstance(world_size, int) or world_size < 1:
            raise ValueError(f"world_size is {world_size!r}")
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{file} does not describe a run ({cause}): restore it or move it away") from error
    return Run(path, settings, run.get("seed"), description, world_size, labels, groups)
