"""Decides, for each call of a compilable method, between a compiled graph and plain Python."""

import contextlib
import dataclasses
import functools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rl.compiling import backend
from rl.compiling.cross_checks import copy_of, require_same_as_eager, require_same_recording
from rl.compiling.dependencies import CONSTANTS
from rl.compiling.graph import NotCompilable, reason_for
from rl.compiling.program import ChangesPythonState, NeedsEagerStep, Program, Runner, Usage, recorded

DATA_STEPS = {"_act_in_rollout", "simulator_step", "_prepared"}  # which every agent of its family has
MOST_GRAPHS = 8  # for one method in one environment
MOST_PROGRAMS = 8
MANY_RECORDINGS = 30
COMPARED_STEPS = 3  # a graph's first steps, which are held against eager ones
# It is recorded again after 16, 256 and 4,096 steps, and then once a period. A recording costs about 200 small steps.
FIRST_AUDIT, AUDIT_PERIOD = 16, 32_768
FREE_STATE_CHANGES = 3  # a step may fill a cache, eagerly, before it is taken for one that always changes state


class Compiler:
    """Whether a call is compiled follows from the agent's state and from this object's, so that a resume is exact.

    `announce` gets a line before and after each compilation. While `must_wait()`, slow work is left for
    `build_waiting`, and a step whose graph is not ready runs eagerly. With `only_rows`, batches of other sizes run
    eagerly. `code` is a digest of the agent's code, so that a saved refusal is dropped once that has changed.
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
        self._runners: dict[str, Runner] = {}
        self._usages: dict[str, Usage] = {}  # by runner
        self._recordings: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._called: set[str] = set()
        self._steady_period: object = None

    def call(
        self, method: Any, agent: Any, args: tuple[Any, ...], kwargs: dict[str, Any], or_none: bool = False
    ) -> Any:
        """With `or_none`, a step that has no graph is not run, and the caller takes it in smaller ones."""
        name = method.__qualname__
        tensors: list[Tensor] = []
        self._called.add(method.__name__)
        if name not in self._refusals and (program := self._program_for(method, agent, args, kwargs, tensors)):
            self.compiled_calls += 1
            program.usage.calls += 1
            return program.run(tensors, args)
        if name in self._refusals and name not in self._warned:
            subject, instead = (name, "It runs eagerly") if not or_none else ("the simulator's step", "Acting still is")
            self._warn_once(name, f"{subject} is not compiled, because {self._refusals[name]}. {instead}")
        if or_none:
            return None
        self._steady_period = self._steady_period and object()  # an eager step may change anything
        return method(agent, *args, **kwargs)

    def _program_for(self, method: Any, agent: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Program | None:
        """One that is ready to take this step."""
        parts = [method, torch.is_grad_enabled(), torch.is_autocast_enabled(self._device_type), torch.get_num_threads()]
        parts.append(self.pause_learner is not None)
        try:
            _describe((args, kwargs) if kwargs else args, parts, tensors)
        except NotCompilable as reason:
            self._refusals[method.__qualname__] = str(reason)
            return None
        key, found = tuple(parts), None
        for program in self._programs.get(key, ()):
            if program.holds(self._steady_period):
                if program.usage.calls < program.usage.next_check:
                    return program
                if self._steady_period is None or program.holds(None):
                    found = program
                    break
        with self._eager_if_it_fails(method):
            found = found or self._prepare(key, agent, args, kwargs, tensors)
            if found.runner is None:
                return None
            if found.usage.calls >= found.usage.next_check:
                self._check_now_or_later(found, key, agent, args, kwargs)
            return found
        return None

    @contextlib.contextmanager
    def _eager_if_it_fails(self, method: Any) -> Iterator[None]:
        """For work that leaves the agent as it was. Any error will do, since torch's private interfaces may change."""
        try:
            yield
        except NeedsEagerStep:
            pass
        except Exception as error:
            self._refusals[method.__qualname__] = reason_for(error)

    @contextlib.contextmanager
    def checking_once(self) -> Iterator[None]:
        """For a stretch in which nothing changes the networks' structure, so that one check of it is enough."""
        self._steady_period = object()
        try:
            yield
        finally:
            self._steady_period = None

    @property
    def runs_only_graphs(self) -> bool:
        """Whether this is such a stretch, and no step has been refused."""
        return self._steady_period is not None and not self._refusals

    def warn_if_unused(self) -> None:
        self._steady_period = None  # this is the end of an update, where a warm start may thaw the actor
        if self._called <= DATA_STEPS:
            cure = "call take_gradient_step there, or a method of your own under @rl.algos.compilable"
            self._warn_once("unused", f"update() is not compiled, because it calls no compilable method: {cure}")

    def build_waiting(self) -> None:
        if not self.waiting:
            return
        with self.pause_learner() if self.pause_learner else contextlib.nullcontext():
            while self.waiting:
                (method, *_), prepare = self.waiting.popitem()
                with self._eager_if_it_fails(method):
                    prepare()

    def forget_graphs(self) -> None:
        """A new environment may well need new ones."""
        self._graphs, self._programs, self._usages, self.waiting = {}, {}, {}, {}

    def state_dict(self) -> dict[str, Any]:
        graphs = {name: list(known) for name, known in self._graphs.items()}
        return {
            "code": self._code,
            "refusals": dict(self._refusals),
            "graphs": graphs,
            "state_changes": dict(self._state_changes),
            "usages": {name: list(dataclasses.astuple(usage)) for name, usage in self._usages.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.forget_graphs()
        if state["code"] == self._code:
            self._refusals, self._state_changes = dict(state["refusals"]), Counter(state["state_changes"])
            self._graphs = {name: list(known) for name, known in state["graphs"].items()}
            self._usages = {name: Usage(*counts) for name, counts in state["usages"].items()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_programs": {}, "_runners": {}, "waiting": {}, "announce": _say_nothing}

    def _prepare(self, key: tuple[Any, ...], agent: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Program:
        is_batch = bool(args) and type(args[0]) is dict and "obs" in args[0]
        if is_batch and self.only_rows == 0:
            raise NotCompilable("its batches are whole episodes, whose length varies: set rollout_length")
        if is_batch and self.only_rows is not None and len(tensors[0]) != self.only_rows:
            raise NeedsEagerStep
        if self.pause_learner is not None:  # recording swaps the agent's attributes, which the actor may be using
            copies = copy_of((args, kwargs))
            self.waiting[key] = lambda: self._build(key[0].__qualname__, self._record(key, agent, *copies))
            raise NeedsEagerStep
        program = self._record(key, agent, args, kwargs)
        if self._runner_key(program) not in self._runners and self._must_wait():
            self.waiting[key[0], program] = functools.partial(self._build, key[0].__qualname__, program)
        else:
            self._build(key[0].__qualname__, program)
        return program

    def _check_now_or_later(self, program: Program, key: Any, agent: Any, args: Any, kwargs: Any) -> None:
        """Checks change nothing unless they fail, and they follow from saved counts, so a resume is exact."""
        is_new = program.usage.next_check < COMPARED_STEPS
        if self.pause_learner is None and (is_new or not self._must_wait()):
            return self._check(program, key, agent, args, kwargs)

        def check(copies: Any) -> None:
            with program.watch.in_recorded_modes():
                for _ in range(COMPARED_STEPS - program.usage.next_check if is_new else 1):
                    if program.holds(None):  # if not, a later step asks again
                        self._check(program, key, agent, *copies)

        if (key[0], program) not in self.waiting:
            self.waiting[key[0], program] = functools.partial(check, copy_of((args, kwargs)))
        if is_new:
            raise NeedsEagerStep

    def _check(self, program: Program, key: Any, agent: Any, args: Any, kwargs: Any) -> None:
        (method, is_grad_enabled, is_autocast, *_), usage = key, program.usage
        if is_autocast != torch.is_autocast_enabled(self._device_type):
            return
        with torch.set_grad_enabled(is_grad_enabled):
            if usage.next_check < COMPARED_STEPS:
                require_same_as_eager(program, functools.partial(method, agent), args, kwargs, self._device)
                usage.next_check = usage.next_check + 1 if usage.next_check + 1 < COMPARED_STEPS else FIRST_AUDIT
            else:
                require_same_recording(program, lambda: recorded(method, agent, args, kwargs, self._device))
                usage.next_check = min(16 * usage.next_check, usage.next_check + AUDIT_PERIOD)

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
                program = recorded(method, agent, args, kwargs, self._device)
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
        program.runner, program.usage = self._runners[key], self._usages.setdefault(key, Usage())

    def _runner_key(self, program: Program) -> str:
        return backend.build_name(program.graph) + " in the background" * (self.pause_learner is not None)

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
