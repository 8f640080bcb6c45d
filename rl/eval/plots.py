"""Learning curves from episode logs, with several seeds as one curve and its interval."""

import io
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rl._support import require, suggest
from rl._text import PathLike, read_text
from rl.envs.monitor import read_episodes
from rl.errors import UsageError
from rl.eval.statistics import bootstrap_interval, interquartile_mean

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Runs = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]]
_Series = tuple[NDArray[np.float64], NDArray[np.float64]]

_GRID_POINTS = 300
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_runs(
    runs: Runs,
    outfile: PathLike,
    *,
    x: str = "steps",
    metric: str | None = None,
    window: int | None = None,
    title: str | None = None,
) -> None:
    """Save the curves of `draw_runs` as an image, in the format that the suffix of `outfile` names."""
    from matplotlib.figure import Figure

    outfile = Path(outfile)
    figure = Figure(figsize=(7, 4.4), dpi=150, layout="constrained")
    formats = set(figure.canvas.get_supported_filetypes()) - {"pgf", "raw", "rgba"}
    suffix = outfile.suffix[1:].lower()
    require(suffix in formats, f"can't tell an image format from {outfile}: end it in .png, .svg or .pdf")
    draw_runs(figure.add_subplot(), runs, x=x, metric=metric, window=window, title=title)
    image = io.BytesIO()
    figure.savefig(image, format=suffix)
    draft = outfile.with_name(f".{outfile.name}.{os.getpid()}.tmp")
    try:
        outfile.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(image.getvalue())
        draft.replace(outfile)
    except OSError as error:
        raise UsageError(f"can't write {outfile}: {error.strerror}; choose another path") from error
    finally:
        if os.path.exists(draft):
            draft.unlink()


