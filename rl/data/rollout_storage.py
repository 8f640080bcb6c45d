"""Holds one rollout and computes its advantages."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rl.common.machine import Device, resolve_device
from rl.common.settings import Count, checked
from rl.common.tree import Array, Batch, Tree, leaves, put, take, to_numpy, to_tensors, tree_map, zeros_like_rows
from rl.common.validation import require
from rl.data.boundary import require_rows

FIRST_CAPACITY = 64
GATHER_BYTES = 4_000_000  # minibatches are gathered this much at a time, which is faster than one by one
BOOKKEEPING = "terminated", "truncated", "next_value"
NUMBERS = "reward", "value", "next_value"


def generalized_advantages(
    reward: Tensor, value: Tensor, next_value: Tensor, last: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """GAE over trajectories laid end to end. `last` marks each one's final step.

    delta_t = r_t + gamma V(s_t+1) - V(s_t), and A_t = delta_t + gamma lambda A_t+1.
    """
    deltas = (reward + gamma * next_value - value).tolist()
    advantage, decay = 0.0, gamma * lambda_
    for index, is_last in zip(reversed(range(len(deltas))), reversed(last.tolist()), strict=True):
        deltas[index] = advantage = deltas[index] + (0.0 if is_last else decay * advantage)
    return torch.from_numpy(np.array(deltas, np.float32)).to(reward.device)


class RolloutStorage:
    """The steps of `num_envs` environments: at most `num_steps` each, or any number if that is None."""

    def __init__(self, num_envs: int, num_steps: int | None = None, device: Device = "cpu") -> None:
        self.num_envs: int = checked("num_envs", num_envs, Count)
        self.num_steps: int | None = checked("num_steps", num_steps, Count | None)
        self.device = resolve_device(device)
        self.lengths = [0] * self.num_envs
        """How many steps each environment has stored."""
        self._continues = [False] * self.num_envs  # whether a lane's first step is in an episode begun earlier
        self._arrays: Batch = {}
        self._row_bytes = 1
        self._capacity = self.num_steps or FIRST_CAPACITY
        self._batch: Batch | None = None

    def __len__(self) -> int:
        return sum(self.lengths)

    def insert(self, step: Batch, *, lanes: Sequence[int] | None = None) -> None:
        """Add a step for each of `lanes` (default: all). Every value has a row for every environment.

        GAE needs `reward`, `value` and `terminated`; and, where an episode is `truncated` or the rollout
        ends, `next_value`. Those three flags and values may be left out where they are zero.
        """
        lanes = range(self.num_envs) if lanes is None else lanes
        positions = [self.lengths[lane] for lane in lanes]
        if not positions:
            return
        if max(positions) >= self._capacity:
            self._grow()
        in_step = len(lanes) == self.num_envs and min(positions) == max(positions)
        index = (slice(None), positions[0]) if in_step else (list(lanes), positions)
        for key, rows in step.items():
            if type(rows) is not np.ndarray:
                rows = to_numpy(rows)
            if key not in self._arrays:
                self._allocate(key, rows)
            put(self._arrays[key], index, rows if in_step else take(rows, index[0]))
        for lane in lanes:
            self.lengths[lane] += 1
        self._batch = None

    def truncate(self, lanes: list[int], next_value: Array) -> None:
        """End the episodes of `lanes` at their latest steps. `next_value` has a row for every environment."""
        for key, rows in ("truncated", np.ones(self.num_envs, bool)), ("next_value", next_value):
            if key not in self._arrays:
                self._allocate(key, rows)
            self._arrays[key][lanes, [self.lengths[lane] - 1 for lane in lanes]] = rows[lanes]
        self._batch = None

    @property
    def batch(self) -> Batch:
        """The whole rollout as tensors with no padding: one environment's steps in order, then the next's."""
        if self._batch is None:
            require(len(self), "the rollout is empty: collect one first")
            if len(self) == self.num_envs * self._capacity:
                flat = tree_map(lambda array: array.reshape(-1, *array.shape[2:]), self._arrays)
            else:
                flat = take(self._arrays, np.arange(self._capacity) < np.array(self.lengths)[:, None])
            self._batch = to_tensors({key: np.zeros(len(self), np.float32) for key in BOOKKEEPING} | flat, self.device)
            for key in "terminated", "truncated":
                self._batch[key] = self._batch[key].bool()
        return self._batch

    def _last_steps(self) -> Tensor:
        """Which rows of `batch` end an episode, or their environment's part of the rollout."""
        last: Tensor = self.batch["terminated"] | self.batch["truncated"]
        last[[end - 1 for end in np.cumsum(self.lengths).tolist() if end]] = True
        return last

    def compute_advantages(self, gamma: float, lambda_: float, *, reward: Tensor | None = None) -> None:
        """Add `advantage` and `value_target` to `batch`, for its own rewards unless others are given."""
        batch, last = self.batch, self._last_steps()
        for key in NUMBERS:
            require(key in batch and batch[key].numel() == len(self), f"a rollout needs one {key!r} for each step")
            batch[key] = batch[key].reshape(-1).float()
        value = batch["value"]
        next_value = torch.where(last, batch["next_value"], value.roll(-1)).masked_fill_(batch["terminated"], 0.0)
        reward = batch["reward"] if reward is None else reward
        batch["advantage"] = generalized_advantages(reward, value, next_value, last, gamma, lambda_)
        batch["value_target"] = batch["advantage"] + value

    def sampler(
        self, batch_size: int, *, sequence_length: int = 1, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        """Shuffled batches that cover each step once.

        With a `sequence_length`, runs of that many rows stay together, and `restart` marks the rows whose
        stored state doesn't follow from the row before.
        """
        batch = {key: value for key, value in self.batch.items() if key not in BOOKKEEPING}
        order = torch.randperm(len(self) // sequence_length, generator=generator)
        if sequence_length > 1:
            batch["restart"] = self._last_steps().roll(1)
            batch["restart"][::sequence_length] = True
            order = (order[:, None] * sequence_length + torch.arange(sequence_length)).flatten()
            order = torch.cat([order, torch.arange(len(order), len(self))])
        order = order.to(self.device)
        at_once = batch_size * max(GATHER_BYTES // (self._row_bytes * batch_size), 1)
        for start in range(0, len(order), at_once):
            yield from _split(batch, order[start : start + at_once], batch_size)

    def _allocate(self, key: str, rows: Tree) -> None:
        require_rows({key: rows}, self.num_envs)
        if key in NUMBERS:
            require(type(rows) is np.ndarray, f"a rollout needs one {key!r} for each step")
            rows = rows.astype(np.float32)  # a first reward of 0 must not make them all integers
        self._arrays[key] = zeros_like_rows(rows, self.num_envs, self._capacity)
        self._row_bytes += sum(leaf.nbytes for leaf in leaves(rows)) // self.num_envs

    def _grow(self) -> None:
        require(
            self.num_steps is None, f"the storage is full at {self.num_steps} steps: use num_steps=None to let it grow"
        )
        self._arrays = tree_map(lambda array: np.concatenate([array, np.zeros_like(array)], axis=1), self._arrays)
        self._capacity *= 2


def _split(batch: Batch, rows: Tensor, batch_size: int) -> Iterator[Batch]:
    if len(rows) <= batch_size:
        yield tree_map(lambda leaf: leaf.index_select(0, rows), batch)
        return
    pieces = tree_map(lambda leaf: list(leaf.index_select(0, rows).split(batch_size)), batch)
    for index in range(-(-len(rows) // batch_size)):
        yield {key: piece[index] if type(piece) is list else take(piece, index) for key, piece in pieces.items()}
