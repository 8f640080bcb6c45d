"""The algorithms, one to a file. Import each from its own module, such as `rl.algos.ppo`."""

from rl.algos.agent import Agent

__all__ = ["Agent"]
