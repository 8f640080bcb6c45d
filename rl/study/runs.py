"""Reads what a comparison needs of each run: its settings, its final score and its curve."""

import contextlib
import functools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl.common.settings import checked
from rl.common.validation import require
from rl.errors import UsageError
from rl.eval.curves import numbers_in, read_metrics, task_label
from rl.eval.measures import BUILT_IN_METRICS, evaluation_column, evaluation_figures, training_column
from rl.files.tables import Table
from rl.files.text import read_json
from rl.run.algorithms import BUILT_IN
from rl.run.checkpoint.description import stored_config
from rl.run.checkpoint.format import CHECKPOINTS, numbered_checkpoints
from rl.run.run_folder import EVALUATION_FILE, RUN_FILE, read_run
from rl.run.sequence.results import RESULTS_FILE
from rl.study.trials import STUDY_FILE

FOLDERS_DEEP = 4
MADE_IN_PYTHON = "an environment made in Python"
ONLY_FOR_SPEED = "compile", "workers"
SEQUENCE_METRICS = "final_performance", "average_performance", "forgetting", "forward_transfer"


class Run:
    """A run's folder. `metrics.csv` is read only if the final evaluation doesn't tell enough."""

    def __init__(self, path: Path) -> None:
        self.path, self.stored = path, read_run(path)
        self.seed, self.is_sequence = self.stored["seed"], "sequence" in self.stored
        try:
            self.settings, self.task = self._settings(), self._task()
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(f"{path / RUN_FILE} does not describe a run ({error!r}): restore it") from error

    @property
    def metric(self) -> tuple[str, bool]:
        """What the run was told to be judged by, and whether lower is better."""
        train = self.stored["train"]
        default = SEQUENCE_METRICS[0] if self.is_sequence else train.get("metric", "return")
        return default, train.get("minimize", False)

    @functools.cached_property
    def final(self) -> dict[str, float]:
        """The final evaluation as columns of metrics.csv, unless the run has gone on since."""
        if self.is_sequence:
            results = self._read(RESULTS_FILE)
            is_whole = len(results.get("tasks", ())) == len(self.stored["sequence"]["tasks"])
            return {name: results[name] for name in SEQUENCE_METRICS if is_whole and results.get(name) is not None}
        result = self._read(EVALUATION_FILE)
        saved = [int(path.name) for path in numbered_checkpoints(self.path / CHECKPOINTS)]
        figures = evaluation_figures(result) | {"steps": result.get("steps", -1)}
        where = f"in {self.path / EVALUATION_FILE}, the figure for"
        numbers = {
            name: checked(f"{where} {name}", value, float, parse=True)
            for name, value in figures.items()
            if value is not None
        }
        return numbers if numbers.get("steps", -1) >= max([self.stored["steps"] or 0, *saved]) else {}

    @functools.cached_property
    def last_row(self) -> dict[str, float]:
        row = {}
        if (table := self._table()) and table.rows:
            table.rows = table.rows[-1:]
            for name in table.columns:
                with contextlib.suppress(UsageError):  # a person may have added a column of notes
                    row[name] = table.numbers(name)[0]
        return {name: value for name, value in row.items() if math.isfinite(value)}

    @property
    def steps(self) -> int:
        return int(self.final.get("steps") or self.last_row.get("steps", 0))

    @property
    def has_finished(self) -> bool:
        return bool(self.final) or (not self.is_sequence and self.steps >= (self.stored["steps"] or 1))

    def evaluated(self, metric: str) -> float | None:
        column = metric if self.is_sequence or "/eval_" in metric else evaluation_column(metric)
        return self.final[column] if column in self.final else self.last_row.get(column)

    def logged(self, metric: str) -> float | None:
        """The mean of the last training episodes, or else the last value of any column of metrics.csv."""
        return self.last_row.get(training_column(metric), self.last_row.get(metric))

    def known_metrics(self) -> set[str]:
        columns = {*self.final, *self.last_row}
        keys = {name.removeprefix("eval_").removeprefix("info_") for name in columns if "info_" in name[:10]}
        keys |= {name for name in columns if name.endswith("/eval_reward")}  # a group's
        return keys | {name for name in BUILT_IN_METRICS if columns & {evaluation_column(name), training_column(name)}}

    def curves(self, metric: str) -> dict[str, NDArray[np.float64]]:
        """For each column that has the metric, three rows: its steps, seconds and values."""
        table, found = self._table(), {}
        for name in evaluation_column(metric), training_column(metric), metric:
            if table and {name, "seconds"} <= {*table.columns}:
                points = np.stack([numbers_in(table, column) for column in ("steps", "seconds", name)])
                found[name] = points[:, np.isfinite(points).all(0)]
        return {name: points for name, points in found.items() if points.size}

    def _table(self) -> Table | None:
        return read_metrics(self.path / "metrics.csv") if (self.path / "metrics.csv").exists() else None

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(read_json(self.path / name)) if (self.path / name).exists() else {}
        except UsageError:
            raise
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.path / name} is damaged ({error}): restore it, or delete it") from error

    def _task(self) -> tuple[str, dict[str, Any]]:
        """The environment's name, and the settings that may make it another task."""
        if self.is_sequence:
            return ", ".join(task_label(task["env"]) for task in self.stored["sequence"]["tasks"]), {}
        if not (env := self.stored["env"]):
            shape = self.stored.get("observation_space", {}).get("shape")
            return MADE_IN_PYTHON + f" (observations {shape})" * bool(shape), {}
        return env["id"], env["args"] | ({"time_limit": env["time_limit"]} if env.get("time_limit") else {})

    def _settings(self) -> dict[str, Any]:
        """All else that decides what is learned, apart from the seed."""
        run, train = self.stored, self.stored["train"]
        config = _whole_config(run["algo"], json.dumps(run["config"]), bool(run.get("demos")))
        algo = run.get("class_path") or run["custom_class"] or run["algo"]
        settings = {"algo": "+".join(filter(None, [algo, run.get("method")]))} | config
        settings |= {key: value for key, value in (run["env"] or {}).items() if key not in ("id", "args", "time_limit")}
        settings |= {"steps": None if train.get("target_reward") is not None else run["steps"]}
        settings |= {"target_reward": train.get("target_reward"), "background": train.get("background", False)}
        settings |= {"eval_deterministic": train.get("eval_deterministic", True), "ranks": run["world_size"]}
        settings |= {"num_envs": run.get("num_envs"), "networks": run["custom_networks"] or None}
        settings |= {"demos": (run.get("demos") or {}).get("location"), "init": (run.get("init") or {}).get("run")}
        return {name: value for name, value in settings.items() if name not in ONLY_FOR_SPEED}


