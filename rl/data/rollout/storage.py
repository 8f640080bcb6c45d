"""Holds one rollout, and cuts it into minibatches."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rl.common.machine import Device, resolve_device
from rl.common.settings import Count
from rl.common.tree import Array, Batch, Tree, detach, leaves, take, to_tensors, tree_map
from rl.common.validation import require
from rl.data.attributes import fixed
from rl.data.collect.boundary import require_rows
from rl.data.rollout.advantages import generalized_advantages
from rl.data.table import Table, cast
from rl.errors import UsageError

FIRST_CAPACITY = 64
GATHER_BYTES = 4_000_000  # minibatches are gathered this much at a time, which is faster than one by one
UNWRITTEN_BYTES = 100_000_000  # joining takes as much again
FLAGS = "terminated", "truncated"
BOOKKEEPING = *FLAGS, "next_value"
NUMBERS = "reward", "value", "next_value"
COMPUTED = "advantage", "value_target"
NEVER_LEFT_OUT = {"obs", "action", "log_prob", "reward", "value"}
NEW_STORAGE = "make a new RolloutStorage"


class RolloutStorage:
    """The steps of `num_envs` environments: at most `num_steps` each, or any number if that is None.

    They are stored as [time, lane], with gaps where a lane sat out. `batch` has them in a row, without the gaps.
    """

    num_envs: int = fixed(NEW_STORAGE, Count)
    num_steps: int | None = fixed(f"set the data manager's rollout_length, or {NEW_STORAGE}", Count | None)
    device: torch.device = fixed(NEW_STORAGE)

    def __init__(self, num_envs: int, num_steps: int | None = None, device: Device = "cpu") -> None:
        self.num_envs, self.num_steps, self.device = num_envs, num_steps, resolve_device(device)
        self.shortest = self.longest = 0
        """The fewest and the most steps that an environment has stored."""
        self.continues = [False] * self.num_envs
        """Whether each environment's first step is in an episode that began before this rollout."""
        self.was_sampled = False
        self._table = Table(self.num_steps or FIRST_CAPACITY, self.num_envs, self.device, by_lane=True)
        self._time = 0
        self._gaps: dict[int, Array] = {}  # by time, the lanes that sat out
        self._missed = np.zeros(self.num_envs, np.int64)
        self._required: set[str] = set()
        self._unwritten: list[Batch] = []
        self._can_wait = False
        self._sampled: list[Tensor | None] = []  # the columns that the last epoch found to fit
        self._batch: Batch | None = None  # once it exists, it is the rollout, edits included

    @classmethod
    def from_state(cls, state: dict[str, Any], num_steps: int | None, device: Device) -> Self:
        """A storage that holds what `state_dict` returned. Its tensors are taken over, not copied."""
        active = np.asarray(state["active"])
        storage = cls(active.shape[1], num_steps and max(num_steps, int(active.sum(0).max())), device)
        for row in active:
            storage._count(~row)
        storage.continues = list(state["continues"])
        storage._batch = state["batch"] and to_tensors(state["batch"], storage.device)
        return storage

    def state_dict(self) -> dict[str, Any]:
        """The rollout as it is now. The tensors are its own, not copies."""
        batch = detach(to_tensors(self.batch, self.device)) if len(self) else None
        return {"batch": batch, "active": self.active, "continues": list(self.continues)}

    def __len__(self) -> int:
        return self._time * self.num_envs - (int(self._missed.sum()) if self._gaps else 0)

    @property
    def lengths(self) -> list[int]:
        """How many steps each environment has stored."""
        lengths: list[int] = (self._time - self._missed).tolist()
        return lengths

    @property
    def active(self) -> Array:
        """Whether each lane took part at each time."""
        active = np.ones((self._time, self.num_envs), bool)
        for time, idle in self._gaps.items():
            active[time] = ~idle
        return active

    def insert(self, step: Batch, *, lanes: Sequence[int] | None = None) -> None:
        """Add a step for each of `lanes` (default: all). Every value has a row for every environment.

        GAE needs `reward`, `value` and `terminated`; and, where an episode is `truncated` or the rollout
        ends, `next_value`. Those three flags and values may be left out where they are zero. Edits to `batch`
        are kept, but the advantages must be computed again.
        """
        if self._batch is not None or self._unwritten:
            self._take_back(self.batch)
        if not self._required <= step.keys():
            raise UsageError(f"this step lacks {sorted(self._required - step.keys())}, which the earlier ones have")
        idle = None if lanes is None else ~self._flags(lanes)
        if self.longest == self.num_steps:
            is_full = np.array(self.lengths) == self.num_steps
            message = f"the storage is full at {self.num_steps} steps: use num_steps=None to let it grow"
            require(idle is not None and not (is_full & ~idle).any(), message)
        self._write(self._time, step)
        self._count(idle)

    def append(self, steps: Batch, times: int) -> None:
        """Steps of all lanes, end to end, in tensors that nobody will change. Small ones are joined later, at once."""
        if self._time == 0:
            size = sum(leaf.nbytes for leaf in leaves(steps)) // times * (self.num_steps or math.inf)
            self._can_wait = size < UNWRITTEN_BYTES
        if self._can_wait and (self._unwritten or not self._time):
            self._unwritten.append(steps)
            self._time = self.shortest = self.longest = self._time + times
            return
        for time in range(times):
            self.insert(take(steps, slice(time * self.num_envs, (time + 1) * self.num_envs)))

    def truncate(self, lanes: list[int], next_value: Array | Tensor) -> None:
        """End the episodes of `lanes` at their latest steps. `next_value` has a row for every environment."""
        active = self.active & self._flags(lanes)
        require(
            active.any(0).sum() == len(lanes), "an environment with no steps can't be truncated: leave it out of lanes"
        )
        if lanes:
            if self._batch is not None or self._unwritten:
                self._take_back(self.batch)
            latest = self._time - 1 - active[::-1].argmax(0)[lanes]
            self._write((latest.tolist(), lanes), {"next_value": next_value, "truncated": np.ones(self.num_envs, bool)})

    @property
    def batch(self) -> Batch:
        """The whole rollout as tensors with no padding: one environment's steps in order, then the next's."""
        if self._unwritten:
            self._batch, self._unwritten = self._joined(self._unwritten), []
        if self._batch is None:
            require(len(self), "the rollout is empty: collect one first")
            by_lane = tree_map(lambda column: column[: self._time].swapaxes(0, 1), self._table.arrays)
            if self._gaps:
                flat = take(by_lane, self._table.local(self.active.T.copy()))
            else:  # a full rollout needs no copy
                flat = tree_map(lambda column: column.reshape(len(self), *column.shape[2:]), by_lane)
            zeros = {key: np.zeros(len(self), bool if key in FLAGS else np.float32) for key in BOOKKEEPING}
            self._batch = to_tensors(zeros | flat, self.device)
        return self._batch

    def positions(self) -> Tensor:
        """For each row of `batch`, `time * num_envs + lane`."""
        lanes, times = self.active.T.nonzero()
        positions: Tensor = to_tensors(times * self.num_envs + lanes, self.device)
        return positions

    def last_steps(self) -> Tensor:
        """Which rows of `batch` end an episode, or their environment's part of the rollout."""
        last = self.column("terminated").bool() | self.column("truncated").bool()
        if self._gaps:
            last[to_tensors(np.cumsum(self.lengths) - 1, self.device)] = True
        else:
            last[self._time - 1 :: self._time] = True
        return last

    def compute_advantages(self, gamma: float, lambda_: float, *, reward: Tensor | None = None) -> None:
        """Add `advantage` and `value_target` to `batch`, for its own rewards unless others are given."""
        batch, last = self.batch, self.last_steps()
        batch.update({key: self.column(key).float() for key in NUMBERS})
        value, terminated = batch["value"], self.column("terminated")
        next_value = torch.where(last, batch["next_value"], value.roll(-1))
        reward = batch["reward"] if reward is None else self.column("reward", {"reward": reward})
        advantage = generalized_advantages(
            reward, value, next_value, terminated, last, gamma, lambda_, longest=self.longest
        )
        batch["advantage"], batch["value_target"] = advantage, advantage + value

    def sampler(
        self, batch_size: int, *, sequence_length: int = 1, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        """Shuffled batches that cover each step once.

        With a `sequence_length`, runs of that many rows stay together, and `restart` marks the rows whose
        stored state doesn't follow from the row before. If each run lies in one lane, `episode_start` marks the
        restarts inside runs, whose state is zeros.
        """
        require(
            min(batch_size, sequence_length) >= 1 and (batch_size % sequence_length == 0 or batch_size >= len(self)),
            f"batch_size must be a positive multiple of sequence_length ({sequence_length}), not {batch_size}",
        )
        count, self.was_sampled = len(self), True
        batch = {key: value for key, value in self.batch.items() if key not in BOOKKEEPING}
        if len(batch) != len(self._sampled) or not all(map(operator.is_, batch.values(), self._sampled)):
            batch = to_tensors(batch, self.device)
            require_rows(batch, count, "steps")
            self._sampled = [value if isinstance(value, Tensor) else None for value in batch.values()]
        order = torch.randperm(count // sequence_length, generator=generator)
        if sequence_length > 1:
            batch["restart"] = self.last_steps().roll(1)
            if not any(length % sequence_length for length in self.lengths):  # no sequence joins two lanes
                batch["episode_start"] = batch["restart"].clone()
                batch["episode_start"][::sequence_length] = False
            batch["restart"][::sequence_length] = True
            order = (order[:, None] * sequence_length + torch.arange(sequence_length)).flatten()
            order = torch.cat([order, torch.arange(len(order), count)])
        order = to_tensors(order, self.device)
        if count <= batch_size:
            yield _gather(batch, order)
            return
        row_bytes = sum(leaf.nbytes for leaf in leaves(batch)) // count + 1
        for rows in order.split(batch_size * max(GATHER_BYTES // (row_bytes * batch_size), 1)):
            columns = [_split(tree, batch_size) for tree in _gather(batch, rows).values()]
            for values in zip(*columns, strict=True):
                yield dict(zip(batch, values, strict=True))

    def column(self, key: str, batch: Batch | None = None) -> Tensor:
        """One number for each step, in whatever form a user has put it there."""
        column = (batch or self.batch).get(key)
        column = None if column is None else to_tensors(column, self.device)
        if not isinstance(column, Tensor) or column.numel() != len(self):
            raise UsageError(f"a rollout needs one {key!r} for each step")
        return column.detach().reshape(-1) if column.requires_grad or column.ndim != 1 else column

    def _joined(self, steps: list[Batch]) -> Batch:
        order = to_tensors(np.arange(len(self)).reshape(-1, self.num_envs).T.ravel(), self.device)

        def join(*rows: Tensor) -> Tensor:
            return torch.cat(rows).to(self.device).index_select(0, order)

        if odd := next((step.keys() ^ steps[0].keys() for step in steps if len(step) != len(steps[0])), None):
            raise UsageError(f"only some steps of this rollout have {sorted(odd)}")
        batch: Batch = tree_map(join, *steps)
        return {"next_value": torch.zeros(len(self), device=self.device)} | batch

    def _flags(self, lanes: Sequence[int]) -> Array:
        index = np.array(lanes, np.int64)
        if len(index) and (index.min() < 0 or index.max() >= self.num_envs or np.bincount(index).max() > 1):
            raise UsageError(f"lanes must be different numbers from 0 to {self.num_envs - 1}, not {lanes}")
        return np.bincount(index, minlength=self.num_envs) > 0

    def _count(self, idle: Array | None) -> None:
        if idle is not None and idle.any():
            self._gaps[self._time] = idle
            self._missed += idle
        self._time = self.shortest = self.longest = self._time + 1
        if self._gaps:
            self.shortest, self.longest = self._time - int(self._missed.max()), self._time - int(self._missed.min())

    def _write(self, index: Any, step: Batch) -> None:
        """If it is refused, any `batch` stays as it is."""
        if self._time == self._table.time and isinstance(index, int):
            self._table = self._table.resized(self._time + max(self._time // 4 if self.num_steps else self._time, 1))
        if not self._table.has_seen(step):
            step = self._checked(step)
        self._table.write(index, step if isinstance(index, int) else take(self._table.local(step), index[1]))
        self._batch = None

    def _checked(self, step: Batch) -> Batch:
        step = {
            key: tree_map(lambda leaf: leaf if isinstance(leaf, Tensor) else np.asarray(leaf), rows)
            for key, rows in step.items()
        }
        require_rows(step, self.num_envs)
        for key in step.keys() & {*NUMBERS, *FLAGS}:
            rows, like = step[key], np.zeros(0, bool if key in FLAGS else np.float32)
            require(
                math.prod(getattr(rows, "shape", [0])) == self.num_envs, f"a rollout needs one {key!r} for each step"
            )
            step[key] = cast(rows.reshape(-1), to_tensors(like) if isinstance(rows, Tensor) else like)
        for key in step.keys() & NEVER_LEFT_OUT - self._table.arrays.keys():
            require(not len(self), f"this step has {key!r}, which the earlier ones lack")
            self._required.add(key)
        return step

    def _take_back(self, batch: Batch) -> None:
        """Put `batch` into the table again, with any edits."""
        known = self._table.arrays.keys()
        batch = {key: tree for key, tree in batch.items() if key in known or key not in COMPUTED}
        batch |= {key: self.column(key).float() for key in NUMBERS if key in batch}
        batch |= {key: self.column(key).bool() for key in FLAGS}
        require_rows(batch := self._table.local(batch), len(self), "steps")
        self._required = self._required & batch.keys() | batch.keys() - known - {*BOOKKEEPING}
        self._table = Table(max(self._table.time, self._time), self.num_envs, self.device, by_lane=True)
        self._table.write(self._table.local(self.active.T.nonzero()[::-1]), batch)


def _gather(batch: Batch, rows: Tensor) -> Batch:
    def gather(leaf: Tensor) -> Tensor:
        return leaf.index_select(0, rows)

    return {key: gather(tree) if type(tree) is Tensor else tree_map(gather, tree) for key, tree in batch.items()}


def _split(tree: Tree, size: int) -> Sequence[Tree]:
    if isinstance(tree, Tensor):
        return torch.split(tree, size)
    return [take(tree, slice(start, start + size)) for start in range(0, len(leaves(tree)[0]), size)]
