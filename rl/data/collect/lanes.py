"""Plays lanes that step one by one. They can be live, and are replayed for an exact resume."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from rl.common.tree import CPU, Batch, Tree, leaves, put, take, to_numpy, tree_map
from rl.data.collect.acting import call_act_fn
from rl.data.collect.boundary import (
    LARGEST_REWARD,
    LATE_MASK,
    BadOutput,
    bad_step,
    is_finite,
    read_info_value,
    read_reward,
    require_rows,
)
from rl.data.collect.collector import Collector
from rl.data.collect.episodes import EpisodeRecord
from rl.data.step import Step
from rl.envs.multi_agent.lanes import MultiAgentVecEnv
from rl.envs.multi_agent.parallel_game import PAID_AFTER_LEAVING
from rl.envs.vector.base import Info, LaneVecEnv, Origin, Ownership
from rl.envs.wrappers.layers import layers
from rl.errors import EnvError


class LaneCollector(Collector):
    env: LaneVecEnv

    def _set_up(self) -> None:
        self._games = next((layer for layer in layers(self.env) if isinstance(layer, MultiAgentVecEnv)), None)
        self.records = [EpisodeRecord() for _ in self.running]
        # What is replayed. A game's has the actions of all its agents, in the order they were taken.
        self._trails = [EpisodeRecord() for _ in range(self.env.copies)] if self._games else self.records
        self._no_flags = np.zeros(self.env.num_envs, bool)
        self._no_flags.flags.writeable = False
        # Most observations are one array, which takes the short way at each step.
        is_array = type(self.obs) is np.ndarray
        self._shape: Any = self.obs.shape[1:] if is_array else None
        self._dtype: Any = self.obs.dtype if is_array else None
        self._has_floats = is_array and self.obs.dtype.kind == "f"
        self._is_torch_ready = self.device == CPU and is_array and self._dtype in (np.float32, np.float64, np.uint8)

    @property
    def lengths(self) -> list[int]:
        return [record.length for record in self.records]

    @property
    def starting(self) -> list[int]:
        goes_on = self.holds_env
        return [lane for lane, own in enumerate(self.records) if not (goes_on and own.length and self.running[lane])]

    def start(self, lanes: Sequence[int]) -> Sequence[int]:
        if not self.holds_env:
            self._take_over(record.reported or (record.reward, record.length) for record in self.records)
        copies = self.copies_of(lanes) if self._games else lanes
        if firsts := [
            index * self.width for index in copies if not self.running[index * self.width] and self.is_over(index)
        ]:
            if self.before_reset is not None and not any(self.running):
                self.before_reset()
            started = perf_counter()
            self._begin({lane: self._seeds[lane] for lane in firsts})
            self.stopwatch.seconds["environment"] += perf_counter() - started
            if self._lateness:
                self._lateness.restart()
        return self._running_lanes(copies) if self._games else lanes

    def step(self, lanes: Sequence[int] | None = None, *, times: int = 1) -> Step:
        lanes = self.all_lanes if lanes is None else lanes
        if self._held_at != Ownership.latest_claim or not all(self.running) or self._games:
            lanes = self.start(lanes)
        started = perf_counter()
        outputs = self.ask(self.obs, self.state, self.mask)
        actions = self.boundary.actions.lane_actions(outputs["action"])
        if "state" in outputs:
            if self.state is None:
                require_rows({"state": outputs["state"]}, self.env.num_envs)
                self.state = tree_map(np.zeros_like, outputs["state"])
            outputs["state"], self.state = self.state, outputs["state"]
        if self.mask is not None:
            outputs["action_mask"] = self.mask.copy()
        acted = perf_counter()
        try:
            step = self._advance(lanes, actions, outputs)
        except BaseException:
            self.release_env()  # some lanes have stepped and some have not, so these episodes can't go on
            raise
        self.steps += len(lanes)
        seconds = self.stopwatch.seconds
        seconds["acting"] += acted - started
        seconds["environment"] += perf_counter() - acted
        if self._lateness:
            self._lateness.after_step(max(float(step.infos[lane].get("late", 0)) for lane in lanes))
        return step

    def ask(self, obs: Tree, state: Tree, mask: Tree) -> Batch:
        inputs = torch.from_numpy(obs.copy()) if self._is_torch_ready else self.tensors_of(obs)
        state = None if state is None else self.tensors_of(state)
        masks = None if mask is None else self.tensors_of(mask)
        outputs = {}
        for key, value in call_act_fn(self.act_fn, inputs, state, masks, self.needs_state).items():
            if value is not None:
                outputs[key] = to_numpy(value)
        return outputs

    def state_dict(self) -> dict[str, Any]:
        own = {"obs": to_numpy(self.obs), "state": copy.deepcopy(self.state)}
        own["trails"] = [record.state_dict() for record in self.records]
        if self._games:
            own["games"] = [trail.state_dict() for trail in self._trails]
        return super().state_dict() | own

    def _restore(self, saved: dict[str, Any]) -> bool:
        records = [EpisodeRecord.from_state(record) for record in saved.get("trails", ())]
        if records and not saved["held"]:
            self.records[:], self.running = records, list(saved["running"])
            return False
        trails = [EpisodeRecord.from_state(game) for game in saved.get("games", ())] if self._games else records
        if not self._replay(trails, saved):
            self._start_afresh("is live" if self.is_live else "did not repeat its saved episode")
            return False
        self.records[:], self._seeds, self.obs = records, list(saved["seeds"]), to_numpy(saved["obs"])
        self.state = None if saved["state"] is None else to_numpy(saved["state"])
        return True

    def _replay(self, trails: list[EpisodeRecord], saved: dict[str, Any]) -> bool:
        """Play each copy's latest episode again, and compare where it ends."""
        self.env.claim(self._token)
        if self.is_live or not trails or any(trail.origin is None for trail in trails):
            return False
        self.running, counts = [False] * self.env.num_envs, self.action_counts.copy()
        self._begin({index * self.width: trail.origin for index, trail in enumerate(trails)})
        actions = [iter(trail.stored_actions(self.env.single_action_space)) for trail in trails]
        for age in range(max(trail.length for trail in trails)):
            lanes = self._running_lanes([index for index, trail in enumerate(trails) if age < trail.length])
            row = {lane: next(actions[lane // self.width], None) for lane in lanes}
            if not row or any(action is None for action in row.values()):
                break
            self._advance(lanes, row, {})
        self.episodes, self.action_counts = [], counts
        # An absent agent's row is left over from an earlier game.
        now, then = take((self.obs, saved["obs"]), np.array(self.running) | (not self._games))
        same_score = [(own.reward, own.length) for own in self._trails] == [(own.reward, own.length) for own in trails]
        return same_score and self.running == saved["running"] and all(leaves(tree_map(np.array_equal, now, then)))

    def _running_lanes(self, copies: Iterable[int]) -> list[int]:
        return [lane for index in copies for lane in self.lanes_of(index) if self.running[lane]]

    def _begin(self, origins: Mapping[int, Origin]) -> None:
        """Agents that have joined a game begin too."""
        self.obs, self.state = to_numpy(self.obs), copy.deepcopy(self.state)  # the last Step holds the old arrays
        for lane, (obs, info, origin) in self.env.begin(origins):
            origin, index = None if self.is_live else origin, lane // self.width
            self.records[lane] = self.records[lane].successor(None if self._games else origin)
            if self._games and index * self.width in origins:
                self._trails[index], self._seeds[index * self.width] = EpisodeRecord(origin), None
            try:
                self.boundary.write_obs(self.obs, lane, obs)
                self._read_mask(lane, info, self.obs)
            except BadOutput as problem:
                raise EnvError(f"environment {lane} returned, from its reset at step {self.steps}, {problem}") from None
            self.running[lane], self._seeds[lane] = True, None
            if self.state is not None:
                put(self.state, lane, tree_map(np.zeros_like, take(self.state, lane)))

    def _advance(self, lanes: Sequence[int], actions: Any, outputs: Batch) -> Step:
        """The hot loop. What is usual is handled in line, and the rest by the `Boundary`."""
        self._has_stepped = True
        records, shape, dtype, counts = self.records, self._shape, self._dtype, self.action_counts
        next_obs = to_numpy(self.obs) if dtype is None else self.obs.copy()
        rewards = np.zeros(len(records), np.float32)
        infos: dict[int, Info] = {}
        step = Step(lanes, self.obs, outputs, rewards, self._no_flags, self._no_flags, next_obs, infos)
        trails, width = self._trails, self.width
        for lane in lanes:  # first, because an environment may change its action in place
            if type(action := actions[lane]) is int:
                counts[action] += 1
            trails[lane // width].add_action(action)
        try:
            for lane, outcome in zip(lanes, self.env.advance(lanes, actions)):  # noqa: B905  (strict costs time)
                record = records[lane]
                if not record.length:
                    step.began = np.zeros(len(records), bool) if step.began is None else step.began
                    step.began[lane] = True
                record.length += 1
                if len(outcome) != 5:
                    raise BadOutput(f"{len(outcome)} values, not (obs, reward, terminated, truncated, info)")
                obs, reward, terminated, truncated, info = outcome
                if type(info) is not dict and not isinstance(info, Mapping):
                    raise BadOutput(f"the info {info!r:.60}: return a dict, even an empty one")
                if type(obs) is np.ndarray and obs.dtype is dtype and obs.shape == shape:
                    next_obs[lane] = obs
                else:
                    self.boundary.write_obs(next_obs, lane, obs)
                if type(reward) is not float or not -LARGEST_REWARD < reward < LARGEST_REWARD:
                    reward = read_reward(reward)
                rewards[lane] = reward
                record.reward += reward
                infos[lane] = info
                if terminated or truncated or info or self.mask is not None or self.info_keys:
                    self._read_info(step, lane, info, terminated, truncated)
            if self._has_floats and not is_finite(next_obs):
                for lane in lanes:
                    self.boundary.write_obs(next_obs, lane, next_obs[lane])
        except BadOutput as problem:
            raise bad_step(lane, records[lane].length, self.steps, problem) from None
        self.obs, step.next_state = next_obs, self.state
        if self.mask is not None:
            step.next_mask = self.mask.copy()
        if self._games:
            self._follow_games(self._games, step)
        return step

    def _follow_games(self, games: MultiAgentVecEnv, step: Step) -> None:
        for index in self.copies_of(step.lanes):
            self._trails[index].length += 1
        for lane in step.lanes:
            self._trails[lane // self.width].reward += float(step.reward[lane])
        if not all(self.running):
            self._begin({})
        self.idle_rewards = games.idle_rewards
        if self.is_learned_from:
            if games.paid_after_leaving:
                raise EnvError(PAID_AFTER_LEAVING.format(games.paid_after_leaving[0]))
            for lane, reward in self.idle_rewards.items():
                if self.running[lane]:  # paid on entering, before any action that could learn from it
                    self.records[lane].reward += reward

    def _read_info(self, step: Step, lane: int, info: Info, terminated: Any, truncated: Any) -> None:
        if ended := bool(terminated or truncated):
            if step.ended is None:
                step.ended, step.terminated, step.truncated = np.zeros((3, len(self.records)), bool)
            step.ended[lane], step.terminated[lane], step.truncated[lane] = True, bool(terminated), bool(truncated)
            self.running[lane] = False
        if self.mask is not None or (self._wants_masks and not ended):
            self._read_mask(lane, info, step.next_obs, is_last=ended)
        for key in self.info_keys:
            read_info_value(step.outputs.setdefault("info", {}), key, info, lane, len(self.records))
        known = len(self.episodes)
        if ended or "episode_info" in info:
            self.episodes += self.records[lane].finished_episodes(lane, info, ended)
        if self.sums.totals:
            self.sums.add(lane, info, self.episodes[known:])

    def _read_mask(self, lane: int, info: Info, obs: Tree, *, is_last: bool = False) -> None:
        """`obs` is the batch. After an episode's last step any mask will do, since no action follows."""
        is_observed = "action_mask" not in info
        if not self._wants_masks or (is_observed and not self.boundary.observes_masks):
            if self.mask is not None:
                self.mask[lane] = True
            return
        try:
            given = take(obs["action_mask"], lane) if is_observed else info["action_mask"]
            mask = self.boundary.read_mask(given, is_observed=is_observed)
        except BadOutput:
            if not is_last:
                raise
            mask = np.ones_like(self.mask[lane])
        if self.mask is None:
            if self._has_stepped:  # the steps stored so far have no place for one
                raise BadOutput(LATE_MASK)
            self.mask, self.mask_is_observed = np.ones((self.env.num_envs, len(mask)), bool), is_observed
        self.mask[lane] = mask
