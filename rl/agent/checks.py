"""Refuses settings that would silently do nothing."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.agent.core import AnyCore
from rl.agent.defaults import privileged_keys
from rl.agent.memory import MEMORY_SETTINGS, TRANSFORMER_SETTINGS
from rl.common.added_inputs import has_added, without_added
from rl.common.cameras import has_camera
from rl.common.settings import Settings, setting_to_json
from rl.common.spaces import Space, action_kinds, space_tree
from rl.common.validation import require
from rl.envs.vector.base import VecEnv
from rl.nn.actions import actions_fit, has_bounds
from rl.nn.architecture import Architecture, MemoryConfig, has_image_encoder
from rl.nn.optimizer import parameters_of

_stored: ContextVar[Mapping[str, Any] | None] = ContextVar("stored", default=None)


@contextlib.contextmanager
def stored_settings_pass(stored: Mapping[str, Any]) -> Iterator[None]:
    """While loading. A change in mid-run may have left a setting with no effect, and that checkpoint must open."""
    token = _stored.set(stored)
    try:
        yield
    finally:
        _stored.reset(token)


def only_with(config: Settings, is_met: object, condition: str, *settings: str) -> None:
    """Refuse `settings` that were changed from their defaults, unless their `condition` is met."""
    for name in () if is_met else settings:
        value, default, stored = getattr(config, name), config.__dataclass_fields__[name].default, _stored.get() or {}
        is_stored = name in stored and stored[name] == setting_to_json(value)
        require(value == default or is_stored, f"{name} needs {condition}: else leave it at {default!r}")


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


def require_action_kinds(algo: type[AnyCore], space: Space) -> None:
    kinds, others = action_kinds(space), "ppo or a2c"
    if kinds == {spaces.Box}:
        others += ", or sac, td3 or ddpg"
    elif kinds == {spaces.Discrete}:
        others += ", or discrete-sac or dqn"
    require(
        isinstance(space, algo.action_spaces) or all(issubclass(kind, algo.action_spaces) for kind in kinds),
        f"{algo.__name__} needs {' or '.join(kind.__name__ for kind in algo.action_spaces)} actions, "
        f"but the environment's are {space}: use {others}",
    )


def require_same_spaces(agents: tuple[Space, Space], env: VecEnv) -> None:
    """`agents` are the observation and action spaces that the agent learned in."""
    observation_space, action_space = env.single_observation_space, env.single_action_space
    if not has_added(observation_space):  # acting needs none of that from the environment
        agents = without_added(agents[0]), agents[1]
    require(
        space_tree(observation_space) == space_tree(agents[0]) and actions_fit(agents[1], action_space),
        f"the agent has the spaces {agents[0]} and {agents[1]}, "
        f"but this environment has {observation_space} and {action_space}: they must be the same",
    )


def users_classes(kind: type) -> list[type]:
    return [parent for parent in kind.__mro__ if not parent.__module__.startswith("rl.")]


def check_networks(agent: AnyCore, architecture: Architecture, optimizers: list[torch.optim.Optimizer]) -> None:
    """Refuse settings that no network uses, and warn of networks that nothing trains."""
    config, policy, custom = agent.config, agent.policy, agent.networks
    built_in = {role for role, head in (("actor", custom.actor), ("critic", custom.critic)) if head is None}
    # A policy that is not made of branches may use these settings in its own way.
    has_heads = bool(architecture.roles & built_in) or not architecture.roles
    has_cnn = has_image_encoder(policy.observation_space, config, custom)
    only_with(config, has_heads, "a built-in actor or critic", "hidden", "activation")
    only_with(config, has_heads or has_cnn, "a built-in network", "layer_norm")
    replaced = ", which code_grids replaces" if config.code_grids else ""
    only_with(config, has_cnn, f"the built-in image encoder{replaced}", "image_features")
    has_effect = policy.normalizer.enabled or not config.norm_obs
    only_with(config, has_effect, "Box observations other than images", "norm_obs")
    is_usual = config.critic_only == privileged_keys(without_added(policy.observation_space))  # nothing sees those
    only_with(config, is_usual or "critic" in architecture.roles, "an algorithm with a critic", "critic_only")
    only_with(config, has_camera(policy.observation_space), "an observation of a picture's shape", "cameras")
    if "action_range" in vars(config):
        only_with(config, not has_bounds(agent.env.single_action_space), "actions with no bounds", "action_range")
    if isinstance(config, MemoryConfig):
        only_with(config, config.memory, "memory", *filter(vars(config).__contains__, MEMORY_SETTINGS))
        only_with(config, config.memory == "transformer", 'memory="transformer"', *TRANSFORMER_SETTINGS)
        only_with(config, policy.state_shape, "a policy that has a state, as those of rl.nn do", "memory")

    trained = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
    for name, part in vars(agent).items():
        own = part.parameters() if isinstance(part, nn.Module) else [part] if isinstance(part, Tensor) else []
        if any(parameter.requires_grad and parameter not in trained for parameter in own):
            message = f"no optimiser trains self.{name}: give it to one in build(), or call requires_grad_(False)"
            warnings.warn(message, stacklevel=3)
