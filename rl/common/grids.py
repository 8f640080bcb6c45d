"""Grids whose cells hold codes, such as 2 for a wall and 5 for a key. Their spaces look like those of pictures."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from rl.common.spaces import Space, space_tree
from rl.common.tree import Tree, named_leaves, tree_map, unflatten
from rl.common.validation import require, suggest

CodeGrids: TypeAlias = bool | tuple[str, ...]
"""Which grids of an observation hold codes: none, all, or those at these keys. Nested keys are joined by dots."""

CODES_BELOW = 32  # a picture with nothing brighter is all but black
MOST_CELLS = 48 * 48  # anything larger is more likely a dark picture


class CodeGrid(spaces.Box):
    """A Box that is known to hold codes."""


def find_code_grids(space: Space, observations: Iterable[Tree]) -> CodeGrids:
    """The `code_grids` setting that suits these observations. They are read only if the space has a small grid."""
    grids = _grids(space)
    largest = {name: 0 for name, grid in grids.items() if _may_hold_codes(grid)}
    for obs in observations if largest else ():
        values = named_leaves(tree_map(lambda _, leaf: np.asarray(leaf, float), space_tree(space), obs))
        largest = {name: max(seen, np.abs(values[name]).max()) for name, seen in largest.items()}
    found = tuple(name for name, seen in largest.items() if 0 < seen < CODES_BELOW)
    return bool(found) if len(found) in (0, len(grids)) else found


def with_code_grids(space: Space, setting: CodeGrids) -> Space:
    """`space` with a `CodeGrid` in place of each grid that `setting` names."""
    if not setting:
        return space
    grids = _grids(space)
    require(grids, f"code_grids needs an observation with a Box of whole numbers in 2 to 4 dimensions, not {space}")
    for name in () if setting is True else setting:
        hint = "set it to true" if "" in grids else suggest(name, grids)
        require(name in grids, f"code_grids: the observation has no grid of whole numbers at {name!r}: {hint}")
    chosen, structure = grids if setting is True else setting, space_tree(space)
    marked = [
        CodeGrid(leaf.low, leaf.high, dtype=leaf.dtype) if name in chosen else leaf
        for name, leaf in named_leaves(structure).items()
    ]
    marked_space: Space = as_space(unflatten(structure, marked))
    return marked_space


def grid_layout(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """(planes, height, width, channels) of a picture or a grid, with 1 where it has no such axis."""
    channels_last = len(shape) > 2 and shape[-1] < shape[-3]
    axis = len(shape) - (3 if channels_last else 2)
    return math.prod(shape[:axis]), shape[axis], shape[axis + 1], math.prod(shape[axis + 2 :])


def _grids(space: Space) -> dict[str, spaces.Box]:
    return {
        name: leaf
        for name, leaf in named_leaves(space_tree(space)).items()
        if isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.integer) and 2 <= len(leaf.shape) <= 4
    }


def _may_hold_codes(grid: spaces.Box) -> bool:
    _, height, width, _ = grid_layout(grid.shape)
    is_binary = int(grid.high.max()) - int(grid.low.min()) <= 1  # and so is one-hot already
    return min(height, width) > 1 and height * width <= MOST_CELLS and not is_binary


def as_space(tree: Tree) -> Any:
    if isinstance(tree, dict):
        return spaces.Dict({key: as_space(branch) for key, branch in tree.items()})
    return spaces.Tuple(map(as_space, tree)) if isinstance(tree, tuple) else tree
