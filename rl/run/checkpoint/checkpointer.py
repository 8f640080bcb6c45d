"""Keeps a run's latest checkpoints, and its best one."""

import contextlib
import itertools
import math
import shutil
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl.agent.agent import AnyAgent
from rl.common.settings import Count, Positive, checked
from rl.errors import CheckpointError
from rl.files.atomic import retry_while_held
from rl.files.text import PathLike
from rl.nn.ranks import ALONE
from rl.run.checkpoint.agents import save_as
from rl.run.checkpoint.description import describe
from rl.run.checkpoint.format import CHECKPOINTS, MANIFEST, delete_checkpoint, open_checkpoint
from rl.run.run_folder import join_run, keep_description_current, require_in_place

DIGITS = 10


class Checkpointer:
    """Keeps an agent's latest few checkpoints in the folder `out`, where `load(out)` finds them.

    One is due every `period` steps, after `seconds` without one, and after `set_env`. A folder that holds another
    agent's run is refused.
    """

    def __init__(
        self,
        agent: AnyAgent,
        out: PathLike,
        *,
        period: int | None = None,
        seconds: float | None = 300.0,
        keep: int = 3,
        save_buffer: bool = True,
    ) -> None:
        self._agent, self._folder, self._buffer = agent, Path(out).absolute(), save_buffer
        self._period: int | None = checked("period", period, Count | None)
        self._seconds: float | None = checked("seconds", seconds, Positive | None)
        self._keep: int = checked("keep", keep, Count)
        if agent.peers.rank == 0:
            join_run(Path(out), agent)
        self.saved_steps, self._saved_time, self._set_env_count = agent.steps, time.monotonic(), agent.set_env_count
        self._seconds_to_save = 0.0
        self._interim: Path | None = None

    @property
    def is_due(self) -> bool:
        """Whether it is time to `save`."""
        agent = self._agent
        by_steps = self._period is not None and agent.steps // self._period > self.saved_steps // self._period
        return agent.peers.any(by_steps or self._is_due_by_time or agent.set_env_count != self._set_env_count)

    def save(self) -> None:
        """Write a checkpoint, and delete the oldest beyond `keep`."""
        agent = self._agent
        with agent.data.collector.stopwatch.measure("logging"):
            self._write()
            if agent.peers.rank == 0:
                self._prune()
        self.saved_steps, self._saved_time, self._set_env_count = agent.steps, time.monotonic(), agent.set_env_count

    def save_if_best(self, score: float, group: str = "") -> None:
        """Keep the agent as `out/best`, without its replay buffer, unless a higher score is there.

        The best of an earlier environment doesn't compete: it moves to `out/best-env1`, `out/best-env2` and so on.
        A `group`'s score is kept apart, in `out/best/GROUP`.
        """
        every_best, score = self._folder / "best", checked("score", score, float)
        best = every_best / group
        with self._agent.data.collector.stopwatch.measure("logging"):
            require_in_place(self._folder, self._agent)
            try:
                with contextlib.suppress(CheckpointError):
                    holder = open_checkpoint(best, only="policy").manifest
                    if not _is_same_env(holder, describe(self._agent)):
                        names = (every_best.with_name(f"best-env{number}") for number in itertools.count(1))
                        free = next(name for name in names if not name.exists())
                        retry_while_held(lambda: every_best.rename(free))
                    elif holder.get("score", -math.inf) > score:
                        return
                save_as(self._agent, best, False, ALONE, score=score)
            except PermissionError as error:
                warnings.warn(f"{best} is not updated ({error.strerror}): close what has it open", stacklevel=2)

    @property
    def _is_due_by_time(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._saved_time >= self._seconds

    def _save_interim(self) -> None:
        """An extra checkpoint, which pushes out no other, and which the next one replaces."""
        was_there = self._path().exists() and self._path() != self._interim
        with self._agent.data.collector.stopwatch.measure("logging"):
            self._write()
        self._interim = None if was_there else self._path()

    def _path(self) -> Path:
        return self._folder / CHECKPOINTS / f"{self._agent.steps:0{DIGITS}d}"

    def _write(self) -> None:
        agent, path, started = self._agent, self._path(), time.monotonic()
        if agent.peers.rank == 0:
            keep_description_current(self._folder, agent)
            for leftover in path.parent.glob(f".{'[0-9]' * DIGITS}*.partial"):
                shutil.rmtree(leftover, ignore_errors=True)
        try:
            save_as(agent, path, self._buffer, agent.peers)
        except PermissionError:
            if agent.peers.size > 1 or not (path / MANIFEST).exists():
                raise
            warnings.warn(f"{path} is not written again: close what has it open", stacklevel=3)
        if agent.peers.rank == 0 and self._interim not in (None, path):
            delete_checkpoint(self._interim or path)
        self._interim, self._seconds_to_save = None, time.monotonic() - started

    def _prune(self) -> None:
        found = (self._folder / CHECKPOINTS).glob("[0-9]" * DIGITS + "*")  # half-deleted and emptied ones too
        ours = {int(path.name): path for path in found if path.name.isdecimal() and not path.is_symlink()}
        earlier = [ours[steps] for steps in sorted(ours) if steps <= self._agent.steps]
        kept = [path for path in earlier if (path / MANIFEST).exists()][-self._keep :]
        for path in earlier:
            if path not in kept:
                delete_checkpoint(path)


def _is_same_env(stored: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """An environment that was made in Python has no description, so only `set_env` tells of a change."""
    recipes = stored["env"], current["env"]
    return stored.get("set_env_count", 0) == current["set_env_count"] and (None in recipes or recipes[0] == recipes[1])
