"""Learning curves from episode logs, with several seeds as one curve and its interval."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from rl.common.settings import Count, checked
from rl.common.validation import require, suggest
from rl.eval.curves import Run, Runs, curves_with, find_curves, read_series
from rl.eval.sequences import SequenceLog
from rl.eval.statistics import bootstrap_interval, interquartile_mean
from rl.files.atomic import atomic_file
from rl.files.text import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Series = tuple[NDArray[np.float64], NDArray[np.float64]]

TASK_MEASURES = {"success": "Success", "score": "Score", "reward": "Return"}
_GRID_POINTS = 300
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_runs(
    runs: Runs,
    outfile: PathLike,
    *,
    x: Literal["steps", "time"] = "steps",
    metric: str | None = None,
    window: int | None = None,
    title: str | None = None,
) -> None:
    """Save learning curves as an image, in the format that the suffix of `outfile` names.

    `runs` are run folders, folders of them, or monitor files. Runs in one folder that differ only by seed are one
    curve; to choose the curves yourself, pass a mapping from labels to paths. Several runs show as their
    interquartile mean with a 95% bootstrap interval for as long as all of them last, then as a thin line each.

    `metric` is a column of `monitor.csv` or of `metrics.csv`, and by default the return. Each run is averaged over
    its latest `window` points: by default a twentieth of the shortest run's, and at most 100.

    Each group of a game has a curve of its own.

    Sequences of tasks get a panel for each task, with its evaluations over the whole run: of its success or else its
    return, or of the `metric` "success", "score" or "reward".
    """
    from matplotlib.figure import Figure

    outfile = Path(outfile)
    figure = Figure(figsize=(7, 4.4), dpi=150, layout="constrained")
    formats = set(figure.canvas.get_supported_filetypes()) - {"pgf", "raw", "rgba"}
    suffix = outfile.suffix[1:].lower()
    require(suffix in formats, f"can't tell an image format from {outfile}: end it in .png, .svg or .pdf")
    curves = find_curves(runs)
    if curves and all(run.tasks for _, group in curves for run in group) and metric in (None, *TASK_MEASURES):
        _draw_sequences(figure, curves, x, metric, checked("window", window, Count | None) or 1, title)
    else:
        draw_runs(figure.add_subplot(), runs, x=x, metric=metric, window=window, title=title)
    with atomic_file(outfile) as partial:
        figure.savefig(partial, format=suffix)


def draw_runs(
    axes: "Axes",
    runs: Runs,
    *,
    x: str = "steps",
    metric: str | None = None,
    window: int | None = None,
    title: str | None = None,
) -> None:
    """Draw the curves of `plot_runs` on these axes."""
    _check_x(x)
    window, metric = checked("window", window, Count | None), metric or "r"
    found = curves_with(find_curves(runs), metric)
    curves = [(label, [read_series(run, x, metric) for run in group]) for label, group in found]
    require(curves, "there is nothing to plot: give at least one run folder")
    everything = [series for _, group in curves for series in group]
    window = window or int(np.clip(min(len(series.xs) for series in everything) // 20, 1, 100))
    unit, x_label = (1, "Steps") if x == "steps" else _time_unit(max(series.xs[-1] for series in everything))

    lines = []
    for index, (_, group) in enumerate(curves):
        smooth = [(xs / unit, _trailing_mean(ys, window)) for xs, ys, _ in group]
        lines.append(_draw_curve(axes, smooth, _style(index)))
    axes.set_xlabel(x_label)
    y_label = {"r": "Return", "l": "Episode length", "is_success": "Success rate"}.get(metric, metric)
    axes.set_ylabel(y_label + (f" (mean of {window} {everything[0].points})" if window > 1 else ""), **_AS_TEXT)
    if title:
        axes.set_title(title, **_AS_TEXT)
    _tidy(axes, x)
    for text in axes.legend(lines, [label for label, _ in curves], fontsize="small").get_texts():
        text.set(**_AS_TEXT)


def _draw_sequences(
    figure: "Figure", curves: list[tuple[str, list[Run]]], x: str, metric: str | None, window: int, title: str | None
) -> None:
    """A task's own training is shaded, as it was in the first run that got that far."""
    _check_x(x)
    runs, column = [run for _, group in curves for run in group], "steps" if x == "steps" else "seconds"
    tasks = max((run.tasks for run in runs), key=len)
    for run in runs:
        require(run.tasks == tasks[: len(run.tasks)], f"{run.path} has other tasks than the rest: plot it by itself")
    logs = {run: SequenceLog(run.path if run.path.is_dir() else run.path.parent) for run in runs}
    measures = {log.measure(int(log.tasks.max(initial=0)) + 1) for log in logs.values() if log.has_evaluations}
    measure = metric or ("success" if measures == {"success"} else "reward")
    end = max(log.span(len(tasks), column)[1] for log in logs.values())
    unit, x_label = (1, "Steps") if x == "steps" else _time_unit(end)

    figure.set_size_inches(7, 1.2 + 1.15 * len(tasks))
    panels, lines = figure.subplots(len(tasks), sharex=True, squeeze=False)[:, 0], {}
    for task, axes in enumerate(panels):
        for index, (_, group) in enumerate(curves):
            points = [(logs[run].column(column), logs[run].curve(task, measure)) for run in group]
            known = [(xs[np.isfinite(ys)] / unit, ys[np.isfinite(ys)]) for xs, ys in points if np.isfinite(ys).any()]
            if known:
                lines[index] = _draw_curve(axes, [(xs, _trailing_mean(ys, window)) for xs, ys in known], _style(index))
        spans = [log.span(task, column) for log in logs.values()]
        for start, stop in [span for span in spans if span[0] < span[1]][:1]:
            axes.axvspan(start / unit, stop / unit, color="0.92", zorder=0)
        axes.set_title(f"{task}: {tasks[task]}", loc="left", fontsize="small", pad=3, **_AS_TEXT)
        if measure == "success":
            axes.set_ylim(min(-0.05, axes.dataLim.ymin), max(1.05, axes.dataLim.ymax))
    for index, (label, _) in enumerate(curves):
        cure = "choose another metric, such as r for the training episodes' returns"
        require(index in lines, f"{label} has no evaluation of its tasks' {measure}: {cure}")
    for axes in panels:
        _tidy(axes, x)
    panels[-1].set_xlabel(x_label)
    figure.supylabel(TASK_MEASURES[measure] + f" (mean of {window} evaluations)" * (window > 1), fontsize="medium")
    if title:
        figure.suptitle(title, **_AS_TEXT)
    handles, labels = [lines[index] for index in range(len(curves))], [label for label, _ in curves]
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    for text in legend.get_texts():
        text.set(**_AS_TEXT)


