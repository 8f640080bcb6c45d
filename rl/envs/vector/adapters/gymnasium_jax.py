"""Gymnasium's JAX vector environments. In a step in which they reset a lane, all the others stand still."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rl.common.tree import Array
from rl.envs.vector.adapters.gymnasium_vector import GymnasiumVecEnv
from rl.envs.vector.batched import Starts


class GymnasiumJaxVecEnv(GymnasiumVecEnv):
    """Resets the ended lanes before the next step, so that the environment never does."""

    def __init__(self, env: Any, *, owned: bool) -> None:
        super().__init__(env, owned=owned, resets=AutoresetMode.DISABLED)

    def reset_all(self, seed: int | None) -> Starts:
        base = self.env.unwrapped
        base.prev_done = base.prev_done & False  # its own reset leaves these as they were
        return super().reset_all(seed)

    def reset_some(self, lanes: Array) -> Starts | None:
        base, going_on = self.env.unwrapped, np.flatnonzero(~lanes)
        state, steps = base.state, base.steps
        starts = self.reset_all(None)
        base.state, base.steps = base.state.at[going_on].set(state[going_on]), steps * ~lanes
        return starts
