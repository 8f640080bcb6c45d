"""ClonEx (Wolczyk et al., 2022): clone the earlier tasks' behaviour, and explore with the best of their heads."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import flatdim
from torch import Tensor

from rl.common.limits import memory_in_use, nbytes, require_memory
from rl.continual.method import Method, MethodConfig
from rl.continual.trees import map_leaves, on_device
from rl.eval import rl_evaluate
from rl.nn import Architecture, Policy, kl_divergence, outputs_of
from rl.types import Batch, Count, NonNegative, Tree

BYTES_AROUND_A_BATCH = 1000  # its dicts, and its arrays' headers


@dataclass(frozen=True, kw_only=True)
class ClonExConfig(MethodConfig):
    penalty_coef: NonNegative = 100.0
    """The weight of the cloning loss, lambda."""
    memory_states: Count = 10_000
    """How many states of each task are kept, with the policy's outputs for them."""
    memory_batch_size: Count = 64
    """How many of them each gradient step clones."""


class Memory:
    """Each task's batches of states and outputs, as arrays. They may be gigabytes, so loading makes no copy."""

    def __init__(self) -> None:
        self.tasks: list[list[Batch]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"tasks": self.tasks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tasks = [list(batches) for batches in state["tasks"]]


class _Endless(Exception):
    """An episode has lasted longer than the whole task will."""


class ClonEx(Method):
    """Each gradient step also clones one batch of one earlier task, and the tasks take turns."""

    method_config = ClonExConfig
    needs_distribution = True
    unsaved_attributes = ("_explorer_policy", "_program_bytes")

    def build(self, architecture: Architecture) -> None:
        super().build(architecture)
        self.memory, self.cloned_batches = Memory(), 0
        self.explorer: int | None = None
        """The earlier task whose head plays this one's warm-up."""
        self._explorer_policy: Policy | None = None
        self._program_bytes = memory_in_use()

    @property
    def states_needed(self) -> int:
        return int(self.config.memory_states)

    def check_task_count(self, count: int) -> None:
        """The states of all tasks but the last must fit in memory, beside the program and any replay buffer."""
        config, policy, data = self.config, self.policy, self.data
        size, obs_bytes = min(config.memory_batch_size, config.memory_states), nbytes(policy.observation_space)
        floats = 3 * flatdim(policy.action_space) + math.prod(policy.state_shape or [0])  # action, outputs and state
        task_bytes = config.memory_states * (obs_bytes + 4 * floats + BYTES_AROUND_A_BATCH // size)
        needed = self._program_bytes + max(count - 1, 1) * task_bytes
        needed += size * (obs_bytes + 8 * sum(config.hidden))  # a batch on its way through the actor
        # With no buffer, it keeps the latest states, and a copy that is drawn from.
        needed += data.stored_bytes or 2 * config.memory_states * obs_bytes
        what = f"ClonEx on {max(count, 2)} tasks, with {config.memory_states:,} states of each earlier one,"
        require_memory(needed, what, "lower memory_states or memory_batch_size")

    def end_task(self) -> None:
        size, batches = min(self.config.memory_batch_size, self.config.memory_states), []
        with torch.no_grad():
            for states in self.sample_states(self.config.memory_states // size, size):
                batch = {"states": states, "outputs": outputs_of(self.distribution(states))}
                batches.append(map_leaves(lambda leaf: leaf.numpy(force=True).copy(), batch))
        super().end_task()
        self.memory.tasks.append(batches)

    def batches(self) -> Iterator[Batch]:
        for batch in super().batches():
            if self.memory.tasks:
                turn, task = divmod(self.cloned_batches, len(self.memory.tasks))
                stored = self.memory.tasks[task]
                batch["memory"] = {**on_device(stored[turn % len(stored)], self.device), "head": self.heads[task]}
                self.cloned_batches += 1
            yield batch

    def penalty(self, batch: Batch) -> Tensor | None:
        """lambda E_s KL(pi_then(s), pi(s)), with the head of the states' own task"""
        if (memory := batch.get("memory")) is None:
            return None
        now = outputs_of(self.distribution(memory["states"], memory["head"]))
        loss: Tensor = self.config.penalty_coef * kl_divergence(memory["outputs"], now).mean()
        return loss

    def begin_task(self, env: Any, steps: int) -> None:
        super().begin_task(env, steps)
        self.explorer = self._explorer_policy = None
        if self.task > 0 and self.data.warm_up_left and self.config.warm_up:
            self.explorer = self.task - 1
            with contextlib.suppress(_Endless):
                if self.task > 1:
                    self.explorer = max(range(self.task), key=self._return_of)

    def act(self, obs: Tree, state: Tensor | None = None, action_mask: Tensor | None = None) -> Batch:  # type: ignore[override]
        """In a new task's warm-up, an old head plays in place of random actions."""
        if self.explorer is not None and self.data.random_steps_left:
            policy = self._explorer_policy = self._explorer_policy or self.policy_of(self.explorer)
            action, state = policy(obs, state, action_mask=action_mask, deterministic=False, generator=self.generator)
            return {"action": action} if state is None else {"action": action, "state": state}
        return super().act(obs, action_mask=action_mask, **({} if state is None else {"state": state}))

    def _return_of(self, task: int) -> float:
        """Of one episode of the new task, played by an earlier one's head."""
        policy, steps = self.policy_of(task), itertools.count(self.task_start)

        def stop_if_endless(*_: Any) -> None:
            if next(steps) > self.task_end:
                raise _Endless

        policy.register_forward_pre_hook(stop_if_endless)
        result = rl_evaluate(self.env, policy, 1, seed=self.seed + self.steps, deterministic=False)
        assert result is not None
        return float(result["mean_reward"])