def _check_x(x: str) -> None:
    require(x in ("steps", "time"), f"x can't be {x!r}: {suggest(str(x), ('steps', 'time'))}")


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def _tidy(axes: "Axes", x: str) -> None:
    from matplotlib.ticker import EngFormatter

    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_curve(axes: "Axes", group: list[_Series], style: dict[str, Any]) -> Any:
    if len(group) == 1:
        return axes.plot(*group[0], marker="o" if len(group[0][0]) == 1 else "", **style)[0]
    end = min(xs[-1] for xs, _ in group)
    start = min(end, max(xs[0] for xs, _ in group))
    grid = np.linspace(start, end, _GRID_POINTS)
    values = np.stack([np.interp(grid, xs, ys) for xs, ys in group])
    line = axes.plot(grid, interquartile_mean(values), marker="o" if start == end else "", **style)[0]
    width = 6 if start == end else 0  # a single point has no area to fill
    axes.fill_between(grid, *bootstrap_interval(values), color=style["color"], alpha=0.2, linewidth=width)
    for xs, ys in group:
        if xs[-1] > 1.05 * end:  # or a seed that stopped early would hide the rest of the others
            rest = np.append(end, xs[xs > end]) if xs[0] < end else xs
            axes.plot(rest, np.interp(rest, xs, ys), linewidth=0.6, alpha=0.7, **style)
    return line


def _trailing_mean(values: NDArray[np.float64], window: int) -> NDArray[np.float64]:
    totals = np.concatenate([[0.0], np.cumsum(values)])
    stops = np.arange(1, len(totals))
    starts = np.maximum(stops - window, 0)
    return np.asarray((totals[stops] - totals[starts]) / (stops - starts))


def _time_unit(seconds: float) -> tuple[int, str]:
    unit, name = (3600, "hours") if seconds > 7200 else (60, "minutes") if seconds > 300 else (1, "seconds")
    return unit, f"Time ({name})"
