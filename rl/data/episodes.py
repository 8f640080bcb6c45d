"""Finished episodes, and the record that takes an environment back to the middle of one."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rl.common.spaces import Space
from rl.envs.vector import Info, Origin

PLAIN_TYPES = {bool, int, float, str}
MAX_RECORD_BYTES = 8_000_000  # beyond this an episode is not replayed, so that endless ones keep memory flat


@dataclass(frozen=True)
class Episode:
    """A finished episode."""

    reward: float
    """The raw return, before any clipping or normalisation."""
    length: int
    info: Info
    """The info of the last step."""
    lane: int
    """Which environment played it."""


@dataclass(slots=True)
class EpisodeRecord:
    """One environment's latest episode: where it started, the actions since, and the score so far."""

    origin: Origin = None
    actions: bytearray = field(default_factory=bytearray)
    reward: float = 0.0
    length: int = 0
    reported: tuple[float, int] | None = None  # the latest reward and length in `episode_info`

    def forget_origin(self) -> None:
        """Give up on replaying this episode."""
        self.origin, self.actions = None, bytearray()

    def stored_actions(self, space: Space) -> list[Any]:
        if isinstance(space, spaces.Discrete):
            return list(np.frombuffer(self.actions, "<i8").tolist())
        rows = np.frombuffer(self.actions, space.dtype).reshape(-1, *(space.shape or ()))
        return [np.array(row) for row in rows]

    def finished_episode(self, lane: int, info: Info, ended: bool) -> Episode | None:
        """The episode that this step finished. A wrapper's own report comes before the running sums."""
        reward, length = self.reward, self.length
        if "episode_info" in info:
            report = info["episode_info"]
            reward, length, ended = report["reward"], report["length"], report["done"]
            self.reported = float(reward), int(length)
        elif isinstance(report := info.get("episode"), dict) and {"r", "l"} <= report.keys():
            reward, length = report["r"], report["l"]
        return Episode(float(reward), int(length), snapshot(info), lane) if ended else None


def snapshot(info: Info) -> Info:
    """A copy that the environment can't change afterwards, as far as its values can be copied."""
    if PLAIN_TYPES.issuperset(map(type, info.values())):
        return dict(info)
    try:
        return copy.deepcopy(info)
    except Exception:
        return dict(info)
