"""Where the training loop stands, kept in a run's bookmark so that a resume logs and evaluates at the same steps."""

import contextlib
import copy
from pathlib import Path

import torch

from rl.agent.agent import AnyAgent
from rl.files.csv_log import CsvLog
from rl.files.tables import Table
from rl.run.checkpoint.format import CHECKPOINTS, numbered_checkpoints
from rl.run.run_folder import Bookmark, flushed_bookmarks, moment_of, own_bookmark

BEFORE_CLOSING = "before_closing_row"


class LoopPosition:
    """Takes over from `bookmark`, before the logs are opened. `steps` is the run's total from now on.

    The closing row is the one that is written only because training stops. A run that goes on takes it back.
    """

    def __init__(self, agent: AnyAgent, bookmark: Bookmark, steps: int, evaluates: bool) -> None:
        self._agent, self._bookmark, self._evaluates = agent, bookmark, evaluates
        has_finished = bookmark.pop("has_finished", False)
        is_current = bookmark.get("loop", {}).get("at") == moment_of(agent)
        self.reopens_finished_run = is_current and has_finished and steps > agent.steps and BEFORE_CLOSING in bookmark
        if not is_current:
            bookmark.pop(BEFORE_CLOSING, None)
        elif steps > agent.steps or not has_finished:
            bookmark.update(bookmark.pop(BEFORE_CLOSING, {}))
        state = bookmark["loop"] if is_current else {"evaluated_steps": agent.steps, "is_paused": False}
        self.is_resumed = agent.peers.any(is_current)
        self.evaluated_steps = int(agent.peers.from_first(torch.tensor(state["evaluated_steps"])))
        self.is_paused = bool(state["is_paused"])
        """Whether a collection is half done."""

    def write_down(self) -> None:
        evaluated = self.evaluated_steps if self._evaluates else self._agent.steps
        position = {"at": moment_of(self._agent), "evaluated_steps": evaluated, "is_paused": self.is_paused}
        self._bookmark["loop"] = position

    def mark_closing_row(self) -> None:
        """Call this before that row is written."""
        if BEFORE_CLOSING not in self._bookmark:
            self.write_down()
            flushed_bookmarks(self._agent)
            self._bookmark[BEFORE_CLOSING] = copy.deepcopy(self._bookmark)

    def mark_end(self, has_finished: bool) -> None:
        self._bookmark["has_finished"] = has_finished

    def keep_closing_row(self) -> None:
        """After the last save, so that a program that trains one agent in stages keeps each stage's row."""
        self._bookmark.pop(BEFORE_CLOSING, None)


def keep_last_evaluation(out: Path) -> None:
    """Before the closing row of a finished run is taken back, copy it to finished.csv."""
    last_steps = [int(path.name) for path in numbered_checkpoints(out / CHECKPOINTS)[-1:]]

    def last_evaluations(name: str) -> tuple[list[dict[str, str]], int]:
        """And how many rows the file has."""
        if not (out / name).exists() or not (table := Table(out / name, expect="steps")).rows:
            return [], 0
        rows = [dict(zip(table.columns, cells, strict=True)) for _, cells in table.rows]
        pairs = zip(rows, table.numbers("steps"), strict=True)
        scores = [name for name in table.columns if name.rpartition("/")[2] == "eval_reward"]
        return [row for row, steps in pairs if steps in last_steps and any(map(row.get, scores))], len(rows)

    (found, _), (kept, count) = last_evaluations("metrics.csv"), last_evaluations("finished.csv")
    if found and not kept:
        with contextlib.closing(CsvLog(out / "finished.csv", columns=["steps"], keep=count)) as log:
            log.append(found[-1])


def has_work_left(out: Path, agent: AnyAgent, steps: int) -> bool:
    """Also past `steps`, if the run was stopped in its last collection or evaluation."""
    bookmark = own_bookmark(out, agent)
    return agent.steps < steps or ("loop" in bookmark and not bookmark.get("has_finished"))
