"""One recorded step: its graph, the conditions under which it holds, and the Python that runs before and after it."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from rl.compiling.carried import Carried, require_no_lost_sharing, storage_of
from rl.compiling.dependencies import CONSTANTS
from rl.compiling.graph import NotCompilable, instances, substitute
from rl.compiling.numbers import MOST_NUMBERS, NeedsPlainSizes, Number, this_thread
from rl.compiling.watch import Item, Watch

if TYPE_CHECKING:
    from rl.compiling.recorder import Recorder

Function = TypeVar("Function", bound=Callable[..., Any])
Runner = Callable[[list[Tensor]], list[Tensor]]


class NeedsEagerStep(Exception):
    """Only this one, as when an optimiser makes its state."""


class ChangesPythonState(NotCompilable):
    """It may do so only once, as when it fills a cache."""


@dataclasses.dataclass(slots=True)
class Usage:
    """How many steps a graph has taken, and at which count it is checked next."""

    calls: int = 0
    next_check: int = 0
    near_misses: int = 0


class Program:
    """Recording runs the step once and then undoes all that it did."""

    def __init__(
        self,
        function: Callable[..., Any],
        owner: Any,
        args: Any,
        kwargs: dict[str, Any],
        device: torch.device,
        plain_sizes: bool = False,
    ) -> None:
        # These use torch's private interfaces, and a change in those must not keep the library from being imported.
        from rl.compiling.recorder import Recorder
        from rl.compiling.tracing import run_recorded

        self.watch = watch = Watch()
        self.runner: Runner | None = None
        self.usage = Usage()
        self._checked_in: object = None
        if any(tensor.requires_grad for tensor in instances((args, kwargs), Tensor)):
            raise NotCompilable("it is given a tensor that requires a gradient")
        # New objects, in case the same tensor is given twice now and not later.
        args, kwargs = substitute((args, kwargs), Tensor, Tensor.detach)
        batches = {index: dict(each) for index, each in enumerate(args) if type(each) is dict}
        recorder = Recorder(instances((args, kwargs), Tensor), watch, device)
        try:
            with watch.undone():
                result = run_recorded(recorder, watch, function, owner, args, kwargs, plain_sizes)
                marks = list(watch.marks.values())
                gradients = [(tensor, tensor.grad) for tensor, _, mark in marks if tensor.grad is not mark]
                writes = watch.remove_stand_ins()
                places = watch.replaced_tensors()
                replacements = [(holder, key, holder[key]) for holder, key, _ in places]
                for holder, key, old in places:
                    holder[key] = old
                _require_no_lasting_change(watch, writes)
                _require_no_gradient((result, args), [tensor for tensor, *_ in marks if tensor.requires_grad])
        finally:
            recorder.undo()
        if torch.is_grad_enabled():
            parameters, were_none = [tensor for tensor, *_ in marks], [mark is None for *_, mark in marks]
            recorder.conditions.append((lambda: [each.grad is None for each in parameters], were_none))

        def later(value: Any) -> Callable[[list[Tensor]], Any]:
            return _builder(value, recorder)

        self._result = later(result)
        self._edits = [(index, later(args[index])) for index, old in batches.items() if _differs(old, args[index])]
        self._calls = [(call, later(arguments), later(keywords)) for call, arguments, keywords in recorder.afterwards]
        self._writes = [(holder, key, later(value)) for holder, key, value in writes + replacements]
        self._gradients = [(tensor, -1 if grad is None else recorder.output(grad).index) for tensor, grad in gradients]
        self._validities = [recorder.output(each).index for each in recorder.validities]
        self.carried = self._carry(places, [new for *_, new in replacements], recorder)
        self.graph = recorder.finish(self.carried.inputs)
        self._remembered = recorder.remembered
        self._conditions, self._numbers, self._draws = recorder.conditions, recorder.numbers, recorder.draws
        self._number_values = np.zeros(MOST_NUMBERS)
        self._inputs = [torch.from_numpy(self._number_values)] * bool(self._numbers)
        self._inputs += [tensor.detach() for tensor in recorder.held]
        watch.watch_memory(recorder.held)

    def _carry(self, places: list[Item], new: list[Tensor], recorder: "Recorder") -> Carried:
        carried, changes = Carried(places, recorder.held), [(old, new[i]) for i, (*_, old) in enumerate(places)]
        require_no_lost_sharing(changes, recorder.held, recorder.written)
        self.watch.stop_watching(places)
        if places:
            recorder.conditions.append((carried.layouts, carried.layouts()))
        if places and recorder.written & set(map(storage_of, recorder.held)):
            recorder.conditions.append((carried.sharing, carried.sharing()))
        return carried

    def holds(self, steady_period: object) -> bool:
        """Whether running the graph now does what the step would. Within one `steady_period`, only numbers change."""
        if steady_period is None or steady_period is not self._checked_in:
            if not self.watch.holds():
                return False
            self._checked_in = steady_period
        for remembered in self._remembered:
            remembered.cache_clear()
        for compute, value in self._conditions:  # noqa: SIM110
            if compute() != value:
                return False
        return True

    def describe(self) -> str:
        """All that a run would do now, so that two recordings can be compared."""
        outputs: Any = np.arange(len(self.graph.outputs))  # each stands for itself
        effects = [
            self._result(outputs),
            [(index, value(outputs)) for index, value in self._edits],
            [(id(holder), key, value(outputs)) for holder, key, value in self._writes],
            [(arguments(outputs), keywords(outputs)) for _, arguments, keywords in self._calls],
            [(id(tensor), index) for tensor, index in self._gradients],
        ]
        draws = substitute([(draw.args, draw.keywords) for draw in self._draws], Tensor, Tensor.size)
        held = list(map(Tensor.data_ptr, self._inputs[bool(self._numbers) :]))
        return repr([self.graph.digest, [compute() for compute in self._numbers], held, draws, effects])

    def run(self, tensors: list[Tensor], args: Sequence[Any]) -> Any:
        """`tensors` are those in the step's `args`."""
        assert self.runner is not None
        if self.carried.inputs:
            tensors += self.carried.read()
        for draw in self._draws:
            tensors.append(draw())
        for index, compute in enumerate(self._numbers):
            self._number_values[index] = compute()
        outputs = self.runner(tensors + self._inputs)
        for index in self._validities:
            if not outputs[index]:
                raise ValueError("a torch distribution has an invalid argument or value: turn off compile to see which")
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


