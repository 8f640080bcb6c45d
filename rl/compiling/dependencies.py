"""Finds all the Python state that a step could read, so that a graph is used only while that state is unchanged.

The search starts at the step's function and at the agent. It reads the bytecode of each function that it meets for the
names that the function uses, and follows those names through objects, classes, globals and closures. It errs on the
side of too much. Whatever it meets and doesn't understand, such as a NumPy generator or `print`, is a refusal.
"""

import argparse
import dataclasses
import dis
import enum
import functools
import inspect
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from rl.compiling.graph import NotCompilable
from rl.compiling.watch import Watch

CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, types.EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.generic, np.dtype, np.ufunc),
    *(types.GenericAlias, types.UnionType, types.NotImplementedType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
)
PURE_PACKAGES = {
    *("torch", "numpy", "builtins", "math", "operator", "_operator", "functools", "_functools", "itertools"),
    *("contextlib", "typing", "collections", "_collections", "dataclasses", "abc", "enum", "numbers", "types"),
}
IMPURE_BUILTINS = {"print", "open", "input", "breakpoint", "eval", "exec", "globals", "locals", "vars", "dir", "id"}
IMPURE_ATTRIBUTES = {
    *("numpy", "tolist", "from_numpy", "save", "load", "data_ptr", "__dict__", "attrgetter", "methodcaller"),
    *("random", "np_random", "seed", "manual_seed", "initial_seed", "fork_rng"),
    *("get_state", "set_state", "get_rng_state", "set_rng_state"),
}
ALWAYS_CALLED = {"forward", "backward", "setup_context", "step", "right_inverse"}
MODULE_STATE = (
    *("training", "_parameters", "_buffers", "_modules", "forward", "_compiled_call_impl"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
)
GLOBAL_HOOKS = {
    "torch.nn.modules.module": ("_global" + name for name in MODULE_STATE if name.endswith("hooks")),
    "torch.optim.optimizer": ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),
}
_GLOBAL_HOOKS = [(module, name) for module, names in GLOBAL_HOOKS.items() for name in names]
NAMESPACES = types.SimpleNamespace, argparse.Namespace
MOST_ITEMS = 2000


def find_dependencies(
    function: Callable[..., Any], owner: object, skipped: Iterable[str], unless_named_by_user: Iterable[str]
) -> Watch:
    """What `function` may read when it is called on `owner`, apart from the owner's `skipped` attributes."""
    names, users_names = set[str](), set[str]()
    while True:
        known = len(names), len(users_names)
        search = _Search(names, users_names, owner, {*skipped, *(set(unless_named_by_user) - users_names)})
        search.visit(function, function.__name__)
        search.visit(owner, "self")
        for module, name in _GLOBAL_HOOKS:
            search.visit(vars(sys.modules[module])[name], "a global hook")
        if (len(names), len(users_names)) == known:
            return search.watch


