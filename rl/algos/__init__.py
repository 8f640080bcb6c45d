"""The algorithms, one to a file. Import each from its own module, such as `rl.algos.ppo`."""

from rl.algos.agent import Agent
from rl.algos.on_policy import OnPolicyAgent, OnPolicyConfig

__all__ = ["Agent", "OnPolicyAgent", "OnPolicyConfig"]
