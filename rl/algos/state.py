"""An agent's state: every attribute that is data, and what was done to its networks and optimisers after `build`."""

import contextlib
import warnings
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from rl.algos.checks import users_classes
from rl.algos.module_changes import BuiltModule, ModuleChanges, as_built
from rl.algos.optimizers import Layout, layout_of, optimizers_of, restore_optimizer
from rl.algos.packing import NotData, Packer
from rl.errors import UsageError
from rl.nn.optimizer import parameters_of
from rl.nn.policies import Policy
from rl.nn.target import Target

if TYPE_CHECKING:
    from rl.algos.agent import AnyAgent

NOTES = "_notes"  # the entry that describes the others; format 1 has none


class Built(NamedTuple):
    """The agent as its constructor left it. Loading starts from there, so only what has changed since is stored."""

    modules: dict[str, BuiltModule]
    flags: list[tuple[nn.Module | Tensor, bool]]  # each module's `training` and each parameter's `requires_grad`
    objects: dict[str, Any]  # by path, the lists, tensors and so on, which a hook or another attribute may refer to
    optimizers: dict[str, Layout]
    class_sizes: dict[str, int]


def as_constructed(agent: "AnyAgent") -> Built:
    owned = _owned(agent)
    modules = {path: as_built(part) for path, part in owned.items() if isinstance(part, nn.Module)}
    packer = Packer(owned, {}, ModuleChanges(modules), agent.device)
    in_modules = {f"{path}.{name}": value for path in modules for name, value in modules[path].attributes.items()}
    for name, value in (_attributes(agent) | in_modules).items():
        with contextlib.suppress(NotData):
            packer.note_objects(value, name)
    flags = [(part, _flag(part)) for part in owned.values()]
    sizes = {name: len(value) for name, value in _class_collections(agent).items()}
    return Built(modules, flags, packer.objects, _layouts(agent, owned, []), sizes)


def state_of(agent: "AnyAgent", built: Built, warned: set[str]) -> dict[str, Any]:
    """`warned` has the names of the parts that are known to be left out."""

    def warn_once(name: str, message: str) -> None:
        if name not in warned:
            warned.add(name)
            warnings.warn(message, stacklevel=3)

    owned, changes = _owned(agent), ModuleChanges(built.modules)
    packer = Packer(owned, built.objects, changes, agent.device)
    grown = {name: part for name, part in _class_collections(agent).items() if len(part) != built.class_sizes.get(name)}
    state, tags = {"data": agent.data.state_dict()}, {}
    for name, value in (grown | _attributes(agent)).items():
        try:
            state[name], tags[name] = packer.pack(value, name)
        except NotData as problem:
            if name in _listed(agent, "saved_attributes"):
                raise UsageError(
                    f"self.{problem}, which can't be saved: use tensors, arrays, numbers or text"
                ) from None
            warn_once(
                name,
                f"self.{name} is not saved, because self.{problem}: give that a state_dict and a load_state_dict, or "
                f'if a resume does not need it, put unsaved_attributes = ("{name}",) in your class',
            )
    for path, change in changes.beyond_repair():
        warn_once(path, f"self.{path} {change}, and loading can't do that again: do it in build() or make_policy()")

    in_modules: dict[str, dict[str, Any]] = {}
    for path, part in owned.items():
        for name, value in changes.changed_attributes(part).items() if isinstance(part, nn.Module) else ():
            with contextlib.suppress(NotData):  # such as a function, which the module's constructor makes
                in_modules.setdefault(path, {})[name] = packer.pack(value, f"{path}.{name}")
    before, layouts = {id(part): flag for part, flag in built.flags}, _layouts(agent, owned, built.flags)
    notes = {
        "tags": {name: tag for name, tag in tags.items() if tag},
        "layers": changes.swapped_layers(),
        "attributes": in_modules,
        "flags": {path: _flag(part) for path, part in owned.items() if _flag(part) != before.get(id(part))},
        "gradients": {path: part.grad for path, part in owned.items() if _has_dense_gradient(part)},
        "optimizers": layouts,
        "remade": [name for name, layout in layouts.items() if layout != built.optimizers.get(name)],
    }
    return {**state, NOTES: notes}


def load_state(agent: "AnyAgent", built: Built, state: dict[str, Any]) -> None:
    notes = state.get(NOTES, {})
    tags, layouts, changes = notes.get("tags", {}), notes.get("optimizers", {}), ModuleChanges(built.modules)
    changes.swap_layers(notes.get("layers", {}))
    packer = Packer(_owned(agent), built.objects, changes, agent.device)
    for name, data in state.items():
        if name == "data":
            agent.data.load_state_dict(data)
        elif name not in {NOTES, *layouts, *_listed(agent, "unsaved_attributes")}:
            setattr(agent, name, packer.unpack(data, tags.get(name), vars(agent).get(name), name))
    owned = _owned(agent)
    _set_attributes(packer, owned, notes)
    for path, part in owned.items():
        if isinstance(part, nn.Module):
            part.training = notes.get("flags", {}).get(path, part.training)
        elif notes:
            gradient = notes["gradients"].get(path)
            part.grad = None if gradient is None else part.detach().clone().copy_(gradient)
            part.requires_grad_(notes["flags"].get(path, part.requires_grad))
    for name in [name for name in layouts if name in state]:
        if tags[name].get("built") in built.objects:  # it may be another of those that `build` made
            setattr(agent, name, built.objects[tags[name]["built"]])
        data = packer.unpack(state[name], tags[name]["state"], None, name)
        restore_optimizer(agent, name, data, layouts[name], owned, was_remade=name in notes["remade"])


