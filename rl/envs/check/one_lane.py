"""A vector environment or a simulator as its first lane sees it, so that `check_env` can play it."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from rl.common.spaces import flat_mask, has_mask_part
from rl.common.tree import Tree, leaves, take, to_numpy, to_tensors, tree_map
from rl.envs.check.setup import Level
from rl.envs.vector.base import Info, Outcome
from rl.envs.vector.batched import BatchedVecEnv, BatchInfos, on_host
from rl.envs.wrappers.actions import observed_mask, random_legal_action


class OneLane(gym.Env[Any, Any]):
    """The other lanes play at random. One of them is shown in the first one's place if it has a NaN or an infinity."""

    def __init__(self, lanes: BatchedVecEnv) -> None:
        self.lanes, self.metadata = lanes, lanes.metadata
        self.observation_space, self.action_space = lanes.single_observation_space, lanes.single_action_space
        self.left_out_parts, self.stack_size = lanes.properties.left_out, lanes.properties.stack_size
        self._max_episode_steps = lanes.time_limit or lanes.properties.has_time_limit
        self._loses_final_obs = False

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if seed is not None:
            self.lanes.action_space.seed(seed)
            self.action_space.seed(seed)
        self.lanes.claim(id(self))
        self._now = self.lanes.reset_all(seed)
        return _row(on_host(self._now.obs), 0), self._now.infos[0]

    def step(self, action: Any) -> Outcome:
        lanes, actions = self.lanes, self.lanes.action_space.sample()
        for lane, own in [*self._masked_actions(*self._now), (0, action)]:
            tree_map(lambda batch, part, lane=lane: batch.__setitem__(lane, part), actions, own)
        device = lanes.properties.device
        with torch.no_grad():
            outcome = lanes.step_all(actions if device is None else to_tensors(actions, device))
        self._now = self._now._replace(obs=outcome.obs, infos=outcome.infos_now)
        obs, reward, terminated, truncated = to_numpy(on_host(outcome[:4]))
        is_finite = [np.isfinite(leaf).reshape(len(leaf), -1).all(1) for leaf in (*leaves(obs), reward)]
        shown = int(np.argmin(np.all(is_finite, axis=0)))
        ended = np.logical_or(terminated, truncated)
        if lanes.resets is AutoresetMode.DISABLED and ended.any():
            lanes.reset_some(ended)
        elif lanes.resets is AutoresetMode.SAME_STEP:
            self._loses_final_obs |= outcome.final_obs is None and bool(np.any(truncated))
            if ended[shown] and outcome.final_obs is not None:
                obs = on_host(outcome.final_obs)
        info = outcome.infos[0] if ended[0] else outcome.infos[0] | outcome.infos_now[0]
        return _row(obs, shown), reward[shown], terminated[0], truncated[0], info

    def notes(self) -> Iterator[tuple[Level, str]]:
        """After playing."""
        lanes = self.lanes
        where = f" on {lanes.properties.device}" if lanes.properties.device else ""
        yield "note", f"it steps {lanes.num_envs:,} lanes together{where}, and the first was followed"
        if self._loses_final_obs:
            yield "note", "it gives no final observation, so a time-out is valued by the observation before it"

    def _masked_actions(self, obs: Tree, infos: BatchInfos) -> Iterator[tuple[int, Any]]:
        space, is_observed = self.action_space, "action_mask" not in infos
        if is_observed and not has_mask_part(self.observation_space, space):
            return
        masks = on_host(obs["action_mask"]) if is_observed else None
        for lane in range(self.lanes.num_envs):
            own = take(masks, lane) if is_observed else infos[lane].get("action_mask")
            mask = None if own is None else (observed_mask if is_observed else flat_mask)(space, own)
            yield lane, random_legal_action(space, mask if mask is None or mask.any() else None)


def _row(obs: Tree, lane: int) -> Tree:
    return to_numpy(take(obs, lane))
