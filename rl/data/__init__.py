"""Rollout storage, replay buffers and the two managers that fill them."""

from rl.data.episodes import Episode
from rl.data.replay import ReplayBufferDataManager
from rl.data.replay_buffer import BatchedReplayBuffer, ReplayBuffer
from rl.data.rollout import RolloutDataManager
from rl.data.rollout_storage import RolloutStorage

__all__ = [
    "BatchedReplayBuffer",
    "Episode",
    "ReplayBuffer",
    "ReplayBufferDataManager",
    "RolloutDataManager",
    "RolloutStorage",
]