def split_off_policy(state: dict[str, Any]) -> dict[str, Any]:
    """Takes the policy's weights out of `state`, and adds what `load_policy_state` needs beside them."""
    notes = {
        kind: {path: change for path, change in state.get(NOTES, {}).get(kind, {}).items() if _is_in_policy(path)}
        for kind in ("layers", "attributes")
    }
    return dict(state.pop("policy")) | ({NOTES: notes} if any(notes.values()) else {})


def policy_weights(saved: dict[str, Any]) -> dict[str, Any]:
    return {name: weight for name, weight in saved.items() if name != NOTES}


def load_policy_state(policy: Policy, saved: dict[str, Any]) -> None:
    changes = ModuleChanges({path: as_built(module) for path, module in policy.named_modules(prefix="policy")})
    changes.swap_layers(saved.get(NOTES, {}).get("layers", {}))
    policy.load_state_dict(policy_weights(saved))
    owned: dict[str, Any] = dict(policy.named_modules(prefix="policy"))
    _set_attributes(Packer(owned, {}, changes, policy.device), owned, saved.get(NOTES, {}))


def _is_in_policy(path: str) -> bool:
    return path.partition(".")[0] == "policy"


def _set_attributes(packer: Packer, owned: dict[str, nn.Module | Tensor], notes: dict[str, Any]) -> None:
    for path, attributes in notes.get("attributes", {}).items():
        members = vars(owned[path]) if path in owned else {}
        for name, (data, tag) in attributes.items():
            members[name] = packer.unpack(data, tag, members.get(name), f"{path}.{name}")


def _flag(part: nn.Module | Tensor) -> bool:
    return part.requires_grad if isinstance(part, Tensor) else part.training


def _has_dense_gradient(part: nn.Module | Tensor) -> bool:
    return isinstance(part, Tensor) and part.grad is not None and not (part.grad.is_sparse or part.grad.is_complex())


def _layouts(agent: "AnyAgent", owned: dict[str, nn.Module | Tensor], built: list[Any]) -> dict[str, Layout]:
    paths = {id(part): "" for part, _ in built} | {id(part): path for path, part in reversed(owned.items())}
    return {name: layout_of(part, paths) for name, part in _attributes(agent).items() if isinstance(part, Optimizer)}


def _listed(agent: "AnyAgent", listing: str) -> set[str]:
    return {name for owner in (agent, *type(agent).__mro__) for name in vars(owner).get(listing, ())}


def _attributes(agent: "AnyAgent") -> dict[str, Any]:
    skipped = _listed(agent, "unsaved_attributes") | {"data"}
    return {name: value for name, value in vars(agent).items() if name not in skipped}


def _class_collections(agent: "AnyAgent") -> dict[str, Any]:
    """Such as `anchors = []` in a class's body, which `self.anchors.append` fills."""
    members = {name: value for parent in reversed(users_classes(type(agent))) for name, value in vars(parent).items()}
    skipped = _listed(agent, "unsaved_attributes") | vars(agent).keys()
    return {
        name: value
        for name, value in members.items()
        if isinstance(value, list | dict | set | deque) and not name.startswith("__") and name not in skipped
    }


def _owned(agent: "AnyAgent") -> dict[str, nn.Module | Tensor]:
    """The agent's modules and trainable tensors, by path. One that is shared has several."""
    optimized = {id(each) for optimizer in optimizers_of(agent) for each in parameters_of(optimizer)}

    def find(path: str, part: Any) -> Iterator[tuple[str, nn.Module | Tensor]]:
        if isinstance(part, Target):
            yield from find(f"{path}.network", part.network)
        elif isinstance(part, nn.Module):
            yield from part.named_modules(prefix=path, remove_duplicate=False)
            yield from part.named_parameters(prefix=path, remove_duplicate=False)
        elif isinstance(part, Tensor) and part.is_leaf and (part.requires_grad or id(part) in optimized):
            yield path, part
        elif isinstance(part, dict | list | tuple):
            for key, item in part.items() if isinstance(part, dict) else enumerate(part):
                if isinstance(key, int | str):
                    yield from find(f"{path}[{key!r}]", item)

    attributes = {name: part for name, part in vars(agent).items() if name not in ("_acting_policy", "_built")}
    return dict(found for name, part in attributes.items() for found in find(name, part))
