"""An agent's optimisers: their parameter groups, and making them again on a resume."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl.algos.checks import is_read_by_subclass, library_setting, only_with
from rl.errors import UsageError
from rl.nn.actor_critic import ActorCritic
from rl.nn.optimizer import Adam, parameters_of
from rl.nn.policies import Critics

if TYPE_CHECKING:
    from rl.algos.agent import AnyAgent

Layout: TypeAlias = dict[str, Any]
"""An optimiser's class, and the paths of its groups' parameters."""
Owned: TypeAlias = Mapping[str, nn.Module | Tensor]


@dataclass
class CurrentSetting:
    """Gives the value now of one of the agent's settings."""

    agent: "AnyAgent"
    name: str

    def __call__(self) -> float:
        return self.agent.current(vars(self.agent.config)[self.name])


def make_adam(agent: "AnyAgent", parameters: Iterable[Any], eps: float) -> Adam:
    return Adam(
        _groups(agent, list(parameters)),
        CurrentSetting(agent, "lr"),
        eps=eps,
        max_grad_norm=agent.config.max_grad_norm,
        peers=agent.peers,
        betas=library_setting(agent, "betas", (0.9, 0.999)),
        weight_decay=library_setting(agent, "weight_decay", 0.0),
    )


def check_optimizer_settings(agent: "AnyAgent") -> None:
    """Refuse optimiser settings that nothing uses."""
    ours = [part for part in vars(agent).values() if isinstance(part, Adam) and isinstance(part.lr, CurrentSetting)]
    trains_critics = any(_critic_parameters(agent) & set(optimizer.parameters) for optimizer in ours)
    if "critic_lr" in vars(agent.config) and not is_read_by_subclass(agent, "critic_lr"):
        only_with(agent.config, trains_critics, "a critic that the built-in optimiser trains", "critic_lr")
    for name in "betas", "weight_decay":
        if not is_read_by_subclass(agent, name):
            only_with(agent.config, ours, "the built-in optimiser", name)


def _critic_parameters(agent: "AnyAgent") -> set[Tensor]:
    critics: list[nn.Module] = [part for part in vars(agent).values() if isinstance(part, Critics)]
    if isinstance(agent.policy, ActorCritic):
        critics.append(agent.policy.critic)
    return {parameter for critic in critics for parameter in critic.parameters()}


def _groups(agent: "AnyAgent", given: list[Any]) -> list[dict[str, Any]]:
    """Under `critic_lr` the critics get a group, and under `weight_decay` so do bare tensors, such as a temperature."""
    critics = _critic_parameters(agent) if library_setting(agent, "critic_lr", None) else set()
    decays = library_setting(agent, "weight_decay", 0.0) > 0
    groups: list[dict[str, Any]] = []
    for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
        parts: dict[tuple[bool, bool], list[Any]] = {}
        for item in [group["params"]] if isinstance(group["params"], Tensor) else dict.fromkeys(group["params"]):
            tensor = item if isinstance(item, Tensor) else item[1]  # from named_parameters()
            parts.setdefault((tensor in critics, decays and not isinstance(tensor, nn.Parameter)), []).append(item)
        for (is_critic, is_bare), members in sorted(parts.items()):
            options: dict[str, Any] = {"lr": CurrentSetting(agent, "critic_lr")} if is_critic else {}
            groups.append(options | ({"weight_decay": 0.0} if is_bare else {}) | group | {"params": members})
    return groups


def layout_of(optimizer: Optimizer, owned: Owned) -> Layout:
    paths = {id(part): path for path, part in reversed(list(owned.items()))}
    layout = {
        "class": f"{type(optimizer).__module__}.{type(optimizer).__name__}",
        "groups": [[paths.get(id(each)) for each in group["params"]] for group in optimizer.param_groups],
    }
    if not isinstance(optimizer, Adam):
        return layout
    lr = (
        "config" if isinstance(optimizer.lr, CurrentSetting) else "function" if callable(optimizer.lr) else optimizer.lr
    )
    return layout | {"lr": lr, "max_grad_norm": optimizer.max_grad_norm}


def restore_optimizer(
    agent: "AnyAgent", name: str, state: dict[str, Any], layout: Layout, owned: Owned, *, was_remade: bool
) -> None:
    """`was_remade` says that the saved optimiser was not as `build` had left it."""
    optimizer = vars(agent).get(name)
    present = layout_of(optimizer, owned) if isinstance(optimizer, Optimizer) else {}
    if not present or (was_remade and present != layout):
        optimizer = _remake(agent, name, layout, present, owned)
        setattr(agent, name, optimizer)
    elif _class_name(present) != _class_name(layout):
        raise UsageError(
            f"self.{name} was saved as {layout['class']}, and is {present['class']} here: load the agent with the "
            "class that it trained with, and replace the optimiser afterwards"
        )
    elif present["groups"] != layout["groups"]:
        assert optimizer is not None
        state = _regrouped(state, layout, optimizer, present)
    assert optimizer is not None
    optimizer.load_state_dict(state)


def _class_name(layout: Layout) -> str:
    """With the module only where it is a library's, since a user's may be run as __main__ or imported."""
    name: str = layout["class"]
    return name if name.startswith(("torch.", "rl.")) else name.rpartition(".")[2]


def _remake(agent: "AnyAgent", name: str, layout: Layout, present: Layout, owned: Owned) -> Optimizer:
    kinds = {f"{kind.__module__}.{kind.__name__}": kind for kind in [*Optimizer.__subclasses__(), torch.optim.AdamW]}
    kind: Any = kinds.get(layout["class"]) if layout["class"].startswith("torch.optim.") else None
    optimizer: Optimizer | None = None
    if all(path in owned for group in layout["groups"] for path in group):
        groups: Any = [{"params": [owned[path] for path in group]} for group in layout["groups"]]
        count = len(present.get("groups", ()))
        if present == layout | {"groups": layout["groups"][:count]}:  # in place, since a scheduler may refer to it
            optimizer = vars(agent)[name]
            for group in groups[count:]:
                optimizer.add_param_group(group)
        elif kind is not None:
            optimizer = kind(groups)
        elif layout["class"] == f"{Adam.__module__}.Adam" and layout["lr"] == "config":
            optimizer = make_adam(agent, groups, 1e-8)
            optimizer.max_grad_norm = layout["max_grad_norm"]
        elif layout["class"] == f"{Adam.__module__}.Adam" and layout["lr"] != "function":
            optimizer = Adam(groups, layout["lr"], max_grad_norm=layout["max_grad_norm"], peers=agent.peers)
    if optimizer is None:
        raise UsageError(
            f"self.{name} was made or changed after build(), with a class, a function or parameters that are not "
            "stored: load the agent with algo= a subclass whose build() makes that optimiser"
        )
    return optimizer


def _regrouped(state: dict[str, Any], layout: Layout, optimizer: Optimizer, present: Layout) -> dict[str, Any]:
    """The saved moments, for an optimiser whose settings now group the parameters in another way."""
    saved_paths = [path for group in layout["groups"] for path in group]
    moments = {path: state["state"].get(index) for index, path in enumerate(saved_paths) if path is not None}
    paths = [path for group in present["groups"] for path in group]
    assert len(paths) == len(parameters_of(optimizer))
    found = {index: moments[path] for index, path in enumerate(paths) if moments.get(path)}
    return {"state": found, "param_groups": copy.deepcopy(optimizer.state_dict()["param_groups"])}
