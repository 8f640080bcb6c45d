"""What `check_env` uses to call an environment and to read what it returns, whatever that may be."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rl.common.cameras import is_camera
from rl.common.spaces import choice_counts, flat_mask
from rl.envs.wrappers.actions import observed_mask, random_legal_action


class Broken(Exception):
    """A fault that makes further play pointless."""


def call_safely(name: str, function: Callable[[], Any], *, api_fix: str = "") -> Any:
    try:
        return function()
    except Exception as error:
        # Gymnasium's wrappers trip over the old API before its result gets here.
        old_api = re.search(r"argument '(seed|options)'|unpack \(expected (5, got 4|2)", str(error))
        fix = api_fix if api_fix and old_api else "fix it in the environment"
        cause = " ".join(str(error).split())
        raise Broken(f"{name} raised {type(error).__name__} ({cause:.300}): {fix}") from error


def as_numbers(value: Any) -> Any:
    """The value as a numeric array, or None."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def is_scalar(value: Any, kinds: str) -> bool:
    array = as_numbers(value)
    return array is not None and array.ndim == 0 and array.dtype.kind in kinds


def is_picture(space: spaces.Box) -> bool:
    """Whether its encoder scales it, so that the size of its values doesn't matter."""
    if is_camera(space):
        return True
    sides = sorted(space.shape)[-2:]
    if len(sides) == 2 and space.dtype == np.uint8:
        return sides[0] >= 5
    return bool(len(sides) == 2 and sides[0] >= 8 and space.low.min() == 0 and space.high.max() <= 255)


def _children(space: Any) -> dict[Any, Any] | None:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def leaf_spaces(space: Any, name: str) -> Iterator[tuple[str, Any]]:
    if (children := _children(space)) is None:
        yield name, space
    for key, child in (children or {}).items():
        yield from leaf_spaces(child, f"{name}[{key!r}]")


def leaf_values(space: Any, value: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    if (children := _children(space)) is None:
        yield name, space, value
        return
    parts = dict(enumerate(value)) if isinstance(value, tuple | list) else value
    if not isinstance(parts, Mapping) or set(parts) != set(children):
        got = f"has the parts {list(parts)}" if isinstance(parts, Mapping) else f"is a {type(value).__name__}"
        raise Broken(f"{name} {got}, but its space has the parts {list(children)}: make them agree")
    for key, child in children.items():
        yield from leaf_values(child, parts[key], f"{name}[{key!r}]")


def checked_random_action(space: Any, mask: Any, is_observed: bool) -> Any:
    if mask is None:
        return space.sample()
    if not len(sizes := choice_counts(space)):
        raise Broken("there is an action mask for continuous actions, which can't be masked: remove it")
    fix = f"give {sizes.sum()} booleans, true for a legal choice"
    try:
        flags = (observed_mask if is_observed else flat_mask)(space, mask)
    except ValueError as error:
        raise Broken(f"the action mask is malformed ({error}): {fix}") from None
    if (values := as_numbers(mask)) is not None and not np.isin(values, (0, 1)).all():
        raise Broken(f"the action mask is malformed: {fix}")
    if not all(part.any() for part in np.split(flags, sizes.cumsum()[:-1])):
        raise Broken("the action mask allows nothing in a running episode: end it, or allow a no-op")
    return random_legal_action(space, flags)
