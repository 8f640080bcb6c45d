"""Collects rollouts for on-policy algorithms."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rl.common.machine import Device, require_memory
from rl.common.settings import Count, Fraction, checked
from rl.common.spaces import nbytes
from rl.common.tree import Batch, Tree
from rl.common.validation import require
from rl.data.collector import ActFn, Step
from rl.data.manager import DataManager
from rl.data.rollout_storage import RolloutStorage
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.nn.normalizers import CLIP, RunningNorm
from rl.nn.peers import ALONE, Peers

RESERVED = {"obs", "reward", "terminated", "truncated", "next_value", "advantage", "value_target", "restart"}


class RolloutDataManager(DataManager):
    """Collects `rollout_length` steps from each environment, or with None, whole episodes.

    `act_fn(obs)` returns a dict with "action" and "value". With "state" it is recurrent, and is called as
    `act_fn(obs, state)`. If it has an `action_mask` parameter, it gets the environment's masks there. Other
    keys are stored and come back in batches.

    `episodes_per_update` is the number of whole episodes for each environment. `norm_rewards` scales rewards
    by the running spread of the discounted return. `sequence_length` keeps runs of steps together in batches.
    To spare `act_fn` the work, `score_fn(batch)` may add "value" and other keys to the finished rollout, and
    `value_fn(obs, state)` may give the values to bootstrap from. `seed` fixes the environments and the shuffling.
    """

    def __init__(
        self,
        env: EnvLike,
        act_fn: ActFn,
        device: Device,
        batch_size: int = 32,
        rollout_length: int | None = None,
        gamma: float = 0.99,
        lambda_: float = 0.95,
        norm_advantages: bool = False,
        *,
        seed: int | None = None,
        episodes_per_update: int = 1,
        norm_rewards: bool = False,
        sequence_length: int = 1,
        use_action_masks: bool = True,
        score_fn: Callable[[Batch], Batch] | None = None,
        value_fn: Callable[..., Tensor] | None = None,
        peers: Peers = ALONE,
    ) -> None:
        self.batch_size: int = checked("batch_size", batch_size, Count)
        self.rollout_length: int | None = checked("rollout_length", rollout_length, Count | None)
        self.gamma: float = checked("gamma", gamma, Fraction)
        self.lambda_: float = checked("lambda_", lambda_, Fraction)
        self.sequence_length: int = checked("sequence_length", sequence_length, Count)
        require(
            batch_size % sequence_length == 0, f"batch_size must be a multiple of sequence_length ({sequence_length})"
        )
        require(rollout_length is None or episodes_per_update == 1, "episodes_per_update needs rollout_length=None")
        require(rollout_length or peers.size == 1, "ranks must make equal numbers of updates: set rollout_length")
        super().__init__(ensure_vec_env(env), act_fn, device, seed, use_action_masks, episodes_per_update)
        needed = (rollout_length or 1) * self.nenv * nbytes(self.env.single_observation_space)
        require_memory(needed, "a rollout", "lower rollout_length or num_envs")
        self.norm_advantages, self.norm_rewards = norm_advantages, norm_rewards
        self.storage = RolloutStorage(self.nenv, self.rollout_length, self.device)
        self.return_norm = RunningNorm()
        self._returns = [0.0] * self.nenv
        self._score_fn, self._value_fn, self._peers = score_fn, value_fn, peers
        self._generator = torch.Generator().manual_seed(int(np.random.default_rng(seed).integers(2**63)))

    @property
    def period(self) -> int | None:
        return self.rollout_length

    def rollout(self) -> int:
        """Collect a rollout and compute its advantages. Returns the number of transitions."""
        return self._collect()

    def sampler(self) -> Iterator[Batch]:
        """Shuffled batches that cover each transition of the rollout once."""
        return self.storage.sampler(self.batch_size, sequence_length=self.sequence_length, generator=self._generator)

    def compute_advantages(self) -> None:
        """Compute the advantages again, after a change to `storage.batch["reward"]`."""
        batch = self.storage.batch
        reward = (batch["reward"] / float(self.return_norm.std)).clamp(-CLIP, CLIP) if self.norm_rewards else None
        self.storage.compute_advantages(self.gamma, self.lambda_, reward=reward)
        if self.norm_advantages:
            count, mean, variance = self._peers.moments(batch["advantage"])
            if count > 1:
                batch["advantage"] = (batch["advantage"] - mean) / (variance.sqrt() + 1e-8)

    def experience(self) -> Iterator[RolloutStorage | None]:
        storage = RolloutStorage(self.nenv, self.rollout_length, self.device)
        if self.collector.holds_env:
            storage._continues = list(self.collector.running)
        if self.rollout_length is None:
            episodes_left = self.episodes_per_update * self.nenv
            for step in self.collector.whole_episodes(self.episodes_per_update):
                self._store(storage, step)
                episodes_left -= sum(not self.collector.running[lane] for lane in step.lanes)
                if episodes_left:
                    yield None
                    if not self.collector.holds_env:
                        self._truncate(storage)
        else:
            while True:
                self._store(storage, self.collector.step(range(self.nenv)))
                if min(storage.lengths) == self.rollout_length:
                    break
                yield None
                if not self.collector.holds_env:
                    self._truncate(storage)
        yield storage

    def absorb(self, item: RolloutStorage) -> None:
        self.storage = item
        if "value" not in item.batch and self._score_fn is not None:
            with torch.no_grad():
                item.batch.update(self._score_fn(item.batch))
        if self.norm_rewards:
            self._track_returns()
        self.compute_advantages()

    def continue_from(self, old: Self, keep_buffer: bool, warm_up: bool = False) -> None:
        super().continue_from(old, keep_buffer, warm_up)
        self.return_norm = old.return_norm  # the critic has learned values on this scale

    def state_dict(self) -> dict[str, Any]:
        own = {"return_norm": self.return_norm.state_dict(), "returns": self._returns}
        return {**super().state_dict(), **own, "generator": self._generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.return_norm.load_state_dict(state["return_norm"])
        self._returns = list(state["returns"])
        self._generator.set_state(state["generator"])

    def _store(self, storage: RolloutStorage, step: Step) -> None:
        row, lanes, length = step.outputs, step.lanes, self.rollout_length
        if not any(storage.lengths):
            require(not RESERVED & row.keys(), f"act_fn may not return {sorted(RESERVED & row.keys())}: rename them")
            require("value" in row or self._score_fn, 'act_fn must return "value" for rollouts')
        fullest = max(storage.lengths) + 1
        if length and fullest > length:  # environments that step in lockstep can't wait for the others
            lanes = [lane for lane in lanes if storage.lengths[lane] < length]
        row["obs"], row["reward"] = step.obs, step.reward
        if True in step.terminated:
            row["terminated"] = step.terminated
        if True in step.truncated or (length and fullest >= length):
            row["truncated"], row["next_value"] = step.truncated, self._value_of(step.next_obs)
        storage.insert(row, lanes=lanes)
        self.steps += len(lanes)

    def _truncate(self, storage: RolloutStorage) -> None:
        """The environments were used for something else in mid-rollout, so their episodes ended there."""
        lanes = [lane for lane, length in enumerate(storage.lengths) if length and length != self.rollout_length]
        storage.truncate([lane for lane in lanes if self.collector.running[lane]], self._value_of(self.collector.obs))

    def _value_of(self, obs: Tree) -> Any:
        collector, value_fn = self.collector, self._value_fn
        if value_fn is None:
            return collector.ask(obs, collector.state, collector.mask)["value"]
        return collector.ask(obs, collector.state, None, lambda *inputs: {"value": value_fn(*inputs)})["value"]

    def _track_returns(self) -> None:
        batch, returns = self.storage.batch, []
        steps = zip(batch["reward"].tolist(), (batch["terminated"] | batch["truncated"]).tolist(), strict=True)
        for lane, length in enumerate(self.storage.lengths):
            total = self._returns[lane] if self.storage._continues[lane] else 0.0
            for _, (reward, ended) in zip(range(length), steps, strict=False):
                returns.append(total := self.gamma * total + reward)
                total *= not ended
            self._returns[lane] = total
        self.return_norm.update(torch.tensor(returns, dtype=torch.float64), self._peers)
