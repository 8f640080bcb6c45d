"""What the two data managers have in common."""

from collections.abc import Iterator
from typing import Any, Self

import torch

from rl._machine import Device, resolve_device
from rl._settings import Count, Natural, checked
from rl._support import require
from rl.data.collector import ActFn, Collector
from rl.data.episodes import Episode
from rl.envs.vector import VecEnv


class DataManager:
    """Collecting has an acting side, `_experience`, and a learning side, `_absorb`, which may be two threads."""

    def __init__(
        self, env: VecEnv, act_fn: ActFn, device: Device, seed: int | None, use_action_masks: bool, episodes: int
    ) -> None:
        require(callable(act_fn), f"act_fn must be a function, not {act_fn!r}")
        self.env = env
        self.nenv: int = env.num_envs
        self.device: torch.device = resolve_device(device)
        self.episodes_per_update: int = checked("episodes_per_update", episodes, Count)
        self.collector = Collector(
            env, act_fn, self.device, checked("seed", seed, Natural | None), masks=use_action_masks
        )
        self.steps = 0
        """How many transitions have been collected."""

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that ended in the latest collection."""
        return self.collector.episodes

    @property
    def starting(self) -> list[int]:
        """The lanes whose next step is the first of an episode."""
        return [lane for lane, trail in enumerate(self.collector.trails) if not trail.length]

    def _experience(self) -> Iterator[Any]:
        """Play one collection. After each step, yields what there is to `_absorb`, or None."""
        raise NotImplementedError

    def _absorb(self, item: Any) -> None:
        """Store what `_experience` yielded, for learning."""
        raise NotImplementedError

    def _collect(self) -> int:
        before, self.collector.episodes = self.steps, []
        for item in self._experience():
            if item is not None:
                self._absorb(item)
        return self.steps - before

    def _take_over(self, old: Self, keep_buffer: bool) -> None:
        """Go on from the manager of the agent's previous environment."""
        self.steps = self.collector.steps = old.steps
        self.collector.stopwatch.seconds.update(old.collector.stopwatch.seconds)

    def state_dict(self) -> dict[str, Any]:
        """All that an exact resume needs, the environments' latest episodes included."""
        return {"steps": self.steps, "collector": self.collector.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a `state_dict`, and bring the environments to where they were."""
        saved = len(state["collector"]["running"])
        require(
            saved == self.nenv, f"this state is of {saved} environments, not {self.nenv}: load it, then use set_env"
        )
        self.steps = state["steps"]
        self.collector.load_state_dict(state["collector"])
