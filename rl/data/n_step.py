"""Joins each sampled transition with those that follow it, for n-step returns and hindsight."""

import numpy as np

from rl.common.tree import Array, Batch
from rl.data.hindsight import Hindsight, Windows
from rl.data.ring import Ring


def gather_n_step(
    ring: Ring, rows: Array, n_step: int, gamma: float, hindsight: Hindsight | None, rng: np.random.Generator
) -> Batch:
    """The transitions at `rows`, each with up to `n_step` - 1 later ones of its episode."""
    ahead, stored = np.arange(n_step), np.minimum(ring.steps_after(rows), n_step - 1)[:, None]
    window = ring.shift(rows[:, None], np.minimum(ahead, stored))
    windows = Windows(window, ring.fields["reward"][window], ring.fields["terminated"][window], ahead >= stored)
    set_goals = hindsight.relabel(ring, windows, rng) if hindsight else None
    later = windows.is_last.argmax(1)  # with another goal, an episode may end sooner
    last = np.arange(len(rows)), later
    batch = ring.gather(rows, window[last])
    if set_goals:
        set_goals(batch)
    batch["reward"] = (windows.reward * gamma**ahead * (ahead <= later[:, None])).sum(1).astype(np.float32)
    batch["terminated"] = windows.terminated[last]
    if n_step > 1:
        batch["discount"] = (gamma ** (later + 1) * (1 - batch["terminated"])).astype(np.float32)
    return batch
