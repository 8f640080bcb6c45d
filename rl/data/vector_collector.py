"""Plays a Gymnasium vector environment, with work for a single lane only where an episode ends or begins."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rl.common.tree import Array, Batch, Tree, take, to_numpy, tree_map
from rl.data.acting import ActFn
from rl.data.boundary import LARGEST_REWARD, BadOutput, is_finite, read_reward
from rl.data.collector import Collector, Step
from rl.data.multi_agent_collector import MultiAgentCollector
from rl.envs.native import GymnasiumVecEnv, LaneInfos
from rl.envs.vector import Origin, VecEnv


def make_collector(env: VecEnv, act_fn: ActFn, device: torch.device, seed: int | None, *, masks: bool) -> Collector:
    if env.traits.agents:
        return MultiAgentCollector(env, act_fn, device, seed, masks=masks)
    kind = VectorCollector if isinstance(env, GymnasiumVecEnv) else Collector
    return kind(env, act_fn, device, seed, masks=masks)


class VectorCollector(Collector):
    """Keeps the episodes' scores in arrays, and brings a lane's record up to date only when it is read."""

    env: GymnasiumVecEnv

    def __init__(
        self, env: VecEnv, act_fn: ActFn, device: torch.device, seed: int | None, *, masks: bool = True
    ) -> None:
        super().__init__(env, act_fn, device, seed, masks=masks)
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int64)

    @property
    def lengths(self) -> list[int]:
        lengths: list[int] = self._lengths.tolist()
        return lengths

    def state_dict(self) -> dict[str, Any]:
        self._update_records(self.all_lanes)
        return super().state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> bool:
        goes_on = super().load_state_dict(saved)
        self._returns[:] = [record.reward for record in self.records]
        self._lengths[:] = [record.length for record in self.records]
        return goes_on

    def _take_over(self) -> None:
        self._update_records(self.all_lanes)
        super()._take_over()

    def _update_records(self, lanes: Sequence[int]) -> None:
        for lane in lanes:
            self.records[lane].reward, self.records[lane].length = self._returns.item(lane), self._lengths.item(lane)

    def _begin(self, origins: Mapping[int, Origin]) -> None:
        super()._begin(origins)
        begun = [lane for lane in origins if self.running[lane]]
        self._returns[begun] = self._lengths[begun] = 0

    def _legal_actions(self, actions: Tree) -> Any:
        return self.boundary.actions.legal_actions(actions)

    def _advance(self, lanes: Sequence[int], actions: Any, outputs: Batch) -> Step:
        self._has_stepped = True
        is_real = np.zeros(len(self.running), bool)
        is_real[slice(None) if len(lanes) == len(is_real) else np.fromiter(lanes, np.intp, len(lanes))] = True
        obs, reward, terminated, truncated, infos = self.env.advance_together(lanes, actions)
        first = (is_real & (self._lengths == 0)).nonzero()[0].tolist()
        self._lengths += is_real
        next_obs, reward = self._checked(lanes, is_real, obs, reward)
        self._returns += reward
        step = Step(lanes, self.obs, outputs, reward.astype(np.float32), next_obs, infos, first, [], [])
        ended = (terminated | truncated) & is_real
        needs_each_info = infos.may_have("episode_info") or not self._read_masks(infos, is_real & ~ended)
        visited = lanes if needs_each_info else ended.nonzero()[0].tolist()
        self._update_records(visited)
        for lane in visited:
            try:
                self._read_info(step, lane, infos[lane], terminated[lane], truncated[lane])
            except BadOutput as problem:
                raise self._bad_step(lane, self._lengths[lane], problem) from None
        if self.boundary.is_discrete:
            taken = actions[is_real].astype(np.int64)
            lowest = int(taken.min())
            counts = np.bincount(taken - lowest)
            for offset in counts.nonzero()[0].tolist():
                self.action_counts[lowest + offset] += counts.item(offset)
        self.obs = next_obs
        return step

    def _checked(self, lanes: Sequence[int], is_real: Array, obs: Tree, reward: Any) -> tuple[Tree, Array]:
        """Copies of the observations and the rewards. Anything unusual is looked at lane by lane."""
        next_obs = to_numpy(self.obs)
        where = True if len(lanes) == len(is_real) else is_real
        try:
            tree_map(lambda rows, new: _copy_rows(rows, new, where), next_obs, obs)
            rewards = np.where(where, np.asarray(reward, np.float64).reshape(len(is_real)), 0.0)
            if np.abs(rewards).max() < LARGEST_REWARD:
                return next_obs, rewards
        except (IndexError, KeyError, TypeError, ValueError):
            pass
        rewards = np.zeros(len(is_real))
        for lane in lanes:
            try:
                self.boundary.write_obs(next_obs, lane, take(obs, lane))
                rewards[lane] = read_reward(reward[lane])
            except BadOutput as problem:
                raise self._bad_step(lane, self._lengths[lane], problem) from None
        return next_obs, rewards

    def _read_masks(self, infos: LaneInfos, going_on: Array) -> bool:
        """Take in all the action masks at once. Returns False if that can't be done."""
        if self.mask is None:
            return not (self._wants_masks and infos.may_have("action_mask"))
        masks = infos.batched_masks()
        if masks is None or masks.shape != self.mask.shape:
            return False
        self.mask[going_on] = masks[going_on]
        return self.boundary.allows_an_action(self.mask)


def _copy_rows(rows: Array, new: Any, where: Any) -> None:
    if type(new) is not np.ndarray or new.shape != rows.shape:
        raise ValueError
    with np.errstate(over="ignore"):  # a float that is too large becomes an infinity, which is found below
        mask = where if where is True else where.reshape(-1, *[1] * (rows.ndim - 1))
        np.copyto(rows, new, "same_kind" if rows.dtype.kind == "f" else "safe", mask)
    if rows.dtype.kind == "f" and not is_finite(rows):
        raise ValueError
