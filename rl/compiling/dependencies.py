"""Finds all the Python state that a step could read, so that a graph is used only while that state is unchanged.

The search starts at the step's function and at the agent. Just before a function first runs, it reads its bytecode for
the names that it uses, and follows those names through objects, classes, globals and closures. The library's functions
are read like a user's. Whatever it meets and doesn't understand, such as a NumPy generator or `print`, is a refusal.
"""

import argparse
import dataclasses
import enum
import functools
import inspect
import math
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from rl.compiling import stand_ins
from rl.compiling.bytecode import names_in
from rl.compiling.graph import NotCompilable
from rl.compiling.numbers import lifted, this_thread
from rl.compiling.purity import IMPURE_ATTRIBUTES, IMPURE_BUILTINS, PURE_PACKAGES, is_pure, package_of
from rl.compiling.watch import Watch

CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, types.EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.generic, np.dtype, np.ufunc),
    *(types.GenericAlias, types.UnionType, types.NotImplementedType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
)
ALWAYS_CALLED = {"forward", "backward", "setup_context", "step", "right_inverse"}
NEVER_FOLLOWED = {"__repr__", "__getstate__", "__setstate__", "__delattr__", "__setattr__", "__eq__", "__hash__"}
SKIPPED_IN_THE_AGENT = {"data", "_compiler"}  # `data` has a stand-in
MODULE_STATE = (
    *("training", "_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
)
GLOBAL_HOOKS = {
    "torch.nn.modules.module": ["_global" + name for name in MODULE_STATE if name.endswith("hooks")],
    "torch.optim.optimizer": ["_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"],
}
NAMESPACES = types.SimpleNamespace, argparse.Namespace
MOST_ITEMS = 2000


@dataclasses.dataclass
class _Namespace:
    members: Any
    path: str
    lift: tuple[type, ...]  # the types of numbers that are expected to change here
    unfollowed: set[str]


class Search:
    """Fills `watch`. `unrecorded` hides the search's own use of torch from the recorder."""

    def __init__(self, watch: Watch, owner: object, unrecorded: Callable[[], AbstractContextManager[None]]) -> None:
        self.watch, self._owner, self._unrecorded = watch, owner, unrecorded
        self.plain_sizes = False
        """Whether, outside the agent, a whole number that the step doesn't assign to is taken for a size."""
        self._names, self._assigned = set[str](), set[str]()
        self._namespaces: dict[int, _Namespace] = {}
        self._seen: dict[tuple[int, bool], object] = {}
        self._unread: dict[int, list[types.FunctionType]] = {}  # by code
        self._has_run: dict[int, types.CodeType] = {}
        self._reads_ahead = self._depends_on_the_step = False

    def start(self, step: Callable[..., Any]) -> None:
        self.visit(step, step.__name__)
        self.visit(self._owner, "self")
        for module, names in GLOBAL_HOOKS.items():
            for name in names:
                self.visit(vars(sys.modules[module])[name], "a global hook")

    def before_running(self, code: types.CodeType) -> None:
        """A function that never runs can't affect the graph, and runs later only if something watched has changed."""
        if id(code) not in self._has_run:
            self._has_run[id(code)] = code
            for function in self._unread.pop(id(code), ()):
                with self._unrecorded():
                    self._read(function)

    def can_run_first(self, schedule: Callable[..., Any]) -> bool:
        """Whether calling it before the step gives what calling it now does, whichever of its branches it takes."""
        ahead = Search(self.watch, self._owner, self._unrecorded)
        ahead._reads_ahead = True
        with self._unrecorded():
            self.visit(schedule, "a schedule")
            try:
                ahead.visit(schedule, "a schedule")
            except NotCompilable:
                return False
        return not ahead._depends_on_the_step

    def visit(self, value: Any, path: str) -> None:
        if type(value) is Tensor:
            self.watch.routes[id(value)] += 1
        if isinstance(value, CONSTANTS) or self._is_seen(value):
            return
        self._depends_on_the_step |= isinstance(value, Tensor | torch.Generator)
        if isinstance(value, Tensor):
            self._tensor(value, path)
        elif isinstance(value, torch.Generator):
            self.watch.generators.append(value)
        elif isinstance(value, gymnasium.Space):
            self.watch.stand_in(vars(value), "sample", functools.partial(stand_ins.sample, value))
            self.visit(vars(value).get("spaces"), path)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.ModuleType):
            if not is_pure(value.__name__, path):
                self._attributes(vars(value), value.__name__, lift=(float,))
        elif isinstance(value, type):
            self._class(value, is_called=True)
        elif (parts := _parts_of_callable(value)) is not None:
            for part in parts:
                self.visit(part, path)
        elif isinstance(value, dict | list | tuple | deque | set | frozenset):
            self._collection(value, path, lambda _, item: isinstance(value, dict) and type(item) is float)
            self._class(type(value))
        elif isinstance(value, types.BuiltinFunctionType) or (package_of(type(value)) == "numpy" and callable(value)):
            self._builtin(value, path)
        elif package_of(type(value)) != "typing" and not isinstance(value, torch._ops.OpOverloadPacket):
            self._instance(value, path)

    def _is_seen(self, value: object, variant: bool = False) -> bool:
        seen = (id(value), variant) in self._seen
        self._seen[id(value), variant] = value
        return seen

    def _tensor(self, tensor: Tensor, path: str) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise NotCompilable(f"it reads {path}, which is not a plain tensor")
        self.watch.add_tensor(tensor, path)
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks") if tensor.requires_grad else ():
            self.visit(self.watch.add_attribute(tensor, name, path), f"a hook of {path}")
        self._attributes(vars(tensor), path)

    def _collection(self, items: Any, path: str, lift: Callable[[Any, Any], bool] | None = None) -> None:
        if len(items) > MOST_ITEMS:
            raise NotCompilable(f"it reads {path}, which has over {MOST_ITEMS} items: keep them in a tensor")
        if isinstance(items, set | frozenset | tuple):
            self.watch.add_set(items, path)
            for index, item in enumerate(items):
                self.visit(item, f"{path}[{index}]")
            return
        self.watch.add_holder(items, path)
        original = self.watch.original(items)
        for key, item in original.items() if isinstance(items, dict) else enumerate(original):
            self.visit(key, path)
            self._item(items, key, f"{path}[{key!r}]" if isinstance(key, int | str) else path, lift and lift(key, item))

    def _item(self, holder: Any, key: Any, path: str, is_lifted: bool | None) -> None:
        self._depends_on_the_step |= self.watch.is_changed(holder, key)
        (self.watch.add_number if is_lifted else self.watch.add_item)(holder, key)
        self.visit(self.watch.original(holder)[key], path)

    def _attributes(
        self,
        members: Any,
        path: str,
        always: Iterable[str] = (),
        never: Iterable[str] = (),
        lift: tuple[type, ...] = (),
    ) -> None:
        """Follows those that are named so far, and later those that are named then."""
        self.watch.add_holder(members, path)
        namespace = _Namespace(members, path, lift, self.watch.original(members).keys() - never)
        self._follow(self._namespaces.setdefault(id(members), namespace), self._names.union(always))

    def _follow(self, namespace: _Namespace, names: Iterable[str]) -> None:
        found = namespace.unfollowed.intersection(names)
        namespace.unfollowed -= found
        for name in sorted(found):
            kind = type(self.watch.original(namespace.members)[name])
            is_size = self.plain_sizes and kind is int and name not in self._assigned and namespace.path != "self"
            is_lifted = kind in namespace.lift and not is_size
            self._item(namespace.members, name, f"{namespace.path}.{name}", is_lifted)

    def _vars(self, value: Any) -> Any:
        """Stands in for `vars`."""
        if this_thread.recording is None:
            return vars(value)
        if (namespace := self._namespaces.get(id(vars(value)))) is None:
            raise NotCompilable(f"it uses vars on a {type(value).__name__}")

        def follow(name: str) -> None:
            with self._unrecorded():
                self._follow(namespace, [name])

        def may_be_listed(name: str) -> bool:
            return name not in namespace.unfollowed or isinstance(namespace.members[name], torch.optim.Optimizer)

        return stand_ins.Members(namespace.members, follow, may_be_listed)

    def _instance(self, value: Any, path: str) -> None:
        kind, names = type(value), set[str]()
        is_torch = any(package_of(parent) == "torch" and parent is not nn.Module for parent in kind.__mro__)
        is_opaque = package_of(kind) in sys.stdlib_module_names | {"numpy"} and kind not in NAMESPACES
        if is_opaque or not hasattr(value, "__dict__") or (hasattr(kind, "__slots__") and kind.__slots__):
            raise NotCompilable(f"it uses {path}, which is a {kind.__name__}")
        members = vars(value)
        if isinstance(value, torch.optim.Optimizer):
            self._optimizer(value, path)
            names |= {"step", "param_groups", "state", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"}
        elif isinstance(value, nn.Module):
            if missing := sorted(set(MODULE_STATE) - members.keys() - {"training"}):
                raise NotCompilable(f"{path} has no {missing[0]}, which torch's modules are known to have")
            names |= {*MODULE_STATE, "forward", "_compiled_call_impl"}
            names |= {name for name in members if is_torch and not name.startswith("_")}
        elif is_torch or any("__getattr__" in vars(parent) for parent in kind.__mro__):
            names |= members.keys()
        is_frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
        # The numbers in these are sizes and constants. They are watched all the same, and a change gets a new graph.
        is_open = value is self._owner or not (is_torch or is_frozen or package_of(kind) == "rl")
        skipped = SKIPPED_IN_THE_AGENT if value is self._owner else ()
        self._attributes(members, path, names, skipped, lift=(int, float, np.float64, np.float32) if is_open else ())
        self._class(kind)
        self.watch.add_attribute(value, "__class__", path)  # a parametrisation changes a module's class

    def _optimizer(self, optimizer: torch.optim.Optimizer, path: str) -> None:
        if "step" in vars(optimizer):  # a scheduler's wrapper would set this in the first step
            vars(optimizer)["_opt_called"] = True
        for group in optimizer.param_groups:
            self._is_seen(group)
            self._collection(group, f"{path}.param_groups", functools.partial(_is_scheduled, group))
        for state in optimizer.state.values():
            self._is_seen(state)
            self._collection(state, f"{path}.state", lambda _, item: type(item) in (int, float))
        self.watch.optimizers.append(optimizer)

    def _class(self, kind: type, is_called: bool = False) -> None:
        for parent in kind.__mro__:
            package = package_of(parent)
            if (
                package in PURE_PACKAGES
                or parent.__module__.startswith("gymnasium.spaces")
                or (not is_called and package in sys.stdlib_module_names)
            ):
                continue
            is_pure(parent.__module__, parent.__name__)
            makes_one = is_called and not isinstance(self._owner, parent)
            if self._is_seen(parent.__mro__, makes_one):
                continue
            special = {name for name, member in vars(parent).items() if name[:2] == "__" and inspect.isfunction(member)}
            special |= set() if isinstance(self._owner, parent) else ALWAYS_CALLED
            never = NEVER_FOLLOWED | (set() if makes_one else {"__init__", "__post_init__"})
            self._attributes(vars(parent), parent.__name__, special, never)

    def _function(self, function: types.FunctionType) -> None:
        if hasattr(function, "runs_outside_the_graph"):
            return
        if is_pure(function.__globals__.get("__name__", ""), function.__qualname__):
            self._closure(function)
        elif hasattr(function, "is_compilable"):
            self.visit(vars(function)["__wrapped__"], "")
        elif self._reads_ahead or id(function.__code__) in self._has_run:
            self._read(function)
        else:
            self._unread.setdefault(id(function.__code__), []).append(function)

    def _closure(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and cell != types.CellType():
                self.visit(self.watch.add_attribute(cell, "cell_contents", name), name)

    def _read(self, function: types.FunctionType) -> None:
        names, where, scope = names_in(function.__code__), function.__qualname__, function.__globals__
        original = self.watch.original(scope)
        builtins = names.global_names - original.keys()
        for name in sorted(builtins & IMPURE_BUILTINS | names.attributes & IMPURE_ATTRIBUTES):
            raise NotCompilable(f"{where} uses {name}")
        if names.computes_a_name:
            raise NotCompilable(f"{where} computes the name of an attribute")
        self._assigned |= names.assigned
        self._depends_on_the_step |= bool(names.assigned) or "vars" in builtins
        if "vars" in builtins and not self._reads_ahead:
            self.watch.stand_in(scope, "vars", self._vars)
        self._closure(function)
        for name in sorted(names.global_names - builtins):
            self._item(scope, name, name, type(value := original[name]) is float)
            if value is math or (isinstance(value, types.BuiltinFunctionType) and value.__self__ is math):
                self.watch.stand_in(scope, name, lifted(value) if callable(value) else stand_ins.LIFTED_MATH)
        self.visit((function.__defaults__, function.__kwdefaults__), f"a default of {where}")
        self._attributes(vars(function), where)
        for name in sorted(names.imports):
            if name not in sys.modules:
                raise NotCompilable(f"{where} imports {name}: import it at the top")
            self.visit(sys.modules[name], name)
        if new := names.attributes - self._names:
            self._names |= new
            for namespace in list(self._namespaces.values()):
                self._follow(namespace, new)

    def _builtin(self, function: Any, path: str) -> None:
        receiver = getattr(function, "__self__", None)
        if receiver is not None and not isinstance(receiver, types.ModuleType):
            self.visit(receiver, path)
        elif function.__name__ in IMPURE_BUILTINS | IMPURE_ATTRIBUTES | {"vars"} or not is_pure(
            function.__module__ or "torch", path
        ):
            raise NotCompilable(f"it calls {function.__name__}")


def _is_scheduled(group: dict[str, Any], key: str, value: Any) -> bool:
    has_scheduler = "initial_lr" in group
    is_moving = key in ("lr", "scheduled_lr") or (has_scheduler and key in ("momentum", "betas"))
    return is_moving and not isinstance(value, Tensor)


def _parts_of_callable(value: Any) -> list[Any] | None:
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if type(value).__name__ == "_tuplegetter":  # a named tuple's field
        return []
    return [value()] if isinstance(value, weakref.ref) else None
