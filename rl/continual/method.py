"""What every method has: tasks that begin and end, a head for each, and a place for a penalty."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl.algos import Agent, OffPolicyAgent, OnPolicyAgent, ReturnScale, compilable, only_with
from rl.continual import parts, plasticity
from rl.continual.distributions import distribution_of
from rl.continual.gradients import adding_gradient_of
from rl.continual.trees import on_device, rows_of
from rl.data import RolloutDataManager
from rl.errors import UsageError
from rl.nn import Architecture, DeterministicPolicy, GreedyPolicy, Policy, Target, concatenate
from rl.types import Batch, Count

# A method comes before the algorithm among an agent's bases, so it must bring none of `Agent`'s own methods.
if TYPE_CHECKING:
    _Algorithm = OffPolicyAgent[Any, Any]
else:
    _Algorithm = object

STATE_KEYS = "obs", "action", "action_mask", "state"


@dataclass(frozen=True, kw_only=True)
class MethodConfig:
    """What happens at a change of task. A method's own settings are a subclass, and join those of the algorithm."""

    head_per_task: bool = True
    """Give each task its own last layer, in the actor and the critics. Off, all tasks train one."""
    keep_buffer: bool = False
    """Keep the earlier tasks' transitions in the replay buffer."""
    warm_up: bool = True
    """Begin each task with learning_starts random actions, and not only the first."""
    keep_optimizers: bool = False
    """Keep the optimisers' moments from one task to the next."""
    keep_schedules: bool = False
    """Let schedules and a learned temperature go on. Off, they start again with each task."""
    keep_critics: bool = True
    """Keep the critics' hidden layers. Off, they start again from their first weights."""
    keep_normalizers: bool = False
    """Go on from the last task's statistics of observations and rewards. Each task is played with its own anyway."""
    plasticity_period: Count | None = 1000
    """Steps between measurements of dormant units and of weight and gradient norms. None turns them off."""


