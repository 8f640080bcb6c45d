"""Turns what users call an actor, a policy or any function of observations, into an `act_fn`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl.common.added_inputs import without_added
from rl.common.spaces import Space, space_tree
from rl.common.tree import Batch, Tree, leaves, to_tensors, tree_map
from rl.common.validation import require
from rl.data.collect.acting import needs_state, parameters_of
from rl.envs.multi_agent.unlike_agents import parts_of
from rl.envs.vector.base import VecEnv
from rl.errors import UsageError
from rl.nn.actions import actions_fit
from rl.nn.compile_wrappers import uncompiled
from rl.nn.policies import Policy

Actor = Callable[..., Any]


def checked_actor(actor: Actor, env: VecEnv) -> Actor:
    require(callable(actor), f"actor must be a module or a function, such as agent.policy, not {type(actor).__name__}")
    if not isinstance(policy := uncompiled(actor), Policy):  # the wrapper hides its parameters
        return actor
    require(
        not parts_of(env),
        "this game's agents have different spaces, so one policy can't play them all: give a dict with one for each "
        "group",
    )
    own, given = space_tree(policy.actor_space), space_tree(without_added(env.single_observation_space))
    try:
        fits = all(leaves(tree_map(lambda mine, theirs: mine.shape == theirs.shape, own, given)))
    except (AttributeError, KeyError, TypeError, ValueError):
        fits = False
    if not fits or not _actions_fit(policy.action_space, env.single_action_space):
        raise UsageError(
            f"the policy has the spaces {policy.observation_space} and {policy.action_space}, but the environment has "
            f"{env.single_observation_space} and {env.single_action_space}: use the same preprocessing as in training"
        )
    count = policy.agent_ids
    require(count in (0, len(env.properties.agents)), f"the policy has agent_ids for {count} agents: give it as many")
    return policy


def takes_masks(actor: Actor) -> bool:
    return (actor.use_action_masks if isinstance(actor, Policy) else True) and "action_mask" in parameters_of(actor)


def act_fn_of(actor: Actor, env: VecEnv, generator: torch.Generator, deterministic: bool) -> Callable[..., Batch]:
    parameters, is_recurrent, space = parameters_of(actor), needs_state(actor), env.single_action_space
    offered = {"deterministic": deterministic, "generator": generator}
    if env.properties.agents and (actor.agent_ids if isinstance(actor, Policy) else True):
        offered["agent_id"] = to_tensors(np.arange(env.num_envs) % len(env.properties.agents), generator.device)
    keywords = {name: value for name, value in offered.items() if name in parameters}

    is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
    kinds = (dict, tuple) if is_nested else (Tensor, np.ndarray, np.generic, list, int, float)

    def act(obs: Tree, state: Tree = None, action_mask: Tensor | None = None) -> Batch:
        inputs = (without_added(obs), state) if is_recurrent or state is not None else (without_added(obs),)
        output = actor(*inputs, **keywords, **({} if action_mask is None else {"action_mask": action_mask}))
        action: Any
        if isinstance(output, Mapping) and isinstance(space, spaces.Dict) and output.keys() == space.keys():
            action, state = dict(output), None
        elif isinstance(output, Mapping):
            action, state = output.get("action"), output.get("state")
        else:
            action, state = getattr(output, "action", output), getattr(output, "state", None)
        if not isinstance(action, kinds):
            raise UsageError(f"actor must return the actions, or an object with .action, not {output!r:.80}")
        return {"action": action, "state": state}

    return act


def _actions_fit(own: Space, given: Space) -> bool:
    """Release 1's `rescale_actions` kept a Box of integers, whose -1, 0 and 1 still fit its floats."""
    if isinstance(own, spaces.Box) and own.dtype.kind == "i" and given == spaces.Box(-1, 1, own.shape):
        own = spaces.Box(own.low.astype(np.float32), own.high.astype(np.float32))
    return actions_fit(own, given)
