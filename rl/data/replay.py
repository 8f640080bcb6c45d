"""Collects and samples transitions for off-policy algorithms."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from torch import Tensor

from rl.common.machine import Device
from rl.common.settings import Count, Fraction, Natural, checked
from rl.common.spaces import nbytes
from rl.common.tree import Array, Batch, Tree, take, to_numpy, to_tensors
from rl.common.validation import require
from rl.data.boundary import require_rows
from rl.data.collector import ActFn, Step
from rl.data.hindsight import Hindsight, Strategy
from rl.data.history import with_history
from rl.data.manager import DataManager
from rl.data.priorities import Priorities
from rl.data.replay_buffer import BatchedReplayBuffer, ReplayBuffer
from rl.envs.ensure import EnvLike, ensure_vec_env

RESERVED = {"obs", "next_obs", "reward", "terminated", "discount", "weight", "index"}
STATISTICS_BATCH = 1024


class ReplayBufferDataManager(DataManager):
    """Steps the environments into `buffer`, and samples from it.

    `act_fn` is as for `RolloutDataManager`, with no need for "value". With `update_period=None`, each
    collection is `episodes_per_update` whole episodes for each environment. A buffer's `obs_history_len`
    stacks the observations, unless the environment already does.

    With `n_step` above 1, `reward` is the discounted sum of up to that many, and batches have `discount`, the
    factor on the value of `next_obs`. With a `priority_alpha` above 0 they have `weight` and `index`: pass the
    errors to `update_priorities`. `hindsight` gives a `hindsight_share` of each batch a goal that was reached.
    `seed` fixes the environments and the sampling.
    """

    def __init__(
        self,
        buffer: ReplayBuffer | BatchedReplayBuffer,
        env: EnvLike,
        act_fn: ActFn,
        device: Device,
        learning_starts: int = 1000,
        update_period: int | None = 1,
        *,
        seed: int | None = None,
        episodes_per_update: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        priority_alpha: float = 0.0,
        hindsight: Strategy | None = None,
        hindsight_share: float = 0.8,
        use_action_masks: bool = True,
    ) -> None:
        self.learning_starts: int = checked("learning_starts", learning_starts, Natural)
        self.update_period: int | None = checked("update_period", update_period, Count | None)
        self.n_step: int = checked("n_step", n_step, Count)
        self.gamma: float = checked("gamma", gamma, Fraction)
        require(update_period is None or episodes_per_update == 1, "episodes_per_update needs update_period=None")
        self.buffer = buffer if isinstance(buffer, BatchedReplayBuffer) else BatchedReplayBuffer(buffer)
        env = with_history(ensure_vec_env(env), self.buffer.obs_history_len)
        require(
            self.buffer.n == env.num_envs,
            f"there are {env.num_envs} environments and {self.buffer.n} replay buffers: "
            "pass a BatchedReplayBuffer with one ReplayBuffer for each environment",
        )
        super().__init__(env, act_fn, device, seed, use_action_masks, episodes_per_update)
        ring = self.buffer.ring
        ring.require_room(nbytes(env.single_observation_space) // ring.history + nbytes(env.single_action_space))
        alpha = checked("priority_alpha", priority_alpha, Fraction)
        self._priorities = Priorities(ring.rows, alpha) if alpha else None
        self._admitted, self._seen = np.zeros_like(ring.counts), np.zeros_like(ring.counts)
        strategy = checked("hindsight", hindsight, Strategy | None)
        self._hindsight = (
            Hindsight(env, strategy, checked("hindsight_share", hindsight_share, Fraction)) if strategy else None
        )
        self._rng = np.random.default_rng(None if seed is None else [seed, 1])
        self._random_since = self._filling_since = 0  # the steps at which each kind of warm-up began

    @property
    def random_steps_left(self) -> int:
        """How many more transitions should be played with random actions."""
        return max(self._random_since + self.learning_starts - self.steps, 0)

    @property
    def learning_starts_at(self) -> int:
        """The value of `steps` at which learning starts, or starts again after the buffer was dropped."""
        return self._filling_since + self.learning_starts

    @property
    def warm_up_left(self) -> int:
        """How many more transitions must be collected before learning starts."""
        return max(self.learning_starts_at - self.steps, 0)

    @property
    def period(self) -> int | None:
        return self.update_period

    @property
    def is_warming_up(self) -> bool:
        return bool(self.warm_up_left)

    def step_until_update(self) -> int:
        """Take `update_period` steps, and at first go on until `learning_starts`. Returns the transitions taken."""
        return self._collect()

    def sample(self, batch_size: int, *, priority_beta: float = 1.0) -> Batch:
        """Tensors `obs`, `action`, `reward`, `next_obs`, `terminated` (0.0 or 1.0) and the extras."""
        require(batch_size >= 1, f"batch_size must be 1 or more, not {batch_size}")
        ring, extras = self.buffer.ring, {}
        if self._priorities is None or not len(self.buffer):
            rows = ring.uniform_rows(batch_size, self._rng)
        else:
            self._admit_new_rows(self._priorities)
            rows, weights = self._priorities.sample(batch_size, priority_beta, self._rng)
            extras = {"index": rows, "weight": weights}
        batch = self._gather_windows(rows) if self.n_step > 1 or self._hindsight else ring.gather(rows)
        tensors: Batch = to_tensors(batch | extras, self.device)
        return tensors

    def update_priorities(self, index: Tensor, errors: Tensor) -> None:
        """Set the priorities of a batch's `index` from the size of its TD errors."""
        require(self._priorities, "this manager has no priorities: set priority_alpha above 0")
        assert self._priorities is not None
        self._priorities.update(to_numpy(index), to_numpy(errors).reshape(len(index)))

    def new_observations(self) -> Iterator[Tree]:
        """Batches of the observations that were stored since the last call, for running statistics."""
        ring = self.buffer.ring
        rows, self._seen = self._rows_since(self._seen), ring.counts.copy()
        for start in range(0, len(rows), STATISTICS_BATCH):
            yield to_tensors(ring.observations(rows[start : start + STATISTICS_BATCH]), self.device)

    def experience(self) -> Iterator[Step]:
        taken = 0
        while self.warm_up_left or taken < (self.update_period or 1):
            if self.update_period:
                steps: Iterable[Step] = [self.collector.step(range(self.nenv))]
            else:
                steps = self.collector.whole_episodes(self.episodes_per_update)
            for step in steps:
                taken += 1
                self.steps += len(step.lanes)
                yield step

    def absorb(self, item: Step) -> None:
        if not self.buffer.ring.fields:
            clashes = sorted(RESERVED & item.outputs.keys())
            require(not clashes, f"act_fn may not return {clashes}: rename them")
            require_rows(item.outputs, self.nenv)
        terminated = np.array(item.terminated)
        fields = {**item.outputs, "reward": item.reward, "terminated": terminated.astype(np.float32)}
        values = item.obs, item.next_obs, fields, np.array(item.first), terminated | item.truncated
        lanes = np.array(item.lanes)
        self.buffer.ring.add(lanes, *(values if len(lanes) == self.nenv else take(values, lanes)))

    def continue_from(self, old: Self, keep_buffer: bool, warm_up: bool = False) -> None:
        super().continue_from(old, keep_buffer, warm_up)
        self._random_since = self.steps if warm_up else old._random_since
        self._filling_since = old._filling_since if keep_buffer and not warm_up else self.steps
        if keep_buffer:
            require(
                (old.nenv, old.buffer.obs_history_len) == (self.nenv, self.buffer.obs_history_len),
                f"the replay buffer is laid out for {old.nenv} environments and their frame stack: "
                "pass the same again, or keep_buffer=False",
            )
            self.buffer, self._priorities, self._admitted = old.buffer, old._priorities, old._admitted
            self._seen = old._seen

    def state_dict(self) -> dict[str, Any]:
        stored = {
            "buffer": self.buffer.state_dict(),
            "priorities": self._priorities and self._priorities.state_dict(),
            "admitted": self._admitted,
            "seen": self._seen,
            "filling_since": self._filling_since,
        }
        own = {"rng": self._rng.bit_generator.state, "random_since": self._random_since, "replay": stored}
        return {**super().state_dict(), **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Without the "replay" part, the buffer starts empty and `learning_starts` applies again."""
        super().load_state_dict(state)
        self._rng.bit_generator.state = state["rng"]
        self._random_since, self._filling_since = state.get("random_since", 0), self.steps
        if stored := state.get("replay"):
            self.buffer.load_state_dict(stored["buffer"])
            self._seen = stored["seen"]
            # Format 1 doesn't say when the buffer began to fill.
            self._filling_since = stored.get("filling_since", max(self.steps - int(self.buffer.ring.counts.sum()), 0))
            if self._priorities and stored["priorities"]:
                self._priorities.load_state_dict(stored["priorities"])
                self._admitted = stored["admitted"]

    def _rows_since(self, counts: Array) -> Array:
        ring = self.buffer.ring
        new = np.minimum(ring.counts - counts, ring.sizes)
        lanes = np.repeat(np.arange(ring.lanes), new)
        return ring.rows_back(lanes, new.cumsum()[lanes] - 1 - np.arange(len(lanes)))

    def _admit_new_rows(self, priorities: Priorities) -> None:
        ring = self.buffer.ring
        if (ring.counts != self._admitted).any():
            rows = self._rows_since(self._admitted)
            # A new row pushes out the one a buffer's length before it, which keeps its frame a little longer.
            priorities.admit(rows, evicted=ring.shift(rows, -ring.sizes[rows % ring.lanes]))
            if (overrun := np.flatnonzero(ring.counts - self._admitted > ring.sizes)).size:
                stale = [ring.rows_back(lane, np.arange(ring.sizes[lane], ring.length)) for lane in overrun]
                priorities.admit(rows[:0], evicted=np.concatenate(stale))
            self._admitted = ring.counts.copy()

    def _gather_windows(self, rows: Array) -> Batch:
        """Each transition with up to `n_step` - 1 that follow it in its episode."""
        ring, ahead = self.buffer.ring, np.arange(self.n_step)
        later = np.minimum(ring.steps_after(rows), self.n_step - 1)[:, None]
        window = ring.shift(rows[:, None], np.minimum(ahead, later))
        batch, rewards = ring.gather(rows, window[:, -1]), ring.fields["reward"][window]
        if self._hindsight:
            self._hindsight.relabel(ring, batch, window, rewards, self._rng)
        batch["reward"] = (rewards * self.gamma**ahead * (ahead <= later)).sum(1).astype(np.float32)
        batch["terminated"] = ring.fields["terminated"][window[:, -1]]
        if self.n_step > 1:
            batch["discount"] = (self.gamma ** (later[:, 0] + 1) * (1 - batch["terminated"])).astype(np.float32)
        return batch
