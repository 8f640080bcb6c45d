"""Discounted sums over trajectories that are laid end to end, on any device and with no loop over the steps."""

import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def discounted_sums(values: Tensor, last: Tensor, discount: float, longest: int) -> Tensor:
    """x_t = value_t + discount x_t+1, where `last` marks the final step of each trajectory, at most `longest` apart.

    Each pass doubles the number of later steps that a sum holds, so there are log2(longest) passes.
    """
    sums = values.to(widest_float(values.device), copy=True)
    factors, span = (~last).to(sums.dtype) * discount, 1
    while span < longest:
        head = factors[:-span]
        sums[:-span].add_(head * sums[span:])
        head.copy_(head * factors[span:])
        span *= 2
    return sums


def generalized_advantages(
    reward: Tensor, value: Tensor, next_value: Tensor, last: Tensor, gamma: float, lambda_: float, longest: int
) -> Tensor:
    """GAE: delta_t = r_t + gamma V(s_t+1) - V(s_t), and A_t = delta_t + gamma lambda A_t+1."""
    delta = reward + gamma * next_value - value
    return discounted_sums(delta, last, gamma * lambda_, longest).float()
