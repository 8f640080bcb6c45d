"""Writes and reads episode logs in Stable-Baselines3's `monitor.csv` format."""

import json
import math
import re
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from numpy.typing import NDArray

from rl.common.validation import require
from rl.errors import UsageError
from rl.files.atomic import back_up
from rl.files.tables import NUMBER, CsvLog, Table
from rl.files.text import PathLike

_COLUMNS = ("r", "l", "t")
_FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "wahr": 1.0, "falsch": 0.0}
_MISSING = {"", "none", "null", "na", "n/a", "#n/a", "-"}
_OPEN_MONITORS: "weakref.WeakValueDictionary[Path, Monitor]" = weakref.WeakValueDictionary()


class EpisodeLog:
    """One row for each episode: its return `r`, its length `l`, the running time `t` and chosen info keys.

    An existing log is continued, after its first `keep` episodes if that is given.
    """

    def __init__(
        self, path: PathLike, *, env_id: str | None = None, info_keys: Iterable[str] = (), keep: int | None = None
    ) -> None:
        self._info_keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        for key in self._info_keys:
            require(key not in _COLUMNS, f"the info key {key!r} is also a column of the log: rename the key")
        self.path = _log_file(path)
        header: dict[str, object] = {"t_start": time.time(), "env_id": env_id}
        if self.path.exists():
            table = Table(self.path, expect="r")
            if rows := table.rows:
                names = [table.columns[index] for index in _find_columns(table)]
                require(
                    tuple(names) == _COLUMNS,
                    f"{self.path}, line {table.header_line}: rename the columns {names} back to r, l and t",
                )
                header |= _header(table)
                if keep is None and _ends_half_written(rows, table.columns.index("t")):
                    keep = len(rows) - 1
                    if not table.resaved:  # else the log keeps a copy anyway
                        back_up(self.path)
        # A separator inside a string would start a new cell, perhaps a formula, in a spreadsheet.
        comment = re.sub(r";|,(?! )", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(header))
        self._log = CsvLog(self.path, columns=(*_COLUMNS, *self._info_keys), comment=comment, keep=keep)
        self._started = time.monotonic() - _last_time(self.path)

    @property
    def rows(self) -> int:
        """How many episodes the log holds."""
        return self._log.rows

    def write(self, reward: float, length: int, info: Mapping[str, Any]) -> dict[str, Any]:
        """Add an episode, given the info of its last step, and return the row."""
        seconds = round(time.monotonic() - self._started, 6)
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


@dataclass(frozen=True, eq=False)
class Episodes:
    """Logged episodes in the order they ended, one array element each."""

    rewards: NDArray[np.float64]
    """The raw returns, with NaN for a blank."""
    lengths: NDArray[np.int64]
    """The number of steps."""
    times: NDArray[np.float64]
    """Seconds from the start of the run to the episode's end."""
    extras: Mapping[str, NDArray[Any]]
    """The other columns: floats with NaN for a blank, or strings in an object array if any cell is text."""

    def __len__(self) -> int:
        return len(self.rewards)


def read_episodes(path: PathLike) -> Episodes:
    """Read a monitor file, or all of a folder's `*monitor.csv` files merged in time order."""
    files = sorted(Path(path).glob("*monitor.csv")) if Path(path).is_dir() else [Path(path)]
    require(files, f"{path} holds no monitor.csv: give a run folder or a monitor file")
    tables = [Table(file, expect="r") for file in files]
    parts = [_read_table(table) for table in tables]
    if len(parts) == 1:
        return parts[0]
    starts = [_header(table).get("t_start") for table in tables]
    for file, start, part in zip(files, starts, parts, strict=True):
        require(
            start is not None or not part,
            f'{file}, line 1: no #{{"t_start": ...}} line, so it can\'t be merged with the files beside it; '
            "restore that line or read the file on its own",
        )
    first = min((start for start in starts if start is not None), default=0.0)
    times = np.concatenate([p.times + ((start or 0.0) - first) for p, start in zip(parts, starts, strict=True)])
    order = np.argsort(times, kind="stable")
    extras = {
        name: np.concatenate([part.extras.get(name, np.full(len(part), np.nan)) for part in parts])[order]
        for name in dict.fromkeys(name for part in parts for name in part.extras)
    }
    rewards = np.concatenate([part.rewards for part in parts])
    lengths = np.concatenate([part.lengths for part in parts])
    return Episodes(rewards[order], lengths[order], times[order], extras)


