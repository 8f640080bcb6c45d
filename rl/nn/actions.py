"""Converts between an environment's actions and a network's units: indices from 0, or values around 0."""

import math
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.common.spaces import Space, action_bounds, choice_counts, space_tree
from rl.common.tree import Tree, leaves, named_leaves, unflatten
from rl.common.validation import require
from rl.errors import UsageError
from rl.nn.distributions import Categorical, Gaussian, Hybrid

ILLEGAL_LOGIT = -1e9  # finite, so that an illegal action adds 0 and not NaN to the entropy
MOST_COMBINATIONS = 2**16
UNBOUNDED_FROM = 1e30  # environments write float32's largest value for "no limit"


def is_bounded(space: spaces.Box) -> Any:
    """For each element, whether it has two real limits."""
    return np.maximum(np.abs(space.low.astype(float)), np.abs(space.high.astype(float))) < UNBOUNDED_FROM


def with_bounds(space: Space, reach: float | None) -> Space:
    """`space`, with `reach` either way from 0 where a Box has no limits, and twice that from a single limit."""
    if reach is None or has_bounds(space):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_bounds(part, reach)) for key, part in space.items()])
    if not isinstance(space, spaces.Box):
        return spaces.Tuple([with_bounds(part, reach) for part in cast(Any, space).spaces])
    has_low, has_high = (np.abs(limit.astype(float)) < UNBOUNDED_FROM for limit in (space.low, space.high))
    low = np.where(has_low, space.low, np.where(has_high, space.high - 2 * reach, -reach))
    high = np.where(has_high, space.high, low + 2 * reach)
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype.type)


def has_bounds(space: Space) -> bool:
    return all(is_bounded(leaf).all() for leaf in leaves(space_tree(space)) if isinstance(leaf, spaces.Box))


def actions_fit(own: Space, given: Space) -> bool:
    """Whether a policy's action space is an environment's, but for any bounds that `action_range` gave it."""
    if has_bounds(given) or not has_bounds(own):
        return own == given
    mine, theirs = named_leaves(space_tree(own)), named_leaves(space_tree(given))

    def fits(box: Any, other: Any) -> bool:
        if has_bounds(other) or not isinstance(box, spaces.Box) or box.shape != other.shape:
            return bool(box == other)
        return box == with_bounds(other, float((box.high - box.low)[~is_bounded(other)][0]) / 2)

    return mine.keys() == theirs.keys() and all(fits(mine[name], theirs[name]) for name in mine)


def _torch_dtype(space: Space) -> torch.dtype:
    return torch.from_numpy(np.empty(0, space.dtype)).dtype


class Actions(nn.Module):
    size: int
    """How many numbers an actor gives for an action."""
    box_size = 0
    """How many of an action's elements are continuous."""
    mask_size = 0
    """How many flags an action mask has."""

    def to_env(self, value: Any) -> Tree:
        """In the environment's units, not yet clipped."""
        raise NotImplementedError

    def from_env(self, action: Tree) -> Any:
        raise NotImplementedError

    def legal(self, action: Tree) -> Tree:
        """Clipped to the space, and in its type."""
        raise NotImplementedError

    def check_mask(self, mask: Tensor) -> None:
        raise UsageError("action masks need discrete actions")

    def allowed(self, mask: Tensor) -> Tensor:
        """Which of the actor's outputs stand for an action that `mask` allows."""
        return mask.bool()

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
        self.box_size = self.size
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
        return self.center + self.scale * value.reshape(-1, *self.shape).to(self.scale.dtype)

    def from_env(self, action: Tensor) -> Tensor:
        return ((action.reshape(-1, *self.shape) - self.center) / self.scale).reshape(-1, self.size).float()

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
        self.mask_size = self.size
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


