"""Refuses settings that would silently do nothing."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl.common.settings import Settings
from rl.common.spaces import Space, space_tree
from rl.common.validation import require
from rl.nn.architecture import Tower
from rl.nn.encoders import has_image
from rl.nn.mlp import MLP
from rl.nn.optimizer import Adam
from rl.nn.policies import Policy


def only_with(config: Settings, is_met: object, condition: str, *settings: str) -> None:
    """Refuse `settings` that were changed from their defaults, unless their `condition` is met."""
    for name in () if is_met else settings:
        default = config.__dataclass_fields__[name].default
        require(getattr(config, name) == default, f"{name} needs {condition}: else leave it at {default!r}")


def check_config(algo: str, kind: type[Settings], config: Any) -> None:
    given = type(config)
    require(
        isinstance(config, kind),
        f"{algo} takes a {kind.__module__}.{kind.__name__}, not a {given.__module__}.{given.__name__}",
    )
    unknown = sorted(given.__dataclass_fields__.keys() - kind.__dataclass_fields__.keys())
    require(
        not unknown, f"{algo} doesn't know {', '.join(unknown)}: use a class whose config_class is {given.__name__}"
    )


def require_same_spaces(policy: Policy, observation_space: Space, action_space: Space) -> None:
    require(
        space_tree(observation_space) == space_tree(policy.observation_space) and action_space == policy.action_space,
        f"the agent has the spaces {policy.observation_space} and {policy.action_space}, "
        f"but this environment has {observation_space} and {action_space}: they must be the same",
    )


def check_networks(parts: Mapping[str, Any]) -> None:
    """Given an agent's attributes, refuse settings that no network uses, and warn of networks that nothing trains."""
    config, policy = parts["config"], parts["policy"]
    networks = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    modules = nn.ModuleList(networks.values()).modules()
    has_heads = any(isinstance(module, Tower) and isinstance(module.head, MLP) for module in modules)
    has_cnn = has_image(policy.observation_space) and parts["networks"].encoder is None
    only_with(config, has_heads, "a built-in actor or critic", "hidden", "activation")
    only_with(config, has_heads or has_cnn, "a built-in network", "layer_norm")
    only_with(config, has_cnn, "the built-in image encoder", "image_features")
    only_with(config, policy.normalizer.enabled, "Box observations other than images", "norm_obs")

    groups = [part.parameters for part in parts.values() if isinstance(part, Adam)]
    for part in parts.values():
        if isinstance(part, torch.optim.Optimizer):
            groups += [group["params"] for group in part.param_groups]
    trained = {parameter for group in groups for parameter in group}
    for name, part in parts.items():
        own = networks[name].parameters() if name in networks else [part] * isinstance(part, Tensor)
        if any(parameter.requires_grad and parameter not in trained for parameter in own):
            message = f"no optimiser trains self.{name}: give it to one in build(), or call requires_grad_(False)"
            warnings.warn(message, stacklevel=3)
