"""What every algorithm has: environments, a policy, generators of its own, metrics and a state to save."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.algos.checks import check_config, check_networks, require_same_spaces
from rl.algos.state import is_state, restored, state_of
from rl.common.machine import Device, resolve_device
from rl.common.settings import Count, Fraction, Natural, Positive, Schedule, checked
from rl.common.spaces import Space, require_action_space, space_tree
from rl.common.validation import require
from rl.data.episodes import Episode
from rl.data.manager import DataManager
from rl.envs.ensure import EnvLike, ensure_vec_env, is_source
from rl.errors import DivergenceError
from rl.nn.architecture import Architecture, NetworkConfig, Networks
from rl.nn.optimizer import Adam
from rl.nn.peers import ALONE, Peers
from rl.nn.policies import Policy


@dataclass(frozen=True, kw_only=True)
class AgentConfig(NetworkConfig):
    """The settings of every algorithm."""

    num_envs: Count | None = None
    """How many environments to make from an id or a factory. None is one, or as many as were given."""
    workers: Natural = 0
    """How many processes share the environments. 0 steps them in this one."""
    lr: Positive | Schedule = 3e-4
    """Adam's learning rate: a number, or a function of `agent.steps`."""
    gamma: Fraction = 0.99
    """The discount on future rewards."""
    max_grad_norm: Positive | None = None
    """Scale the gradient down to at most this norm."""
    episodes_per_update: Count = 1
    """When updating between episodes: how many each environment plays first."""
    use_action_masks: bool = True
    """Obey the environment's action masks. An algorithm that can't refuses such an environment unless this is off."""

    # Not a setting here. An algorithm that learns from minibatches declares it as one.
    batch_size = cast(int | None, None)


ConfigT = TypeVar("ConfigT", bound=AgentConfig)
PolicyT = TypeVar("PolicyT", bound=Policy)
Network = TypeVar("Network", bound=nn.Module)