def draw_runs(
    axes: "Axes",
    runs: Runs,
    *,
    x: str = "steps",
    metric: str | None = None,
    window: int | None = None,
    title: str | None = None,
    legend: bool = True,
) -> None:
    """Draw the return, or the monitor column `metric`, over "steps" or "time".

    Each label of a mapping is one curve. Among plain paths, a folder of runs is one curve, and so are runs
    with the same algorithm, environment and config. Each run is averaged over its last `window` episodes.
    Several runs show as their interquartile mean with a 95% bootstrap interval for as long as all of them
    last, and as a thin line each from there on.
    """
    from matplotlib.ticker import EngFormatter

    require(x in ("steps", "time"), f"x can't be {x!r}: {suggest(str(x), ('steps', 'time'))}")
    require(window is None or window >= 1, f"window is a number of episodes, so 1 or more, not {window}")
    curves = [(label, [_series(run, x, metric) for run in group]) for label, group in _curves(runs)]
    require(curves, "there is nothing to plot: give at least one run folder")
    everything = [series for _, group in curves for series in group]
    window = window or int(np.clip(min(len(xs) for xs, _ in everything) // 20, 1, 100))
    unit, x_label = (1, "Steps") if x == "steps" else _time_unit(max(xs[-1] for xs, _ in everything))

    lines = []
    for index, (label, group) in enumerate(curves):
        smooth = [(xs / unit, _trailing_mean(ys, window)) for xs, ys in group]
        style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}
        lines.append(_draw_curve(axes, smooth, style))
        lines[-1].set_label(label)
    axes.set_xlabel(x_label)
    y_label = "Return" if metric in (None, "r") else "Episode length" if metric == "l" else str(metric)
    axes.set_ylabel(y_label + (f" (mean of {window} episodes)" if window > 1 else ""), **_AS_TEXT)
    if title:
        axes.set_title(title, **_AS_TEXT)
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if legend:
        for text in axes.legend(lines, [label for label, _ in curves], fontsize="small").get_texts():
            text.set(**_AS_TEXT)


def _draw_curve(axes: "Axes", group: list[_Series], style: dict[str, Any]) -> Any:
    if len(group) == 1:
        return axes.plot(*group[0], marker="o" if len(group[0][0]) == 1 else "", **style)[0]
    end = min(xs[-1] for xs, _ in group)
    start = min(end, max(xs[0] for xs, _ in group))
    grid = np.linspace(start, end, _GRID_POINTS)
    values = np.stack([np.interp(grid, xs, ys) for xs, ys in group])
    line = axes.plot(grid, interquartile_mean(values), marker="o" if start == end else "", **style)[0]
    axes.fill_between(grid, *bootstrap_interval(values), color=style["color"], alpha=0.2, linewidth=0)
    for xs, ys in group:
        if xs[-1] > 1.05 * end:  # or a seed that stopped early would hide the rest of the others
            axes.plot(xs[xs >= end], ys[xs >= end], linewidth=0.6, alpha=0.7, **style)
    return line


def _trailing_mean(values: NDArray[np.float64], window: int) -> NDArray[np.float64]:
    totals = np.concatenate([[0.0], np.cumsum(values)])
    stops = np.arange(1, len(totals))
    starts = np.maximum(stops - window, 0)
    return np.asarray((totals[stops] - totals[starts]) / (stops - starts))


def _time_unit(seconds: float) -> tuple[int, str]:
    unit, name = (3600, "hours") if seconds > 7200 else (60, "minutes") if seconds > 300 else (1, "seconds")
    return unit, f"Time ({name})"


@dataclass(frozen=True)
class _Run:
    path: Path
    settings: str | None
    """Equal for runs that differ only by seed. None without a run.json."""
    description: str
    world_size: int


def _series(run: _Run, x: str, metric: str | None) -> _Series:
    episodes = read_episodes(run.path)
    require(episodes, f"{run.path} has no finished episode yet: train for longer or leave it out")
    columns = {**episodes.extras, "r": episodes.rewards, "l": episodes.lengths}
    name = "r" if metric is None else metric
    require(name in columns, f"{run.path} has no column {name!r}: {suggest(name, columns)}")
    require(columns[name].dtype != object, f"{name!r} in {run.path} holds text: choose a column of numbers")
    ys = columns[name].astype(np.float64)
    xs = episodes.times if x == "time" else np.cumsum(episodes.lengths, dtype=np.float64) * run.world_size
    known = np.isfinite(ys)
    require(known.any(), f"{name!r} is blank in every episode of {run.path}: choose another column")
    return xs[known], ys[known]


def _curves(runs: Runs) -> list[tuple[str, list[_Run]]]:
    if isinstance(runs, Mapping):
        labelled = [(str(key), [r for p in _paths(runs[key]) for r in _find_runs(p)]) for key in runs]
        for label, group in labelled:
            require(group, f"the curve {label!r} has no runs: give it at least one path")
        return labelled
    groups: dict[tuple[Path | None, object], list[_Run]] = {}
    for path in _paths(runs):
        for run in _find_runs(path):
            # Even in one folder, runs with different settings are not seeds of one experiment.
            key = (None, run.settings or path) if run.path == path else (path, run.settings)
            groups.setdefault(key, []).append(run)
    curves_in = Counter(folder for folder, _ in groups)
    names = []
    for (folder, _), group in groups.items():
        paths = [folder] if folder and curves_in[folder] == 1 else [run.path for run in group]
        name = _name(paths[0]) if len(paths) == 1 else group[0].description or _name(paths[0].parent)
        names.append((name, str(paths[0]) + (", ..." if len(paths) > 1 else "")))
    uses = Counter(name for name, _ in names)
    return [
        ((name if uses[name] == 1 else longer) + (f" ({len(group)} runs)" if len(group) > 1 else ""), group)
        for (name, longer), group in zip(names, groups.values(), strict=True)
    ]


def _name(path: Path) -> str:
    path = Path(os.path.abspath(path))
    return path.parent.name if path.name == "monitor.csv" else path.name


def _paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return list({Path(path).resolve(): Path(path) for path in listed}.values())


def _find_runs(path: Path) -> list[_Run]:
    require(path.exists(), f"{path} does not exist: give a run folder or a monitor file")
    if not path.is_dir() or any(path.glob("*monitor.csv")):
        return [_read_run(path)]
    folders = sorted({file.parent for file in path.glob("*/*monitor.csv")})
    require(folders, f"no monitor.csv in {path} or in its folders: give a run folder or a folder of runs")
    return [_read_run(folder) for folder in folders]


def _read_run(path: Path) -> _Run:
    file = (path.parent if path.name == "monitor.csv" else path) / "run.json"
    if not file.is_file():
        return _Run(path, None, "", 1)
    text = read_text(file)
    try:
        run = json.loads(text)
        settings = json.dumps([run["algo"], run["env"], run["config"]], sort_keys=True)
        description = f"{run['algo']} {(run['env'] or {}).get('id') or ''}".strip()
        world_size = run.get("world_size", 1)
        if not isinstance(world_size, int) or world_size < 1:
            raise ValueError(f"world_size is {world_size!r}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{file} does not describe a run ({cause}): restore it or move it away") from error
    return _Run(path, settings, description, world_size)
