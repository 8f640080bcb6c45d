"""Reads a replay buffer: batches, sequences, priorities, and what is new since the last look."""

from collections.abc import Iterator
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch
from torch import Tensor

from rl.common.settings import Count, Fraction, Natural, checked
from rl.common.spaces import choice_counts
from rl.common.tree import Array, Batch, Tree, take, to_numpy, to_tensors, tree_map
from rl.common.validation import require
from rl.data.attributes import changeable
from rl.data.manager import DataManager, RewardFn, checked_rewards
from rl.data.replay.buffer import BatchedReplayBuffer
from rl.data.replay.hindsight import EXAMINED_ROWS, Hindsight
from rl.data.replay.priorities import Priorities
from rl.data.replay.returns import RunningReturns
from rl.data.replay.ring import SPARE_ROWS, TEAMMATES, Ring
from rl.data.replay.windows import gather_history, gather_n_step, history_rows, sequence_rows
from rl.errors import UsageError
from rl.nn.masks import joined_masks

STATISTICS_BATCH = 1024
Reader: TypeAlias = Literal["user", "agent"]


class ReplaySampling(DataManager):
    """The half of `ReplayBufferDataManager` that reads."""

    n_step: int = changeable(Count)
    gamma: float = changeable(Fraction)
    _examined: Array  # for each lane, how many transitions hindsight has held against the environment's answers
    hindsight: Hindsight | None
    _buffer: BatchedReplayBuffer
    _rng: np.random.Generator
    _alpha: float

    def sample(
        self,
        batch_size: int,
        *,
        priority_beta: float = 1.0,
        sequence_length: int | None = None,
        burn_in: int = 0,
        reward_fn: RewardFn | None = None,
    ) -> Batch:
        """Tensors `obs`, `action`, `reward`, `next_obs`, `terminated` (0.0 or 1.0) and the extras.

        Where `act_fn` got masks, there are also `action_mask` and `next_action_mask`. `reward_fn(batch)` gives the
        rewards of single steps, before any n-step sum.

        With a `sequence_length`, the shapes are (batch_size, burn_in + sequence_length, ...), and the sampled step
        is number `burn_in`. "mask" is true for the steps that are real. The others would lie outside the episode or
        the buffer, and repeat the nearest real one. `weight` and `index` are for whole sequences.
        """
        if not (batch_size >= 1 and priority_beta >= 0):
            raise UsageError(
                f"batch_size must be 1 or more and priority_beta 0 or more, not {batch_size} and {priority_beta}"
            )
        ring, (rows, extras) = self._current_ring(), self._draw(batch_size, priority_beta)
        if sequence_length is None and not burn_in:
            batch = self._transitions(rows, reward_fn)
        else:
            length, burn_in = checked("sequence_length", sequence_length, Count), checked("burn_in", burn_in, Natural)
            require(
                not self.hindsight, "hindsight gives each step a goal of its own: sample single steps, or turn it off"
            )
            require("mask" not in ring.fields, 'a batch of sequences has its own "mask": rename the one of act_fn')
            steps, extras["mask"] = sequence_rows(ring, rows, length, burn_in)
            batch = self._transitions(steps.reshape(-1), reward_fn)
            batch = tree_map(lambda leaf: leaf.reshape(*steps.shape, *leaf.shape[1:]), batch)
        return batch | to_tensors(extras, self.device) if extras else batch

    def sample_histories(
        self, count: int, length: int, burn_in: int, *, priority_beta: float = 1.0, reward_fn: RewardFn | None = None
    ) -> Batch:
        """As `sample(count * length)`, with the steps of `count` sequences end to end, for an encoder with memory.

        `obs` and `next_obs` are histories (see `rl.nn.history`), which begin up to `burn_in` steps before each sequence
        at the "state" that was stored there. A sequence that its episode cuts short repeats its steps.
        """
        ring, (rows, extras) = self._current_ring(), self._draw(count, priority_beta)
        window, steps, next_steps = history_rows(ring, rows, length, burn_in, self.n_step, self._rng)
        rows = ring.shift(window[:, :1], steps).reshape(-1)
        batch = self._transitions(rows, reward_fn)
        del batch["obs"], batch["next_obs"], batch["state"]
        if extras:
            each = ring.table.local(np.arange(count).repeat(length))
            extras = {"index": ring.serials(rows), "weight": ring.table.local(extras["weight"])[each]}
        history = to_tensors(gather_history(ring, window), self.device)
        extras |= {"obs": history | {"steps": steps}, "next_obs": history | {"steps": next_steps}}
        histories: Batch = to_tensors(extras, self.device)
        return batch | histories

    def single_steps(self, rows: Any, reward_fn: RewardFn | None = None) -> Batch:
        """These rows of the buffer's ring as they happened, with no n-step sum and no other goal."""
        batch = self._completed(self._buffer.ring.gather(rows), rows)
        return batch | {"reward": checked_rewards(reward_fn, batch)} if reward_fn else batch

    def _draw(self, count: int, priority_beta: float) -> tuple[Any, Batch]:
        """Rows of the ring, and under priorities their "index" and "weight"."""
        ring, extras = self._buffer.ring, {}
        drawn = 2 * count + SPARE_ROWS if ring.has_lost_rows else count
        if self._priorities is None or not len(self._buffer):
            rows = ring.uniform_rows(drawn, self._rng)
        else:
            self._admit_new_rows(self._priorities)
            rows, weights = self._priorities.sample(drawn, priority_beta, self._rng)
            extras = {"index": ring.serials(rows), "weight": weights}
        if not ring.has_lost_rows:
            return rows, extras
        if extras:  # those come in the order of their rows
            rows, extras = take((rows, extras), self._rng.permutation(drawn))
        places = ring.table.local(ring.places_of_whole_rows(rows, count))
        rows, extras = take(ring.table.local((rows, extras)), places)
        return rows, extras

    def _transitions(self, rows: Any, reward_fn: RewardFn | None) -> Batch:
        ring = self._buffer.ring
        if self.hindsight:
            new = ring.rows_since(self._examined)
            self.hindsight.examine(ring, new[ring.steps_after(new) >= 0] if ring.has_lost_rows else new)
            self._examined = ring.counts.copy()
        if self.n_step == 1 and not self.hindsight:
            return self.single_steps(rows, reward_fn)
        own = reward_fn and (lambda steps: checked_rewards(reward_fn, self._completed(steps, steps.pop("row"))))
        return self._completed(gather_n_step(ring, rows, self.n_step, self.gamma, self.hindsight, self._rng, own), rows)

    def update_priorities(self, index: Tensor, errors: Tensor) -> None:
        """Set the priorities of a batch's `index` from the size of its TD errors.

        Transitions that have left the buffer since the batch was drawn are skipped.
        """
        ring = self._current_ring()
        require(self._priorities, "this manager has no priorities: set priority_alpha above 0")
        assert self._priorities is not None
        serials, sizes = to_numpy(index).ravel(), to_numpy(errors).ravel()
        require(
            len(sizes) == len(serials), f"there are {len(sizes)} errors for {len(serials)} indices: give one for each"
        )
        number, lanes = np.divmod(serials, ring.lanes)
        require(
            serials.dtype.kind in "iu" and ((number >= 0) & (number < ring.counts[lanes])).all(),
            'index must be the "index" of a batch from this buffer',
        )
        is_stored = ring.is_stored(serials)
        self._priorities.update(serials[is_stored] % ring.rows, sizes[is_stored])

    def new_observations(self, *, reader: Reader = "user") -> Iterator[Tree]:
        """Batches of the observations that were stored since the last call, for running statistics.

        An agent's own normaliser is the `reader` "agent", so your calls take nothing from it.
        """
        ring = self._current_ring()
        rows, self._seen[reader] = ring.rows_since(self._seen[reader]), ring.counts.copy()
        for start in range(0, len(rows), STATISTICS_BATCH):
            yield to_tensors(ring.observations(rows[start : start + STATISTICS_BATCH]), self.device)

    def new_returns(self, reward_fn: RewardFn | None = None) -> Tensor:
        """At each step that was stored since the last call, the discounted sum of its episode's rewards so far."""
        ring = self._current_ring()

        def rewards_of(rows: Array) -> Any:
            if reward_fn is None:
                return to_tensors(ring.fields["reward"][ring.table.local(rows)], self.device)
            parts = np.split(rows, range(STATISTICS_BATCH, len(rows), STATISTICS_BATCH))
            return torch.cat([self.single_steps(part, reward_fn)["reward"] for part in parts])

        return self._returns.read(ring, rewards_of, self.gamma)

    def _completed(self, arrays: Batch, rows: Any) -> Batch:
        """As tensors on the device, with what follows from the rest."""
        if self.agents:
            rows = to_numpy(rows)
            arrays |= {"agent": rows % len(self.agents), "row": self._buffer.ring.serials(rows)}
        batch: Batch = to_tensors(arrays, self.device)
        if self.collector.mask_is_observed:  # also for transitions that were stored without theirs
            space = self.env.single_action_space
            for name, key in ("action_mask", "obs"), ("next_action_mask", "next_obs"):
                mask = joined_masks(space, batch[key]["action_mask"], self.device)
                parts = mask.split(choice_counts(space).tolist(), dim=1)
                batch[name] = mask | ~torch.stack([part.any(1, keepdim=True) for part in parts]).all(0)
        return batch

    def _joint_step(self, rows: Tensor) -> tuple[Batch, Tensor]:
        ring, own = self._current_ring(), to_numpy(rows)
        require(ring.is_stored(own).all(), "some of this batch has left the buffer since: sample another")
        serials = np.full((*own.shape, len(self.agents)), -1)
        if TEAMMATES in ring.fields:
            serials = to_numpy(ring.fields[TEAMMATES][ring.table.local(own % ring.rows)]) - 1
        np.put_along_axis(serials, own[..., None] % len(self.agents), own[..., None], axis=-1)
        active = (serials >= 0) & ring.is_stored(serials)
        flat = np.where(active, serials, own[..., None]).ravel() % ring.rows
        joint = self._completed(ring.gather(flat), flat)
        return tree_map(lambda leaf: leaf.reshape(*active.shape, *leaf.shape[1:]), joint), to_tensors(
            active, self.device
        )

    def _current_ring(self) -> Ring:
        ring = self._buffer.ring
        ring.has_lost_rows |= self.collector.has_failed_a_check
        if ring.loads != self._loads:  # the buffer's own `load_state_dict` has replaced every row
            self._forget_rows()
        return ring

    def _forget_rows(self) -> None:
        ring = self._buffer.ring
        self._priorities = Priorities(ring.rows, self._alpha) if self._alpha else None
        self._admitted, self._loads = np.zeros_like(ring.counts), ring.loads
        self._examined, self._returns = np.zeros_like(ring.counts), RunningReturns(ring.lanes, self.device)
        self._seen = {reader: np.zeros_like(ring.counts) for reader in get_args(Reader)}

    def _marks(self) -> dict[str, Any]:
        """The priorities, and for each lane how many transitions have got one and how many have been read."""
        self._current_ring()
        counts = {"admitted": self._admitted, "seen": self._seen["user"], "normalized": self._seen["agent"]}
        if self.hindsight:
            counts["examined"] = self._examined
        returns = {"returns": self._returns.state_dict()} if self._returns.counts.any() else {}
        return {"priorities": self._priorities and self._priorities.state_dict(), **to_numpy(counts), **returns}

    def _load_marks(self, marks: dict[str, Any]) -> None:
        self._forget_rows()
        self._seen = to_numpy({"user": marks["seen"], "agent": marks["normalized"]})
        # Older rows may be of an earlier environment, and would then seem to contradict this one.
        self._examined = to_numpy(marks.get("examined", self._buffer.ring.counts - EXAMINED_ROWS // self.nenv)).clip(0)
        if "returns" in marks:
            self._returns.load_state_dict(marks["returns"])
        if self._priorities and marks["priorities"]:
            self._priorities.load_state_dict(marks["priorities"])
            self._admitted = marks["admitted"].copy()

    def _admit_new_rows(self, priorities: Priorities) -> None:
        ring = self._buffer.ring
        if (ring.counts != self._admitted).any():
            rows = ring.rows_since(self._admitted)
            # A new row pushes out the one a buffer's length before it, which keeps its frame a little longer.
            priorities.admit(rows, evicted=ring.shift(rows, -ring.sizes[rows % ring.lanes]))
            if (overrun := np.flatnonzero(ring.counts - self._admitted > ring.sizes)).size:
                stale = [ring.rows_back(lane, np.arange(ring.sizes[lane], ring.length)) for lane in overrun]
                priorities.admit(rows[:0], evicted=np.concatenate(stale))
            self._admitted = ring.counts.copy()
