"""A report's pictures: learning curves, performance profiles, every seed, and a clip."""

import contextlib
import io
import itertools
import tempfile
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl.common.validation import require
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.eval.evaluate import play, playing
from rl.eval.measures import evaluation_column, training_column
from rl.eval.record import CANT_RENDER, VideoWriter
from rl.eval.statistics import Tasks, bootstrap_interval, interquartile_mean, performance_profile
from rl.run.checkpoint.agents import load_policy
from rl.run.checkpoint.description import stored_env
from rl.study.ranking import Ranking
from rl.study.runs import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINTS, FEWEST_EVALUATIONS, MOST_FRAMES, LONGEST_LABEL = 100, 5, 300, 44


def curves(groups: Mapping[str, Sequence[Run]], colours: Mapping[str, str], metric: str) -> bytes | None:
    """By steps and by time: of the evaluations, if there are enough, and otherwise of the training episodes."""
    from matplotlib.ticker import EngFormatter

    found = {run: run.curves(metric) for runs in groups.values() for run in runs}
    sources = {evaluation_column(metric): "in evaluation", training_column(metric): "in training", metric: ""}
    lengths = {name: min(own[name].shape[1] if name in own else 0 for own in found.values()) for name in sources}
    column = max(sources, key=lambda name: min(lengths[name], FEWEST_EVALUATIONS))
    if not lengths[column]:
        return None
    figure = _figure(3.2)
    panels, lines = figure.subplots(1, 2, sharey=True), []
    for name, runs in groups.items():
        points = [found[run][column] for run in runs]
        end = min(own[0, -1] for own in points)
        steps = np.linspace(min(max(own[0, 0] for own in points), end), end, POINTS)
        seconds, values = (np.stack([np.interp(steps, own[0], own[row]) for own in points]) for row in (1, 2))
        band = bootstrap_interval(values, resamples=500)
        for axes, xs in zip(panels, (steps, np.median(seconds, axis=0)), strict=True):
            lines += axes.plot(xs, interquartile_mean(values), color=colours[name], marker="o" * int(steps[0] == end))
            axes.fill_between(xs, *band, color=colours[name], alpha=0.15, lw=0)
    for axes, label in zip(panels, ("Steps", "Seconds (the median of the runs)"), strict=True):
        axes.set(xlabel=label, xlim=(0, None))
    for text in panels[1].legend(lines[::2], map(_label, groups), fontsize="small").get_texts():
        text.set_parse_math(False)
    figure.axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.axes[0].set_ylabel(f"{_label(metric)} {sources[column]}", parse_math=False)
    return _as_svg(figure)


def scores(
    groups: Mapping[str, Tasks], ranking: Ranking, colours: Mapping[str, str], metric: str, minimize: bool
) -> bytes:
    """Every run's score beside its group's interval, and the performance profiles."""
    figure = _figure(max(2.6, 0.8 + 0.4 * len(groups)))
    dots, profiles = figure.subplots(1, 2)
    pooled = np.concatenate([own for tasks in groups.values() for own in tasks])
    margin = 0.03 * (np.ptp(pooled) or 1)
    levels = np.unique([*pooled, pooled.min() - margin, pooled.max() + margin])
    for row, standing in enumerate(ranking.groups[: len(groups)]):
        tasks, colour = groups[standing.name], colours[standing.name]
        own = np.concatenate(tasks)
        dots.plot(
            standing.interval or (),
            [row, row] if standing.interval else (),
            color=colour,
            alpha=0.25,
            lw=16,
            solid_capstyle="butt",
        )
        dots.plot(own, row + np.resize([0, 0.08, -0.08], len(own)), "o", color=colour, markersize=4)
        dots.plot(standing.iqm, row, "|", color="black", markersize=16)
        above = performance_profile(tasks, levels)
        profiles.step(levels, 1 - above if minimize else above, where="post", color=colour)
    dots.set_yticks(range(len(groups)), [_label(name) for name in groups], parse_math=False, fontsize="small")
    dots.set_ylim(len(groups) - 0.5, -0.5)
    profiles.set_ylabel("Share of runs that do better")
    for axes in dots, profiles:
        axes.set_xlabel(_label(metric), parse_math=False)
    return _as_svg(figure)


def clip(run: Run, env: EnvLike, env_args: Mapping[str, Any], algo: Any) -> bytes:
    """The start of an episode, as MP4. `env` and `algo` are needed where the run names code."""
    source, policy = stored_env(run.stored, env, env_args), load_policy(run.path, algo=algo)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ensure_vec_env(source)) as made:
        require(made.render_mode, CANT_RENDER)
        path, frames = Path(folder, "clip.mp4"), itertools.count(1)
        with contextlib.closing(VideoWriter(path, made.metadata.get("render_fps") or 30)) as video:

            def add_frame() -> None:
                video.write(made.first_image())
                if next(frames) == MOST_FRAMES:
                    raise StopIteration

            deterministic = run.settings["eval_deterministic"]
            with playing(made, policy, "cpu", 0, deterministic) as collector, contextlib.suppress(StopIteration):
                play(collector, 1, 1, on_frame=add_frame)
            video.finish()
        return path.read_bytes()


def _figure(height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(10, height), layout="constrained")


def _label(text: str) -> str:
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    return textwrap.fill(printable, LONGEST_LABEL, max_lines=2, placeholder="...")


def _as_svg(figure: "Figure") -> bytes:
    import matplotlib

    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    # The browser draws the text, and has letters that matplotlib's font lacks.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return file.getvalue()