def _read_table(table: Table) -> Episodes:
    rows = table.rows
    if not rows and (table.ends_mid_line or not table.columns):  # cut off before its header was whole
        return Episodes(np.zeros(0), np.zeros(0, np.int64), np.zeros(0), {})
    r_index, l_index, t_index = _find_columns(table)
    if _ends_half_written(rows, t_index):
        rows = rows[:-1]

    def column(index: int, meaning: str, *, counts: bool = False) -> NDArray[np.float64]:
        values = []
        for line, cells in rows:
            value = _number(cells[index])
            if value is None or (index != r_index and not (0 <= value < 2**62)) or (counts and value % 1):
                raise UsageError(
                    f"{table.path}, line {line}: {table.columns[index]} is {cells[index]!r}, "
                    f"which is not {meaning}; write it in plain digits, with no thousands separators, or delete the row"
                )
            values.append(value)
        return np.array(values, dtype=np.float64)

    rewards = column(r_index, "a number")
    lengths = column(l_index, "a whole number of steps", counts=True).astype(np.int64)
    times = column(t_index, "a number of seconds")
    # SB3 restarts its clock when it appends to a log, so a few falls are restarts. Many are a shuffle.
    falls = np.maximum(-np.diff(times, prepend=0.0), 0.0)
    if np.count_nonzero(falls) > max(1, len(rows) // 4):
        line = rows[np.flatnonzero(falls)[0]][0]
        raise UsageError(f"{table.path}, line {line}: episodes are out of order; sort the rows by t")
    extras: dict[str, NDArray[Any]] = {}
    for index, name in enumerate(table.columns):
        if index not in (r_index, l_index, t_index):
            values = [_FLAGS.get(cells[index].lower(), _number(cells[index])) for _, cells in rows]
            texts = [cells[index] for _, cells in rows]
            extras[name] = np.array(texts, object) if None in values else np.array(values, np.float64)
    return Episodes(rewards, lengths, times + np.cumsum(falls), extras)


def _ends_half_written(rows: list[tuple[int, list[str]]], t_index: int) -> bool:
    """An editor may have given the row a line ending since, or a spreadsheet its missing cells."""
    return bool(rows) and not rows[-1][1][t_index]


def _number(cell: str) -> float | None:
    if cell.lower() in _MISSING:
        return math.nan
    return float(cell) if NUMBER.fullmatch(cell) else None


def _find_columns(table: Table) -> list[int]:
    names = table.columns if set(_COLUMNS) <= set(table.columns) else [n.lower() for n in table.columns]
    require(
        set(_COLUMNS) <= set(names),
        f"{table.path}, line {table.header_line}: not an episode log, whose header has the columns r, l "
        "and t; give a monitor.csv or its folder",
    )
    return [names.index(name) for name in _COLUMNS]


def _header(table: Table) -> dict[str, Any]:
    """What is still legible of the JSON on the first line."""
    header: dict[str, Any] = {}
    if start := re.search(r't_start"*:\s*(\d+(?:\.\d+)?(?:e[-+]?\d+)?)', table.comment or ""):
        header["t_start"] = float(start[1])
    try:
        return {**json.loads(table.comment or ""), **header} if header else {}
    except (ValueError, TypeError):
        return header


def _last_time(path: Path) -> float:
    table = Table(path, expect="r")
    index = table.columns.index("t")
    times = (_number(cells[index]) for _, cells in table.rows)
    return max((t for t in times if t is not None and math.isfinite(t)), default=0.0)


def _log_file(path: PathLike) -> Path:
    path = Path(path)
    is_file = path.is_file() or (path.suffix.lower() == ".csv" and not path.is_dir())
    return path if is_file else path / "monitor.csv"
