"""Calls an `act_fn` with the arguments that it takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from rl.common.tree import Tree
from rl.errors import UsageError

ActFn: TypeAlias = Callable[..., Mapping[str, Tree]]


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters
    except ValueError:  # built-in and compiled functions
        return {}


def needs_state(function: Callable[..., Any]) -> bool:
    """Whether `function` can't be called without a recurrent state after its observations."""
    positional = [item for item in parameters_of(function).values() if item.kind <= item.POSITIONAL_OR_KEYWORD]
    by_name = "action_mask", "deterministic", "generator", "agent_id"
    return sum(item.default is item.empty and item.name not in by_name for item in positional) > 1


def call_act_fn(act_fn: ActFn, obs: Tree, state: Tree, mask: Tree, needs_state: bool) -> Mapping[str, Tree]:
    with torch.set_grad_enabled(False):  # half the cost of `no_grad`
        if state is not None or needs_state:
            outputs = act_fn(obs, state) if mask is None else act_fn(obs, state, action_mask=mask)
        else:
            outputs = act_fn(obs) if mask is None else act_fn(obs, action_mask=mask)
    if not ((type(outputs) is dict or isinstance(outputs, Mapping)) and outputs.get("action") is not None):
        raise UsageError(f'act_fn must return a dict with "action", not {type(outputs).__name__} {outputs!r:.80}')
    return outputs
