"""Environments that only look like Gymnasium's, the old `gym` API among them."""

import inspect
from typing import Any

import gymnasium as gym

from rl.common.spaces import space_from_json, space_to_json
from rl.common.validation import accepts, require
from rl.envs.multi_agent.parallel_game import ParallelGame, is_multi_agent
from rl.envs.vector.adapters.table import is_vector
from rl.envs.vector.base import Info, Outcome, Ownership


def as_gymnasium(env: Any) -> gym.Env[Any, Any]:
    require(
        inspect.isclass(env) or not is_vector(env),
        f"{type(env).__name__} is a vector environment, but workers take single ones: use it as it is",
    )
    if is_multi_agent(env):
        return ParallelGame(env)
    if isinstance(env, gym.Env) and accepts(env.reset, "seed"):
        return env
    require(
        not inspect.isclass(env) and all(hasattr(env, name) for name in ("reset", "step")),
        f"{env!r} is not an environment: pass a Gymnasium id, an environment (with reset and step), a vector "
        "environment or a simulator (with num_envs too), or a function or list of functions that make environments",
    )
    require(
        hasattr(env, "observation_space") or not hasattr(env, "observation_size"),
        f"{type(env).__name__} seems to be a JAX task with no state of its own: pass it under Brax's VectorGymWrapper, "
        "or MuJoCo Playground's RSLRLBraxWrapper",
    )
    for name in "observation_space", "action_space":
        require(getattr(env, name, None) is not None, f"{env!r} has no {name}: set one in its __init__")
    return LegacyEnv(env)


class LegacyEnv(gym.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        self.env = env
        self._rl_ownership = Ownership.shared_with(env)
        self.observation_space = space_from_json(space_to_json(env.observation_space))
        self.action_space = space_from_json(space_to_json(env.action_space))
        self.metadata = dict(getattr(env, "metadata", None) or {})
        self._render_takes_mode = hasattr(env, "render") and accepts(env.render, "mode")
        self.render_mode = "rgb_array" if self._render_takes_mode else getattr(env, "render_mode", None)
        for name in "action_masks", "compute_reward", "compute_terminated", "compute_truncated":
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
            result = self.env.reset()
        elif seed is not None and accepts(self.env.reset, "seed"):
            result = self.env.reset(seed=seed)
        else:
            result = self.env.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if has_info and isinstance(self.observation_space, gym.spaces.Tuple):
            has_info = not self.observation_space.contains(result)
        return result if has_info else (result, {})

    def step(self, action: Any) -> Outcome:
        result = self.env.step(action)
        if len(result) != 4:
            return tuple(result)
        obs, reward, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return obs, reward, bool(done) and not truncated, truncated, info or {}

    def render(self) -> Any:
        return self.env.render(mode="rgb_array") if self._render_takes_mode else self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()
