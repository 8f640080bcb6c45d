"""Joins sampled transitions with their neighbours in time: for n-step returns, hindsight and sequences."""

from typing import Any

import numpy as np
import torch

from rl.common.tree import Batch, Tree, take, tree_map
from rl.data.manager import RewardFn
from rl.data.replay.hindsight import Hindsight, Windows
from rl.data.replay.ring import Ring
from rl.data.table import cast


def gather_n_step(
    ring: Ring,
    rows: Any,
    n_step: int,
    gamma: float,
    hindsight: Hindsight | None,
    rng: np.random.Generator,
    reward_fn: RewardFn | None,
) -> Batch:
    """The transitions at `rows`, each with up to `n_step` - 1 later ones of its episode."""
    local, fields = ring.table.local, ring.fields
    rows, ahead, each = local((rows, np.arange(n_step), np.arange(len(rows))))
    stored = ring.steps_after(rows).clip(max=n_step - 1)[:, None]
    window = ring.shift(rows[:, None], stored.clip(max=ahead))
    windows = Windows(window, fields["reward"][window], fields["terminated"][window], ahead >= stored)
    set_goals = hindsight.relabel(ring, windows, rng) if hindsight else None
    later = windows.is_last.argmax(1) if hindsight else stored[:, 0]  # with another goal, it may end sooner
    batch, rewards = ring.gather(rows, window[each, later]), windows.reward
    if set_goals:
        set_goals(batch, 1)
    if reward_fn:  # of each single step, before they are summed
        steps = ring.gather(window.reshape(-1)) | {
            "reward": rewards.reshape(-1),
            "terminated": windows.terminated.reshape(-1),
        }
        if set_goals:
            set_goals(steps, n_step)
        rewards = local(reward_fn(steps | {"row": window.reshape(-1)})).reshape(rewards.shape)
    powers = local(gamma ** np.arange(n_step + 1))
    batch["reward"] = cast((rewards * powers[:-1] * (ahead <= later[:, None])).sum(1), rewards)
    batch["terminated"] = windows.terminated[each, later]
    if n_step > 1:
        batch["discount"] = cast(powers[later + 1] * (1 - batch["terminated"]), rewards)
    return batch


def history_rows(
    ring: Ring, rows: Any, length: int, burn_in: int, n_step: int, rng: np.random.Generator
) -> tuple[Any, Any, Any]:
    """Cuts a sequence of up to `length` steps around each of `rows`, at a random phase and within its episode.

    Returns the rows from `burn_in` before it to as far as its n-step targets reach, the `length` places among those
    to learn from, and the places of their next observations.
    """
    local = ring.table.local
    rows, phase = local((rows, rng.integers(length, size=(len(rows), 1))))
    before, after = ring.steps_before(rows)[:, None], ring.steps_after(rows)[:, None]
    first, last = -phase.clip(max=before), (length - 1 - phase).clip(max=after)
    start, chosen = (first - burn_in).clip(min=-before), filled_sequences(first, last, local(np.arange(length)))
    window = (start + local(np.arange(burn_in + length + n_step - 1))).clip(max=after)
    return ring.shift(rows[:, None], window), chosen - start, (chosen + n_step).clip(max=after + 1) - start


def gather_history(ring: Ring, window: Any) -> Batch:
    """The first row's state and observation, and every row's action and next observation."""

    def by_time(rows: Tree) -> Tree:
        return tree_map(lambda leaf: leaf.reshape(*window.shape, *leaf.shape[1:]), rows)

    def join(first: Any, later: Any) -> Any:
        return np.concatenate([first, later], 1) if ring.table.is_on_host else torch.cat([first, later], 1)

    rows, fields = window.reshape(-1), ring.fields
    first, later = take(ring.observations(window[:, 0]), np.s_[:, None]), by_time(ring.observations(rows, after=True))
    action = by_time(take(fields["action"], rows))
    action = tree_map(join, action, take(action, np.s_[:, -1:]))  # nothing follows the last one, so any will do
    return {"obs": tree_map(join, first, later), "action": action, "state": fields["state"][window[:, 0]]}


def filled_sequences(first: Any, last: Any, slots: Any) -> Any:
    """Fills the `slots` with the steps from `first` to `last`, round and round from step 0, which was sampled.

    A short sequence is sampled less often by just as much as its steps are repeated. So every stored step is learned
    from equally often, and a loss needs no mask.
    """
    return first + (slots - first) % (last - first + 1)


def sequence_rows(ring: Ring, rows: Any, length: int, burn_in: int) -> tuple[Any, Any]:
    """For each of `rows`, the `burn_in` before it and the `length` from it on, and whether each is a real one.

    Past an episode's end or the write position, or before the episode's first stored step, the nearest one is repeated.
    """
    before = ring.steps_before(rows)[:, None]
    rows, offsets = ring.table.local((rows, np.arange(-burn_in, length)))
    nearest = (offsets + 0 * before).clip(min=-before).clip(max=ring.steps_after(rows)[:, None])
    return ring.shift(rows[:, None], nearest), nearest == offsets
