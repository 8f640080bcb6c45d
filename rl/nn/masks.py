"""Batches of action masks as environments give them, turned into the one tensor that policies use."""

import math

import torch
from torch import Tensor

from rl.common.spaces import Space, choice_counts, has_mask_part, mask_parts, zeros
from rl.common.tree import CPU, Tree, leaves, to_tensors
from rl.common.validation import require
from rl.errors import UsageError


def observations_hold_masks(observation_space: Space, action_space: Space) -> bool:
    """Whether there is an `obs["action_mask"]` that fits the actions. One that doesn't is an input like any other."""
    if not has_mask_part(observation_space, action_space):
        return False
    try:
        masks = joined_masks(action_space, zeros(observation_space, 1)["action_mask"], CPU)
    except UsageError:
        return False
    return bool(masks.shape[1] == choice_counts(action_space).sum())


def joined_masks(action_space: Space, masks: Tree, device: torch.device) -> Tensor:
    """A flag for each choice, from masks that may be nested like the actions. A part with no mask is all allowed."""
    parts = mask_parts(action_space, masks)
    sizes = [int(choice_counts(space).sum()) for space, _ in parts]
    given = {
        index: _side_by_side(leaves(to_tensors(own, device)), sizes[index])
        for index, (_, own) in enumerate(parts)
        if own is not None
    }
    require(given, "an action mask needs flags for at least one discrete part of the action")
    example = next(iter(given.values()))
    flags = [given.get(index, example.new_ones(example.shape[0], size)) for index, size in enumerate(sizes)]
    return torch.cat(flags, dim=1)


def _side_by_side(pieces: list[Tensor], size: int) -> Tensor:
    """A frame stack has stacked the masks too, and the newest comes last."""
    frames, rest = divmod(sum(math.prod(piece.shape[1:]) for piece in pieces), size)
    rows = [piece.reshape(piece.shape[0], -1) != 0 for piece in pieces]
    return torch.cat([row if rest else row[:, -row.shape[1] // frames :] for row in rows], dim=1)
