"""What every algorithm has: environments, a policy, generators of its own, metrics and a state to save."""

import contextlib
import dataclasses
import math
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from rl.agent.changes import changed_settings, follow_new_config, state_to_drop, update_optimizers
from rl.agent.checks import check_config, check_networks, require_action_kinds, require_same_spaces
from rl.agent.compiled import fit_compiler_to_data, make_compiler
from rl.agent.config import AgentConfig as AgentConfig
from rl.agent.core import AgentCore, ConfigT
from rl.agent.core import PolicyT as PolicyT
from rl.agent.defaults import as_shown, fitted_to_env
from rl.agent.demos import DemosLike, attach_demos
from rl.agent.groups import has_groups, split_into_groups
from rl.agent.optimizers import check_optimizer_settings, make_adam, optimizers_of, warn_of_no_gradients
from rl.agent.randomness import GlobalRandomState
from rl.agent.schedules import current_value
from rl.agent.state.saving import PartsMissing, as_constructed, load_state, policy_alone, state_of
from rl.agent.subclassing import wrap_methods
from rl.agent.warm_start import advance_warm_start
from rl.common.limits import networks_within_memory, require_sizes
from rl.common.machine import Device, resolve_device
from rl.common.processor import has_bfloat16
from rl.common.settings import Natural, Schedule, checked
from rl.common.spaces import Space, nbytes, space_tree
from rl.common.tree import Batch
from rl.common.validation import require
from rl.compiling.program import after_the_graph, outside_the_graph
from rl.data.manager import DataManager, RewardFn
from rl.envs.ensure import EnvLike, ensure_copies, ensure_vec_env, is_source
from rl.errors import DivergenceError
from rl.nn.architecture import Architecture, Networks, has_image_encoder
from rl.nn.layers import evaluation_mode
from rl.nn.noise import ColoredNoise
from rl.nn.optimizer import Adam, add_minimize, current_lr, parameters_of
from rl.nn.ranks import ALONE, Ranks

Network = TypeVar("Network", bound=nn.Module)


