"""Environments stepped one after the other in this process."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rl.common.tree import Array
from rl.common.validation import require
from rl.envs.multi_agent.parallel_game import ParallelGame
from rl.envs.vector.base import EnvProperties, LaneVecEnv, Origin, Outcome, Ownership, Start, quiet_display_probe
from rl.envs.vector.origins import rewind
from rl.envs.wrappers.encodable import only_encodable
from rl.envs.wrappers.layers import layers, require_no_statistics
from rl.errors import EnvError


def find_attribute(env: gym.Env[Any, Any], name: str) -> Any:
    """An attribute of the environment or of any of its wrappers, or None."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def properties_of(env: gym.Env[Any, Any]) -> EnvProperties:
    if isinstance(env, ParallelGame):
        agents, has_limit = tuple(map(str, env.agents)), env.time_limit is not None
        one = properties_of(env.views[0])
        return dataclasses.replace(
            one, metadata=env.metadata, render_mode=env.render_mode, agents=agents, has_time_limit=has_limit
        )
    for name in "observation_space", "action_space":
        require(getattr(env, name, None) is not None, f"{env} has no {name}: set one in its __init__")
    return EnvProperties(
        env.observation_space,
        env.action_space,
        dict(env.metadata),
        env.render_mode,
        stack_size=find_attribute(env, "stack_size"),
        has_goals=env.has_wrapper_attr("compute_reward"),
        has_time_limit=env.has_wrapper_attr("_max_episode_steps"),
        left_out=find_attribute(env, "left_out_parts") or (),
    )


def require_same_spaces(properties: Sequence[EnvProperties]) -> None:
    first = properties[0]
    for index, other in enumerate(properties):
        require(
            (other.observation_space, other.action_space) == (first.observation_space, first.action_space),
            f"environments must have the same spaces, but one has {first.observation_space} and "
            f"{first.action_space}, and number {index} has {other.observation_space} and {other.action_space}",
        )
        require(
            other.agents == first.agents,
            f"environments must have the same agents, but one has {list(first.agents)} and number {index} has "
            f"{list(other.agents)}",
        )


class LocalVecEnv(LaneVecEnv):
    def __init__(self, envs: Sequence[gym.Env[Any, Any]], *, owned: Sequence[gym.Env[Any, Any]]) -> None:
        """`owned` are the environments that were made for this object, and that close with it."""
        for env in envs:
            require_no_statistics(env)
        ownerships = [Ownership.of(env) for env in envs]
        require(
            len(set(ownerships)) == len(envs),
            "the same environment object was given twice: a factory must make a new one on each call",
        )
        envs = [only_encodable(env) for env in envs]
        properties = [properties_of(env) for env in envs]
        require_same_spaces(properties)
        super().__init__(len(envs), properties[0], ownerships)
        self.envs = list(envs)
        self.owned = list(owned)
        self._time_limits = [layer for layer in layers(envs[0]) if isinstance(layer, gym.wrappers.TimeLimit)]
        self._mask_functions = [find_attribute(env, "action_masks") for env in envs]

    def begin(self, origins: Mapping[int, Origin]) -> Iterator[tuple[int, Start]]:
        for lane, origin in origins.items():
            env = self.envs[lane]
            if isinstance(origin, int):
                result: Any = env.reset(seed=origin)
            else:
                origin = rewind(env, origin)
                result = env.reset()
            if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
                raise EnvError(f"the reset() of {env} returned {result!r:.60}: return (obs, info), with a dict as info")
            obs, info = result
            if masks := self._mask_functions[lane]:
                info = {**info, "action_mask": masks()}
            yield lane, Start(obs, info, origin)

    def advance(self, lanes: Sequence[int], actions: Any) -> Iterator[Outcome]:
        envs, mask_functions = self.envs, self._mask_functions
        for lane in lanes:
            outcome = envs[lane].step(actions[lane])
            if (masks := mask_functions[lane]) and not outcome[2]:
                # A truncated step bootstraps from its mask, though an environment need not have one by then.
                with contextlib.suppress(Exception) if outcome[3] else contextlib.nullcontext():
                    outcome = (*outcome[:4], {**outcome[4], "action_mask": masks()})
            yield outcome

    def footprint(self) -> Any:
        if self.owned:
            return None
        bits = getattr(vars(self.envs[0].unwrapped).get("_np_random"), "bit_generator", None)
        steps = [vars(limit)["_elapsed_steps"] for limit in self._time_limits]
        return steps, isinstance(bits, np.random.PCG64) and bits.state

    def call_first(self, method: str, *args: Any) -> Any:
        return self.envs[0].get_wrapper_attr(method)(*args)

    def call_each(self, lanes: Sequence[int], method: str) -> list[Any]:
        return [self.envs[lane].get_wrapper_attr(method)() for lane in lanes]

    def run_beside_first(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(functools.partial(find_attribute, self.envs[0]), *args)

    def get_images(self) -> list[Array | None]:
        return [_frame_of(env) for env in self.envs]

    def first_image(self) -> Array | None:
        return _frame_of(self.envs[0])

    def close_extras(self, **kwargs: Any) -> None:
        for env in self.owned:
            env.close()


def _frame_of(env: gym.Env[Any, Any]) -> Array | None:
    with quiet_display_probe():
        rendered: Any = env.render() if env.render_mode else None
    frame: Array | None = rendered[-1] if isinstance(rendered, list) and rendered else rendered
    return frame
