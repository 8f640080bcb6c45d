"""Exploration noise for deterministic policies."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn

from rl.nn.distributions import normal_like


class ActionNoise(nn.Module):
    """x <- (1 - theta) x + std N(0, 1), for each environment.

    That is Ornstein-Uhlenbeck noise, and with a `theta` of 1, independent Gaussian noise.
    """

    value: Tensor

    def __init__(self, num_envs: int, size: int, theta: float) -> None:
        super().__init__()
        self.theta = theta
        self.register_buffer("value", torch.zeros(num_envs, size))

    def sample(self, std: float, starting: Sequence[int], generator: Generator) -> Tensor:
        """The next noise. It starts again from 0 in the environments listed as `starting` an episode."""
        if starting:
            self.value[list(starting)] = 0.0
        return self.value.mul_(1 - self.theta).add_(normal_like(self.value, generator), alpha=std)
