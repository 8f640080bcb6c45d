"""ManiSkill, from `gym.make` or under `ManiSkillVectorEnv`. Only the second resets by itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl.common.tree import Tree
from rl.envs.vector.adapters.simulator import SimulatorVecEnv, cloned
from rl.envs.vector.base import EnvProperties, Info
from rl.envs.vector.batched import Outcomes
from rl.envs.wrappers.layers import layers


class ManiSkillVecEnv(SimulatorVecEnv):
    def __init__(self, env: Any, *, owned: bool) -> None:
        self.base = base = env.unwrapped
        properties = EnvProperties(
            base.single_observation_space,
            _outermost(env, "single_action_space"),
            {"render_fps": getattr(base, "control_freq", None)},
            getattr(base, "render_mode", None),
            device=torch.device(base.device),
        )
        super().__init__(env, base.num_envs, properties, _outermost(env, "_max_episode_steps"), owned=owned)

    def stagger(self, shares: Tensor) -> bool:
        resets_all_together = getattr(self.base, "reconfiguration_freq", 0)  # it rebuilds its scene then
        if self.time_limit is None or resets_all_together or not hasattr(self.base, "elapsed_steps"):
            return False
        self.base.elapsed_steps.copy_((shares * self.time_limit).long())
        return True

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        # Gymnasium's own TimeLimit gives one flag for all lanes.
        truncated = torch.as_tensor(truncated, device=terminated.device).expand(self.num_envs)
        final_obs, ended = info.get("final_observation", info.get("final_obs")), terminated | truncated
        if final_obs is None and not getattr(self.env, "auto_reset", False) and ended.any():
            final_obs, reward, terminated, truncated, last = cloned((obs, reward, terminated, truncated, info))
            obs, info = self.env.reset(options={"env_idx": ended.nonzero()[:, 0]})
            info = {**info, "final_info": last}
        self.metrics.add(info.get("final_info", {}).get("episode", {}), ended)
        return self._outcomes((obs, reward, terminated, truncated, info), final_obs, info_keys)

    def _reset(self, seed: int | None) -> tuple[Tree, Info]:
        obs, info = self.env.reset(seed=seed)
        return obs, info


def _outermost(env: Any, name: str) -> Any:
    """`ManiSkillVectorEnv` keeps the wrappers below it under another name than Gymnasium does."""
    chain = [below for layer in layers(env) for below in (layer, *layers(vars(layer).get("_env")))]
    return next((vars(layer)[name] for layer in chain if name in vars(layer)), getattr(env.unwrapped, name, None))
