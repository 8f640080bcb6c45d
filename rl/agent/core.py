"""What an agent holds. The modules that save, compile and configure one work on this, and `Agent` joins them."""

from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import torch

from rl.agent.config import AgentConfig
from rl.common.settings import Schedule
from rl.common.spaces import Space
from rl.compiling.compiler import Compiler
from rl.data.collect.episodes import Episode
from rl.data.demos.buffer import DemoBuffer
from rl.data.manager import DataManager
from rl.envs.vector.base import VecEnv
from rl.nn.architecture import Networks
from rl.nn.noise import ColoredNoise
from rl.nn.policies import Policy
from rl.nn.ranks import Ranks

ConfigT = TypeVar("ConfigT", bound=AgentConfig)
PolicyT = TypeVar("PolicyT", bound=Policy)


class AgentCore(Generic[ConfigT, PolicyT]):
    name: ClassVar[str]
    config_class: ClassVar[type[AgentConfig]]
    action_spaces: ClassVar[tuple[type[Space], ...]]
    """The kinds of action that it takes, alone or as the parts of any Dict or Tuple."""
    saved_attributes: ClassVar[tuple[str, ...]] = (
        *("policy", "data", "generator", "seed", "set_env_count", "schedule_start"),
        *("_data_seed", "_random_state", "_compiler"),
    )
    """What this class saves, beside what its parents do. It is an error if one of these can't be saved."""
    unsaved_attributes: ClassVar[tuple[str, ...]] = (
        *("config", "device", "networks", "peers", "env", "unsaved_attributes", "_own_env", "_acting_policy"),
        *("_records", "_is_collecting", "_built", "_bare_policy", "_changed_settings", "_simulator_step"),
        "_is_live",
    )
    """What this class doesn't save, beside what its parents don't."""
    learns_from_demos: ClassVar[bool] = False
    """Whether the constructor takes `demos`."""
    replays: ClassVar[bool] = False
    """Whether it learns from a replay buffer, so that the settings and the advice for one apply."""
    default_steps: ClassVar[tuple[int, int] | None] = None
    """How many steps `rl train` takes, without images and with them, where `steps` are gradient steps."""

    config: ConfigT
    seed: int
    env: VecEnv
    policy: PolicyT
    data: DataManager
    networks: Networks
    generator: torch.Generator
    device: torch.device
    peers: Ranks
    _data_seed: int
    _acting_policy: PolicyT | None
    _compiler: Compiler | None
    _simulator_step: Any
    _random_state: Any
    _built: Any
    _bare_policy: Any

    set_env_count = 0
    """How many times `set_env` has been called."""
    schedule_start = 0
    """The value of `steps` from which schedules count."""
    _is_live = False
    _attached_demos: DemoBuffer | None = None
    _warm_start_state: dict[str, Any] | None = None
    _colored_noise: ColoredNoise | None = None

    @property
    def steps(self) -> int:
        """How many real transitions have been collected, by all ranks."""
        return self.data.steps * self.peers.size if hasattr(self, "data") else 0  # `build` comes before the data

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that ended in the latest `collect()`."""
        return self.data.episodes

    @property
    def between_episodes(self) -> bool:
        """Whether every environment is waiting for its reset, so that a pause stalls no episode."""
        return not any(self.data.collector.running)

    @property
    def acting_policy(self) -> PolicyT:
        """The policy that collects: `policy` itself, or its copy while learning runs in the background."""
        return self._acting_policy or self.policy

    @acting_policy.setter
    def acting_policy(self, policy: PolicyT) -> None:
        self._acting_policy = None if policy is self.policy else policy

    def _acts_in_a_graph(self) -> bool:
        """Recording a step would stall a live game's actor, or one beside a background learner."""
        return self._acting_policy is None and not self._is_live

    def current(self, setting: float | Schedule) -> float:
        raise NotImplementedError


AnyCore: TypeAlias = AgentCore[Any, Any]