class Agent(AgentCore[ConfigT, PolicyT]):
    """Call `collect()` and `update()` in turn.

    `seed` fixes everything; None draws one. `device` is by default a simulator's, or else the CPU. `networks` brings
    your own encoder or heads. `distributed` makes this agent one rank of torch.distributed's process group. `demos`
    are demonstrations to learn from: a dataset's folder, a local Minari id, or a list of episodes.

    Every attribute that is data or has a `state_dict` is saved and resumed. One with state that can't be saved
    is refused, unless its class lists it in `unsaved_attributes`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        wrap_methods(cls)

    def __init__(
        self,
        env: EnvLike,
        config: ConfigT | None = None,
        *,
        seed: int | None = None,
        device: Device | None = None,
        networks: Networks | None = None,
        distributed: bool = False,
        demos: DemosLike | None = None,
    ) -> None:
        self._set_up(config, seed, "cpu" if device is None else device, networks, distributed)
        config = self.config
        self.env = ensure_vec_env(env, num_envs=config.num_envs, workers=config.workers)
        self._own_env = None if self.env is env else self.env
        try:
            self.env = as_shown(self.env, config)
            self._check_spaces(self.env.single_observation_space, self.env.single_action_space)
            config = self.config = fitted_to_env(config, self.env, self.networks)
            if device is None and self.env.properties.device not in (None, self.device):
                self._set_up(config, self.seed, self.env.properties.device, networks, distributed)
            require(
                self.peers.size == 1 or not self.env.properties.agents,
                "ranks must make equal numbers of updates, but agents come and go: "
                "train a multi-agent environment in one process, with workers",
            )
            if config.bfloat16 == "auto":
                has_cnn = has_image_encoder(self.env.single_observation_space, config, self.networks)
                config = self.config = dataclasses.replace(config, bfloat16=has_cnn and has_bfloat16(self.device))
            if has_groups(self):
                split_into_groups(self, demos)
                return
            # Modules draw their first weights from the global generator.
            with torch.random.fork_rng(devices=[]), networks_within_memory():
                torch.default_generator.manual_seed(int(np.random.SeedSequence(self.seed).generate_state(1)[0]))
                architecture = Architecture(
                    self.env.single_observation_space, self.env.single_action_space, config, self.networks
                )
                self.policy = self.place(self.make_policy(architecture, config))
                self.policy.preprocessing = self.env.metadata.get("preprocessing")
                self._bare_policy = as_constructed(policy_alone(self.policy))
                self.build(architecture)
            for part in vars(self).values():
                if isinstance(part, torch.optim.Optimizer) and not isinstance(part, Adam):
                    self.peers.share_weights(parameters_of(part))
            check_networks(self, architecture, optimizers_of(self))
            check_optimizer_settings(self)
            attach_demos(self, demos)
            self.data = self.make_data(self._data_seed)
            self.data.on_change = self._follow_data
            fit_compiler_to_data(self)
            self._built = as_constructed(self)
        except BaseException:
            Agent.close(self)
            raise

    def _set_up(
        self, config: ConfigT | None, seed: int | None, device: Device, networks: Networks | None, distributed: bool
    ) -> None:
        config = config or self.config_class()  # type: ignore[assignment]
        check_config(type(self).__name__, self.config_class, config)
        assert config is not None
        self.config = config
        self.seed = checked("seed", int(np.random.default_rng().integers(2**31)) if seed is None else seed, Natural)
        self.device = resolve_device(device)
        require_sizes(vars(config) | {"num_envs": None})  # a vector environment may bring any number
        self.networks = checked("networks", networks or Networks(), Networks)
        self.peers = Ranks.of_process_group() if distributed else ALONE
        seeds = np.random.SeedSequence([self.seed, self.peers.rank, 1]).generate_state(3).tolist()
        noise_seed, self._data_seed, dropout_seed = seeds
        self._random_state = GlobalRandomState(self.device, dropout_seed)
        self._acting_policy = None
        self._compiler = make_compiler(self) if config.compile else None
        self.schedule_start, self._is_collecting = 0, False
        self._changed_settings: dict[str, Any] = {}
        self.generator = torch.Generator(self.device).manual_seed(noise_seed)
        self._records: defaultdict[str, list[Tensor]] = defaultdict(list)

    @classmethod
    def around_policy(cls, policy: PolicyT, architecture: Architecture, num_envs: int) -> Self:
        """An agent with all that `build` makes, but no environment or data. `rl.load_policy` gives it to `prepare`."""
        agent: Any = object.__new__(cls)
        config: Any = dataclasses.replace(architecture.config, compile=False)  # type: ignore[call-arg]
        agent._set_up(config, 0, "cpu", architecture.networks, distributed=False)
        spaces = {"single_observation_space": policy.observation_space, "single_action_space": policy.action_space}
        agent.env, agent.policy = types.SimpleNamespace(num_envs=num_envs, **spaces), policy
        agent.build(architecture)
        return cast(Self, agent)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.optim.Optimizer) and not hasattr(value, "minimize") and "peers" in vars(self):
            add_minimize(value, self.config.max_grad_norm, self.peers)
            if name not in ("optimizer", "actor_optimizer", "critic_optimizer"):
                value.register_step_pre_hook(warn_of_no_gradients)
        elif name == "config" and "_built" in vars(self):
            follow_new_config(self, value)
        super().__setattr__(name, value)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():  # a copy of one of torch's optimisers has lost its `minimize`
            setattr(self, name, value)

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

    def compute_rewards(self, batch: Batch) -> Tensor:
        """The rewards to learn from, one for each row. Override it to add a bonus or a penalty.

        `batch` has single raw steps: a whole rollout, or what replay has sampled. This comes before `norm_rewards`,
        `reward_scale` and n-step sums, and changes nothing that is stored or logged.
        """
        reward: Tensor = batch["reward"]
        return reward

    @outside_the_graph
    def current(self, setting: float | Schedule) -> float:
        """The value now of a setting that may be a schedule."""
        return current_value(self, setting)

    def place(self, network: Network) -> Network:
        """Move a network to the agent's device."""
        return place(network, self.device)

    def make_optimizer(self, parameters: Iterable[Tensor] | Iterable[dict[str, Any]], eps: float = 1e-8) -> Adam:
        """Adam for these parameters or groups, with the config's optimiser settings, in step with any other ranks."""
        return make_adam(self, parameters, eps)

    def record(self, **values: Tensor | float) -> None:
        """Note values, whose means `report` returns. Unlike `.item()`, this doesn't wait for the device."""
        self._keep({name: each.detach().clone() if isinstance(each, Tensor) else each for name, each in values.items()})

    @after_the_graph
    def _keep(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._records[name].append(value if isinstance(value, Tensor) else torch.tensor(value))

    def report(self, **extra: float) -> dict[str, float]:
        """The metrics of an update: the means of what was recorded, `extra` and `lr`."""
        if self._compiler is not None:
            self._compiler.warn_if_unused()
        if self._warm_start_state is not None:
            advance_warm_start(self, self._warm_start_state)
        if self._acting_policy is None:
            self.data.collector.settle()
        if self.peers.size > 1:  # a checkpoint has one policy, so the ranks' batch norms must agree
            self.peers.share_weights([part for name, part in self.policy.named_buffers() if ".running_" in name])
        records, self._records = self._records, defaultdict(list)  # a background learner's actor may be recording
        metrics = {name: _mean(values) for name, values in records.items()}
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise DivergenceError(
                    f"{name} is {value} at step {self.steps}: lower lr, or scale the observations and rewards"
                )
        optimizer = vars(self).get("optimizer") or vars(self).get("actor_optimizer")
        lr = current_lr(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else self.current(self.config.lr)
        return {**metrics, **extra, "lr": lr}

    def set_env(
        self, env: EnvLike, *, keep_optimizers: bool = True, keep_buffer: bool = True, warm_up: bool | None = None
    ) -> None:
        """Go on in another environment with the same spaces. The old one is closed if the agent made it.

        With `warm_up`, a replay algorithm starts there with `learning_starts` random actions. By default it does so
        when the buffer is not kept.
        """
        require(not warm_up or self.replays, f"{type(self).__name__} has no random warm-up: leave out warm_up")
        can_be_made = all(map(is_source, env if isinstance(env, list | tuple) else [env]))
        workers = self.config.workers if can_be_made else 0
        new = ensure_copies(env, self.env.copies, workers=workers)
        before = dict(vars(self))
        try:
            self.env = as_shown(new, self.config)
            require_same_spaces((self.policy.observation_space, self.policy.action_space), self.env)
            data = self.make_data(self._data_seed + self.data.steps + 1)
            data.continue_from(self.data, keep_buffer, not keep_buffer if warm_up is None else warm_up)
            if self._attached_demos is not None:
                self._attached_demos.move_to(new, from_other_env=self.config.demos_from_other_env)
        except BaseException:
            vars(self).update(before)  # `make_data` may have replaced more, such as the exploration noise
            if new is not env:
                new.close()
            raise
        vars(self).update(data=data, config=dataclasses.replace(self.config, num_envs=new.copies, workers=workers))
        self.set_env_count, data.on_change = self.set_env_count + 1, self._follow_data
        self.policy.preprocessing = new.metadata.get("preprocessing")
        fit_compiler_to_data(self)
        for part in () if keep_optimizers else optimizers_of(self):
            part.state.clear()
        if new is not before["env"]:
            Agent.close(self)
            self._own_env = None if new is env else new

    def skip_owed_updates(self) -> None:
        """Count the transitions so far as learned from, so that the next update doesn't make up for them."""

    def require_room_to_learn(self) -> None:
        """Refuse an update that would not fit in memory."""

    def close(self) -> None:
        """Close the environments that the agent made."""
        if self._own_env is not None:
            self._own_env.close()

    def state_dict(self) -> dict[str, Any]:
        """All that an exact resume needs. Its tensors and arrays are the agent's own, not copies."""
        return state_of(self, self._built)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a `state_dict`, and bring the environments to where they were."""
        changed, self._changed_settings = self._changed_settings, {}
        dropped = state_to_drop(self, changed, self.config)
        if self._compiler is None or state.get("_compiler") is None:
            dropped.add("_compiler")
        kept = {name: part for name, part in state.items() if name not in dropped}
        missing = load_state(self, self._built, kept, is_new=not self.steps)
        update_optimizers(self, changed)
        if missing:
            raise PartsMissing(missing)

    def apply_changed_settings(self, stored_config: Mapping[str, Any]) -> None:
        """Before `load_state_dict`, give the `to_dict()` of the config that the state was saved with.

        Each setting that differs in this agent's config then takes effect, or is refused by name.
        """
        self._changed_settings = changed_settings(self, stored_config)
        state_to_drop(self, self._changed_settings, self.config)

    def _follow_data(self, name: str, value: Any) -> None:
        """A setting that is changed on `data` goes into the config, from which a resume and `set_env` take it."""
        require(
            name in vars(self.config), f"{type(self).__name__} has no setting {name}, so it would be lost in a resume"
        )
        require(name != "sequence_length", "sequence_length can't change in mid-run: save, and load with a new config")
        value = value * self.peers.size if name == "learning_starts" else value
        vars(self)["config"] = dataclasses.replace(self.config, **{name: value})

    @property
    def _reward_fn(self) -> RewardFn | None:
        is_own = "compute_rewards" in vars(self) or type(self).compute_rewards is not Agent.compute_rewards
        return self.compute_rewards if is_own else None

    def _row_bytes(self) -> int:
        """The least that each row of a batch takes: its observation, and a layer's inputs and outputs."""
        return nbytes(self.policy.observation_space) + 8 * max(self.config.hidden, default=1) * (
            self.device.type == "cpu"
        )

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        """Evaluation mode for a whole collection, which spares each step the switch."""
        self._is_collecting = True
        try:
            with evaluation_mode(self.acting_policy):
                yield
        finally:
            self._is_collecting = False

    def _make_colored_noise(self, size: int) -> None:
        if color := vars(self.config)["noise_color"]:
            self._colored_noise = self.place(ColoredNoise(self.env.num_envs, size, color))
        else:
            vars(self).pop("_colored_noise", None)

    def _note_masks(self) -> None:
        """The policy has trained with masks. It needs them as an input, unless it finds them in its observations."""
        if not (self.policy.observes_mask and self.data.collector.mask_is_observed):
            self.policy.was_masked.fill_(True)

    def _acting(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._is_collecting else evaluation_mode(self.acting_policy)

    @classmethod
    def _check_spaces(cls, observation_space: Space, action_space: Space) -> None:
        """Refuse spaces that this algorithm can't learn in."""
        space_tree(observation_space)
        require_action_kinds(cls, action_space)


AnyAgent: TypeAlias = Agent[Any, Any]


def place(network: Network, device: torch.device) -> Network:
    return (network.float() if device.type == "mps" else network).to(device)  # MPS has no float64


def _mean(values: list[Tensor]) -> float:
    if len(values) == 1 and values[0].ndim == 0:
        return float(values[0])
    joined = torch.stack(values) if values[0].ndim == 0 else torch.cat([value.flatten() for value in values])
    return joined.float().mean().item()
