"""Small helpers for checking calls, shared by every layer."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from rl.errors import UsageError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed: run `pip install '.[{extra}]'` in your plain-rl checkout"
        ) from error


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def accepts(function: Callable[..., Any], keyword: str) -> bool:
    """Whether `function` can be called with this keyword argument."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    return keyword in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())
