"""Exploration noise that stays the same for a random number of steps."""

import torch
from torch import Generator, Tensor, nn

from rl.nn.distributions import normal_like

LONGEST_HOLD = 16


class HeldNoise(nn.Module):
    """Standard normal noise, held for k steps with a chance in proportion to 1 / k^2.

    Each environment has its own noise, but all draw anew at the same steps, wherever their episodes begin.
    """

    value: Tensor
    steps_left: Tensor
    chance_up_to: Tensor

    def __init__(self, num_envs: int, size: int) -> None:
        super().__init__()
        sums = torch.arange(1.0, LONGEST_HOLD + 1).pow(-2).cumsum(0)
        self.register_buffer("chance_up_to", sums / sums[-1], persistent=False)
        self.register_buffer("value", torch.zeros(num_envs, size))
        self.register_buffer("steps_left", torch.tensor(0))

    def sample(self, generator: Generator) -> Tensor:
        """The next noise, of shape (environments, size). It draws at every step, since asking would wait for a GPU."""
        is_over = self.steps_left == 0
        repeats = (self.chance_up_to < torch.rand((), generator=generator, device=self.value.device)).sum()
        self.steps_left.copy_(torch.where(is_over, repeats, self.steps_left - 1))
        return self.value.copy_(torch.where(is_over, normal_like(self.value, generator), self.value))