class Method(_Algorithm):
    """A way to learn tasks in turn. `on(PPO)` gives an agent class that has both, so here `self` is the agent.

    A subclass overrides `penalty`, and extends `build`, `begin_task`, `end_task`, `batches` or `policy_of`.
    Its attributes are saved with the agent.
    """

    method_config: ClassVar[type[MethodConfig]] = MethodConfig
    needs_distribution: ClassVar[bool] = False
    """Whether it uses `distribution`, which a deterministic policy lacks."""
    unsaved_attributes: ClassVar[tuple[str, ...]] = ("_latest_batch",)

    @classmethod
    def on(cls, algo: type[Agent[Any, Any]]) -> "type[Method]":
        """The class of agents that learn by `algo` with this method. Its `config_class` has the settings of both."""
        combined: type[Method] = _combined(cast(Any, cls), cast(Any, algo))
        return combined

    def __init__(self, env: Any, config: Any = None, **options: Any) -> None:
        """As the algorithm's. `config` may be the algorithm's own, and the method's settings may be keywords."""
        if not isinstance(self, Agent):
            raise UsageError(f"a method needs an algorithm, as in {type(self).__name__}.on(PPO)(env)")
        if options.get("demos") is not None:
            raise UsageError("demos are of one task, and would be mixed into them all: leave them out of a sequence")
        settings = {name: options.pop(name) for name in self.method_config.__dataclass_fields__ if name in options}
        if config is None or (issubclass(self.config_class, type(config)) and dataclasses.is_dataclass(config)):
            chosen = vars(config).keys() - cast(Any, config).open_settings if config else set()
            config = self.config_class(**(vars(config) if config else {}) | settings)
            config = config.with_open(vars(config).keys() - chosen - settings.keys())
        elif settings:
            config = dataclasses.replace(config, **settings)
        super().__init__(env, config, **options)

    def build(self, architecture: Architecture) -> None:
        """The algorithm's networks, and what the method keeps between tasks."""
        super().build(architecture)
        if self.peers.size > 1:
            raise UsageError("a sequence of tasks runs in one process: start it without torchrun")
        if self.needs_distribution and isinstance(self.policy, DeterministicPolicy | GreedyPolicy):
            raise UsageError(
                f"this method needs a distribution of actions, which {self.name} lacks: use ppo, sac or discrete-sac, "
                "or the method finetune, l2 or packnet"
            )
        only_with(self.config, self.replays, "a replay algorithm", "keep_buffer", "warm_up")
        self.task = -1
        """The task that was begun last, counted from 0."""
        self.task_start = self.task_end = 0
        """The values of `steps` at which it began, and at which it is to end."""
        self.heads: list[dict[str, Tensor]] = []
        """For each task that has ended, the policy's tensors that are its own: the last layer and the statistics."""
        self._first_values = {
            part: [each.detach().clone() for each in group] for part, group in self._resettable().items()
        }
        self._recent_states: list[tuple[int, Batch]] = []
        self._latest_batch: Batch | None = None
        self._task_gradient_steps = self._measured_steps = 0

    @property
    def shared_parameters(self) -> dict[str, nn.Parameter]:
        """What a method must protect, by the policy's names: the actor and its encoder, without a task's own head."""
        own = parts.head_parameters(self.policy) if self.config.head_per_task else {}
        return {name: weight for name, weight in parts.actor_parameters(self.policy).items() if name not in own}

    @property
    def states_needed(self) -> int:
        """How many of a task's latest states an on-policy agent keeps for `sample_states`."""
        return 1024

    def check_task_count(self, count: int) -> None:
        """Raise a `UsageError` if this agent can't learn `count` tasks in all."""

    def begin_task(self, env: Any, steps: int) -> None:
        """Start the next task, which is to last `steps` steps. `env` is as for `set_env`, or None to stay."""
        if self.task == len(self.heads):
            raise UsageError(f"task {self.task} has not ended: call end_task() first")
        if isinstance(steps, bool) or not isinstance(steps, int | np.integer) or steps < 1:
            raise UsageError(f"steps must be a whole number of 1 or more, not {steps!r}")
        self.check_task_count(self.task + 2)
        config, is_first = self.config, self.task < 0
        if env is not None or not is_first:
            self.set_env(
                self.env if env is None else env,
                keep_optimizers=config.keep_optimizers,
                keep_buffer=config.keep_buffer or (is_first and self.steps > 0),
                warm_up=self.replays and config.warm_up and not is_first,
            )
        if not is_first:
            self._start_again()
        self.task, self.task_start, self.task_end = self.task + 1, self.steps, self.steps + int(steps)
        self._task_gradient_steps, self._recent_states = 0, []

    def end_task(self) -> None:
        """Set the task's head aside. A method takes note here of what it must protect."""
        self._require_task()
        own = parts.statistics(self.policy) | (parts.head_parameters(self.policy) if self.config.head_per_task else {})
        self.heads.append({name: tensor.detach().clone() for name, tensor in own.items()})

    def policy_of(self, task: int) -> Policy:
        """A copy of the policy as it plays `task` now, for evaluation, recording and export."""
        if not 0 <= task <= self.task:
            raise UsageError(f"there is no task {task}: {self.task + 1} have begun, and they count from 0")
        policy: Policy = copy.deepcopy(self.policy).eval().requires_grad_(False)
        policy.load_state_dict(self.heads[task] if task < len(self.heads) else {}, strict=False)
        return policy

    def distribution(self, states: Batch, head: Mapping[str, Tensor] | None = None) -> Any:
        """The policy's distribution on a batch of `sample_states`, with gradients. `head` is one of `heads`."""
        return distribution_of(self.policy, states, head or {})

    def sample_states(self, batches: int, size: int) -> Iterator[Batch]:
        """Batches of the latest task's raw `obs`, with the `action` and any `action_mask` and recurrent `state`.

        They are drawn with replacement from the replay buffer, or from the latest rollouts.
        """
        data: Any = self.data
        rng = np.random.default_rng([self.seed, self.steps])
        if self.replays:
            if not len(data.buffer):  # as after loading a checkpoint that has none
                self.collect()
            draws = (data.buffer.sample(size, rng=rng) for _ in range(batches))
        elif self._recent_states:
            counts, rollouts = zip(*self._recent_states, strict=True)
            states = concatenate(list(rollouts))
            draws = (rows_of(states, torch.from_numpy(rng.integers(sum(counts), size=size))) for _ in range(batches))
        else:
            raise UsageError(f"task {self.task} has no states yet: collect and update before you end it")
        return (on_device({key: draw[key] for key in STATE_KEYS if key in draw}, self.device) for draw in draws)

    def penalty(self, batch: Batch) -> Tensor | None:
        """A loss that each gradient step adds to the algorithm's. Its gradient reaches a shared encoder too."""
        return None

    def batches(self) -> Iterator[Batch]:
        """The algorithm's batches, to which a method may add what its `penalty` needs."""
        for batch in super().batches():
            self._latest_batch = batch
            yield batch

    @compilable
    def take_gradient_step(self, batch: Batch) -> Any:
        """The algorithm's step, with the `penalty`."""
        step = super().take_gradient_step  # type: ignore[misc]
        self._task_gradient_steps += 1
        if (penalty := self.penalty(batch)) is None:
            return step(batch)
        if not (isinstance(penalty, Tensor) and penalty.requires_grad):  # such as the sum of no terms
            self.record(idle_penalty=abs(penalty))
            return step(batch)
        self.record(penalty=penalty)
        with adding_gradient_of(penalty, parts.parts_of(self, Optimizer)):
            return step(batch)

    def update(self) -> dict[str, float]:
        """The algorithm's update, within a task."""
        self._require_task()
        if not self.replays:
            self._keep_states(cast(RolloutDataManager, self.data).storage.batch)
        metrics = super().update()
        batch, self._latest_batch = self._latest_batch, None
        if batch is None or not self._task_gradient_steps:
            raise UsageError(
                f"{type(self).__name__}.update goes around the method: it must call self.take_gradient_step(batch) "
                "for each batch in self.batches()"
            )
        if metrics.pop("idle_penalty", 0) and any(each.requires_grad for each in self.shared_parameters.values()):
            raise UsageError(
                "the penalty has no gradient, so it would protect nothing: return a tensor that is computed from "
                "shared_parameters or distribution(), without detach, item or no_grad"
            )
        period = self.config.plasticity_period
        if period and self.steps // period > self._measured_steps // period:
            self._measured_steps = self.steps
            metrics |= {
                "dormant_share": plasticity.dormant_share(self.policy_of(self.task), batch),
                "weight_norm": plasticity.norm(parts.actor_parameters(self.policy).values()),
                "gradient_norm": plasticity.gradient_norm(parts.parts_of(self, Optimizer)),
            }
        return {**metrics, "task": self.task}

    def _require_task(self) -> None:
        if self.task != len(self.heads):
            raise UsageError("no task is under way: call begin_task(env, steps) first")

    def _keep_states(self, rollout: Batch) -> None:
        count, recent = len(rollout["reward"]), self._recent_states
        rows = torch.from_numpy(np.random.default_rng([self.seed, self.steps]).permutation(count)[: self.states_needed])
        recent.append((len(rows), rows_of({key: rollout[key] for key in STATE_KEYS if key in rollout}, rows)))
        kept = sum(count for count, _ in recent)
        while len(recent) > 1 and kept - recent[0][0] >= self.states_needed:
            kept -= recent.pop(0)[0]

    def _resettable(self) -> dict[str, list[Tensor]]:
        branches = parts.critic_towers(self)
        last_layers = [weight for branch in branches for weight in parts.last_layer(branch).parameters()]
        normalizers = self.policy.normalizer, *parts.parts_of(self, ReturnScale)
        return {
            "heads": [*parts.head_parameters(self.policy).values(), *last_layers],
            "critics": [tensor for branch in branches for tensor in (*branch.parameters(), *branch.buffers())],
            "temperatures": parts.temperatures(self),
            "normalizers": [buffer for normalizer in normalizers for buffer in normalizer.buffers()],
        }

    def _start_again(self) -> None:
        """Give the parts that are not kept the values that they were built with."""
        config, data = self.config, self.data
        is_kept = {
            "heads": not config.head_per_task,
            "critics": config.keep_critics,
            "temperatures": config.keep_schedules,
            "normalizers": config.keep_normalizers,
        }
        with torch.no_grad():
            for part, tensors in self._resettable().items():
                for tensor, first in () if is_kept[part] else zip(tensors, self._first_values[part], strict=False):
                    tensor.copy_(first)
        for target in parts.parts_of(self, Target):
            target.update(1.0)
        if not config.keep_schedules:
            self.schedule_start = self.steps
        if not config.keep_normalizers:
            data.forget_statistics()


