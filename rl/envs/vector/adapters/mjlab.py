"""mjlab, which has Isaac Lab's interface, but spaces of its own, and can leave its resets to us."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rl.common.spaces import Space
from rl.common.tree import Tree
from rl.envs.vector.adapters.isaac_lab import IsaacLabVecEnv
from rl.envs.vector.adapters.simulator import cloned, set_for_now


class MjlabVecEnv(IsaacLabVecEnv):
    def _action_space(self) -> Space:
        box = self.base.single_action_space
        low, high = (np.full(box.shape, limit, np.float32) for limit in (box.low, box.high))
        return spaces.Box(low, high)

    def _step(self, actions: Tree) -> tuple[Sequence[Any], Tree]:
        if not hasattr(self.base.cfg, "auto_reset"):  # an older version
            return super()._step(actions)
        with set_for_now(self.base.cfg, "auto_reset", False):
            outcome = self.env.step(actions)
            ended = (outcome[2] | outcome[3]).nonzero()[:, 0]
            if not len(ended):
                return outcome, outcome[0]
            final_obs, reward, terminated, truncated, info = cloned(tuple(outcome))
            obs, after = self.env.reset(env_ids=ended)
        # The step has logged its own figures, and the reset those of the episodes.
        info["log"] = {**info.get("log", {}), **after.get("log", {})}
        return (obs, reward, terminated, truncated, info), final_obs
