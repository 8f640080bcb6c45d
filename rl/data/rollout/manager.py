"""Collects rollouts for on-policy algorithms."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rl.common.machine import Device, require_memory
from rl.common.settings import Count, Fraction
from rl.common.spaces import nbytes
from rl.common.tree import CPU, Array, Batch, Tree, take, to_tensors
from rl.common.validation import require
from rl.data.attributes import changeable
from rl.data.collect.acting import ActFn
from rl.data.manager import Collection, DataManager, RewardFn, checked_rewards
from rl.data.rollout.advantages import discounted_sums, generalized_advantages
from rl.data.rollout.storage import RolloutStorage
from rl.data.step import Step
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.nn.normalizers import CLIP, RunningNorm
from rl.nn.ranks import ALONE, Ranks
from rl.nn.value_norm import ValueNorm

FEW_LANES, MOST_STEPS_IN_A_GRAPH = 256, 4
RESERVED = {
    *("obs", "reward", "terminated", "truncated", "next_obs", "next_state", "next_value", "advantage", "value_target"),
    *("restart", "episode_start", "row"),
}


class _Counted(NamedTuple):
    """A rollout that the reward scale has taken in, with the statistics and the running returns from before it."""

    storage: RolloutStorage
    norm: RunningNorm
    statistics: dict[str, Tensor]
    returns: Array


class RolloutDataManager(DataManager):
    """Collects `rollout_length` steps from each environment, or with None, whole episodes.

    `act_fn(obs)` returns a dict with "action" and "value". With "state" it is recurrent, and is called as
    `act_fn(obs, state)`. If it has an `action_mask` parameter, it gets the environment's masks there. Other
    keys are stored and come back in batches.

    `episodes_per_update` is the number of whole episodes for each environment. `norm_rewards` scales rewards
    by the running spread of the discounted return. `sequence_length` keeps runs of steps together in batches.
    To spare `act_fn` the work, `score_fn(batch)` may add "value" and other keys to the finished rollout, and
    `value_fn(obs, state)` may give the values to bootstrap from. `seed` fixes the environments and the shuffling.

    Batches have the `step_info_keys` under "info", "next_obs" with `keep_next_obs`, and in a game "agent" and "row".
    `reward_fn(batch)` gives the rewards to learn from, before `norm_rewards`. With `stagger_episodes`, a simulator's
    first episodes time out at random steps. A `value_norm` takes in each rollout's "value_target", and standardises
    that and "value" in the sampler's batches.
    """

    period_name = "rollout_length"
    batch_size: int = changeable(Count)
    rollout_length: int | None = changeable(Count | None)
    gamma: float = changeable(Fraction)
    lambda_: float = changeable(Fraction)
    sequence_length: int = changeable(Count)
    norm_advantages: bool = changeable(bool)
    norm_rewards: bool = changeable(bool)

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
        peers: Ranks = ALONE,
        step_info_keys: Sequence[str] = (),
        keep_next_obs: bool = False,
        reward_fn: RewardFn | None = None,
        stagger_episodes: bool = False,
        value_norm: ValueNorm | None = None,
    ) -> None:
        self.batch_size, self.rollout_length, self.sequence_length = batch_size, rollout_length, sequence_length
        self.gamma, self.lambda_ = gamma, lambda_
        require(
            batch_size % sequence_length == 0, f"batch_size must be a multiple of sequence_length ({sequence_length})"
        )
        require(rollout_length is None or episodes_per_update == 1, "episodes_per_update needs rollout_length=None")
        require(rollout_length or peers.size == 1, "ranks must make equal numbers of updates: set rollout_length")
        super().__init__(
            ensure_vec_env(env), act_fn, device, seed, use_action_masks, episodes_per_update, step_info_keys
        )
        if stagger_episodes:
            self.collector.stagger_episodes()
        self._keeps_next_obs, self._reward_fn, self._value_norm = keep_next_obs, reward_fn, value_norm
        self._advantages_of: list[tuple[Tensor, int]] = []  # the rewards and the advantages, as last computed
        needed = (rollout_length or 1) * self.nenv * nbytes(self.env.single_observation_space) * (1 + keep_next_obs)
        require_memory(needed, "a rollout", "lower rollout_length or num_envs")
        self.norm_advantages, self.norm_rewards = norm_advantages, norm_rewards
        self.storage = RolloutStorage(self.nenv, self.rollout_length, self.device)
        self.return_norm = RunningNorm()
        self._returns = np.zeros(self.nenv)  # discounted, of the episodes under way
        self._counted: _Counted | None = None
        self._score_fn, self._value_fn, self._peers = score_fn, value_fn, peers
        self._generator = torch.Generator().manual_seed(int(np.random.default_rng(seed).integers(2**63)))

    @property
    def period(self) -> int | None:
        return self.rollout_length

    def some_steps(self, count: int) -> Batch:
        return {key: take(self.storage.batch[key], slice(count)) for key in ("action", "reward") if len(self.storage)}

    def forget_statistics(self) -> None:
        self.return_norm = RunningNorm()

    def rollout(self) -> int:
        """Collect a rollout and compute its advantages. Returns the number of transitions."""
        return self._collect()

    def sampler(self) -> Iterator[Batch]:
        """Shuffled batches that cover each transition of the rollout once."""
        if len(self.storage) and ("advantage" not in self.storage.batch or self._has_new_rewards()):
            self.compute_advantages()
        batches = self.storage.sampler(self.batch_size, sequence_length=self.sequence_length, generator=self._generator)
        if (norm := self._value_norm) is None:
            return batches
        return (batch | {key: norm(batch[key]) for key in ("value", "value_target")} for batch in batches)

    def compute_advantages(self) -> None:
        """Compute the advantages again, after a change to `storage.batch`, `gamma` or `lambda_`.

        Under `norm_rewards`, the rewards as they are now take the place of the rollout's earlier ones in the scale.
        """
        batch, reward = self.storage.batch, self.storage.column("reward").float()
        if self.agents:
            batch["row"] = torch.arange(len(reward), device=self.device)
            batch["agent"] = self.storage.positions() % len(self.agents)
        if self._reward_fn is not None:
            reward = checked_rewards(self._reward_fn, batch | {"reward": reward})
        if self.norm_rewards:
            self._track_returns(reward)
            reward = (reward / float(self.return_norm.std)).clamp(-CLIP, CLIP)
        self.storage.compute_advantages(self.gamma, self.lambda_, reward=reward)
        if self.norm_advantages and len(self.storage) * self._peers.size > 1:
            _, mean, variance = self._peers.moments(batch["advantage"])
            batch["advantage"] = (batch["advantage"] - mean) / (variance.sqrt() + 1e-8)
        self._advantages_of = [(batch[key], batch[key]._version) for key in ("reward", "advantage", "value_target")]

    def advantages(
        self,
        reward: Tensor,
        value: Tensor,
        next_value: Tensor,
        *,
        gamma: float | None = None,
        lambda_: float | None = None,
    ) -> Tensor:
        """GAE for any reward and value, such as a second critic's, with a row for each of `storage.batch`.

        `next_value` is the value of "next_obs". The result is not standardised: add `value` for the critic's targets.
        """
        storage = self.storage
        gamma, lambda_ = self.gamma if gamma is None else gamma, self.lambda_ if lambda_ is None else lambda_
        flags = storage.column("terminated"), storage.last_steps()
        return generalized_advantages(reward, value, next_value, *flags, gamma, lambda_, longest=storage.longest)

    def absorb(self, item: RolloutStorage) -> None:
        self.storage = item
        if "value" not in item.batch and self._score_fn is not None:
            with torch.no_grad():
                item.batch.update(self._score_fn(item.batch))
        self.compute_advantages()
        if self._value_norm is not None:
            self._value_norm.update(item.batch["value_target"], self._peers)

    def continue_from(self, old: Self, keep_buffer: bool, warm_up: bool = False) -> None:
        super().continue_from(old, keep_buffer, warm_up)
        self.return_norm = old.return_norm  # the critic has learned values on this scale
        self._advantages_of = old._advantages_of
        self.storage, self._counted = old.storage, old._counted  # it may not have been learned from yet

    def state_dict(self) -> dict[str, Any]:
        """All that an exact resume needs. That includes the latest rollout until `sampler` has been used on it."""
        own: dict[str, Any] = {"return_norm": self.return_norm.state_dict(), "returns": self._returns.tolist()}
        if len(self.storage) and not self.storage.was_sampled:
            own["rollout"] = self.storage.state_dict()
            if self._has_new_rewards():
                del own["rollout"]["batch"]["advantage"]
            if counted := self._already_counted():
                own["before_rollout"] = {"return_norm": counted.statistics, "returns": counted.returns.tolist()}
        return {**super().state_dict(), **own, "generator": self._generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.return_norm.load_state_dict(state["return_norm"])
        self._returns = np.array(state["returns"])
        self._generator.set_state(state["generator"])
        self.storage = RolloutStorage(self.nenv, self.rollout_length, self.device)
        if "rollout" in state:
            self.storage = self._storage_from(state["rollout"])
            kept = [self.storage.batch.get(key) for key in ("reward", "advantage", "value_target")]
            self._advantages_of = [(each, each._version) for each in kept if each is not None]
        if before := copy.deepcopy(state.get("before_rollout")):
            self._counted = _Counted(self.storage, self.return_norm, before["return_norm"], np.array(before["returns"]))

    def _play(self, collection: Collection) -> Iterator[RolloutStorage | None]:
        collector, length = self.collector, self.rollout_length
        if (storage := collection.storage) is None:
            storage = collection.storage = RolloutStorage(self.nenv, length, self.device)
            if collector.holds_env:
                storage.continues = list(map(bool, collector.running))
        times = self._steps_in_a_graph()
        while True:
            if storage.longest and not collector.holds_env:
                self._truncate(storage)
            if length:
                step = collector.step(times=times if length - storage.longest >= times else 1)
            else:
                step = self._step_of_episodes(collection)
            collection.taken += step.times
            # Agents come and go, so their rollout is `length` steps of the game, however many each of them took.
            self._store(storage, step, length, collection.taken if self.agents else storage.longest + 1)
            if (
                (collection.taken if self.agents else storage.shortest) == length
                if length
                else not collection.episodes_left
            ):
                break
            yield None
        if not step.is_checked:
            collector.settle()
            self._bootstrap(storage)
        collection.is_complete = True
        yield storage

    def _steps_in_a_graph(self) -> int:
        """Several share the cost of calling it, and take longer to compile. With many lanes on a CPU, one is enough."""
        if self.collector.step_in_one_graph is None or (self.device == CPU and self.nenv > FEW_LANES):
            return 1
        return next(times for times in range(MOST_STEPS_IN_A_GRAPH, 0, -1) if (self.rollout_length or 1) % times == 0)

    def _store(self, storage: RolloutStorage, step: Step, length: int | None, number: int) -> None:
        """`number` counts the steps of this rollout from 1."""
        row, lanes, longest = dict(step.outputs), step.lanes, storage.longest
        if not longest:
            clashes = sorted((RESERVED | ({"agent"} if self.agents else set())) & row.keys())
            require(not clashes, f"act_fn may not return {clashes}: rename them")
            require("value" in row or self._score_fn, 'act_fn must return "value" for rollouts')
        elif longest == length:  # lanes that step together can't wait for the others
            lanes = np.intersect1d(lanes, np.flatnonzero(np.array(storage.lengths) < length)).tolist()
        row["obs"], row["reward"] = step.obs, step.reward
        if step.ended is not None:
            row["terminated"], row["truncated"] = step.terminated, step.truncated
        if self._keeps_next_obs or not step.is_checked:
            row["next_obs"] = step.next_obs
        if not step.is_checked:
            row |= {} if step.next_state is None else {"next_state": step.next_state}
        elif (length and number >= length) or (step.ended is not None and step.truncated.any()):
            row["next_value"] = self._value_of(step.next_obs, step.next_state)
        if not step.is_checked and len(lanes) == self.nenv:
            storage.append(row, step.times)
        else:
            storage.insert(row, lanes=None if len(lanes) == self.nenv else lanes)
        self.steps += len(lanes) * step.times

    def _bootstrap(self, storage: RolloutStorage) -> None:
        """For a simulator, whose time-outs weren't known at the time. The critic gets batches of the usual size."""
        batch = storage.batch
        needed = (storage.last_steps() & ~batch["terminated"]).nonzero().flatten()
        next_obs, state = (
            batch["next_obs"] if self._keeps_next_obs else batch.pop("next_obs"),
            batch.pop("next_state", None),
        )
        for rows in needed.split(self.nenv) if len(needed) else ():
            padded = torch.cat([rows, rows[-1:].expand(self.nenv - len(rows))])
            values = self._value_of(take(next_obs, padded), None if state is None else take(state, padded))
            batch["next_value"][rows] = values.reshape(self.nenv)[: len(rows)].float()

    def _truncate(self, storage: RolloutStorage) -> None:
        """The environments were used for something else in mid-rollout, so their episodes ended there."""
        collector, lengths = self.collector, storage.lengths
        running, ages = compress(collector.all_lanes, collector.running), collector.lengths
        lanes = [lane for lane in running if ages[lane] and lengths[lane] not in (0, self.rollout_length)]
        storage.truncate(lanes, self._value_of(collector.obs, collector.state))

    def _storage_from(self, state: dict[str, Any]) -> RolloutStorage:
        return RolloutStorage.from_state(copy.deepcopy(state), self.rollout_length, self.device)

    def _joint_step(self, rows: Tensor) -> tuple[Batch, Tensor]:
        positions, width = self.storage.positions(), len(self.agents)
        row_at = positions.new_full((self.storage.active.size,), -1)
        row_at[positions] = torch.arange(len(positions), device=self.device)
        joint = row_at.reshape(-1, width)[positions[rows] // width]
        return take(to_tensors(self.storage.batch, self.device), joint), joint >= 0

    def _has_new_rewards(self) -> bool:
        """Whether the rewards were edited since the advantages were computed, and those were left as they are."""
        batch, keys = self.storage.batch, ("reward", "advantage", "value_target")
        pairs = zip(keys, self._advantages_of, strict=False)
        are_same = [batch.get(key) is tensor and tensor._version == version for key, (tensor, version) in pairs]
        return are_same == [False, True, True]

    def _value_of(self, obs: Tree, state: Tree) -> Any:
        collector = self.collector
        if self._value_fn is None:
            return collector.ask(obs, state, collector.mask)["value"]
        inputs = [collector.tensors_of(obs)]
        if state is not None or collector.needs_state:
            inputs.append(None if state is None else collector.tensors_of(state))
        with torch.no_grad():
            return self._value_fn(*inputs)

    def _already_counted(self) -> _Counted | None:
        counted = self._counted
        return counted if counted and counted.storage is self.storage and counted.norm is self.return_norm else None

    def _track_returns(self, reward: Tensor) -> None:
        """Update the spread of the discounted return so far, R_t = r_t + gamma R_t-1. A rollout counts once."""
        storage, norm = self.storage, self.return_norm
        if counted := self._already_counted():
            norm.load_state_dict(counted.statistics)
        else:
            before = self._returns if storage.num_envs == self.nenv else np.zeros(storage.num_envs)
            counted = self._counted = _Counted(storage, norm, copy.deepcopy(norm.state_dict()), before)
        lengths = np.array(storage.lengths)
        took_part = lengths > 0
        ends = lengths.cumsum()[took_part]
        firsts, lasts = to_tensors((ends - lengths[took_part], ends - 1), self.device)
        carried = to_tensors((self.gamma * counted.returns * storage.continues)[took_part], self.device)
        rewards = reward.to(carried.dtype).index_add(0, firsts, carried)
        is_first = storage.last_steps().roll(1)
        returns = discounted_sums(rewards.flip(0), is_first.flip(0), self.gamma, storage.longest).flip(0)
        if storage.num_envs == self.nenv:  # or else it is from before `set_env`
            ended = storage.column("terminated").bool() | storage.column("truncated").bool()
            self._returns = np.zeros(self.nenv)
            self._returns[took_part] = returns.masked_fill(ended, 0)[lasts].tolist()
        norm.update(returns.cpu(), self._peers)
