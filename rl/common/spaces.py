"""Gymnasium spaces as trees, and as JSON."""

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


def action_bounds(space: Space) -> tuple[Array, Array]:
    """The least and greatest legal action, element by element."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    low = np.full(space.shape or (), getattr(space, "start", 0), np.int64)
    return low, low + choice_counts(space).reshape(low.shape) - 1


def choice_counts(space: Space) -> Array:
    """How many values each element of a Discrete, MultiDiscrete or MultiBinary space can take."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.astype(np.int64).ravel()
    return np.full(int(np.prod(space.shape or ())), 2)


def require_action_space(space: Space) -> None:
    is_boolean_box = isinstance(space, spaces.Box) and space.dtype == np.bool_
    require(
        isinstance(space, ARRAY_SPACES) and 0 not in (space.shape or ()) and not is_boolean_box,
        f"actions of type {type(space).__name__} ({space}) are not supported: wrap the environment to take "
        "Discrete, MultiDiscrete, MultiBinary or numeric Box actions",
    )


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
