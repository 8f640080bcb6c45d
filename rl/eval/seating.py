"""Gives each group of a game its actor."""

from collections.abc import Mapping
from typing import TypeAlias

import torch

from rl.common.validation import require
from rl.data.collect.actors import Actor
from rl.data.collect.collector import Collector
from rl.data.collect.groups import JointActFn
from rl.envs.multi_agent.groups import GroupEnv, Groups, find_groups
from rl.envs.multi_agent.unlike_agents import parts_of
from rl.envs.vector.base import VecEnv
from rl.errors import UsageError
from rl.nn.group_policies import GroupPolicies, own_actor

Actors: TypeAlias = Actor | Mapping[str, Actor]


def as_group_policies(actors: Mapping[str, Actor] | GroupPolicies, env: VecEnv) -> GroupPolicies:
    """A dict's keys are rules, as in the setting `groups`."""
    if isinstance(actors, GroupPolicies):
        groups = actors.agents
    else:
        try:
            groups = dict(list(find_groups(env, map(str, actors)).items())[: len(actors)])
        except UsageError as error:
            raise UsageError(f"{error}. To use a run's own names, give its policy | {{name: actor}}") from None
        seated = {name: own_actor(actor, name) for name, actor in zip(groups, actors.values(), strict=True)}
        actors = GroupPolicies(seated, groups, env.single_observation_space, env.single_action_space)
    idle = [agent for agent in env.properties.agents if not any(agent in own for own in groups.values())]
    require(not idle, f"nothing plays {', '.join(idle)}: give an actor for each group")
    return actors


def joint_act_fn(actors: GroupPolicies, env: VecEnv, generator: torch.Generator, deterministic: bool) -> JointActFn:
    joint = JointActFn(env, {name: GroupEnv(env, name, agents) for name, agents in actors.agents.items()})
    for name in actors.agents:
        joint.seat(name, actors[name], generator, deterministic)
    return joint


def groups_in(collector: Collector) -> Groups:
    """Those that are scored apart, if any."""
    if isinstance(collector.act_fn, JointActFn):
        return {name: env.properties.agents for name, env in collector.act_fn.envs.items()}
    return find_groups(collector.env) if parts_of(collector.env) else {}
