"""The user's own measures of an episode: a key of its last info, or with `sum:` before it, the sum over its steps."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rl.common.tree import Array, to_numpy
from rl.data.collect.episodes import Episode
from rl.envs.vector.base import Info
from rl.envs.vector.batched import BatchInfos

SUM = "sum:"


def value_in(info: Any, key: str) -> Any:
    """None if it isn't there. `a.b` is `info["a"]["b"]`, unless the info has that very key."""
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return value_in(info.get(outer), inner) if dot and key not in info else info.get(key)


def as_number(value: Any) -> float:
    """NaN for anything but one number."""
    try:
        return math.nan if isinstance(value, str) else float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def measure_of(info: Info, key: str) -> Any:
    """From an episode's info. A sum of nothing is 0."""
    return info.get(key, 0.0) if key.startswith(SUM) else value_in(info, key)


def keys_of(info: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in info.items():
        yield from (f"{key}.{inner}" for inner in keys_of(value)) if isinstance(value, Mapping) else [str(key)]


class InfoSums:
    """Adds up keys of each lane's infos, and puts the sums into the infos of its finished episodes."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self.totals: dict[str, Array] = {}
        """For each key, a row for each lane: the sum, and how many steps had the key."""

    def track(self, keys: Iterable[str], are_under_way: Any = False) -> None:
        """Of `keys`, those that are sums. The sum of an episode that is already under way is unknown."""
        fresh = np.zeros((self._lanes, 2))
        fresh[np.asarray(are_under_way, bool)] = math.nan
        self.totals = {key: self.totals.get(key, fresh.copy()) for key in keys if key.startswith(SUM)}

    def add(self, lane: int, info: Info, ended: Sequence[Episode]) -> None:
        """One step's info, and the episodes that this step showed to be over."""
        if "episode_info" in info and len(ended) > bool(info["episode_info"]["done"]):  # one ended before this step
            self.move_into(ended[0])
            ended = ended[1:]
        for key, totals in self.totals.items():
            if (value := value_in(info, key.removeprefix(SUM))) is not None:
                totals[lane] += as_number(value), 1
        for episode in ended:
            self.move_into(episode)

    def add_batch(self, infos: BatchInfos, first_row: int, lanes: Sequence[int], ended: Sequence[Episode]) -> None:
        columns = {key: infos.column(key.removeprefix(SUM)) for key in self.totals}
        if "episode_info" in infos or any(getattr(column, "ndim", 0) != 1 for column in columns.values()):
            for lane in lanes:
                self.add(lane, infos[first_row + lane], [episode for episode in ended if episode.lane == lane])
            return
        rows = slice(None) if len(lanes) == self._lanes else list(lanes)
        for key, totals in self.totals.items():
            totals[rows, 0] += to_numpy(columns[key][first_row : first_row + self._lanes])[rows]
            totals[rows, 1] += 1
        for episode in ended:
            self.move_into(episode)

    def move_into(self, episode: Episode) -> None:
        for key, totals in self.totals.items():
            if totals[episode.lane, 1]:
                episode.info[key] = float(totals[episode.lane, 0])
        self.clear(episode.lane)

    def clear(self, lanes: Any = ...) -> None:
        for totals in self.totals.values():
            totals[lanes] = 0
