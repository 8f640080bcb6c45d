"""A comparison as one web page that needs no other file."""

import base64
import html
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rl.envs.ensure import EnvLike
from rl.eval.statistics import as_text
from rl.files.atomic import atomic_file
from rl.files.text import PathLike
from rl.run.checkpoint.description import ClassNeeded, EnvNeeded
from rl.run.flags import setting_text
from rl.study import figures
from rl.study.comparison import Comparison
from rl.study.groups import differing
from rl.study.ranking import Ranking, scaled
from rl.study.repeating import command_of

COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#555555"
HEAD = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 62em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
table { border-collapse: collapse; margin: 1em 0; display: block; overflow-x: auto }
th, td { text-align: left; padding: .2em 1.5em .2em 0; border-bottom: 1px solid #eee; vertical-align: top }
img, video { max-width: 100% }
pre { background: #f5f5f5; padding: 1em; white-space: pre-wrap }
.verdict { font-size: 1.15em; background: #eef5fb; border-left: 4px solid #0072b2; padding: .8em 1em;
           white-space: pre-line }
.small { color: #666; font-size: .9em }
</style>"""
METHOD = (
    "A run's score is the mean of its final evaluation. IQM is the mean of the middle half of the scores. Intervals "
    "are from a bootstrap that resamples the runs within each environment. A group is called better if a Mann-Whitney "
    "test, corrected for the number of pairs, is significant at 5%."
)


def write_report(
    comparison: Comparison,
    outfile: PathLike,
    *,
    env: EnvLike = None,
    env_args: Mapping[str, Any] | None = None,
    algo: Any = None,
) -> None:
    """Write the page. Its clip runs no code that a run names, so give your own `env` and `algo` as to `rl.load`."""
    with atomic_file(outfile) as partial:
        title = f"Comparison of {len(comparison.scores)} runs: {comparison.measure}"
        parts = [HEAD, _tag("title", title), _tag("h1", title), _tag("p", comparison.verdict, "verdict")]
        parts += [_tag("p", note) for note in comparison.notes] + [_tag("p", METHOD, "small")]
        for ranking in comparison.rankings:
            parts += _ranking(comparison, ranking)
        parts += [*_settings(comparison), *_clip(comparison, env, env_args or {}, algo)]
        parts += [*_seeds(comparison), *_commands(comparison)]
        partial.write_text("\n".join(parts) + "\n</html>\n", encoding="utf-8", errors="replace")


def _ranking(comparison: Comparison, ranking: Ranking) -> Iterator[str]:
    envs, metric, minimize = ranking.environments, comparison.metric, comparison.minimize
    names = [standing.name for standing in ranking.groups]
    shown = names[: len(COLOURS)]
    # A group keeps its colour from one section to the next, if there are enough.
    colours = dict(zip(comparison.groups if len(comparison.groups) <= len(COLOURS) else shown, COLOURS, strict=False))
    scores: Mapping[str, Any] = {
        name: [np.array([comparison.scores[run] for run in comparison.groups[name][env]]) for env in envs]
        for name in names
    }
    if len(envs) > 1:
        scores, metric, minimize = scaled(scores, minimize), f"scaled {metric}", False
    yield _tag("h2", ranking.title)
    if ranking.verdict != comparison.verdict:
        yield _tag("p", ranking.verdict)
    yield from (_table(rows, colours) for rows in ranking.tables())
    picture = figures.scores({name: scores[name] for name in shown}, ranking, colours, metric, minimize)
    text = "Left: each run's score, with the IQM and its interval. Right: the performance profiles."
    yield _picture(picture, text + f" Only the first {len(shown)} groups are drawn." * (shown != names))
    runs = {name: comparison.groups[name][envs[0]] for name in shown}
    if len(envs) == 1 and (curves := figures.curves(runs, colours, metric)):
        yield _picture(curves, "Learning curves, by steps and by time: the IQM of the runs, with its 95% interval.")


def _settings(comparison: Comparison) -> Iterator[str]:
    tables = []
    for ranking in comparison.rankings:
        env, *others = ranking.environments
        runs = {standing.name: comparison.groups[standing.name][env] for standing in ranking.groups}
        settings = {name: [run.settings | run.task[1] for run in own] for name, own in runs.items()}
        if not others and (keys := differing([each for own in settings.values() for each in own])):
            rows = [[env, *keys]]
            for name, own in settings.items():
                values = [dict.fromkeys(setting_text(each.get(key, "")) for each in own) for key in keys]
                rows.append([name, *map(" | ".join, values)])
            tables.append(_table(list(zip(*rows, strict=True)) if len(keys) > len(runs) else rows))
    yield from [_tag("h2", "The settings that differ"), *tables] * bool(tables)


def _clip(comparison: Comparison, env: EnvLike, env_args: Mapping[str, Any], algo: Any) -> Iterator[str]:
    name, envs = comparison.rankings[0].groups[0].name, comparison.rankings[0].environments
    group = comparison.groups[name]
    runs = next((own for own in group.values() if own[0].task[0] == env), group[envs[0]])
    run = sorted(runs, key=comparison.scores.__getitem__)[(len(runs) - comparison.minimize) // 2]
    yield _tag("h2", "A typical run")
    try:
        video = figures.clip(run, env, env_args, algo)
    except (EnvNeeded, ClassNeeded) as error:
        flags = "--env and any --env-arg" if isinstance(error, EnvNeeded) else "--algo"
        yield _tag("p", f"There is no clip, because that would run code that the run names: give {flags}.")
    except Exception as error:  # rendering fails in many ways, and the rest of the page still stands
        yield _tag("p", f"There is no clip: {error}")
    else:
        yield f'<video controls loop muted src="{_embedded("video/mp4", video)}"></video>'
        yield _tag("p", f"The median run of {name} on {run.task[0]}, seed {run.seed}.", "small")


def _seeds(comparison: Comparison) -> Iterator[str]:
    rows = [
        [run["group"], run["environment"], str(run["seed"]), f"{run['steps']:,}", as_text(run["score"]), run["path"]]
        for run in comparison.to_dict()["runs"]
    ]
    yield _tag("h2", "Every seed")
    yield _table([["group", "environment", "seed", "steps", comparison.metric, "folder"], *rows])


def _commands(comparison: Comparison) -> Iterator[str]:
    lines, folders = list[str](), list[str]()
    for name, group in comparison.groups.items():
        for env, runs in group.items():
            alike: dict[str, list[Any]] = {}
            for run in runs:  # a group that the user has named may have mixed settings
                alike.setdefault(repr((run.settings, run.task)), []).append(run)
            for own in alike.values():
                if command := command_of(own, out := f"again/{len(folders) + 1}"):
                    folders.append(f"{name}={out}")
                lines.append(command or "# " + " ".join(f"{name} on {env} is not one rl train command".split()))
    direction = "--minimize" if comparison.minimize else "--no-minimize"
    lines += [shlex.join(["rl", "compare", *folders, f"--metric={comparison.metric}", direction])] * bool(folders)
    versions = {
        f"{name} {number}" for run in comparison.scores for name, number in run.stored.get("versions", {}).items()
    }
    yield from [
        _tag("h2", "To repeat it"),
        _tag("pre", "\n".join(lines)),
        _tag("p", ", ".join(sorted(versions)), "small"),
    ]


def _tag(name: str, text: str, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return f"<{name}{attribute}>{html.escape(text)}</{name}>"


def _table(rows: Sequence[Iterable[str]], colours: Mapping[str, str] | None = None) -> str:
    def cell(text: str) -> str:
        dot = f'<span style="color: {colours[text]}">&#9679;</span> ' if colours and text in colours else ""
        return f"<td>{dot}{html.escape(text)}</td>"

    lines = ["".join(_tag("th", text) for text in rows[0]), *("".join(map(cell, row)) for row in rows[1:])]
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def _picture(svg: bytes, text: str) -> str:
    return f'<img alt="{html.escape(text)}" src="{_embedded("image/svg+xml", svg)}">\n' + _tag("p", text, "small")


def _embedded(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
