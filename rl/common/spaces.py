"""Gymnasium spaces as trees, and as JSON."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from rl.common.tree import Array, Tree, leaves, tree_map
from rl.common.validation import require
from rl.errors import UsageError

Space: TypeAlias = spaces.Space[Any]
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def space_tree(space: Space) -> Tree:
    """The array spaces inside `space`. Keys are sorted, because a Dict's own order is not stable."""
    if isinstance(space, spaces.Dict) and space.spaces and all(isinstance(key, str) for key in space):
        return {key: space_tree(space[key]) for key in sorted(space)}
    if isinstance(space, spaces.Tuple) and space.spaces:
        return tuple(space_tree(part) for part in space.spaces)
    if isinstance(space, ARRAY_SPACES) and 0 not in (space.shape or ()):
        return space
    raise UsageError(
        f"observations of type {type(space).__name__} ({space}) are not supported: wrap the environment to "
        "give non-empty Box, Discrete, MultiDiscrete or MultiBinary values, in any Tuple or Dict with text keys"
    )


def zeros(space: Space, rows: int) -> Tree:
    """A batch of all-zero values, moved into the space where zero is outside it."""

    def zero(leaf: Any) -> Array:
        value = np.clip(0, leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else getattr(leaf, "start", 0)
        return np.full((rows, *leaf.shape), value, leaf.dtype)

    return tree_map(zero, space_tree(space))


def nbytes(space: Space) -> int:
    return sum(leaf.nbytes for leaf in leaves(zeros(space, 1)))


def action_kinds(space: Space) -> set[type[Space]]:
    """Which of Box, Discrete, MultiDiscrete and MultiBinary an action is made of."""
    require_action_space(space)
    return {kind for kind in ARRAY_SPACES for leaf in leaves(space_tree(space)) if isinstance(leaf, kind)}


def action_bounds(space: Space) -> tuple[Tree, Tree]:
    """The least and greatest legal action, element by element."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        low, high = [tree_map(lambda leaf, end=end: action_bounds(leaf)[end], space_tree(space)) for end in (0, 1)]
        return low, high
    if isinstance(space, spaces.Box):
        return space.low, space.high
    low = np.full(space.shape or (), getattr(space, "start", 0), np.int64)
    return low, low + choice_counts(space).reshape(low.shape) - 1


def choice_counts(space: Space) -> Array:
    """How many values each element of the space's Discrete, MultiDiscrete and MultiBinary parts can take."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return np.concatenate([choice_counts(leaf) for leaf in leaves(space_tree(space))])
    if isinstance(space, spaces.Discrete):
        return np.full(1, space.n, np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.astype(np.int64).ravel()
    return np.full(0 if isinstance(space, spaces.Box) else int(np.prod(space.shape or ())), 2)


def require_action_space(space: Space) -> None:
    parts: list[Space] = []
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space):
        parts = list(space.spaces.values())
    elif isinstance(space, spaces.Tuple):
        parts = list(space.spaces)
    for part in parts:
        require_action_space(part)
    is_boolean_box = isinstance(space, spaces.Box) and space.dtype == np.bool_
    require(
        parts or (isinstance(space, ARRAY_SPACES) and 0 not in (space.shape or ()) and not is_boolean_box),
        f"actions of type {type(space).__name__} ({space}) are not supported: wrap the environment to take "
        "Discrete, MultiDiscrete, MultiBinary or numeric Box actions, in any Tuple or Dict with text keys",
    )


def has_mask_part(observation_space: Space, action_space: Space) -> bool:
    """Whether observations bring an action mask along, as `obs["action_mask"]`."""
    has_key = isinstance(observation_space, spaces.Dict) and "action_mask" in observation_space.spaces
    return has_key and len(choice_counts(action_space)) > 0


def mask_parts(space: Space, mask: Any) -> list[tuple[Space, Any]]:
    """The discrete parts of an action space in order, each with its part of `mask`, or None where that has none.

    A mask that isn't nested like the space stays whole.
    """
    if not len(choice_counts(space)):
        return []
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in space.spaces]:
            raise UsageError(f"an action mask has the key {unknown[0]!r}, which {space} lacks")
        return [part for key in sorted(space) for part in mask_parts(space[key], mask.get(key))]
    is_nested = isinstance(mask, list | tuple) and not all(map(np.isscalar, mask))
    if isinstance(space, spaces.Tuple) and is_nested and len(mask) == len(space):
        return [part for pair in zip(space.spaces, mask, strict=True) for part in mask_parts(*pair)]
    if isinstance(mask, Mapping):
        raise UsageError(f"an action mask is a dict, but its actions are {space}: nest it like them")
    return [(space, mask)]


