"""Doom from pixels. Importing this registers `COOM/<scenario>-v0` and `Doom/<scenario>-v0`."""

import gymnasium as gym

from rl.envs.doom.env import DoomEnv
from rl.envs.doom.scenarios import SCENARIOS

__all__ = ["DoomEnv"]

for _name in SCENARIOS:
    gym.register(f"{_name}-v0", entry_point="rl.envs.doom:DoomEnv", kwargs={"scenario": _name})
