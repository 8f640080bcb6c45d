"""One recorded step: its graph, the conditions under which it holds, and the Python that runs before and after it."""

import contextlib
import functools
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from rl.compiling.dependencies import CONSTANTS, find_dependencies
from rl.compiling.graph import NotCompilable, instances, substitute
from rl.compiling.numbers import Number, changing, this_thread
from rl.compiling.recorder import MOST_NUMBERS, Recorder
from rl.compiling.rewriter import Rewriter
from rl.compiling.watch import Write

Function = TypeVar("Function", bound=Callable[..., Any])
Runner = Callable[[list[Tensor]], list[Tensor]]
# Names that other objects have too, as in `target.update()`. The agent's all lead to `data`, which guards itself.
NOT_FOLLOWED = "data", "update", "collect", "batches", "state_dict", "load_state_dict", "close", "_compiler"


class NeedsEagerStep(Exception):
    """An optimiser makes its state in its first step."""


class ChangesPythonState(NotCompilable):
    """It may do so only once, as when it fills a cache."""


class Program:
    """Recording runs the step once and then undoes all that it did."""

    def __init__(
        self, function: Callable[..., Any], owner: Any, args: Any, kwargs: dict[str, Any], device: torch.device
    ) -> None:
        self.watch = watch = find_dependencies(function, owner, skipped=NOT_FOLLOWED, unless_named_by_user=["act"])
        self.runner: Runner | None = None
        self._checked_in: object = None
        if any(tensor.requires_grad for tensor in instances((args, kwargs), Tensor)):
            raise NotCompilable("it is given a tensor that requires a gradient")
        # New objects, in case the same tensor is given twice now and not later.
        args, kwargs = substitute((args, kwargs), Tensor, Tensor.detach)
        batches = {index: dict(each) for index, each in enumerate(args) if type(each) is dict}
        recorder = Recorder(instances((args, kwargs), Tensor), watch.tensors, watch.generators, device)
        addresses, states = list(map(Tensor.data_ptr, watch.tensors)), self._optimizer_state_sizes()
        writes: list[Write] = []
        try:
            with watch.trial(writes), _no_sampling(watch.spaces), _marked_gradients(watch.tensors, recorder) as marks:
                result = _record(recorder, function, owner, args, kwargs)
                if self._optimizer_state_sizes() != states:
                    raise NeedsEagerStep
                if change := watch.first_change():
                    raise ChangesPythonState(
                        f"it changes {change}, which is Python's state: use record, or a tensor in place"
                    )
                if addresses != list(map(Tensor.data_ptr, watch.tensors)):
                    raise NotCompilable("it assigns to a tensor's .data: use copy_")
                gradients = [(tensor, tensor.grad) for tensor, mark in marks if tensor.grad is not mark]
        finally:
            recorder.undo()

        def later(value: Any) -> Callable[[list[Tensor]], Any]:
            return _builder(value, recorder)

        self._result = later(result)
        self._edits = [(index, later(args[index])) for index, old in batches.items() if _differs(old, args[index])]
        self._calls = [(call, later(arguments), later(keywords)) for call, arguments, keywords in recorder.afterwards]
        self._writes = [(holder, key, later(value)) for holder, key, value in writes]
        self._gradients = [(tensor, -1 if grad is None else recorder.output(grad).index) for tensor, grad in gradients]
        self.graph = recorder.finish()
        self._conditions, self._numbers, self._draws = recorder.conditions, recorder.numbers, recorder.draws
        self._number_values = np.zeros(MOST_NUMBERS)
        self._inputs = [torch.from_numpy(self._number_values)] * bool(self._numbers)
        self._inputs += [tensor.detach() for tensor in recorder.held]
        watch.watch_memory(recorder.held)

    def holds(self, steady_period: object) -> bool:
        """Whether running the graph now does what the step would. Within one `steady_period`, only numbers change."""
        if steady_period is None or steady_period is not self._checked_in:
            if not self.watch.holds():
                return False
            self._checked_in = steady_period
        return all(compute() == value for compute, value in self._conditions)

    def run(self, tensors: list[Tensor], args: Sequence[Any]) -> Any:
        """`tensors` are those in the step's `args`."""
        assert self.runner is not None
        for draw in self._draws:
            tensors.append(draw())
        for index, compute in enumerate(self._numbers):
            self._number_values[index] = compute()
        outputs = self.runner(tensors + self._inputs)
        for tensor, index in self._gradients:
            tensor.grad = None if index < 0 else outputs[index]
        result = self._result(outputs)
        if self._edits or self._writes or self._calls:
            # All values are computed before any is written, since each is a function of the state before the step.
            calls = [(call, arguments(outputs), keywords(outputs)) for call, arguments, keywords in self._calls]
            edits = [(args[index], value(outputs)) for index, value in self._edits]
            for holder, key, value in [(holder, key, value(outputs)) for holder, key, value in self._writes]:
                holder[key] = value
            for batch, edited in edits:
                batch.clear()
                batch.update(edited)
            for call, arguments, keywords in calls:
                call(*arguments, **keywords)
        return result

    def _optimizer_state_sizes(self) -> list[int]:
        return [len(each.state) + sum(map(len, each.state.values())) for each in self.watch.optimizers]


