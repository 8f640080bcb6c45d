"""Lets the loop pause when a live episode ends, wherever that falls between two updates."""

from collections.abc import Iterator
from typing import Any

from rl.run.algorithms import AnyAgent


class EpisodeStepper:
    """Stands in for the agent: `collect()` also returns when an episode ends, and `update()` then does nothing."""

    def __init__(self, agent: AnyAgent) -> None:
        self._agent = agent
        self._experience: Iterator[Any] | None = None

    def collect(self) -> None:
        data = self._agent.data
        data.collector.episodes = []
        self._experience = self._experience or data.experience()
        for item in self._experience:
            if item is not None:
                data.absorb(item)
            if self._agent.between_episodes:
                return
        self._experience = None

    def update(self) -> dict[str, float]:
        return {} if self._experience else self._agent.update()
