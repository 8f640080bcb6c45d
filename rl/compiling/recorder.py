"""Runs a step once, and notes each of torch's operations, those of the backward pass and the optimiser included."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rl.compiling.carried import storage_of
from rl.compiling.graph import (
    SUM_OVER_RANKS,
    Graph,
    Input,
    NotCompilable,
    Operation,
    Slot,
    as_list,
    instances,
    substitute,
)
from rl.compiling.numbers import DEPENDS_ON_A_TENSOR, MOST_NUMBERS
from rl.compiling.watch import Watch

aten = torch.ops.aten
MOST_OPERATIONS = 20_000
IN_PLACE_DRAWS = {
    "normal_",
    "uniform_",
    "exponential_",
    "bernoulli_",
    "random_",
    "cauchy_",
    "log_normal_",
    "geometric_",
}
FRESH_DRAWS = {"rand", "randn", "randint", "randperm", "normal", "rand_like", "randn_like", "randint_like"}
# These give the same numbers, at a third of the cost.
FILLED_BY = {
    "rand": Tensor.uniform_,
    "rand_like": Tensor.uniform_,
    "randn": Tensor.normal_,
    "randn_like": Tensor.normal_,
}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
Draw = functools.partial[Tensor]


class Recorder(TorchDispatchMode):
    """The step may read `arguments` and the tensors in `watch`. What it writes to them is undone by `undo`.

    Random numbers are not part of the graph. They are `draws` to make before it runs, by the very calls that the step
    made, so that the compiled step gets the same numbers as the eager one.
    """

    can_run_first: Callable[[Callable[..., Any]], bool]

    def __init__(self, arguments: Sequence[Tensor], watch: Watch, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self.conditions: list[tuple[Callable[[], Any], Any]] = []
        self.afterwards: list[tuple[Callable[..., None], Any, Any]] = []
        self.numbers: list[Callable[[], float]] = []
        self.draws: list[Draw] = []
        self.held: list[Tensor] = []  # those that the graph reads
        self.remembered: list[Any] = []  # the values of schedules, which last for one step
        self.validities: list[Tensor] = []  # of the arguments of torch's distributions
        self.problem: NotCompilable | None = None  # kept, in case the step catches it
        self._generators: Sequence[Any] = watch.generators
        self._may_read, self._old_gradients = watch.tensors, watch.mark_ids
        self._slots: dict[int, Slot] = {}
        self._addresses: dict[int, int] = {}
        self._alive: list[Tensor] = []  # so that no id is used twice
        self._originals: list[tuple[Tensor, Tensor]] = []
        self.written: set[int] = set()
        self._inputs: dict[str, list[Input]] = {"argument": [], "draw": [], "numbers": [], "held": []}
        self._number_values = torch.zeros(MOST_NUMBERS, dtype=torch.float64, device=device)
        for tensor in arguments:
            self._add_input("argument", tensor)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._record(function, args, kwargs or {})
        except NotCompilable as problem:
            self.problem = problem
            raise

    def number_input(self, compute: Callable[[], float], value: float) -> Tensor:
        if len(self.numbers) == MOST_NUMBERS:
            raise NotCompilable(f"it uses over {MOST_NUMBERS} numbers that may change")
        if not self.numbers:
            self._add_input("numbers", self._number_values, keep_original=False)
        self.numbers.append(compute)
        with unrecorded():
            self._number_values[len(self.numbers) - 1] = value
        return self._number_values[len(self.numbers) - 1]

    def fetched(self, fetch: Callable[[], Tensor]) -> Tensor:
        """An input that `fetch` gives before each run."""
        tracer = sys.gettrace()
        sys.settrace(None)  # it is no part of the step
        with unrecorded():
            values = fetch().clone()
        sys.settrace(tracer)
        self.draws.append(functools.partial(fetch))
        self._add_input("draw", values, keep_original=False)
        return values.clone()

    def assign_data(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data = data`"""
        if id(tensor) in self._may_read:
            raise NotCompilable("it assigns to a parameter's .data: use copy_")
        slot = self._slot_of(data)
        with unrecorded():
            tensor.data = data
        self._alive.append(tensor)
        self._slots[id(tensor)], self._addresses[id(tensor)] = slot, _address(data)

    def output(self, tensor: Tensor) -> Slot:
        """The place of `tensor` among the graph's outputs."""
        slot = self._slot_of(tensor)
        if slot not in self.graph.outputs:
            self.graph.outputs.append(slot)
        return Slot(self.graph.outputs.index(slot))

    def finish(self, carried: Sequence[Tensor]) -> Graph:
        """The inputs are the arguments, the `carried` tensors, the draws, any numbers, and the other held tensors."""
        passed = [tensor for tensor, _ in self._originals[: len(self._inputs["argument"])]] + list(carried)
        for tensor in carried:
            index = next(index for index, each in enumerate(self.held) if each is tensor)
            self._inputs["argument"].append(self._inputs["held"].pop(index))
            del self.held[index]
        self.graph.inputs = [entry for entries in self._inputs.values() for entry in entries]
        self.graph.passed_inputs = len(self.graph.inputs) - len(self.held)
        self.graph.written_inputs = [i for i, tensor in enumerate(passed) if storage_of(tensor) in self.written]
        spans = sorted((*_span(tensor), index) for index, (tensor, _) in enumerate(self._originals) if tensor.numel())
        end = 0
        for start, stop, index in spans:
            if start < end and storage_of(self._originals[index][0]) in self.written:
                raise NotCompilable("it changes a tensor that shares its memory with another: clone one of them")
            end = max(end, stop)
        return self.graph

    def undo(self) -> None:
        for tensor, original in reversed(self._originals):  # a later one may share memory that was written by then
            if not torch.equal(tensor, original):  # batch norm's writes are not declared
                tensor.data.copy_(original)

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function.namespace == "profiler":
            return function(*args, **kwargs)
        _require_static(function, args)
        if len(self.graph.operations) > MOST_OPERATIONS:
            raise NotCompilable(f"it has over {MOST_OPERATIONS:,} operations")
        if function is aten.lift_fresh.default:  # torch.tensor([...])
            if torch._C._current_graph_task_id() >= 0 and not hasattr(torch.overrides, "redispatch_function"):
                # The rewriter can't see into the backward pass, so these values may have been read from tensors.
                raise NotCompilable("its backward pass calls torch.tensor, which needs a later torch: use torch.stack")
            constant = args[0].tolist(), args[0].dtype, args[0].device
            self.graph.operations.append(Operation("constant", constant, {}, [self._new_slot(args[0])]))
            return args[0]
        if torch.Tag.nondeterministic_seeded in function.tags and not _never_draws(function, args, kwargs):
            return self._draw(function, args, kwargs)
        slots = substitute((args, kwargs), Tensor, self._slot_of)
        if torch.Tag.inplace_view in function.tags and any(args[0] is each for each, _ in self._originals):
            raise NotCompilable(f"it changes the shape of a tensor that it is given or holds, with {function}")
        for parameter, value in zip(function._schema.arguments, args, strict=False):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                self.written.update(map(storage_of, instances(value, Tensor)))
        self.written.update(map(storage_of, instances(kwargs.get("out"), Tensor)))
        # Ranks record at different times, so nothing is sent now.
        result = args[0].clone() if str(function) == SUM_OVER_RANKS else function(*args, **kwargs)
        results = [self._new_slot(each) if isinstance(each, Tensor) else None for each in as_list(result)]
        self.graph.operations.append(Operation(str(function), slots[0], slots[1], results))
        if function.overloadpacket in (aten.convolution, aten.convolution_backward):
            self._pin_layouts(as_list(result), results)
        return result

    def _pin_layouts(self, tensors: list[Tensor], slots: list[Slot | None]) -> None:
        """torch exports with cuDNN off, and then expects other strides than the views that follow were made for."""
        for tensor, slot in zip(tensors, slots, strict=True):
            if slot and tensor.is_cuda and tensor.ndim in CHANNELS_LAST and not tensor.is_contiguous():
                layout = {"memory_format": CHANNELS_LAST[tensor.ndim]}
                self.graph.operations.append(Operation("aten.clone.default", (slot,), layout, [slot]))

    def _draw(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        name, generator = function.overloadpacket.__name__, kwargs.get("generator")
        takes_shape = name in IN_PLACE_DRAWS or name.endswith("_like")
        if name not in IN_PLACE_DRAWS | FRESH_DRAWS or instances((args[takes_shape:], kwargs), Tensor):
            raise NotCompilable(f"it draws with torch.{name}, whose result depends on a tensor")
        if generator is not None:
            generator = next((known for known in self._generators if known._cdata == generator._cdata), None)
            if generator is None:
                raise NotCompilable("it makes a random generator: make that in build()")
            kwargs = kwargs | {"generator": generator}
        if takes_shape:
            target, args = args[0], (torch.empty_like(args[0]), *args[1:])
        # The method is the same operation, and cheaper to call.
        draw: Draw = functools.partial(
            getattr(Tensor, name) if name in IN_PLACE_DRAWS - {"random_"} else function, *args, **kwargs
        )
        if fill := FILLED_BY.get(name):
            draw = functools.partial(fill, _like_a_draw(function, args, kwargs), generator=generator)
        self.draws.append(draw)
        device = args[0].device if takes_shape else kwargs.get("device") or torch.device("cpu")
        source = generator or _default_generator(device)
        before = source.get_state()
        values = draw().clone()
        source.set_state(before)
        self._add_input("draw", values, keep_original=False)
        result: Tensor = (
            self._record(aten.copy_.default, (target, values), {})
            if name in IN_PLACE_DRAWS
            else self._record(aten.clone.default, (values,), {})
        )
        return result

    def _slot_of(self, tensor: Tensor) -> Slot:
        if id(tensor) in self._old_gradients:
            raise NotCompilable("it reads, or adds to, a .grad from before the step")
        if id(tensor) not in self._slots:
            if id(tensor) not in self._may_read:
                raise NotCompilable(f"it reads a tensor of shape {tuple(tensor.shape)} that the agent doesn't hold")
            self.held.append(tensor)
            self._add_input("held", tensor)
        if self._addresses[id(tensor)] != _address(tensor):
            raise NotCompilable("it assigns to a tensor's .data: use copy_")
        return self._slots[id(tensor)]

    def _new_slot(self, tensor: Tensor) -> Slot:
        self._alive.append(tensor)
        self._addresses[id(tensor)] = _address(tensor)
        slot = self._slots[id(tensor)] = Slot(len(self._alive))
        return slot

    def _add_input(self, kind: str, tensor: Tensor, keep_original: bool = True) -> None:
        entry = Input(self._new_slot(tensor), tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)
        self._inputs[kind].append(entry)
        if keep_original:
            self._originals.append((tensor, tensor.detach().clone()))


def _require_static(function: Any, args: Any) -> None:
    if function.namespace not in ("aten", "plain_rl"):
        raise NotCompilable(f"it calls {function}, which is not one of torch's own operations")
    if torch.Tag.data_dependent_output in function.tags:
        raise NotCompilable(DEPENDS_ON_A_TENSOR)
    is_masked = function is not aten.index.Tensor or any(i is not None and i.dtype == torch.bool for i in args[1])
    if torch.Tag.dynamic_output_shape in function.tags and is_masked:
        raise NotCompilable(f"the shape that {function} gives depends on a tensor's values: use torch.where")


def _never_draws(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention is marked as random, for its dropout."""
    given = dict(zip((parameter.name for parameter in function._schema.arguments), args, strict=False)) | kwargs
    return "attention" in str(function) and not given.get("dropout_p")


def _like_a_draw(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    make = torch.empty_like if function.overloadpacket.__name__.endswith("_like") else torch.empty
    empty: Tensor = make(*args, **{key: value for key, value in kwargs.items() if key != "generator"})
    return empty


def _default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def _address(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        raise NotCompilable("it uses a sparse tensor")
    return tensor.data_ptr()


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
