"""Gives masks to transitions that were stored without them, where their observations hold one."""

import numpy as np

from rl.common.spaces import Space, choice_counts
from rl.common.tree import CPU, Array, Tree
from rl.data.ring import Ring
from rl.nn.masks import joined_masks


def add_observed_masks(ring: Ring, action_space: Space) -> None:
    counts = choice_counts(action_space)

    def masks_in(frames: Tree) -> Array:
        masks = joined_masks(action_space, frames["action_mask"], CPU).numpy()
        masks[~np.logical_or.reduceat(masks, counts.cumsum() - counts, axis=1).all(1)] = True  # as after the last step
        return masks

    after = ring.fields["next_action_mask"] = masks_in(ring.frames)
    first = masks_in(ring.first_frames)[ring.episode]
    ring.fields["action_mask"] = np.where(ring.age[:, None] == 0, first, np.roll(after, ring.lanes, axis=0))
