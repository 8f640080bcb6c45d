"""Pictures whose space is not that of pixels from 0 to 255: simulators' cameras, and depth."""

import numpy as np
from gymnasium import spaces

from rl.common.grids import CodeGrid, as_space, grid_layout
from rl.common.spaces import Space, space_tree
from rl.common.tree import leaves, tree_map

LEAST_SIDE, MOST_CHANNELS = 8, 16
LEAST_PLAIN_SIDE = 32  # with no axis for channels; anything smaller is more likely a stack of vectors


class NotAPicture(spaces.Box):
    """A Box that is known not to be a camera's, whatever its shape."""


def has_pixel_bounds(box: spaces.Box) -> bool:
    return bool(box.low.min() == 0 and 0 < box.high.max() <= 255)


def is_camera(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or isinstance(space, CodeGrid | NotAPicture) or not 2 <= len(space.shape) <= 4:
        return False
    planes, height, width, channels = grid_layout(space.shape)
    is_wide = np.issubdtype(space.dtype, np.floating) or space.high.max() > 255  # small whole numbers are a board
    least_side = LEAST_SIDE if len(space.shape) > 2 else LEAST_PLAIN_SIDE
    has_shape = min(height, width) >= least_side and max(planes, channels) <= MOST_CHANNELS
    return bool(has_shape and is_wide and not has_pixel_bounds(space))


def has_camera(space: Space) -> bool:
    return any(map(is_camera, leaves(space_tree(space))))


def without_cameras(space: Space) -> Space:
    """`space`, with each part that looks like a camera's marked as no picture."""

    def marked(leaf: spaces.Box) -> spaces.Box:
        return NotAPicture(leaf.low, leaf.high, dtype=leaf.dtype.type) if is_camera(leaf) else leaf

    marked_space: Space = as_space(tree_map(marked, space_tree(space))) if has_camera(space) else space
    return marked_space
