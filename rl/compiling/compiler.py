"""Decides, for each call of a compilable method, between a compiled graph and plain Python."""

import contextlib
import functools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rl.compiling import backend
from rl.compiling.dependencies import CONSTANTS
from rl.compiling.graph import NotCompilable, substitute
from rl.compiling.program import ChangesPythonState, NeedsEagerStep, Program, Runner

ACTING = "_act_in_rollout"
MOST_GRAPHS = 8  # for one method in one environment
MOST_PROGRAMS = 8
MANY_RECORDINGS = 30
FREE_STATE_CHANGES = 3  # a step may fill a cache, eagerly, before it is taken for one that always changes state


class Compiler:
    """Whether a call is compiled follows from the agent's state and from this object's, so that a resume is exact.

    `announce` gets a line before and after each compilation. While `must_wait()`, a graph that is not ready is left
    for `build_waiting`, and its step runs eagerly. With `only_rows`, batches of other sizes run eagerly. `code` is a
    digest of the user's code, so that a saved refusal is dropped once that has changed.
    """

    def __init__(self, device: torch.device, must_wait: Callable[[], bool], code: str) -> None:
        backend.require_compiler(device)
        self.announce: Callable[[str], None] = _say_nothing
        self.pause_learner: Callable[[], contextlib.AbstractContextManager[None]] | None = None
        """Set while a background learner takes the steps. They are then recorded by the actor, between updates."""
        self.only_rows: int | None = None
        self.seconds = 0.0
        self.compiled_calls = 0
        self.waiting: dict[Any, Callable[[], object]] = {}
        self._device, self._device_type, self._must_wait, self._code = device, device.type, must_wait, code
        self._refusals: dict[str, str] = {}  # by method, why it runs eagerly
        self._graphs: dict[str, list[str]] = {}  # by method, the digests of its graphs
        self._state_changes: Counter[str] = Counter()
        self._programs: dict[tuple[Any, ...], list[Program]] = {}
        self._runners: dict[tuple[str, int, bool], Runner] = {}
        self._recordings: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._called: set[str] = set()
        self._steady_period: object = None

    def call(self, method: Callable[..., Any], agent: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = method.__qualname__
        tensors: list[Tensor] = []
        self._called.add(method.__name__)
        if name not in self._refusals:
            try:
                program = self._program_for(method, agent, args, kwargs, tensors)
            except NeedsEagerStep:
                pass
            except NotCompilable as reason:
                self._refusals[name] = str(reason)
            else:
                if program.runner is not None:
                    self.compiled_calls += 1
                    return program.run(tensors, args)
        if name in self._refusals:
            self._warn_once(name, f"{name} is not compiled, because {self._refusals[name]}. It runs eagerly")
        self._steady_period = self._steady_period and object()  # an eager step may change anything
        return method(agent, *args, **kwargs)

    def _program_for(
        self, method: Any, agent: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Program:
        key = [method, torch.is_grad_enabled(), torch.is_autocast_enabled(self._device_type), torch.get_num_threads()]
        key.append(self.pause_learner is not None)
        _describe((args, kwargs) if kwargs else args, key, tensors)
        for program in self._programs.get(tuple(key), ()):
            if program.holds(self._steady_period):
                return program
        return self._prepare(tuple(key), agent, args, kwargs, tensors)

    @contextlib.contextmanager
    def steady(self) -> Iterator[None]:
        """For a stretch in which nothing changes the networks' structure, so that one check of it is enough."""
        self._steady_period = object()
        try:
            yield
        finally:
            self._steady_period = None

    def warn_if_unused(self) -> None:
        if self._called <= {ACTING}:
            cure = "call take_gradient_step there, or a method of your own under @rl.algos.compilable"
            self._warn_once("unused", f"update() is not compiled, because it calls no compilable method: {cure}")

    def build_waiting(self) -> None:
        with self.pause_learner() if self.pause_learner and self.waiting else contextlib.nullcontext():
            while self.waiting:
                (method, *_), prepare = self.waiting.popitem()
                try:
                    prepare()
                except NeedsEagerStep:
                    pass
                except NotCompilable as reason:
                    self._refusals[method.__qualname__] = str(reason)

    def forget_graphs(self) -> None:
        """A new environment may well need new ones."""
        self._graphs, self._programs, self.waiting = {}, {}, {}

    def state_dict(self) -> dict[str, Any]:
        graphs = {name: list(known) for name, known in self._graphs.items()}
        return {
            "code": self._code,
            "refusals": dict(self._refusals),
            "graphs": graphs,
            "state_changes": dict(self._state_changes),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.forget_graphs()
        if state["code"] == self._code:
            self._refusals, self._state_changes = dict(state["refusals"]), Counter(state["state_changes"])
            self._graphs = {name: list(known) for name, known in state["graphs"].items()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_programs": {}, "_runners": {}, "waiting": {}, "announce": _say_nothing}

    def _prepare(self, key: tuple[Any, ...], agent: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Program:
        is_batch = bool(args) and type(args[0]) is dict and "obs" in args[0]
        if is_batch and self.only_rows == 0:
            raise NotCompilable("its batches are whole episodes, whose length varies: set rollout_length")
        if is_batch and self.only_rows is not None and len(tensors[0]) != self.only_rows:
            raise NeedsEagerStep
        if self.pause_learner is not None:  # recording swaps the agent's attributes, which the actor may be using
            copies = substitute((args, kwargs), Tensor, Tensor.clone)
            self.waiting[key] = lambda: self._build(key[0].__qualname__, self._record(key, agent, *copies))
            raise NeedsEagerStep
        program = self._record(key, agent, args, kwargs)
        if self._runner_key(program) not in self._runners and self._must_wait():
            self.waiting[key[0], program] = functools.partial(self._build, key[0].__qualname__, program)
        else:
            self._build(key[0].__qualname__, program)
        return program

    def _record(self, key: tuple[Any, ...], agent: Any, args: Any, kwargs: Any) -> Program:
        method, is_grad_enabled, is_autocast = key[:3]
        name, programs = method.__qualname__, self._programs.setdefault(key, [])
        cause = (programs and programs[0].watch.first_change()) or "a shape, or a number that Python computes with,"
        self._recordings[name] += 1
        if self._recordings[name] >= MANY_RECORDINGS and self._recordings[name] * 20 > self.compiled_calls:
            cure = "change tensors in place, or turn off compile"
            self._warn_once(
                f"slow {name}", f"{name} is recorded again and again, because {cause} keeps changing: {cure}"
            )
        if is_autocast != torch.is_autocast_enabled(self._device_type):
            raise NotCompilable("a background learner calls it under autocast: enter that inside it")
        try:
            with torch.set_grad_enabled(is_grad_enabled):
                program = Program(method, agent, args, kwargs, self._device)
        except ChangesPythonState:
            self._state_changes[name] += 1
            if self._state_changes[name] <= FREE_STATE_CHANGES:
                raise NeedsEagerStep from None
            raise
        graphs = self._graphs.setdefault(name, [])
        if program.graph.digest not in graphs:
            if len(graphs) == MOST_GRAPHS:
                raise NotCompilable(f"{cause} keeps changing, and it has had {MOST_GRAPHS} graphs")
            graphs.append(program.graph.digest)
        programs[:] = [program, *programs[: MOST_PROGRAMS - 1]]
        return program

    def _build(self, name: str, program: Program) -> None:
        key = self._runner_key(program)
        if key not in self._runners:
            started, is_new = time.perf_counter(), not backend.is_cached(program.graph)
            if is_new:
                self.announce(f"compiling {name}; later runs load it from the cache")
            self._runners[key] = backend.load(program.graph, self.pause_learner is not None)
            seconds = time.perf_counter() - started
            self.seconds += seconds
            self.announce(f"compiled {name} in {seconds:.1f} s" + ("" if is_new else ", from the cache"))
        program.runner = self._runners[key]

    def _runner_key(self, program: Program) -> tuple[str, int, bool]:
        return program.graph.digest, torch.get_num_threads(), self.pause_learner is not None

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=4)


def _say_nothing(line: str) -> None:
    pass


def _describe(items: Any, description: list[Any], tensors: list[Tensor]) -> None:
    """Adds all about a collection of arguments but the tensors' values to `description`, and those to `tensors`."""
    description.append(tuple(items) if type(items) is dict else (type(items), len(items)))
    for item in items.values() if type(items) is dict else items:
        if type(item) is Tensor:
            tensors.append(item)
            description += item.shape, item.stride(), item.dtype, item.requires_grad, item.is_cpu
        elif item is None:
            description.append(None)
        elif type(item) in (dict, tuple, list):
            _describe(item, description, tensors)
        elif isinstance(item, CONSTANTS):
            description += type(item), item
        else:
            raise NotCompilable(f"it is given a {type(item).__name__}, and a graph takes only tensors and numbers")
