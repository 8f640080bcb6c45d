"""Converts between an environment's actions and a network's units: indices from 0, or values around 0."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.common.spaces import Space, action_bounds, choice_counts
from rl.common.validation import require
from rl.errors import UsageError
from rl.nn.distributions import Categorical, Gaussian

ILLEGAL_LOGIT = -1e9  # finite, so that an illegal action adds 0 and not NaN to the entropy
UNBOUNDED_FROM = 1e30  # environments write float32's largest value for "no limit"


def is_bounded(space: spaces.Box) -> Any:
    """For each element, whether it has two real limits."""
    return np.maximum(np.abs(space.low.astype(float)), np.abs(space.high.astype(float))) < UNBOUNDED_FROM


def _torch_dtype(space: Space) -> torch.dtype:
    return torch.from_numpy(np.empty(0, space.dtype)).dtype


class Actions(nn.Module):
    def distribution(self, output: Tensor, mask: Tensor | None = None) -> Any:
        """The distribution that the actor's `output` stands for."""
        return self(output, mask)


class BoxActions(Actions):
    """A network's -1 and 1 are the bounds of the Box. Elements without two bounds are not scaled."""

    low: Tensor
    high: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.shape, self.size, self.dtype = space.shape, int(np.prod(space.shape)), _torch_dtype(space)
        low, high, bounded = space.low.astype(float), space.high.astype(float), is_bounded(space)
        finite_low, finite_high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        center = np.where(bounded, (finite_low + finite_high) / 2, np.clip(0, low, high))
        scale = np.where(finite_low < finite_high, (finite_high - finite_low) / 2, 1.0)
        if not self.dtype.is_floating_point and space.dtype in (np.int64, np.uint64):
            low, high = (low.clip(min=-(2.0**62)), high.clip(max=2.0**62))  # float64 rounds their limits outward
        dtype = torch.float32 if space.dtype == np.float32 else torch.float64
        for name, values in {"low": low, "high": high, "center": center, "scale": scale}.items():
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)

    def to_env(self, value: Tensor) -> Tensor:
        """In the environment's units, not yet clipped."""
        return self.center + self.scale * value.reshape(-1, *self.shape).to(self.scale.dtype)

    def from_env(self, action: Tensor) -> Tensor:
        return ((action.reshape(-1, *self.shape) - self.center) / self.scale).reshape(-1, self.size).float()

    def check_mask(self, mask: Tensor) -> None:
        raise UsageError("action masks need discrete actions")

    def legal(self, action: Tensor) -> Tensor:
        if not self.dtype.is_floating_point:
            action = action.round()
        action = torch.clamp(action, self.low, self.high)
        return action if self.dtype == torch.float64 else action.to(self.dtype)


class GaussianActions(BoxActions):
    """Box actions with a learned spread that does not depend on the observation."""

    def __init__(self, space: spaces.Box, log_std: float) -> None:
        super().__init__(space)
        self.log_std = nn.Parameter(torch.full((self.size,), log_std))

    def forward(self, output: Tensor, mask: Tensor | None = None) -> Gaussian:
        return Gaussian(output, self.log_std)


class ChoiceActions(Actions):
    """Discrete, MultiDiscrete and MultiBinary actions. A mask lists each element's choices, side by side."""

    start: Tensor
    columns: Tensor
    padding: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        counts, start = choice_counts(space), action_bounds(space)[0]
        self.shape, self.size, self.dtype = tuple(space.shape or ()), int(counts.sum()), _torch_dtype(space)
        self.is_single = isinstance(space, spaces.Discrete)
        self.is_plain = self.is_single and start == 0
        # Elements with fewer choices are padded with illegal ones, so that all fit one table.
        padding = np.arange(counts.max()) >= counts[:, None]
        columns = np.where(padding, 0, (counts.cumsum() - counts)[:, None] + np.arange(counts.max()))
        for name, values in {"start": start, "columns": columns, "padding": padding}.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def check_mask(self, mask: Tensor) -> None:
        require(mask.shape[-1:] == (self.size,), f"an action mask needs {self.size} values, not {tuple(mask.shape)}")
        choices = mask.bool()[..., self.columns] & ~self.padding
        require(choices.any(-1).all(), "an action mask leaves no legal action")

    def forward(self, output: Tensor, mask: Tensor | None = None) -> Categorical:
        if mask is not None:
            output = output.masked_fill(~mask.bool(), ILLEGAL_LOGIT)
        if not self.is_single:
            output = output[:, self.columns].masked_fill(self.padding, 2 * ILLEGAL_LOGIT)
        return Categorical(output)

    def to_env(self, value: Tensor) -> Tensor:
        return value if self.is_plain else value.reshape(-1, *self.shape) + self.start

    def from_env(self, action: Tensor) -> Tensor:
        if self.is_plain:
            return action.long()
        choices = action.reshape(-1, *self.shape).long() - self.start
        return choices if self.is_single else choices.reshape(len(choices), -1)

    def legal(self, action: Tensor) -> Tensor:
        return action.to(self.dtype)
