"""A snapshot of the Python state that a graph depends on, which takes microseconds to compare with the present."""

import contextlib
import functools
import math
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rl.compiling.numbers import Number, lifted

Write = tuple[Any, Any, Any]  # a dict, a key, and what the step put there
_LIFTED_MATH = types.SimpleNamespace(
    **{name: lifted(each) if callable(each) else each for name, each in vars(math).items()}
)


class Watch:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.generators: list[torch.Generator] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.spaces: list[Any] = []
        self._paths: dict[int, str] = {}
        # Parallel lists, so that a comparison is a few passes of `map`.
        self._holders: list[Any] = []
        self._sizes: list[int] = []
        self._items: tuple[list[Any], list[Any], list[Any]] = [], [], []
        self._attributes: tuple[list[Any], list[str], list[Any]] = [], [], []
        self._numbers: tuple[list[Any], list[Any], list[type]] = [], [], []
        self._sets: list[tuple[set[Any], set[Any]]] = []
        self._math: list[tuple[dict[str, Any], str, Any]] = []
        self._read: list[Tensor] = []
        self._addresses: list[int] = []

    def add_holder(self, holder: Any, path: str) -> None:
        """Watch the size of a dict or a list."""
        self._paths[id(holder)] = path
        self._holders.append(holder)
        self._sizes.append(len(holder))

    def add_item(self, holder: Any, key: Any) -> None:
        _append(self._items, holder, key, holder[key])

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        self._paths[id(namespace)] = namespace.get("__name__", "")
        (self.add_number if type(namespace[name]) is float else self.add_item)(namespace, name)
        if namespace[name] is math or getattr(namespace[name], "__self__", None) is math:
            self._math.append((namespace, name, namespace[name]))

    def add_number(self, holder: Any, key: Any) -> None:
        """A number, or a tuple of them, that may change without a new graph."""
        if not any(holder is known and key == name for known, name, _ in zip(*self._numbers, strict=True)):
            _append(self._numbers, holder, key, type(holder[key]))

    def add_attribute(self, owner: Any, name: str, path: str) -> Any:
        self._paths[id(owner)] = path
        _append(self._attributes, owner, name, value := getattr(owner, name))
        return value

    def add_set(self, items: Any, path: str) -> None:
        if isinstance(items, set):
            self._paths[id(items)] = path
            self._sets.append((items, set(items)))

    def add_tensor(self, tensor: Tensor, path: str) -> None:
        self.tensors.append(tensor)
        if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad or not tensor.ndim:
            self.add_attribute(tensor, "requires_grad", path)

    def watch_memory(self, read: list[Tensor]) -> None:
        """`tensor.data = other` keeps a tensor's identity. Of those that the graph doesn't read, only shapes matter."""
        self._read, self._addresses = read, list(map(Tensor.data_ptr, read))

    def holds(self) -> bool:
        try:
            return (
                list(map(len, self._holders)) == self._sizes
                and all(map(operator.is_, map(operator.getitem, *self._items[:2]), self._items[2]))
                and all(map(operator.is_, map(getattr, *self._attributes[:2]), self._attributes[2]))
                and list(map(type, map(operator.getitem, *self._numbers[:2]))) == self._numbers[2]
                and list(map(Tensor.data_ptr, self._read)) == self._addresses
                and not (self._sets and any(now != then for now, then in self._sets))
            )
        except (LookupError, AttributeError, ValueError):
            return False

    def first_change(self) -> str | None:
        """The name of something that is no longer as it was."""
        self._restore_math()
        for holder, key, value in zip(*self._items, strict=True):
            with contextlib.suppress(LookupError):
                if holder[key] is not value:
                    return self._name(holder, key)
        resized = [holder for holder, size in zip(self._holders, self._sizes, strict=True) if len(holder) != size]
        resized += [now for now, then in self._sets if now != then]
        resized += [
            owner for owner, name, old in zip(*self._attributes, strict=True) if getattr(owner, name) is not old
        ]
        return self._paths[id(resized[0])] if resized else None

    @contextlib.contextmanager
    def trial(self, writes: list[Write]) -> Iterator[None]:
        """Meanwhile the changing numbers are `Number`s. Afterwards all is as it was, and `writes` has their values."""
        containers = [each for each in self._holders if isinstance(each, dict | list | deque)]
        copies = [(each, each.copy()) for each in containers]
        stand_ins = [
            (holder, key, holder[key], _stand_in(holder, key)) for holder, key, _ in zip(*self._numbers, strict=True)
        ]
        for holder, key, _, number in stand_ins:
            holder[key] = number
        for namespace, name, original in self._math:
            namespace[name] = _LIFTED_MATH if original is math else lifted(original)
        try:
            yield
        finally:
            self._restore_math()
            for holder, key, old, number in stand_ins:
                if holder.get(key) is not number:
                    writes.append((holder, key, holder.get(key)))
                holder[key] = old
            self._roll_back(copies)

    def _restore_math(self) -> None:
        for namespace, name, original in self._math:
            if (
                namespace.get(name) is _LIFTED_MATH
                or getattr(namespace.get(name), "__module__", "") == lifted.__module__
            ):
                namespace[name] = original

    def _roll_back(self, copies: list[tuple[Any, Any]]) -> None:
        for holder, old in copies:
            if isinstance(holder, dict):
                for key in holder.keys() - old.keys():
                    del holder[key]
            elif len(holder) != len(old) or any(map(operator.is_not, holder, old)):
                holder.clear()
                holder.extend(old)
        for holder, key, value in zip(*self._items, strict=True):
            if isinstance(holder, dict) and (key not in holder or holder[key] is not value):
                holder[key] = value
        for owner, name, value in zip(*self._attributes, strict=True):
            if getattr(owner, name) is not value:
                setattr(owner, name, value)
        for now, then in self._sets:
            now.intersection_update(then)
            now.update(then)

    def _name(self, holder: Any, key: Any) -> str:
        path = self._paths.get(id(holder), "")
        return f"{path}.{key}" if isinstance(key, str) else path


def _append(columns: tuple[list[Any], ...], *row: Any) -> None:
    for column, value in zip(columns, row, strict=True):
        column.append(value)


def _stand_in(holder: Any, key: Any) -> Any:
    value = holder[key]
    if isinstance(value, tuple):
        computes: list[Callable[[], Any]] = [lambda index=index: holder[key][index] for index in range(len(value))]  # type: ignore[misc]
        return tuple(map(Number, value, computes))
    return Number(value, functools.partial(operator.getitem, holder, key))
