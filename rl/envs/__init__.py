"""Environments: one vector interface, preprocessing, episode records and checks."""

from rl.envs.check import Finding, check_env
from rl.envs.clock import FixedRate
from rl.envs.ensure import ensure_vec_env
from rl.envs.monitor import Episodes, Monitor, read_episodes
from rl.envs.recipe import EnvRecipe
from rl.envs.self_play import SelfPlay
from rl.envs.wrappers import EpisodeInfo

__all__ = [
    "EnvRecipe",
    "EpisodeInfo",
    "Episodes",
    "Finding",
    "FixedRate",
    "Monitor",
    "SelfPlay",
    "check_env",
    "ensure_vec_env",
    "read_episodes",
]
