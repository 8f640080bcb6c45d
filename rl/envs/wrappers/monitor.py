"""Writes episode logs in Stable-Baselines3's `monitor.csv` format."""

import json
import re
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from rl.common.validation import require
from rl.envs.episode_files import COLUMNS, ONE_CLOCK, find_columns, has_restarts, header_of
from rl.envs.episode_files import Episodes as Episodes
from rl.envs.episode_files import read_episodes as read_episodes
from rl.files.csv_log import CsvLog, Mark, begins_as_marked
from rl.files.tables import Table
from rl.files.text import PathLike

_OPEN_MONITORS: "weakref.WeakValueDictionary[Path, Monitor]" = weakref.WeakValueDictionary()


class EpisodeLog:
    """One row for each episode: its return `r`, its length `l`, the running time `t` and chosen info keys.

    An existing log is continued. `keep`, `until` and `mark` cut it back to where `rows`, `latest` and `mark` had those
    values.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        env_id: str | None = None,
        info_keys: Iterable[str] = (),
        keep: int | None = None,
        until: Sequence[float] = (),
        mark: Mark | None = None,
    ) -> None:
        self._info_keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        for key in self._info_keys:
            require(key not in COLUMNS, f"the info key {key!r} is also a column of the log: rename the key")
        self.path = _log_file(path)
        header: dict[str, object] = {"t_start": time.time(), "env_id": env_id, ONE_CLOCK: True}
        restarts = False
        if mark and begins_as_marked(self.path, mark):
            header = json.loads(mark["comment"] or "{}")
        elif self.path.exists() and (table := Table(self.path, expect="r")).rows:
            names = [table.columns[index] for index in find_columns(table)]
            require(
                tuple(names) == COLUMNS,
                f"{self.path}, line {table.header_line}: rename the columns {names} back to r, l and t",
            )
            restarts = has_restarts(table, np.array(table.numbers("t")))
            header = {"t_start": time.time(), "env_id": env_id} | header_of(table)
        # A separator inside a string would start a new cell, perhaps a formula, in a spreadsheet.
        comment = re.sub(r";|,(?! )", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(header, ensure_ascii=False))
        columns = *COLUMNS, *self._info_keys
        self._log = CsvLog(
            self.path,
            columns=columns,
            comment=comment,
            order=["t"],
            may_fall=restarts,
            keep=keep,
            until=until,
            mark=mark,
        )
        self._started = time.monotonic() - self.latest[0]

    @property
    def rows(self) -> int:
        """How many episodes the log holds."""
        return self._log.rows

    @property
    def mark(self) -> Mark | None:
        """Lets a later log go on from the rows that have been flushed, without parsing them."""
        return self._log.mark

    @property
    def latest(self) -> list[float]:
        """The last episode's time, in a list."""
        return self._log.latest or [0.0]

    def write(self, reward: float, length: int, info: Mapping[str, Any]) -> dict[str, Any]:
        """Add an episode, given the info of its last step, and return the row."""
        # No two are equal, so that sorting by t restores the order.
        seconds = round(max(time.monotonic() - self._started, self.latest[0] + 1e-6), 6)
        row: dict[str, Any] = {"r": float(reward), "l": int(length), "t": seconds}
        for key in (*self._info_keys, "is_success"):
            if key in info:
                row[key] = info[key]
        self._log.append(row)
        return row

    def flush(self) -> None:
        """Hand every row to the operating system."""
        self._log.flush()

    def close(self) -> None:
        """Flush, and close the file."""
        self._log.close()


class Monitor(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Logs one environment's episodes, and reports each in `info["episode"]` on its last step.

    `path` is a CSV file, or a folder to hold `monitor.csv`. An existing log is continued. Each environment needs
    a file of its own, such as `logs/0.monitor.csv`. The last step's `info_keys` and `is_success` become columns.
    Where a wrapper below reports `info["episode_info"]`, that defines the episode: a lost life is not a game.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], path: PathLike, *, info_keys: Iterable[str] = ()) -> None:
        require(
            isinstance(env, gymnasium.Env),
            f"Monitor wraps one gymnasium.Env, not a {type(env).__name__}: wrap each environment on its own",
        )
        super().__init__(env)
        self._file = _log_file(path).resolve()
        require(
            self._file not in _OPEN_MONITORS,
            f"another Monitor is writing {self._file}: close it, or give each environment its own file. "
            "A factory is called for every copy, and for evaluation; a run logs its episodes with no Monitor",
        )
        self._log = EpisodeLog(path, env_id=env.spec.id if env.spec else None, info_keys=info_keys)
        _OPEN_MONITORS[self._file] = self
        self._unfinished: tuple[float, int, dict[str, Any]] | None = None  # at a lost life, or an end above the report
        self._reward, self._length = 0.0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._reward, self._length = 0.0, 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._reward += float(reward)
        self._length += 1
        own = {"reward": self._reward, "length": self._length, "done": terminated or truncated}
        episode = info.get("episode_info", own)
        earlier, self._unfinished = self._unfinished, None
        if earlier and episode["length"] < max(earlier[1], 2):  # that end began a new game
            self._log.write(*earlier)
            self._log.flush()
        if (terminated or truncated) and not episode["done"]:
            self._unfinished = episode["reward"], episode["length"], dict(info)
        if episode["done"]:
            info = {**info, "episode": self._log.write(episode["reward"], episode["length"], info)}
            self._log.flush()
            self._reward, self._length = 0.0, 0
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        if _OPEN_MONITORS.get(self._file) is self:
            del _OPEN_MONITORS[self._file]
        try:
            self._log.close()
        finally:
            super().close()


def _log_file(path: PathLike) -> Path:
    path = Path(path)
    is_file = path.is_file() or (path.suffix.lower() == ".csv" and not path.is_dir())
    return path if is_file else path / "monitor.csv"
