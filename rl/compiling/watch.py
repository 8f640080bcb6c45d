"""A snapshot of the Python state that a graph depends on, which takes microseconds to compare with the present."""

import contextlib
import functools
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rl.compiling.numbers import Number

Item = tuple[Any, Any, Any]  # a dict or an object, a key or a name, and a value
_ABSENT = object()


class Watch:
    """It grows while a step is recorded. Until `remove_stand_ins`, each number that may change is a `Number`."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.routes: Counter[int] = Counter()  # how many times each tensor was come upon
        self.generators: list[torch.Generator] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.marks: dict[int, tuple[Tensor, Tensor | None, Tensor | None]] = {}
        """Each parameter, its gradient, and a stand-in for that, which tells whether the step uses or replaces it."""
        self.mark_ids: set[int] = set()
        self._paths: dict[int, str] = {}
        self._copies: dict[int, Any] = {}
        self._sizes: dict[int, tuple[Any, int]] = {}
        self._items: dict[tuple[int, Any], Item] = {}
        self._numbers: dict[tuple[int, Any], Item] = {}
        self._stand_ins: dict[tuple[int, Any], Item] = {}
        self._attributes: dict[tuple[int, str], Item] = {}
        self._sets: list[tuple[set[Any], set[Any]]] = []
        self._first_addresses: dict[int, int] = {}
        self._addresses: tuple[list[Tensor], list[int]] = [], []

    def original(self, holder: Any) -> Any:
        """A copy of a dict or a list from when it was first met, which is before the step could change it."""
        if id(holder) not in self._copies:
            self._copies[id(holder)] = list(holder) if isinstance(holder, list | deque) else dict(holder.items())
        return self._copies[id(holder)]

    def add_holder(self, holder: Any, path: str) -> None:
        """Watch the size of a dict or a list."""
        self._paths.setdefault(id(holder), path)
        self._sizes[id(holder)] = holder, len(self.original(holder))

    def add_item(self, holder: Any, key: Any) -> None:
        if (id(holder), key) not in self._numbers:
            self._items[id(holder), key] = holder, key, self.original(holder)[key]

    def add_number(self, holder: Any, key: Any) -> None:
        """A number, or a tuple of them, that may change without a new graph."""
        if self.is_changed(holder, key) or (id(holder), key) in self._items:
            self.add_item(holder, key)
        elif (id(holder), key) not in self._numbers:
            self._numbers[id(holder), key] = holder, key, holder[key]
            self.stand_in(holder, key, _as_number(holder, key))

    def add_attribute(self, owner: Any, name: str, path: str) -> Any:
        self._paths[id(owner)] = path
        return self._attributes.setdefault((id(owner), name), (owner, name, getattr(owner, name)))[2]

    def add_set(self, items: Any, path: str) -> None:
        if isinstance(items, set):
            self._paths[id(items)] = path
            self._sets.append((items, set(items)))

    def add_tensor(self, tensor: Tensor, path: str) -> None:
        self.tensors[id(tensor)] = tensor
        self._first_addresses.setdefault(id(tensor), tensor.data_ptr())
        is_trainable = isinstance(tensor, nn.Parameter) or tensor.requires_grad
        if is_trainable or not tensor.ndim:
            self.add_attribute(tensor, "requires_grad", path)
        if is_trainable and tensor.is_leaf and id(tensor) not in self.marks:
            mark = None if tensor.grad is None else torch.zeros_like(tensor.grad)
            self.marks[id(tensor)], tensor.grad = (tensor, tensor.grad, mark), mark
            self.mark_ids.add(id(mark))

    def stand_in(self, holder: dict[Any, Any], key: Any, value: Any) -> None:
        if (id(holder), key) not in self._stand_ins:
            self.original(holder)
            self._stand_ins[id(holder), key], holder[key] = (holder, key, value), value

    def is_changed(self, holder: Any, key: Any) -> bool:
        """Whether the step has put something else there so far."""
        stand_in = self._stand_ins.get((id(holder), key))
        return _item(holder, key) is not (stand_in[2] if stand_in else self.original(holder)[key])

    def is_resized(self, holder: Any) -> bool:
        return id(holder) in self._sizes and len(holder) != self._sizes[id(holder)][1]

    def has_moved_a_tensor(self) -> bool:
        return any(tensor.data_ptr() != self._first_addresses[key] for key, tensor in self.tensors.items())

    def remove_stand_ins(self) -> list[Item]:
        """Returns what the step has put in the place of numbers."""
        writes = [(holder, key, holder.get(key)) for holder, key, _ in self.numbers() if self.is_changed(holder, key)]
        for place, (holder, key, value) in self._stand_ins.items():
            if place in self._numbers or holder.get(key) is value:
                holder[key] = self.original(holder).get(key, _ABSENT)
                if holder[key] is _ABSENT:
                    del holder[key]
        for tensor, gradient, _ in self.marks.values():
            tensor.grad = gradient
        self._stand_ins, self.marks = {}, {}
        return writes

    def replaced_tensors(self) -> list[Item]:
        """The places where the step has put a like tensor, and the old ones, which must be known from nowhere else."""
        places = [
            (holder, key, old)
            for holder, key, old in self._items.values()
            if type(old) is Tensor and isinstance(holder, dict) and _is_like(holder.get(key), old)
        ]
        counts = Counter(id(old) for *_, old in places)
        return [place for place in places if counts[id(place[2])] == self.routes[id(place[2])]]

    def stop_watching(self, places: list[Item]) -> None:
        for holder, key, old in places:
            del self._items[id(holder), key]
            self.tensors.pop(id(old), None)
            self._attributes.pop((id(old), "requires_grad"), None)

    def numbers(self) -> list[Item]:
        return [(holder, key, holder.get(key)) for holder, key, _ in self._numbers.values()]

    def watch_memory(self, read: list[Tensor]) -> None:
        """`tensor.data = other` keeps a tensor's identity. Of those that the graph doesn't read, only shapes matter."""
        self._addresses = read, list(map(Tensor.data_ptr, read))

    def holds(self) -> bool:
        try:
            return self._comparison()
        except (LookupError, AttributeError, ValueError):
            return False

    @functools.cached_property
    def _comparison(self) -> Callable[[], bool]:
        """As one long expression, which takes half the time of any loop. Its text has no value in it, only names."""
        values: dict[str, Any] = {}

        def name(value: Any) -> str:
            values[key := f"_{id(value)}"] = value
            return key

        read, addresses = self._addresses
        tests = [f"not any({name([holder for holder, size in self._sizes.values() if not size])})"]
        tests += [f"len({name(holder)}) == {size}" for holder, size in self._sizes.values() if size]
        tests += [f"{name(holder)}[{name(key)}] is {name(old)}" for holder, key, old in self._items.values()]
        tests += [f"{name(owner)}.{key} is {name(old)}" for owner, key, old in self._attributes.values()]
        tests += [f"type({name(each)}[{name(key)}]) is {name(type(old))}" for each, key, old in self._numbers.values()]
        tests += [f"{name(now)} == {name(then)}" for now, then in self._sets]
        tests.append(f"list(map({name(Tensor.data_ptr)}, {name(read)})) == {name(addresses)}")
        comparison: Callable[[], bool] = eval("lambda: " + " and ".join(tests), values)
        return comparison

    def first_change(self) -> str | None:
        """The name of something that is no longer as it was."""
        for holder, key, value in self._items.values():
            if _item(holder, key) is not value:
                path = self._paths.get(id(holder), "")
                return f"{path}.{key}".lstrip(".") if isinstance(key, str) else path
        changed = [holder for holder, _ in self._sizes.values() if self.is_resized(holder)]
        changed += [now for now, then in self._sets if now != then]
        changed += [owner for owner, name, old in self._attributes.values() if getattr(owner, name) is not old]
        return self._paths[id(changed[0])] if changed else None

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards all is as it was, but for the values in tensors."""
        for holder, *_ in [*self._sizes.values(), *self._numbers.values()]:
            self.original(holder)
        try:
            yield
        finally:
            self.remove_stand_ins()
            self._roll_back()
            self._copies = {}

    @contextlib.contextmanager
    def in_recorded_modes(self) -> Iterator[None]:
        """Collecting puts the modules in evaluation mode."""
        modes = [(holder, holder[key], old) for holder, key, old in self._items.values() if _is_mode(holder, key)]
        for holder, _, old in modes:
            holder["training"] = old
        try:
            yield
        finally:
            for holder, now, _ in modes:
                holder["training"] = now

    def _roll_back(self) -> None:
        for holder, _ in self._sizes.values():
            old = self.original(holder)
            if isinstance(holder, dict):
                for key in holder.keys() - old.keys():
                    del holder[key]
            elif isinstance(holder, list | deque) and (
                len(holder) != len(old) or any(map(operator.is_not, holder, old))
            ):
                holder.clear()
                holder.extend(old)
        for holder, key, value in self._items.values():
            if isinstance(holder, dict) and _item(holder, key) is not value:
                holder[key] = value
        for holder, key, _ in self._numbers.values():
            holder[key] = self.original(holder)[key]
        for owner, name, value in self._attributes.values():
            if getattr(owner, name) is not value:
                setattr(owner, name, value)
        for now, then in self._sets:
            now.intersection_update(then)
            now.update(then)


def _item(holder: Any, key: Any) -> Any:
    if isinstance(holder, list | deque):
        return holder[key] if key < len(holder) else _ABSENT
    return holder.get(key, _ABSENT)


def _is_like(new: Any, old: Tensor) -> bool:
    if type(new) is not Tensor or new is old or new.requires_grad or old.requires_grad:
        return False
    return (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)


def _is_mode(holder: Any, key: Any) -> bool:
    return type(key) is str and key == "training" and "_modules" in holder


def _as_number(holder: Any, key: Any) -> Any:
    value = holder[key]
    if isinstance(value, tuple):
        computes: list[Callable[[], Any]] = [lambda index=index: holder[key][index] for index in range(len(value))]  # type: ignore[misc]
        return tuple(map(Number, value, computes))
    return Number(value, functools.partial(operator.getitem, holder, key))
