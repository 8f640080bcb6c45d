"""The TORCS racing simulator, driven over the SCR protocol. Importing this registers `Torcs-v0`."""

import gymnasium as gym

from rl.envs.torcs.env import TorcsEnv

__all__ = ["TorcsEnv"]

gym.register("Torcs-v0", entry_point="rl.envs.torcs:TorcsEnv", nondeterministic=True)
