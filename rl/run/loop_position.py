"""Where the training loop stands, kept in a run's bookmark so that a resume logs and evaluates at the same steps."""

import contextlib
import copy
from pathlib import Path

import torch

from rl.algos.agent import AnyAgent
from rl.files.tables import CsvLog, Table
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

    def rows_of(name: str) -> list[dict[str, str]]:
        if not (out / name).exists():
            return []
        table = Table(out / name, expect="steps")
        return [dict(zip(table.columns, cells, strict=True)) for _, cells in table.rows]

    last, kept = rows_of("metrics.csv")[-1:], {row.get("steps") for row in rows_of("finished.csv")}
    for row in last:
        if row.get("eval_reward") and row["steps"] not in kept:
            with contextlib.closing(CsvLog(out / "finished.csv")) as log:
                log.append(row)


def has_work_left(out: Path, agent: AnyAgent, steps: int) -> bool:
    """Also past `steps`, if the run was stopped in its last collection or evaluation."""
    bookmark = own_bookmark(out, agent)
    return agent.steps < steps or ("loop" in bookmark and not bookmark.get("has_finished"))
