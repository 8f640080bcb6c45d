"""Any vector environment that is written for rsl_rl, such as Genesis's examples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl.common.tree import Tree
from rl.envs.vector.adapters.simulator import SimulatorVecEnv, device_of, plain_tree, space_of, stagger_counters
from rl.envs.vector.base import EnvProperties, Info, Ownership
from rl.envs.vector.batched import Outcomes
from rl.errors import EnvError


class RslRlVecEnv(SimulatorVecEnv):
    action_limit = np.inf

    def __init__(self, env: Any, *, owned: bool) -> None:
        self.env = env
        Ownership.of(env).pass_to(None)
        obs = _observations(env.get_observations())
        actions = spaces.Box(-self.action_limit, self.action_limit, (env.num_actions,), np.float32)
        properties = EnvProperties(space_of(obs), actions, *self._rendering(), device=device_of(obs))
        super().__init__(env, env.num_envs, properties, getattr(env, "max_episode_length", None), owned=owned)

    def stagger(self, shares: Tensor) -> bool:
        return stagger_counters(self.env, shares)

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        outcome = self.env.step(actions)
        if len(outcome) != 4:
            raise EnvError(f"{self.env} returned {len(outcome)} values: return (obs, rewards, dones, extras)")
        obs, reward, done, extras = outcome
        ended = done != 0
        truncated = ended & (extras["time_outs"] != 0) if "time_outs" in extras else ended & False
        info = {key: value for key, value in extras.items() if key != "observations"}
        if "log" not in info and isinstance(info.get("episode"), Mapping):  # its older name
            info["log"] = info.pop("episode")
        outcome = _observations((obs, extras)), reward, ended & ~truncated, truncated, info
        return self._outcomes(outcome, plain_tree(extras.get("final_obs")), info_keys)

    def _reset(self, seed: int | None) -> tuple[Tree, Info]:
        env = self.env
        if seed is not None and callable(getattr(env, "seed", None)):
            env.seed(seed)
        if hasattr(env, "reset"):
            env.reset()
        else:  # rsl_rl asks for no reset(), so the time limit has to bring one about
            env.episode_length_buf[:] = env.max_episode_length
            env.step(torch.zeros(self.num_envs, env.num_actions, device=self.properties.device))
        return _observations(env.get_observations()), {}

    def _rendering(self) -> tuple[dict[str, Any], str | None]:
        """The metadata and the render mode."""
        return {}, getattr(self.env, "render_mode", None)


def _observations(given: Any) -> Tree:
    """Before rsl_rl 3, the actor's observations were one tensor, and the extras had the other groups."""
    obs, extras = given if isinstance(given, tuple) else (given, {})
    if not isinstance(obs, Tensor):
        return plain_tree(obs)
    groups = {name: group for name, group in extras.get("observations", {}).items() if group is not None}
    return {**groups, "policy": obs} if groups else obs


def without_wrapper(env: Any) -> Any:
    """What is under Isaac Lab's or mjlab's `RslRlVecEnvWrapper`, which hides the final observations.

    The wrapper has put its `clip_actions` into the action space. A subclass with a step of its own is kept.
    """
    own_steps = [vars(kind)["step"] for kind in type(env).__mro__ if "step" in vars(kind)]
    is_plain = sum(not getattr(step, "__isabstractmethod__", False) for step in own_steps) == 1
    inner = getattr(env, "env", None)
    has_simulator = hasattr(getattr(inner, "unwrapped", None), "single_observation_space")
    return inner if is_plain and has_simulator and hasattr(env, "clip_actions") else env
