"""The state of a VMAS environment, as data. VMAS has no method for that, and a scenario keeps what it likes.

So every tensor and plain value is taken that can be reached through attributes. What several attributes share, such as
a tensor or an agent's goal, is stored once and referred to by number or by path.
"""

import copy
import enum
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rl.common.typed_values import NotData, type_name

NOT_STATE = type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType, Tensor


def saved(env: Any) -> dict[str, Any]:
    objects = _objects(env)
    paths = {id(each): path for path, each in objects.items()}
    tensors: list[Tensor] = []
    numbers: dict[int, int] = {}

    def packed(value: Any) -> Any:
        if isinstance(value, Tensor):
            if numbers.setdefault(id(value), len(tensors)) == len(tensors):
                tensors.append(value.detach().clone())
            return "tensor", numbers[id(value)]
        if id(value) in paths:
            return "object", paths[id(value)]
        if type(value) in (list, tuple, dict):
            return type(value).__name__, list(map(packed, value.items() if type(value) is dict else value))
        if not (value is None or type(value) in (bool, int, float, str) or type_name(value) in ("array", "scalar")):
            raise NotData
        return "plain", copy.copy(value)

    def attributes(owner: Any) -> Iterator[tuple[str, Any]]:
        for name, value in vars(owner).items():
            try:
                yield name, packed(value)
            except NotData:
                continue  # code, a colour or a device, all of which the scenario makes again

    by_path = {path: dict(attributes(each)) for path, each in objects.items()}
    return {"steps": env.steps.clone(), "attributes": by_path, "tensors": tensors}


def restore(env: Any, state: dict[str, Any]) -> bool:
    """Returns False, with nothing changed, if the state is of another scenario or another number of worlds."""
    objects = _objects(env)
    if state["steps"].shape != env.steps.shape or not objects.keys() >= state["attributes"].keys():
        return False
    tensors = [tensor.to(env.device, copy=True) for tensor in state["tensors"]]

    def unpacked(kind: str, content: Any) -> Any:
        if kind in ("list", "tuple", "dict"):
            return {"list": list, "tuple": tuple, "dict": dict}[kind](unpacked(*item) for item in content)
        return tensors[content] if kind == "tensor" else objects[content] if kind == "object" else copy.copy(content)

    for path, attributes in state["attributes"].items():
        vars(objects[path]).update({name: unpacked(*value) for name, value in attributes.items()})
    env.steps = state["steps"].to(env.device, copy=True)
    return True


def _objects(env: Any) -> dict[str, Any]:
    """By the shortest path to each. An entity's is its name, since a reset may shuffle the lists that hold them."""
    waiting = [(f"entity {each.name}", each) for each in env.world.entities]
    waiting += [("world", env.world), ("scenario", env.scenario)]
    found, seen = dict[str, Any](), {id(env)}
    for path, value in waiting:  # which grows meanwhile
        if isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            waiting += [(f"{path}/{index}", item) for index, item in enumerate(items)]
        elif hasattr(value, "__dict__") and not isinstance(value, NOT_STATE) and id(value) not in seen:
            seen.add(id(value))
            found[f"{path}#{len(found)}" if path in found else path] = value
            # What is drawn is made with the first frame.
            waiting += [(f"{path}.{name}", part) for name, part in vars(value).items() if not _is_drawn(part)]
    return found


def _is_drawn(value: Any) -> bool:
    return type(value).__module__.endswith("rendering")