def afterwards(function: Function) -> Function:
    """Marks a method that only takes note of values. In a compiled step it is called once the graph has run."""

    @functools.wraps(function)
    def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> None:
        if this_thread.recording is None:
            function(owner, *args, **kwargs)
            return
        args, kwargs = substitute((args, kwargs), Tensor, Tensor.detach)
        this_thread.recording.afterwards.append((functools.partial(function, owner), args, kwargs))

    return cast(Function, outside_the_graph(wrapper))


def outside_the_graph(function: Function) -> Function:
    """Marks a function that takes care of being recorded by itself, so that what it reads needs no watching."""
    vars(function)["runs_outside_the_graph"] = True
    return function


class _DataStandIn:
    """The agent's data manager, while a step is recorded. Its numbers can be read, and the rest is refused."""

    def __init__(self, data: Any) -> None:
        vars(self)["_data"] = data

    def __getattr__(self, name: str) -> Any:
        data = self._data
        if this_thread.recording is not None and type(getattr(data, name)) not in (int, float):
            raise NotCompilable(f"it uses self.data.{name}")
        return changing(lambda: getattr(data, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if this_thread.recording is not None:
            raise NotCompilable(f"it changes self.data.{name}")
        setattr(self._data, name, value)


def _record(recorder: Recorder, function: Callable[..., Any], owner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    data = owner.data
    vars(owner)["data"], this_thread.recording = _DataStandIn(data), recorder
    try:
        with Rewriter(recorder), recorder:
            result = function(owner, *args, **kwargs)
    except Exception as error:
        # If the step itself is at fault, it raises again when it runs eagerly.
        reason = recorder.problem or (error if isinstance(error, NotCompilable) else _failure(error))
        raise NotCompilable(f"{reason}{_place_of(error)}") from None
    finally:
        vars(owner)["data"], this_thread.recording = data, None
    if recorder.problem:
        raise recorder.problem
    return result


def _place_of(error: Exception) -> str:
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_users(frame)]
    return f" ({frames[-1][0].f_code.co_name}, line {frames[-1][1]})" if frames else ""


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in {
        "rl",
        "torch",
        "numpy",
        *sys.stdlib_module_names,
    }


def _failure(error: Exception) -> NotCompilable:
    return NotCompilable(f"recording it raised {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}")


@contextlib.contextmanager
def _marked_gradients(tensors: list[Tensor], recorder: Recorder) -> Iterator[list[tuple[Tensor, Tensor | None]]]:
    """Swaps each gradient for a mark, which tells whether the step uses it, replaces it or leaves it alone."""
    parameters = [each for each in tensors if each.is_leaf and (each.requires_grad or isinstance(each, nn.Parameter))]
    before = [each.grad for each in parameters]
    marks = [None if gradient is None else torch.zeros_like(gradient) for gradient in before]
    recorder.old_gradients = set(map(id, marks))
    if torch.is_grad_enabled():
        recorder.conditions.append(
            (lambda: [each.grad is None for each in parameters], [each is None for each in before])
        )
    for parameter, mark in zip(parameters, marks, strict=True):
        parameter.grad = mark
    try:
        yield list(zip(parameters, marks, strict=True))
    finally:
        for parameter, gradient in zip(parameters, before, strict=True):
            parameter.grad = gradient


@contextlib.contextmanager
def _no_sampling(spaces: list[Any]) -> Iterator[None]:
    """Spaces are taken for constants, which they are apart from their generators."""

    def sample(space: Any, *args: Any, **kwargs: Any) -> Any:
        if this_thread.recording is not None:
            raise NotCompilable("it samples from a space: draw with torch")
        return type(space).sample(space, *args, **kwargs)

    for space in spaces:
        space.sample = functools.partial(sample, space)
    try:
        yield
    finally:
        for space in spaces:
            del space.sample


def _differs(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return old.keys() != new.keys() or any(old[key] is not new[key] for key in old)


def _builder(value: Any, recorder: Recorder) -> Callable[[list[Tensor]], Any]:
    """A function that makes `value` again from a run's outputs."""
    kind = type(value)
    if kind is Number and value.compute is not None:
        return lambda _: value.compute()
    if kind is Number:
        place, convert = recorder.output(value.tensor).index, type(value.value)
        return lambda outputs: convert(outputs[place].item())
    if isinstance(value, Tensor):
        return operator.itemgetter(recorder.output(value).index)
    if kind is dict:
        items = [(key, _builder(item, recorder)) for key, item in value.items()]
        return lambda outputs: {key: build(outputs) for key, build in items}
    if kind in (list, tuple) or hasattr(kind, "_make"):
        parts, make = [_builder(item, recorder) for item in value], getattr(kind, "_make", kind)
        return lambda outputs: make([build(outputs) for build in parts])
    if isinstance(value, CONSTANTS):
        return lambda _: value
    raise NotCompilable(f"it hands back a {kind.__name__}, and a graph gives only tensors and numbers")