class TreeActions(Actions):
    """Dict and Tuple actions, as two groups: the elements of all the discrete parts, and those of all the Boxes.

    A value in the network's units is one group's elements side by side, or where there are both, the pair
    (choices, values). An actor gives the logits first. With `log_std`, the Boxes are as in `GaussianActions`.
    """

    def __init__(self, space: Space, log_std: float | None = None) -> None:
        super().__init__()
        self.structure = space_tree(space)
        self.is_box = [isinstance(leaf, spaces.Box) for leaf in leaves(self.structure)]
        parts = [
            BoxActions(leaf) if isinstance(leaf, spaces.Box) else ChoiceActions(leaf) for leaf in leaves(self.structure)
        ]
        self.parts: Any = nn.ModuleList(parts)
        self.box_widths = [part.size for part in parts if isinstance(part, BoxActions)]
        self.choice_widths = [math.prod(part.shape) for part in parts if isinstance(part, ChoiceActions)]
        self.choices = ChoiceActions(spaces.MultiDiscrete(choice_counts(space))) if self.choice_widths else None
        self.box_size, self.mask_size = sum(self.box_widths), sum(part.mask_size for part in parts)
        self.size = self.mask_size + self.box_size
        if self.box_size and log_std is not None:
            self.log_std = nn.Parameter(torch.full((self.box_size,), log_std))

    def forward(self, output: Tensor, mask: Tensor | None = None) -> Categorical | Gaussian | Hybrid:
        if self.choices is None:
            return Gaussian(output, self.log_std)
        choices: Categorical = self.choices(output[:, : self.mask_size], mask)
        return Hybrid(choices, Gaussian(output[:, self.mask_size :], self.log_std)) if self.box_size else choices

    def check_mask(self, mask: Tensor) -> None:
        if self.choices is None:
            super().check_mask(mask)
        else:
            self.choices.check_mask(mask)

    def to_env(self, value: Any) -> Tree:
        choices, values = value if isinstance(value, tuple) else (value, value)
        choices = list(choices.split(self.choice_widths, dim=1)) if self.mask_size else []
        values = list(values.split(self.box_widths, dim=1)) if self.box_size else []
        actions = [
            part.to_env((values if is_box else choices).pop(0).reshape(-1, *part.shape))
            for part, is_box in zip(self.parts, self.is_box, strict=True)
        ]
        return unflatten(self.structure, actions)

    def from_env(self, action: Tree) -> Any:
        choices, values = list[Tensor](), list[Tensor]()
        for part, is_box, leaf in zip(self.parts, self.is_box, leaves(action, self.structure), strict=True):
            (values if is_box else choices).append(part.from_env(leaf).reshape(-1, math.prod(part.shape)))
        if choices and values:
            return torch.cat(choices, dim=1), torch.cat(values, dim=1)
        return torch.cat(choices or values, dim=1)

    def legal(self, action: Tree) -> Tree:
        parts = zip(self.parts, leaves(action, self.structure), strict=True)
        return unflatten(self.structure, [part.legal(leaf) for part, leaf in parts])


class JointActions(TreeActions):
    """Several discrete parts as one choice among all their combinations, so that each combination has a Q-value."""

    combinations: Tensor
    strides: Tensor
    flags: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        counts = choice_counts(space)
        self.size = math.prod(counts.tolist())
        require(
            self.size <= MOST_COMBINATIONS,
            f"{space} has {self.size:,} combinations, too many to learn a value for each: use ppo or a2c",
        )
        strides = self.size // counts.cumprod()
        combinations = np.arange(self.size)[:, None] // strides % counts
        flags = combinations + counts.cumsum() - counts  # where a mask has each combination's choices
        for name, values in {"combinations": combinations, "strides": strides, "flags": flags}.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def allowed(self, mask: Tensor) -> Tensor:
        return mask.bool()[:, self.flags].all(2)

    def forward(self, output: Tensor, mask: Tensor | None = None) -> Categorical:
        return Categorical(output if mask is None else output.masked_fill(~self.allowed(mask), ILLEGAL_LOGIT))

    def to_env(self, value: Tensor) -> Tree:
        return super().to_env(self.combinations[value])

    def from_env(self, action: Tree) -> Any:
        return (super().from_env(action) * self.strides).sum(1)


def is_tree(space: Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def box_actions(space: Space) -> Actions:
    """For a Box, or any Dict or Tuple of them."""
    return BoxActions(space) if isinstance(space, spaces.Box) else TreeActions(space)


def choice_actions(space: Space) -> Actions:
    """For a policy or a critic that gives a number for each whole action."""
    return JointActions(space) if is_tree(space) else ChoiceActions(space)


def sampled_actions(space: Space, log_std: float) -> Actions:
    """For an actor that draws each element of an action independently."""
    if is_tree(space):
        return TreeActions(space, log_std)
    return GaussianActions(space, log_std) if isinstance(space, spaces.Box) else ChoiceActions(space)
