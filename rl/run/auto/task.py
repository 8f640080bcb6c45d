"""What `auto` knows of an environment."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces

from rl.common.grids import CodeGrids, grid_layout
from rl.common.spaces import Space, space_tree
from rl.common.tree import leaves
from rl.nn.encoders import image_axes
from rl.run.auto.survey import Survey

COSTLY_STEP_SECONDS = 0.005  # about two gradient steps
SMALLEST_SIDE = 36  # of a picture that gets the full convolutions


@dataclass(frozen=True, kw_only=True)
class Task:
    observations: Space
    actions: Space
    code_grids: CodeGrids
    stacked_frames: int
    has_goals: bool
    agents: int
    fixed_copies: int | None
    """How many environments there are, if that can't be chosen."""
    device: torch.device | None
    """A simulator's."""
    seen: Survey | None
    """None for a live game, which is not played before the run."""
    needs_distribution: bool
    """Whether the policy must have a distribution of actions, as for some methods of a sequence."""

    @property
    def has_choices(self) -> bool:
        return isinstance(self.actions, spaces.Discrete)

    @property
    def has_large_pictures(self) -> bool:
        pictures = [leaf for leaf in leaves(space_tree(self.observations)) if image_axes(leaf)]
        return any(min(grid_layout(leaf.shape)[1:3]) >= SMALLEST_SIDE for leaf in pictures)

    @property
    def is_costly(self) -> bool:
        return self.seen is None or self.seen.step_seconds >= COSTLY_STEP_SECONDS

    @property
    def is_sparse(self) -> bool:
        """Whether random play gives next to no hint of which way to go."""
        seen = self.seen
        return seen is not None and seen.informative_share < 0.02 and len(set(seen.returns)) <= 3

    @property
    def is_dense(self) -> bool:
        """Whether most steps give a hint."""
        return self.seen is not None and self.seen.informative_share > 0.5

    @property
    def has_outliers(self) -> bool:
        return self.seen is not None and self.seen.largest_reward > 6 * self.seen.typical_reward

    @property
    def has_penalties(self) -> bool:
        """Whether some steps cost far more than most, and the episode goes on."""
        if self.seen is None:
            return False
        played = self.seen.played
        rewards = played.reward[played.took_part & ~played.terminated]
        return len(rewards) > 0 and bool(rewards.min() < -5 * max(np.median(np.abs(rewards)), rewards.max()))

    @property
    def is_uneventful(self) -> bool:
        """Whether random play seems to get nowhere: all episodes last as long, and rewards show no way forward."""
        if self.seen is None or len(set(self.seen.lengths)) > 1 or self.has_outliers:
            return False
        action, reward = self.seen.played.lane_by_lane(self.seen.played.action, self.seen.played.reward)
        costs = np.hstack([np.ones((len(action), 1)), np.abs(action), np.square(action)])
        beyond_costs = reward - costs @ np.linalg.lstsq(costs, reward, rcond=None)[0]
        return self.seen.informative_share < 0.1 or bool(beyond_costs.var() <= 0.02 * reward.var())

    @property
    def is_about_survival(self) -> bool:
        """Whether the longer episodes are the better ones."""
        seen = self.seen
        if seen is None or len(set(seen.lengths)) < 3 or len(set(seen.returns)) < 2:
            return False
        return bool(np.corrcoef(seen.lengths, seen.returns)[0, 1] > 0.5)

    @property
    def has_opponents(self) -> bool:
        """Whether some agent's gain tends to be another's loss."""
        if self.agents == 1 or self.seen is None:
            return False
        rewards = (self.seen.played.reward * self.seen.played.took_part).reshape(-1, self.agents)
        return bool((np.cov(rewards.T, bias=True) < -0.2 * np.outer(rewards.std(0), rewards.std(0))).any())

    @property
    def has_shared_rewards(self) -> bool:
        """Whether the agents' rewards rise and fall together."""
        if self.agents == 1 or self.seen is None:
            return False
        rewards = (self.seen.played.reward * self.seen.played.took_part).reshape(-1, self.agents)
        return bool(rewards.mean(1).var() > 0.75 * rewards.var(0).mean())

    @property
    def has_lookalikes(self) -> bool:
        """Whether agents often see just the same, so that one policy can't give them different roles."""
        if self.agents == 1 or self.seen is None or not (size := self.seen.played.obs.shape[2]):
            return False
        obs = self.seen.played.obs.reshape(-1, self.agents, size)
        both_play = self.seen.played.took_part.reshape(-1, self.agents)[:, :2].all(1)
        return bool(((obs[:, 0] == obs[:, 1]).all(1) & both_play).mean() > 0.2)

    def description(self) -> str:
        if (seen := self.seen) is None:
            return "it is a live game, so nothing was played"
        length = f"have a length of about {seen.length:,}" if seen.lengths else f"don't end in {seen.length:,} steps"
        rewards = "always the same"
        if seen.informative_share:
            rewards = f"{'sparse' if self.is_sparse else 'dense'} and up to {seen.largest_reward:.3g} in size"
        cost = f"; a step takes {seen.step_seconds * 1e3:.2g} ms" * bool(seen.step_seconds)
        return f"random episodes {length}; rewards are {rewards}{cost}" + "; it has action masks" * seen.has_masks
