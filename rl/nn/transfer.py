"""Copies what one policy acts with into another, which may be of another algorithm."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.common.tree import Tree
from rl.common.validation import require
from rl.nn.actions import JointActions
from rl.nn.history import RecurrentEncoder, memory_inputs
from rl.nn.layers import ACTIVATIONS
from rl.nn.policies import GreedyPolicy, Policy
from rl.nn.residual import ResidualBlock, ResidualNetwork

LEAST_LOG_STD = -1.5  # a clone of a deterministic teacher has almost no spread, and would not explore
OTHER_WAY = "record its episodes with rl collect, and use --demos"


def copy_actor(policy: Policy, source: Policy, name: str) -> str:
    """Returns the names of the parts that were copied. `name` is the source's, for errors."""
    require(
        isinstance(policy, GreedyPolicy) == isinstance(source, GreedyPolicy),
        f"DQN's Q-values and another algorithm's outputs mean different things, so {name} doesn't fit: {OTHER_WAY}",
    )
    require(
        isinstance(policy.actor.head, ResidualNetwork) == isinstance(source.actor.head, ResidualNetwork),
        f"no other algorithm has FlashSAC's residual actor, so {name} doesn't fit: {OTHER_WAY}",
    )
    theirs, ours = _acting_weights(source), _acting_weights(policy)
    if policy.actions.box_size:
        _fit_last_layer(theirs, ours, policy)
    own_settings = _settings(policy)
    other = [f"{key}={value!r}" for key, value in _settings(source).items() if value != own_settings[key]]
    require(
        _layout(source, theirs) == _layout(policy, ours),
        f"the networks of {name} don't fit this agent's: "
        f"give it the same {_listed(other or ['encoder', 'memory', 'kind of actor'])}, or {OTHER_WAY}",
    )
    weights = {own: theirs[common] for common, own in _acting_names(policy).items()}
    weights |= {key: weight for key, weight in source.state_dict().items() if key == "actions.log_std"}
    policy.load_state_dict(weights, strict=False)
    parts = {"actor": "actor.", "encoder": "encoder.", "normaliser": "normalizer."}
    return _listed([part for part, start in parts.items() if any(key.startswith(start) for key in theirs)])


def head_inputs(policy: Policy, obs: Tree, state: Tensor | None = None) -> Tensor:
    """What the actor's head gets. `state` may be that of another algorithm's policy with the same memory."""
    state = state if state is None or state.ndim == 2 else state[:, 0]  # the actor's
    inputs, memory = policy.actor.encode(policy.recall(obs, state)[0]), policy.actor.memory
    return inputs if memory is None or state is None else memory(*memory_inputs(memory, inputs, state))[0]


def _acting_weights(policy: Policy) -> dict[str, Tensor]:
    weights = policy.state_dict()
    return {common: weights[own] for common, own in _acting_names(policy).items()}


def _acting_names(policy: Policy) -> dict[str, str]:
    """By the names that they would have if the encoder were shared, and any memory were the actor's."""
    kept = [key for key in policy.state_dict() if key.startswith(("normalizer.", "encoder.", "actor."))]
    common = [key.replace("actor.encoder.", "encoder.", 1) for key in kept]
    if any(isinstance(module, RecurrentEncoder) for module in policy.modules()):
        common = [re.sub(r"^encoder\.(?=encoder)", "", re.sub(r"^encoder(?=\.memory)", "actor", key)) for key in common]
    return dict(zip(common, kept, strict=True))


def _layout(policy: Policy, weights: Mapping[str, Tensor]) -> tuple[Any, ...]:
    """Weights of the same shapes may still see other inputs, pass through other layers, or mean other actions."""
    shapes = {key: weight.shape for key, weight in weights.items()}
    seen = set(policy.actor_space) if isinstance(policy.actor_space, spaces.Dict) else None
    layers = [type(layer).__name__ for layer in policy.actor.head.modules()]
    return shapes, seen, layers, isinstance(policy.actions, JointActions)


def _settings(policy: Policy) -> dict[str, Any]:
    """As far as the layers show them."""
    layers = list(policy.actor.head.modules())
    kinds = set(map(type, layers))
    blocks = tuple(2 * layer.width for layer in layers if isinstance(layer, ResidualBlock))  # the critics' width
    return {
        "hidden": blocks or tuple(layer.out_features for layer in layers if isinstance(layer, nn.Linear))[:-1],
        "layer_norm": nn.LayerNorm in kinds,
        "norm_obs": policy.normalizer.enabled,
        "activation": next((name for name, kind in ACTIVATIONS.items() if kind in kinds), None),
    }


def _fit_last_layer(theirs: dict[str, Tensor], ours: Mapping[str, Tensor], policy: Policy) -> None:
    """SAC's last layer has the means and then the log spreads, and the others' only the means."""
    (path, layer), size = list(policy.actor.named_modules(prefix="actor"))[-1], policy.actions.size
    for key in (f"{path}.weight", f"{path}.bias") if isinstance(layer, nn.Linear) else ():
        if key in theirs and key in ours and {len(theirs[key]), len(ours[key])} == {size, 2 * size}:
            means = theirs[key][:size]
            spreads = torch.full_like(means, LEAST_LOG_STD if key.endswith("bias") else 0.0)
            theirs[key] = torch.cat([means, spreads])[: len(ours[key])]


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