@functools.lru_cache(maxsize=256)
def _whole_config(algo: str, stored: str, has_demos: bool) -> dict[str, Any]:
    """With the settings that are newer than the run, so that they don't tell it from a newer one."""
    config: dict[str, Any] = json.loads(stored)
    with contextlib.suppress(KeyError, UsageError):
        return stored_config({"config": config, "demos": has_demos}, BUILT_IN[algo], to_train=False).to_dict() | config  # type: ignore[no-any-return]
    return config


def runs_in(paths: Sequence[Path]) -> list[Run]:
    found: dict[Path, Path] = {}
    for path in paths:
        require(path.is_dir(), f"{path} is not a folder: give runs, or folders of runs")
        folders = list(_folders_of_runs(path, FOLDERS_DEEP))
        require(folders, f"no {RUN_FILE} in {path} or in its folders: give runs, or folders of runs")
        found |= {folder.resolve(): folder for folder in folders}
    return [Run(folder) for folder in found.values()]


def _folders_of_runs(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / RUN_FILE).is_file():
        yield folder
    elif depth:
        for inner in sorted(folder.glob("[!.]*/")):
            if not (inner.name == "trials" and (folder / STUDY_FILE).exists()):  # their luck chose the winner
                yield from _folders_of_runs(inner, depth - 1)
