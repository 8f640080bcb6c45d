"""Hindsight replay (Andrychowicz et al., 2017): pretend that a goal which was reached had been the aim."""

from typing import Literal, TypeAlias

import numpy as np
from gymnasium import spaces

from rl.common.tree import Array, Batch
from rl.common.validation import require
from rl.data.ring import Ring
from rl.envs.vector import VecEnv

Strategy: TypeAlias = Literal["future", "final", "episode"]


class Hindsight:
    def __init__(self, env: VecEnv, strategy: Strategy, share: float) -> None:
        space = env.single_observation_space
        require(
            isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= set(space),
            f"hindsight needs Dict observations with achieved_goal and desired_goal, not {space}",
        )
        require(
            env.traits.has_goals,
            "hindsight needs the environment to have compute_reward(achieved_goal, desired_goal, info): add it",
        )
        self.env, self.strategy, self.share = env, strategy, share

    def relabel(self, ring: Ring, batch: Batch, window: Array, rewards: Array, rng: np.random.Generator) -> None:
        """Change the goals of a share of `batch`, and the `rewards` of the rows in `window`, in place."""
        rows = window[:, 0]
        chosen = rng.random(len(rows)) < self.share
        if self.strategy == "final":  # an episode that is under way has no final state yet
            chosen &= ring.episode[rows] != ring.open_episodes[rows % ring.lanes]
        rows = rows[chosen]
        if not len(rows):
            return
        steps = ring.steps_after(rows)
        if self.strategy != "final":
            steps = rng.integers(-ring.steps_before(rows) if self.strategy == "episode" else 0, steps + 1)
        achieved = ring.frames["achieved_goal"]
        goals = achieved[ring.shift(rows, steps)]
        for key in "obs", "next_obs":
            batch[key]["desired_goal"][chosen] = goals if ring.history == 1 else goals[:, None]
        width = window.shape[1]
        rewards[chosen] = self._rewards(achieved[window[chosen].ravel()], goals.repeat(width, axis=0)).reshape(
            -1, width
        )

    def _rewards(self, achieved: Array, desired: Array) -> Array:
        rewards = np.asarray(self.env.call_first("compute_reward", achieved, desired, np.full(len(desired), {})))
        require(
            rewards.size == len(desired),
            f"compute_reward gave {rewards.size} rewards for {len(desired)} goals: it must take batches (use axis=-1)",
        )
        require(np.isfinite(rewards).all(), "compute_reward gave a NaN or an infinity: rewards must be finite")
        return rewards
