"""Python numbers that change from step to step, such as a schedule's value or a counter.

While a step is recorded, each is a `Number`. Arithmetic on it is remembered, so that it can be done again before every
step. It enters the graph as an input, and a branch on it becomes a condition under which the graph holds.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rl.compiling.graph import NotCompilable, instances, substitute

MOST_NUMBERS = 256
DEPENDS_ON_A_TENSOR = "its Python code depends on a tensor's value, as `if tensor` and `float(tensor)` do"


class NeedsPlainSizes(NotCompilable):
    """torch takes no `Number` as the first of several sizes, as in `torch.rand(self.num_envs, 2)`."""


class Recording(Protocol):
    conditions: list[tuple[Callable[[], Any], Any]]
    remembered: list[Any]
    can_run_first: Callable[[Callable[..., Any]], bool]

    def number_input(self, compute: Callable[[], float], value: float) -> Tensor: ...

    def fetched(self, fetch: Callable[[], Tensor]) -> Tensor: ...


class _ThisThread(threading.local):
    recording: Recording | None = None
    deferred: list[tuple[Callable[..., None], Any, Any]] | None = None
    """While a step runs only to be undone, its calls of `after_the_graph` methods."""


this_thread = _ThisThread()


class Number:
    """Either `compute` gives it in Python, or it came from `tensor.item()` and stays in the graph as `tensor`."""

    is_constant = False
    """It is an input all the same, so that runs with other values share the graph."""

    def __init__(self, value: Any, compute: Callable[[], Any] | None = None, tensor: Tensor | None = None) -> None:
        self.value, self.compute, self.tensor = value, compute, tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for isinstance

    def fixed(self) -> Any:
        """The plain value. The graph then holds only while it stays the same."""
        if this_thread.recording is not None:
            if self.compute is None:
                raise NotCompilable(DEPENDS_ON_A_TENSOR)
            if not self.is_constant:
                this_thread.recording.conditions.append((self.compute, self.value))
        return self.value

    def as_tensor(self) -> Tensor:
        """In float64, or int64 for a whole number."""
        if self.tensor is None:
            assert this_thread.recording is not None and self.compute is not None
            self.tensor = this_thread.recording.number_input(self.compute, self.value)
            _apply(_is_float, self).fixed()
            if not _is_float(self.value):
                self.tensor = self.tensor.long()
        return self.tensor

    def __bool__(self) -> bool:
        return (
            bool(_apply(operator.truth, self).fixed()) if self.compute and this_thread.recording else bool(self.fixed())
        )

    def __float__(self) -> float:
        return float(self.fixed())

    def __int__(self) -> int:
        return int(_apply(int, self).fixed() if self.compute and this_thread.recording else self.fixed())

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, spec: str) -> str:
        return format(self.fixed(), spec)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(self.fixed())

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)
        return getattr(self.fixed(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_numbers(function, args, kwargs or {})


def _apply(operation: Callable[..., Any], *operands: Any) -> Any:
    if not all(type(each) is Number or isinstance(each, int | float | np.number) for each in operands):
        if any(isinstance(each, Tensor) for each in operands):
            return call_with_numbers(operation, operands, {})
        return operation(*(each.fixed() if type(each) is Number else each for each in operands))
    value = operation(*(each.value if type(each) is Number else each for each in operands))
    if this_thread.recording is None:
        return value
    if any(type(each) is Number and each.compute is None for each in operands):
        tensors = [each.as_tensor().double() if type(each) is Number else each for each in operands]
        tensor = operation(*tensors)
        return Number(value, tensor=tensor if isinstance(value, float) else tensor.long())
    if all(type(each) is not Number or each.is_constant for each in operands):
        return constant(value)
    parts: list[Any] = [each.compute if type(each) is Number else _constant(each) for each in operands]
    if len(parts) == 2:
        left, right = parts
        return Number(value, lambda: operation(left(), right()))
    return Number(value, lambda: operation(parts[0]()))


def _is_float(value: Any) -> bool:
    """A schedule such as min(1, x) gives both types."""
    return isinstance(value, float | np.floating)


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of numbers alone, such as one of `math`, that keeps a `Number` changing."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        takes_it = not kwargs and len(args) <= 2 and any(type(each) is Number and each.compute for each in args)
        return _apply(function, *args) if takes_it else function(*args, **kwargs)

    return apply


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _add_operators() -> None:
    def define(name: str, operation: Callable[..., Any]) -> None:
        setattr(Number, f"__{name}__", lambda *operands: _apply(operation, *operands))
        setattr(Number, f"__r{name}__", lambda right, left: _apply(operation, left, right))

    for name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
        define(name, getattr(operator, name))
    unary = {
        "neg": operator.neg,
        "pos": operator.pos,
        "abs": abs,
        "round": round,
        "floor": math.floor,
        "ceil": math.ceil,
    }
    comparisons = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
    for name, operation in (unary | comparisons).items():
        setattr(Number, f"__{name}__", lambda *operands, operation=operation: _apply(operation, *operands))


_add_operators()

# The functions in which a tensor with no dimensions means the same as a number.
ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "pow", "floordiv", "floor_divide", "mod", "remainder"),
    *("iadd", "isub", "imul", "idiv", "itruediv", "radd", "rmul", "rtruediv", "rpow", "lerp", "where", "fill"),
    *("masked_fill", "lt", "le", "gt", "ge", "eq", "ne", "clamp", "clip", "clamp_min", "clamp_max"),
}


def call_with_numbers(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call one of torch's functions with each `Number` as a tensor, where it can take one, or else as a fixed value."""
    name, kwargs = getattr(function, "__name__", "").strip("_"), dict(kwargs)
    tensors = instances((args, kwargs), Tensor)
    if this_thread.recording is None or not tensors or name not in ARITHMETIC | {"addcmul", "addcdiv"}:
        args, kwargs = substitute((args, kwargs), Number, Number.fixed)
        return function(*args, **kwargs)
    for keyword in "alpha", "value" if name.startswith("addc") else "alpha":
        if type(kwargs.get(keyword)) is Number:
            args = (args[0], args[1] * kwargs.pop(keyword), *args[2:])
    floats = [each.dtype for each in tensors if each.is_floating_point()]
    # A tensor with no dimensions doesn't widen one that has some, so it can keep its precision.
    is_narrow = (
        floats
        and floats[0].itemsize < 4
        and all(each.ndim for each in tensors)
        and name in ("mul", "div", "add", "sub")
    )
    dtype = torch.float32 if is_narrow else floats[0] if floats else None

    def as_tensor(number: Any) -> Tensor:
        value = number.value if type(number) is Number else number  # clamp takes two tensors or two numbers
        own = dtype or (torch.get_default_dtype() if _is_float(value) else torch.long)
        if type(number) is not Number:
            return torch.full((), number, dtype=own, device=tensors[0].device)
        return number.as_tensor().to(tensors[0].device, own)

    args, kwargs = substitute((args, kwargs), (Number, int, float) if name in ("clamp", "clip") else Number, as_tensor)
    return function(*args, **kwargs)


def changing(compute: Callable[[], float]) -> Any:
    """`compute()`. In a compiled step it is called once before every run, as ordinary Python."""
    recording, this_thread.recording = this_thread.recording, None
    if recording is None:
        return compute()
    try:
        value: Any = compute()
    finally:
        this_thread.recording = recording
    value = value.value if type(value) is Number else value
    if not isinstance(value, int | float | np.number):
        raise NotCompilable(f"a schedule gives a {type(value).__name__}, not a number")
    recording.remembered.append(remembered := functools.cache(compute))
    return Number(value.item() if isinstance(value, np.number) else value, remembered)


def constant(value: Any) -> Any:
    """A number that stays as it is for as long as the graph is used."""
    if this_thread.recording is None:
        return value
    number = Number(value.item() if isinstance(value, np.number) else value, _constant(value))
    number.is_constant = True
    return number