def recorded(*step: Any) -> Program:
    try:
        return Program(*step)
    except NeedsPlainSizes:
        return Program(*step, plain_sizes=True)  # type: ignore[misc]


def after_the_graph(function: Function) -> Function:
    """Marks a method that only takes note of values. In a compiled step it is called once the graph has run."""

    @functools.wraps(function)
    def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> None:
        if this_thread.deferred is None:
            function(owner, *args, **kwargs)
            return
        args, kwargs = substitute((args, kwargs), Tensor, lambda tensor: tensor.detach().clone())  # as they are now
        this_thread.deferred.append((functools.partial(wrapper, owner), args, kwargs))

    return cast(Function, outside_the_graph(wrapper))


def outside_the_graph(function: Function) -> Function:
    """Marks a function that takes care of being recorded by itself, so that what it reads needs no watching."""
    vars(function)["runs_outside_the_graph"] = True
    return function


def _require_no_lasting_change(watch: Watch, writes: list[Item]) -> None:
    if any(watch.is_resized(state) for each in watch.optimizers for state in (each.state, *each.state.values())):
        raise NeedsEagerStep
    others = [key for _, key, value in writes if not isinstance(value, int | float | np.number | tuple)]
    if change := watch.first_change() or next(iter(others), None):
        raise ChangesPythonState(f"it changes {change}, which is Python's state: use record, or a tensor in place")
    if watch.has_moved_a_tensor():
        raise NotCompilable("it assigns to a tensor's .data: use copy_")


def _require_no_gradient(results: Any, parameters: list[Tensor]) -> None:
    """A graph's results carry none. Nor does a loss whose backward pass has run, so that may be returned."""
    for result in instances(results, Tensor):
        if result.requires_grad:
            try:
                torch.autograd.grad(result, parameters, torch.ones_like(result), allow_unused=True)
            except RuntimeError:
                continue
            raise NotCompilable("it hands back a tensor that carries a gradient: detach that")


def _differs(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return old.keys() != new.keys() or any(old[key] is not new[key] for key in old)


def _builder(value: Any, recorder: "Recorder") -> Callable[[list[Tensor]], Any]:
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