class Agent(Generic[ConfigT, PolicyT]):
    """Call `collect()` and `update()` in turn.

    `seed` fixes everything; None draws one. `networks` brings your own encoder or heads. `distributed` makes
    this agent one rank of torch.distributed's process group.

    Every attribute that has a `state_dict`, or is a tensor, an array, a number or a random generator, is saved
    and resumed. So is a list, tuple or dict of those.
    """

    name: ClassVar[str]
    config_class: ClassVar[type[AgentConfig]]
    action_spaces: ClassVar[tuple[type[Space], ...]]

    def __init__(
        self,
        env: EnvLike,
        config: ConfigT | None = None,
        *,
        seed: int | None = None,
        device: Device = "cpu",
        networks: Networks | None = None,
        distributed: bool = False,
    ) -> None:
        config = config or self.config_class()  # type: ignore[assignment]
        check_config(type(self).__name__, self.config_class, config)
        assert config is not None
        self.config: ConfigT = config
        self.seed: int = checked(
            "seed", int(np.random.default_rng().integers(2**31)) if seed is None else seed, Natural
        )
        self.device = resolve_device(device)
        self.networks: Networks = checked("networks", networks or Networks(), Networks)
        self.peers = Peers.of_process_group() if distributed else ALONE
        weight_seed = int(np.random.SeedSequence(self.seed).generate_state(1)[0])
        noise_seed, self._data_seed = np.random.SeedSequence([self.seed, self.peers.rank, 1]).generate_state(2).tolist()
        self.generator = torch.Generator(self.device).manual_seed(noise_seed)
        self._records: defaultdict[str, list[Tensor]] = defaultdict(list)
        self.env = ensure_vec_env(env, num_envs=config.num_envs, workers=config.workers)
        self._own_env = None if self.env is env else self.env
        try:
            self._check_spaces(self.env.single_observation_space, self.env.single_action_space)
            with torch.random.fork_rng(devices=[]):  # modules draw their first weights from the global generator
                torch.default_generator.manual_seed(weight_seed)
                architecture = Architecture(
                    self.env.single_observation_space, self.env.single_action_space, config, self.networks
                )
                self.policy: PolicyT = self.place(self.make_policy(architecture, config))
                self.build(architecture)
            check_networks(vars(self))
            self.data = self.make_data(self._data_seed)
        except BaseException:
            Agent.close(self)
            raise
        self._acting_policy: PolicyT | None = None

    @classmethod
    def make_policy(cls, architecture: Architecture, config: ConfigT) -> PolicyT:
        """The policy alone, which `rl.load_policy` makes with no environment."""
        raise NotImplementedError

    def build(self, architecture: Architecture) -> None:
        """Make whatever else the algorithm needs: critics, targets, optimisers."""
        raise NotImplementedError

    def make_data(self, seed: int) -> DataManager:
        """The data manager for `self.env`. `set_env` makes a new one."""
        raise NotImplementedError

    def collect(self) -> int:
        """Act in the environments until it is time for an update. Returns the number of transitions."""
        raise NotImplementedError

    def update(self) -> dict[str, float]:
        """Learn from what has been collected. Returns the metrics."""
        raise NotImplementedError

    @property
    def steps(self) -> int:
        """How many real transitions have been collected, by all ranks."""
        return self.data.steps * self.peers.size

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

    def current(self, setting: float | Schedule) -> float:
        """The value now of a setting that may be a schedule."""
        return setting(self.steps) if callable(setting) else setting

    def place(self, network: Network) -> Network:
        """Move a network to the agent's device."""
        return place(network, self.device)

    def make_optimizer(self, parameters: Iterable[Tensor], eps: float = 1e-8) -> Adam:
        """Adam, with the config's `lr` and `max_grad_norm`, in step with any other ranks."""

        def lr() -> float:
            return self.current(self.config.lr)

        return Adam(parameters, lr, eps=eps, max_grad_norm=self.config.max_grad_norm, peers=self.peers)

    def record(self, **values: Tensor | float) -> None:
        """Note values, whose means `report` returns. Unlike `.item()`, this doesn't wait for the device."""
        for name, value in values.items():
            self._records[name].append(value.detach() if isinstance(value, Tensor) else torch.tensor(value))

    def report(self, **extra: float) -> dict[str, float]:
        """The metrics of an update: the means of what was recorded, `extra` and `lr`."""
        records, self._records = self._records, defaultdict(list)
        metrics = {name: _mean(values) for name, values in records.items()}
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise DivergenceError(
                    f"{name} is {value} at step {self.steps}: lower lr, or scale the observations and rewards"
                )
        return {**metrics, **extra, "lr": self.current(self.config.lr)}

    def set_env(self, env: EnvLike, *, keep_optimizers: bool = True, keep_buffer: bool = True) -> None:
        """Go on in another environment with the same spaces. The old one is closed if the agent made it."""
        can_be_made = all(map(is_source, env if isinstance(env, list | tuple) else [env]))
        workers = self.config.workers if can_be_made else 0
        new = ensure_vec_env(env, num_envs=self.env.num_envs if is_source(env) else None, workers=workers)
        before = dict(vars(self))
        try:
            require_same_spaces(self.policy, new.single_observation_space, new.single_action_space)
            self.env = new
            data = self.make_data(self._data_seed + self.data.steps + 1)
            data.continue_from(self.data, keep_buffer)
        except BaseException:
            vars(self).update(before)  # `make_data` may have replaced more, such as the exploration noise
            if new is not env:
                new.close()
            raise
        self.data, self.config = data, dataclasses.replace(self.config, num_envs=new.num_envs, workers=workers)
        for part in () if keep_optimizers else vars(self).values():
            if isinstance(part, Adam):
                part.reset()
            elif isinstance(part, torch.optim.Optimizer):
                part.state.clear()
        if new is not before["env"]:
            Agent.close(self)
            self._own_env = None if new is env else new

    def close(self) -> None:
        """Close the environments that the agent made."""
        if self._own_env is not None:
            self._own_env.close()

    def state_dict(self) -> dict[str, Any]:
        """All that an exact resume needs. Its tensors and arrays are the agent's own, not copies."""
        parts = {name: part for name, part in vars(self).items() if is_state(part) and part is not self._acting_policy}
        return dict(state_of(parts))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a `state_dict`, and bring the environments to where they were."""
        for name, saved in state.items():
            part = getattr(self, name, None)
            if isinstance(part, torch.Generator) and len(saved) != len(part.get_state()):  # from another kind of device
                part.manual_seed(self._data_seed + state["data"]["steps"])
            else:
                setattr(self, name, restored(part, saved, self.device))

    @classmethod
    def _check_spaces(cls, observation_space: Space, action_space: Space) -> None:
        """Refuse spaces that this algorithm can't learn in."""
        space_tree(observation_space)
        require_action_space(action_space)
        others = "ppo or a2c" + {spaces.Box: ", or sac, td3 or ddpg", spaces.Discrete: ", or discrete-sac or dqn"}.get(
            type(action_space), ""
        )
        require(
            isinstance(action_space, cls.action_spaces),
            f"{cls.__name__} needs {' or '.join(kind.__name__ for kind in cls.action_spaces)} actions, "
            f"but the environment's are {action_space}: use {others}",
        )


def place(network: Network, device: torch.device) -> Network:
    return (network.float() if device.type == "mps" else network).to(device)  # MPS has no float64


def _mean(values: list[Tensor]) -> float:
    if len(values) == 1 and values[0].ndim == 0:
        return float(values[0])
    joined = torch.stack(values) if values[0].ndim == 0 else torch.cat([value.flatten() for value in values])
    return joined.float().mean().item()
