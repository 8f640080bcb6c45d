"""The only place that asks which kind of environment it has."""

from rl.data.collect.batched import BatchCollector
from rl.data.collect.collector import Collector
from rl.data.collect.groups import GroupCollector
from rl.data.collect.lanes import LaneCollector
from rl.envs.multi_agent.groups import GroupEnv
from rl.envs.vector.base import VecEnv
from rl.envs.vector.batched import BatchedVecEnv


def collector_class(env: VecEnv) -> type[Collector]:
    if isinstance(env, GroupEnv):
        return GroupCollector
    return BatchCollector if isinstance(env, BatchedVecEnv) else LaneCollector
