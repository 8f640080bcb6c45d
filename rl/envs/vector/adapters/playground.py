"""MuJoCo Playground under its `RSLRLBraxWrapper`."""

import types
from typing import Any

from torch import Tensor

from rl.common.tree import Tree
from rl.envs.vector.adapters.brax import stagger_state
from rl.envs.vector.adapters.rsl_rl import RslRlVecEnv
from rl.envs.vector.adapters.simulator import plain_tree
from rl.envs.vector.base import Info

DRAWN_FROM = "qpos", "qvel", "mocap_pos", "mocap_quat", "xfrc_applied"


class PlaygroundVecEnv(RslRlVecEnv):
    action_limit = 1.0  # the wrapper clips them there

    def stagger(self, shares: Tensor) -> bool:
        return stagger_state(self.env.env_state, shares, self.time_limit)

    def _reset(self, seed: int | None) -> tuple[Tree, Info]:
        """The wrapper takes its seed when it is made."""
        return plain_tree(self.env.reset()), {}

    def _rendering(self) -> tuple[dict[str, Any], str | None]:
        task = getattr(self.env, "env", None)
        return ({"render_fps": 1 / task.dt}, "rgb_array") if task and hasattr(task, "mj_model") else ({}, None)

    def _frame(self) -> Any:
        """The wrapper's own `render` only hands the state to a callback."""
        data = types.SimpleNamespace(**{name: getattr(self.env.env_state.data, name)[0] for name in DRAWN_FROM})
        return self.env.env.render(types.SimpleNamespace(data=data))
