"""Scales a replay algorithm's rewards so that its returns lie within a fixed range."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl.agent.demos import STATISTICS_BATCH, demo_transitions
from rl.agent.off_policy import OffPolicyAgent
from rl.data.replay.returns import running_returns
from rl.nn.normalizers import RunningNorm


class ReturnScale(nn.Module):
    """Divides rewards by max(std(G), max |G| / `limit`), over every running discounted return G so far."""

    largest: Tensor

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit, self.moments = limit, RunningNorm()
        self.register_buffer("largest", torch.zeros(()))

    def update(self, agent: OffPolicyAgent[Any, Any]) -> None:
        """Take in what the agent has stored since the last call. Its demos count toward the largest return."""
        returns, peers = agent.data.new_returns(agent._reward_fn), agent.peers
        if not len(returns):
            return
        self.moments.update(returns, peers)
        by_rank = self.largest.new_zeros(peers.size)
        by_rank[peers.rank] = returns.abs().max().clamp(min=0.0 if agent.updates else _largest_in_demos(agent))
        self.largest.clamp_(min=peers.sum(by_rank).max())

    @property
    def divisor(self) -> Tensor:
        """What rewards are divided by."""
        return torch.maximum(self.moments.std.float(), self.largest / self.limit)


def _largest_in_demos(agent: OffPolicyAgent[Any, Any]) -> float:
    """Without it, the values of demos that are far better than the agent would all be clamped to the limit."""
    if (demos := agent._attached_demos) is None:
        return 0.0
    parts = np.split(np.arange(len(demos)), range(STATISTICS_BATCH, len(demos), STATISTICS_BATCH))
    reward = np.concatenate([demo_transitions(agent, rows, 1, agent._reward_fn)["reward"] for rows in parts])
    is_first = np.diff(demos.episode_of_row, prepend=-1) > 0
    returns = running_returns(torch.from_numpy(reward), torch.from_numpy(is_first), agent.config.gamma, len(demos))
    return float(returns.abs().max())
