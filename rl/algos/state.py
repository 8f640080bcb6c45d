"""An agent's state: every attribute that is data, and what was done to its networks and optimisers after `build`."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from rl.algos.optimizers import Layout, layout_of, restore_optimizer
from rl.algos.packing import NotData, Packer
from rl.errors import UsageError
from rl.nn.optimizer import parameters_of
from rl.nn.target import Target

if TYPE_CHECKING:
    from rl.algos.agent import AnyAgent

NOTES = "_notes"  # the entry that describes the others; format 1 has none


class Setup(NamedTuple):
    """What torch's `state_dict`s leave out."""

    flags: dict[str, bool]  # by path, each module's `training` and each parameter's `requires_grad`
    optimizers: dict[str, Layout]


def setup_of(agent: "AnyAgent") -> Setup:
    owned = _owned(agent)
    flags = {path: part.requires_grad if isinstance(part, Tensor) else part.training for path, part in owned.items()}
    optimizers = {name: part for name, part in _attributes(agent).items() if isinstance(part, Optimizer)}
    return Setup(flags, {name: layout_of(optimizer, owned) for name, optimizer in optimizers.items()})


def state_of(agent: "AnyAgent", built: Setup, warned: set[str]) -> dict[str, Any]:
    """`built` is the setup after `build`, and `warned` has the attributes that are known to be left out."""
    packer, now = Packer(_owned(agent), agent.device), setup_of(agent)
    state, tags = {"data": agent.data.state_dict()}, {}
    for name, value in _attributes(agent).items():
        try:
            state[name], tags[name] = packer.pack(value, f"self.{name}")
        except NotData as problem:
            if name in _listed(agent, "saved_attributes"):
                raise UsageError(f"{problem}, which can't be saved: use tensors, arrays, numbers or text") from None
            if name not in warned:
                warned.add(name)
                warnings.warn(
                    f"self.{name} is not saved, because {problem}: give that a state_dict and a load_state_dict, or "
                    f'if a resume does not need it, put unsaved_attributes = ("{name}",) in your class',
                    stacklevel=2,
                )
    # Only changes are stored, so that what a later `build` freezes stays frozen.
    notes = {
        "tags": {name: tag for name, tag in tags.items() if tag},
        "flags": {path: flag for path, flag in now.flags.items() if flag != built.flags.get(path)},
        "optimizers": now.optimizers,
        "remade": [name for name, layout in now.optimizers.items() if layout != built.optimizers.get(name)],
    }
    return {**state, NOTES: notes}


def load_state(agent: "AnyAgent", state: dict[str, Any]) -> None:
    notes = state.get(NOTES) or {"tags": {}, "flags": {}, "optimizers": {}, "remade": []}
    skipped = _listed(agent, "unsaved_attributes") | {NOTES, *notes["optimizers"]}
    packer = Packer(_owned(agent), agent.device)
    for name, data in state.items():
        if name == "data":
            agent.data.load_state_dict(data)
        elif name not in skipped:
            setattr(agent, name, packer.unpack(data, notes["tags"].get(name), vars(agent).get(name), f"self.{name}"))
    owned = _owned(agent)
    for name in notes["optimizers"].keys() & state.keys():
        tag = notes["tags"][name]["state"]
        data = packer.unpack(state[name], tag, None, f"self.{name}")
        restore_optimizer(agent, name, data, notes["optimizers"][name], owned, was_remade=name in notes["remade"])
    for path, flag in notes["flags"].items():
        if isinstance(part := owned.get(path), Tensor):
            part.requires_grad_(flag)
        elif part is not None:
            part.training = flag


def _listed(agent: "AnyAgent", listing: str) -> set[str]:
    return {name for parent in type(agent).__mro__ for name in vars(parent).get(listing, ())} | set(
        vars(agent).get(listing, ())
    )


def _attributes(agent: "AnyAgent") -> dict[str, Any]:
    skipped = _listed(agent, "unsaved_attributes") | {"data"}
    return {name: value for name, value in vars(agent).items() if name not in skipped}


def _owned(agent: "AnyAgent") -> dict[str, nn.Module | Tensor]:
    """The agent's modules and trainable tensors, by path. One that is shared has several."""
    attributes = {name: value for name, value in vars(agent).items() if name != "_acting_policy"}
    optimized = {
        id(each) for part in attributes.values() if isinstance(part, Optimizer) for each in parameters_of(part)
    }

    def find(path: str, part: Any) -> Iterator[tuple[str, nn.Module | Tensor]]:
        if isinstance(part, Target):
            yield from find(f"{path}.network", part.network)
        elif isinstance(part, nn.Module):
            yield from part.named_modules(prefix=path)
            yield from part.named_parameters(prefix=path)
        elif isinstance(part, Tensor) and part.is_leaf and (part.requires_grad or id(part) in optimized):
            yield path, part
        elif isinstance(part, dict | list | tuple):
            for key, item in part.items() if isinstance(part, dict) else enumerate(part):
                if isinstance(key, int | str):
                    yield from find(f"{path}[{key!r}]", item)

    return dict(found for name, part in attributes.items() for found in find(name, part))
