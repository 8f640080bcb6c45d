"""Finished episodes, and the record that takes an environment back to the middle of one."""

import copy
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from rl.common.spaces import Space, space_tree
from rl.common.tree import leaves, unflatten
from rl.envs.actions import split_actions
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

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{**state, "actions": bytearray(state["actions"].tobytes())})

    def state_dict(self) -> dict[str, Any]:
        return {**asdict(self), "actions": np.array(self.actions, np.uint8)}

    def add_action(self, action: Any) -> None:
        if self.origin is not None:
            self.actions += action.to_bytes(8, "little", signed=True) if type(action) is int else _bytes_of(action)
            if len(self.actions) > MAX_RECORD_BYTES:  # give up on replaying this episode
                self.origin, self.actions = None, bytearray()

    def stored_actions(self, space: Space) -> list[Any]:
        structure = space_tree(space)
        parts = leaves(structure)
        layout = np.dtype([("", "<i8" if isinstance(p, spaces.Discrete) else p.dtype, p.shape) for p in parts])
        rows = np.frombuffer(self.actions, layout)
        return split_actions(space, unflatten(structure, [rows[name] for name in layout.names or ()]))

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


def _bytes_of(action: Any) -> bytes:
    """The parts of a Dict come in the order of `space_tree`."""
    if isinstance(action, dict):
        return b"".join(_bytes_of(action[key]) for key in sorted(action))
    if isinstance(action, tuple):
        return b"".join(map(_bytes_of, action))
    return action.to_bytes(8, "little", signed=True) if type(action) is int else bytes(action.tobytes())


def snapshot(info: Info) -> Info:
    """A copy that the environment can't change afterwards, as far as its values can be copied."""
    if PLAIN_TYPES.issuperset(map(type, info.values())):
        return dict(info)
    try:
        return copy.deepcopy(info)
    except Exception:
        return dict(info)
