"""Fits the settings that the user left alone to the environment. The agent's config, and so a run, keeps the result."""

import dataclasses
import inspect
import re
from typing import Any, TypeVar

import torch
from gymnasium import spaces

from rl.agent.config import AgentConfig
from rl.agent.memory import fitted_to_memory, with_own_memory
from rl.common.added_inputs import STATE, added_part, without_added
from rl.common.settings import LinearSchedule
from rl.common.spaces import Space, nbytes
from rl.envs.multi_agent.added_inputs import with_added_inputs
from rl.envs.multi_agent.unlike_agents import own_part, parts_of
from rl.envs.vector.base import VecEnv
from rl.envs.vector.batched import BatchedVecEnv
from rl.nn.architecture import Networks
from rl.nn.encoders import has_image

Config = TypeVar("Config", bound=AgentConfig)

FEW_LANES = 32
PRIVILEGED = {"critic", "privileged", "teacher"}
BUFFER_BYTES, IMAGE_BATCH_SIZE = 8 * 10**9, 1024


def for_lanes(steps: int, lanes: int) -> int:
    """A count of steps that gives each of many lanes as many as it gives each of `FEW_LANES`."""
    return max(steps, steps * lanes // FEW_LANES)


def privileged_keys(space: Space) -> tuple[str, ...]:
    """The groups of a Dict that are meant for the critic, such as "critic" and "privileged_state"."""
    keys = sorted(space.spaces) if isinstance(space, spaces.Dict) else []
    found = tuple(key for key in keys if PRIVILEGED & set(map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", key))))
    return found if len(found) < len(keys) else ()


def as_shown(env: VecEnv, config: AgentConfig) -> VecEnv:
    """With what the config adds to a game's observations."""
    return with_added_inputs(env, vars(config).get("central_critic", False), config.agent_ids)


def fitted_to_env(config: Config, env: VecEnv, networks: Networks) -> Config:
    """The result has no setting left open."""
    config = with_own_memory(config, networks)
    if not config.critic_only:
        whole, parts = without_added(env.single_observation_space), parts_of(env)
        found = {key for place in range(len(parts) or 1) for key in privileged_keys(own_part(whole, parts, place))}
        config = config.with_defaults(critic_only=tuple(sorted(found)))
    hidden = [key for key in config.critic_only if key != STATE]
    hidden += [STATE] if added_part(env.single_observation_space, STATE) else []
    config = dataclasses.replace(config, critic_only=tuple(hidden)).with_open(config.open_settings)
    if env.num_envs > FEW_LANES:
        # A preset that chose the number of copies is tuned for it, however many agents each has.
        is_tuned = "num_envs" in config.open_settings and config.num_envs != type(config).num_envs
        kinds = () if is_tuned and env.properties.agents else type(config).__mro__
        for index, kind in reversed(list(enumerate(kinds))):
            if rule := vars(kind).get("defaults_for_many_lanes"):
                # A subclass that gives a setting a default of its own has chosen it.
                chosen = {name for below in kinds[:index] for name in inspect.get_annotations(below)}
                values = _within_limits(rule(config.with_open(config.open_settings - chosen), env.num_envs), env)
                config = config.with_defaults(**{name: values[name] for name in values.keys() - chosen})
        schedules = {name: value for name, value in vars(config).items() if isinstance(value, LinearSchedule)}
        schedules.pop("cloning_coef", None)  # it belongs to the demonstrations
        config = config.with_defaults(**{name: _stretched(value, env.num_envs) for name, value in schedules.items()})
    return fitted_to_memory(config).with_open(())


def _within_limits(values: dict[str, Any], env: VecEnv) -> dict[str, Any]:
    space, lanes = env.single_observation_space, env.num_envs
    if "buffer_size" in values:
        room = BUFFER_BYTES * (env.properties.stack_size or 1) // nbytes(space)
        values["buffer_size"] = max(min(values["buffer_size"], room), 16 * lanes)
    if "batch_size" in values and has_image(space):
        values["batch_size"] = min(values["batch_size"], IMAGE_BATCH_SIZE)
    if values.get("stagger_episodes"):
        values["stagger_episodes"] = isinstance(env, BatchedVecEnv) and env.stagger(torch.zeros(lanes))
    return values


def _stretched(schedule: LinearSchedule, lanes: int) -> LinearSchedule:
    return LinearSchedule(schedule.start, schedule.end, for_lanes(schedule.steps, lanes), schedule.after)