def flat_mask(space: Space, mask: Any) -> Array:
    """One environment's action mask as a flag for each of `choice_counts`' choices, side by side."""
    if type(mask) is np.ndarray and type(space) is spaces.Discrete and mask.shape == (space.n,):
        return mask.astype(bool)  # the usual case, at each step
    flat = []
    for part, own in mask_parts(space, mask):
        size = int(choice_counts(part).sum())
        if own is None and part is not space:
            flat.append(np.ones(size, bool))
            continue
        flat.append(_flags(own))
        if len(flat[-1]) != size:
            raise UsageError(f"an action mask of {len(flat[-1])} values, where {part} needs {size}")
        if not _is_in_sorted_order(part):
            raise UsageError(f"an action mask as one array, which leaves the order of {part} open: give it as a dict")
    require(flat, "action masks need discrete actions")
    return np.concatenate(flat)


def _flags(mask: Any) -> Array:
    if isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flags(part) for part in mask])
    return np.ravel(mask).astype(bool)


def _is_in_sorted_order(space: Space) -> bool:
    """Whether its discrete parts come in the same order as in `space_tree`."""
    if isinstance(space, spaces.Dict):
        keys = [key for key, part in space.spaces.items() if len(choice_counts(part))]
        return keys == sorted(keys) and all(map(_is_in_sorted_order, space.spaces.values()))
    return not isinstance(space, spaces.Tuple) or all(map(_is_in_sorted_order, space.spaces))


def space_to_json(space: Any) -> dict[str, Any]:
    """Describe a space by its attributes alone, so that the old `gym` package's spaces work too."""
    names = {parent.__name__ for parent in type(space).__mro__}
    if "Dict" in names:
        return {"type": "Dict", "spaces": {key: space_to_json(part) for key, part in space.spaces.items()}}
    if "Tuple" in names:
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if "MultiBinary" in names:  # MultiBinary(3) and MultiBinary([3]) have one shape, but are not equal
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    for kind, attributes in _ATTRIBUTES.items():
        if kind in names:
            arrays = {name: _compact(getattr(space, name, 0)) for name in attributes}
            shape = [int(size) for size in space.shape]
            return {"type": kind, "shape": shape, "dtype": np.dtype(space.dtype).name, **arrays}
    raise UsageError(f"spaces of type {type(space).__name__} are not supported")


def space_from_json(data: dict[str, Any]) -> Space:
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict({key: space_from_json(part) for key, part in data["spaces"].items()})
    if kind == "Tuple":
        return spaces.Tuple([space_from_json(part) for part in data["spaces"]])
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"]).type
    first, second = [np.full(shape, np.array(data[name], dtype)) for name in _ATTRIBUTES[kind]]
    if kind == "Box":
        return spaces.Box(first, second, shape, dtype)
    if kind == "Discrete":
        options: dict[str, Any] = {} if dtype is np.int64 else {"dtype": dtype}  # Gymnasium 1.2.1 has no dtype
        return spaces.Discrete(int(first), start=int(second), **options)
    return spaces.MultiDiscrete(first, dtype, start=second)


_ATTRIBUTES = {"Box": ("low", "high"), "Discrete": ("n", "start"), "MultiDiscrete": ("nvec", "start")}


def _compact(values: Any) -> Any:
    array = np.asarray(values)
    if (array == array.flat[0]).all():
        array = np.asarray(array.flat[0])
    # JSON has no infinity.
    return array.tolist() if np.isfinite(array).all() else array.astype(np.float64).astype(str).tolist()
