"""Each lane's running discounted return, for statistics of the rewards."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.common.tree import Array, to_tensors
from rl.data.replay.ring import AGE, Ring
from rl.data.rollout.advantages import discounted_sums


def running_returns(reward: Tensor, is_first: Tensor, gamma: float, longest: int) -> Tensor:
    """G_t = r_t + gamma G_t-1, which starts again at each row that `is_first`. Those are at most `longest` apart."""
    return reward if longest == 1 else discounted_sums(reward.flip(0), is_first.flip(0), gamma, longest).flip(0).float()


class RunningReturns:
    """Follows the rows that are added to a ring."""

    def __init__(self, lanes: int, device: torch.device) -> None:
        self.counts = np.zeros(lanes, np.int64)  # of the transitions that have been read
        self.latest = torch.zeros(lanes, device=device)

    def read(self, ring: Ring, rewards_of: Callable[[Array], Tensor], gamma: float) -> Tensor:
        """The return so far at each row that was added since the last call, lane by lane."""
        rows, self.counts = ring.rows_since(self.counts), ring.counts.copy()
        if not len(rows):
            return self.latest[:0]
        lanes, firsts, sizes = np.unique(rows % ring.lanes, return_index=True, return_counts=True)
        places = lanes, firsts, firsts + sizes - 1, ring.fields[AGE][ring.table.local(rows)] == 0
        own, first, last, begins = to_tensors(places, self.latest.device)
        reward = rewards_of(rows).to(torch.float32, copy=True)
        reward[first] += gamma * self.latest[own] * ~begins[first]
        returns = running_returns(reward, begins.index_fill(0, first, True), gamma, int(sizes.max()))
        self.latest[own] = returns[last]
        return returns

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts, "latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = np.array(state["counts"])
        self.latest.copy_(state["latest"])