@functools.cache
def _combined(method: type[Method], algo: Any) -> Any:
    if not (isinstance(algo, type) and issubclass(algo, OnPolicyAgent | OffPolicyAgent)):
        raise UsageError(f"a method goes on an algorithm's class, such as PPO or SAC, not on {algo!r}")
    if issubclass(algo, Method) or issubclass(method, Agent):
        raise UsageError("an agent has one method: to join two, write a class that inherits from both")
    if not all(any(name in vars(parent) for parent in algo.__mro__) for name in ("batches", "take_gradient_step")):
        raise UsageError(f"{algo.__name__} needs batches() and take_gradient_step(batch), as PPO and SAC have")
    if shared := sorted(method.method_config.__dataclass_fields__.keys() & algo.config_class.__dataclass_fields__):
        raise UsageError(f"{shared[0]} is a setting of both {method.__name__} and {algo.__name__}: rename one")
    name, home = f"{method.__name__}{algo.__name__}", {"__module__": __name__}
    config: Any = type(f"{name}Config", (algo.config_class, method.method_config), home)
    return type(name, (method, algo), home | {"config_class": dataclass(frozen=True, kw_only=True)(config)})


def taken_apart(kind: type[Agent[Any, Any]]) -> tuple[type[Method] | None, type[Agent[Any, Any]]]:
    """The method and the algorithm of a class that `on` made. Any other class has no method of its own."""
    bases: Any = kind.__bases__ if kind.__module__ == __name__ else (None, kind)
    return bases[0], bases[1]
