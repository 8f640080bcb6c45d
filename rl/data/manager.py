"""What the two data managers have in common."""

from collections.abc import Iterator
from typing import Any, Self

import torch

from rl.common.machine import Device, resolve_device
from rl.common.settings import Count, Natural, checked
from rl.common.validation import require
from rl.data.collector import ActFn, Collector
from rl.data.episodes import Episode
from rl.envs.vector import VecEnv


class DataManager:
    """Collecting has an acting side, `experience`, and a learning side, `absorb`, which may be two threads."""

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
        return [lane for lane, record in enumerate(self.collector.records) if not record.length]

    @property
    def period(self) -> int | None:
        """Steps of each environment between updates, or None where updates come between episodes."""
        raise NotImplementedError

    @property
    def is_warming_up(self) -> bool:
        """Whether transitions are still being collected before learning starts."""
        return False

    def experience(self) -> Iterator[Any]:
        """Play one collection. After each step, yields what there is to `absorb`, or None."""
        raise NotImplementedError

    def absorb(self, item: Any) -> None:
        """Store what `experience` yielded, for learning."""
        raise NotImplementedError

    def _collect(self) -> int:
        before, self.collector.episodes = self.steps, []
        for item in self.experience():
            if item is not None:
                self.absorb(item)
        return self.steps - before

    def continue_from(self, old: Self, keep_buffer: bool, warm_up: bool = False) -> None:
        """Go on from the manager of the agent's previous environment.

        With `warm_up`, a replay manager plays another `learning_starts` random steps before learning goes on.
        """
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