class _Search:
    def __init__(self, names: set[str], users_names: set[str], owner: object, skipped: set[str]) -> None:
        self._users_names = users_names
        self.watch, self._names, self._owner, self._skipped = Watch(), names, owner, skipped
        self._seen: dict[tuple[int, bool], object] = {}

    def visit(self, value: Any, path: str) -> None:
        if isinstance(value, CONSTANTS) or self._is_seen(value):
            return
        if isinstance(value, Tensor):
            self._tensor(value, path)
        elif isinstance(value, torch.Generator):
            self.watch.generators.append(value)
        elif isinstance(value, gymnasium.Space):
            self.watch.spaces.append(value)
            self.visit(vars(value).get("spaces"), path)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.ModuleType):
            if not _is_pure(value.__name__, path):
                self._attributes(vars(value), self._names, value.__name__, lift=(float,))
        elif isinstance(value, type):
            self._class(value, is_called=True)
        elif (parts := _parts_of_callable(value)) is not None:
            for part in parts:
                self.visit(part, path)
        elif isinstance(value, dict | list | tuple | deque | set | frozenset):
            self._collection(value, path, lambda _, item: isinstance(value, dict) and type(item) is float)
            self._class(type(value))
        elif isinstance(value, types.BuiltinFunctionType) or (_package(type(value)) == "numpy" and callable(value)):
            self._builtin(value, path)
        elif _package(type(value)) != "typing" and not isinstance(value, torch._ops.OpOverloadPacket):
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
        if vars(tensor) or self._users_names:
            self._attributes(vars(tensor), self._names, path)

    def _collection(self, items: Any, path: str, lift: Callable[[Any, Any], bool] | None = None) -> None:
        if len(items) > MOST_ITEMS:
            raise NotCompilable(f"it reads {path}, which has over {MOST_ITEMS} items: keep them in a tensor")
        if isinstance(items, set | frozenset):
            self.watch.add_set(items, path)
        elif not isinstance(items, tuple):
            self.watch.add_holder(items, path)
        for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
            if lift and lift(key, item):
                self.watch.add_number(items, key)
            elif isinstance(items, dict | list | deque):
                self.watch.add_item(items, key)
            self.visit(key, path)
            self.visit(item, f"{path}[{key!r}]" if isinstance(key, int | str) else path)

    def _attributes(self, members: Any, names: Iterable[str], path: str, lift: tuple[type, ...] = ()) -> None:
        """`lift` are the types of numbers that are expected to change here."""
        self.watch.add_holder(members, path)
        for name in sorted(members.keys() & names):
            if type(members[name]) in lift:
                self.watch.add_number(members, name)
            else:
                self.watch.add_item(members, name)
                self.visit(members[name], f"{path}.{name}")

    def _instance(self, value: Any, path: str) -> None:
        kind, names = type(value), set(self._names)
        is_torch = any(_package(parent) == "torch" and parent is not nn.Module for parent in kind.__mro__)
        is_opaque = _package(kind) in sys.stdlib_module_names | {"numpy"} and kind not in NAMESPACES
        if is_opaque or not hasattr(value, "__dict__") or (hasattr(kind, "__slots__") and kind.__slots__):
            raise NotCompilable(f"it uses {path}, which is a {kind.__name__}")
        members = vars(value)
        if isinstance(value, torch.optim.Optimizer):
            self._optimizer(value, path)
            names |= {"step", "param_groups", "state", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"}
        elif isinstance(value, nn.Module):
            names |= {*MODULE_STATE, *(name for name in members if is_torch and not name.startswith("_"))}
        elif is_torch or any("__getattr__" in vars(parent) for parent in kind.__mro__):
            names |= members.keys()
        is_frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
        is_open = value is self._owner or not (is_torch or is_frozen or _package(kind) == "rl")
        skipped = self._skipped if value is self._owner else set()
        self._attributes(members, names - skipped, path, lift=(int, float, np.float64, np.float32) if is_open else ())
        self._class(kind)
        if _package(kind) != "rl":  # a parametrisation changes a module's class
            self.watch.add_attribute(value, "__class__", path)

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
            package = _package(parent)
            if (
                package in PURE_PACKAGES
                or parent.__module__.startswith("gymnasium.spaces")
                or (not is_called and package in sys.stdlib_module_names)
            ):
                continue
            _is_pure(parent.__module__, parent.__name__)
            makes_one = is_called and package != "rl" and not isinstance(self._owner, parent)
            if self._is_seen(parent.__mro__, makes_one):
                continue
            special = {name for name, member in vars(parent).items() if name[:2] == "__" and inspect.isfunction(member)}
            special -= {"__repr__", "__getstate__", "__setstate__", "__delattr__", "__setattr__", "__eq__", "__hash__"}
            special -= set() if makes_one else {"__init__", "__post_init__"}
            names = self._names - self._skipped if isinstance(self._owner, parent) else self._names | ALWAYS_CALLED
            self._attributes(vars(parent), names | special, parent.__name__)

    def _function(self, function: types.FunctionType) -> None:
        if hasattr(function, "runs_outside_the_graph"):
            return
        if hasattr(function, "is_compilable"):
            return self.visit(vars(function)["__wrapped__"], "")
        module, where = function.__globals__.get("__name__", ""), function.__qualname__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and cell != types.CellType():
                self.visit(self.watch.add_attribute(cell, "cell_contents", name), name)
        if _is_pure(module, where):
            return
        attributes, global_names, imports = _names_in(function.__code__)
        if module.partition(".")[0] == "rl" and "<string>" not in function.__code__.co_filename:
            self._names.update(attributes)
            for name in sorted(global_names & function.__globals__.keys()):
                if isinstance(function.__globals__[name], types.FunctionType | type):
                    self._visit_library_global(function.__globals__[name], name)
            return
        for name in sorted(
            (global_names - function.__globals__.keys()) & IMPURE_BUILTINS | attributes & IMPURE_ATTRIBUTES
        ):
            raise NotCompilable(f"{where} uses {name}")
        if _has_computed_attribute(function.__code__):
            raise NotCompilable(f"{where} computes the name of an attribute")
        self._names.update(attributes)
        self._users_names.update(attributes)
        for name in sorted(global_names & function.__globals__.keys()):
            self.watch.add_global(function.__globals__, name)
            self.visit(function.__globals__[name], name)
        self.visit((function.__defaults__, function.__kwdefaults__), f"a default of {where}")
        self._attributes(vars(function), self._names, where)
        for name in sorted(imports):
            if name not in sys.modules:
                raise NotCompilable(f"{where} imports {name}: import it at the top")
            self.visit(sys.modules[name], name)

    def _visit_library_global(self, value: Any, name: str) -> None:
        module = value.__globals__["__name__"] if inspect.isfunction(value) else value.__module__
        if module.partition(".")[0] not in sys.stdlib_module_names or hasattr(value, "__wrapped__"):
            self.visit(value, name)

    def _builtin(self, function: Any, path: str) -> None:
        receiver = getattr(function, "__self__", None)
        if receiver is not None and not isinstance(receiver, types.ModuleType):
            self.visit(receiver, path)
        elif function.__name__ in IMPURE_BUILTINS | IMPURE_ATTRIBUTES or not _is_pure(
            function.__module__ or "torch", path
        ):
            raise NotCompilable(f"it calls {function.__name__}")


def _is_scheduled(group: dict[str, Any], key: str, value: Any) -> bool:
    has_scheduler = "initial_lr" in group
    is_moving = key in ("lr", "scheduled_lr") or (has_scheduler and key in ("momentum", "betas"))
    return is_moving and not isinstance(value, Tensor)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_pure(module: str, what: str) -> bool:
    """Whether this module's code is known to have no state of its own. One that is known to have some is refused."""
    package = module.partition(".")[0]
    is_stateful = module.startswith(("numpy.random", "torch.random", "torch.utils.tensorboard"))
    if is_stateful or (package in sys.stdlib_module_names and package not in PURE_PACKAGES):
        raise NotCompilable(f"it uses {what}" if what == module else f"it uses {what}, of the module {module}")
    return package in PURE_PACKAGES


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


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The attributes, the globals and the modules that this code, or code inside it, names."""
    attributes, global_names, imports = set[str](), set[str](), set[str]()
    instructions = list(dis.get_instructions(code))
    for instruction in instructions:
        if instruction.opcode in dis.hasname:
            is_global = instruction.opname.endswith(("_GLOBAL", "_NAME"))
            found = imports if instruction.opname == "IMPORT_NAME" else global_names if is_global else attributes
            found.add(instruction.argval)
    if global_names & {"getattr", "hasattr", "setattr"}:
        attributes.update(each for each in code.co_consts if isinstance(each, str))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for found, more in zip((attributes, global_names, imports), _names_in(inner), strict=True):
                found.update(more)
    return frozenset(attributes), frozenset(global_names), frozenset(imports)


def _has_computed_attribute(code: types.CodeType) -> bool:
    """Whether `getattr` or its like is called in any other way than as getattr(a.b, "name", ...)."""
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in ("getattr", "hasattr", "setattr"):
            name, *rest = [each for each in instructions[index + 2 :] if each.opname != "LOAD_ATTR"][:3]
            is_joined = any(each.opname.startswith(("BINARY_OP", "FORMAT", "LOAD_METHOD")) for each in rest)
            if name.opname != "LOAD_CONST" or is_joined:
                return True
    return any(_has_computed_attribute(each) for each in code.co_consts if isinstance(each, types.CodeType))
