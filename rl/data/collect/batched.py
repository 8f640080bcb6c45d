"""Plays lanes that step together: other libraries' vector environments, and simulators on any device."""

import copy
import warnings
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.common.tree import Array, Batch, Tree, to_numpy, to_tensors, tree_map
from rl.common.validation import require
from rl.data.collect.batch_boundary import Unchecked, joined
from rl.data.collect.batch_step import BatchStepper, Played
from rl.data.collect.boundary import LATE_MASK, BadOutput
from rl.data.collect.collector import CANT_STAGGER, Collector
from rl.data.collect.episodes import Episode, EpisodeRecord
from rl.data.step import Step
from rl.data.table import where_rows
from rl.envs.vector.batched import BatchedVecEnv, BatchInfos, Starts
from rl.errors import EnvError

MOST_UNCHECKED = 256  # steps, which are kept in memory meanwhile
LOST_OBSERVATIONS = (
    "this simulator doesn't give an episode's last observation. So at a time-out, PPO and A2C bootstrap from the value "
    "of the observation before it, and the replay algorithms don't learn from that one step"
)


class BatchCollector(Collector):
    """Works on tensors where the environment is. A lane that sits out is stepped too, and its outcome is dropped.

    While all lanes play a simulator that resets in the same step, only `settle` reads values from its device.
    """

    env: BatchedVecEnv

    def _set_up(self) -> None:
        env, count = self.env, self.env.num_envs
        self._stepper = BatchStepper(env, self.act_fn, self.device, self.boundary, self._wants_masks, self.info_keys)
        self._home, self._resets_at_once = self._stepper.home, self._stepper.resets_at_once
        self.can_defer = self._resets_at_once and env.properties.device is not None and not self.is_live
        self.traceable_step = self._stepper.steps if self.can_defer and env.may_be_plain_torch else None
        self.obs, self.running = to_tensors(self.obs, self._home), np.zeros(count, bool)
        self._fresh = np.zeros(count, bool)  # the lanes that are at an episode's first observation
        self._finished = np.zeros(count, bool)  # and those that are at its last
        self._began = torch.ones(count, dtype=torch.bool, device=self._home)  # as `_fresh`, and known without a wait
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._records: dict[int, EpisodeRecord] = {}  # for what wrappers report
        self._unchecked: list[Unchecked] = []
        self._all_run = self._staggers = self._has_said_no_final_obs = False

    @property
    def lengths(self) -> list[int]:
        self.settle()
        lengths: list[int] = self._lengths.tolist()
        return lengths

    @property
    def starting(self) -> Tensor:
        return self._began.to(self.device)

    def stagger_episodes(self) -> None:
        require(self.env.stagger(torch.zeros(self.env.num_envs, device=self._home)), CANT_STAGGER)
        self._staggers = True

    def tensors_of(self, tree: Tree) -> Tree:
        return self._stepper.copies_of(tree)

    def ask(self, obs: Tree, state: Tree, mask: Tree) -> Batch:
        return self._stepper.ask(obs, state, mask)

    def start(self, lanes: Sequence[int]) -> Sequence[int]:
        if not self.holds_env:
            self.settle()
            self._take_over(zip(self._returns.tolist(), self.lengths, strict=True) if self.running.any() else ())
        if len(lanes) == len(self.running) and self.running.all():
            return lanes
        self._all_run = False
        started, wanted = perf_counter(), np.zeros(self.env.copies, bool)
        wanted[slice(None) if len(lanes) == len(self.running) else self.copies_of(lanes)] = True
        wanted = wanted.repeat(self.width)
        self.settle()
        self.running &= wanted
        if self._seeds[0] is not None or (not self.running.any() and (wanted & ~self._fresh).any()):
            self._reset_all()
        elif (missing := self._finished | (wanted & ~self.running & ~self._fresh)).any():
            self._take_starts(self.env.reset_some(missing), missing)
        self.running |= wanted & self._fresh
        self.stopwatch.seconds["environment"] += perf_counter() - started
        return self.all_lanes if self.running.all() else self.running.nonzero()[0].tolist()

    def step(self, lanes: Sequence[int] | None = None, *, times: int = 1) -> Step:
        defers = lanes is None and self.can_defer
        try:
            if defers and self._all_run and self.holds_env:
                acting: Sequence[int] = self.all_lanes
            else:
                acting = self.start(self.all_lanes if lanes is None else lanes)
            self._all_run = defers = defers and len(acting) == len(self.running)
            started = acted = perf_counter()
            if defers and self.step_in_one_graph and (result := self.step_in_one_graph(times, *self._position())):
                played, last_ended = result
            else:
                outputs = self._stepper.ask(*self._position())
                acted = perf_counter()
                played = self._stepper.advance(*self._position(), outputs, acting)
                last_ended, times = played.ended, 1
            step = self._take(acting, played, last_ended, times)
            if not defers:
                self._follow(step, played)
            elif len(self._unchecked) >= MOST_UNCHECKED:
                self.settle()
        except BaseException as error:
            self.release_env()
            if isinstance(error, Exception):
                self.settle()  # a NaN that has not been found yet may be the cause
            if isinstance(error, BadOutput):
                raise EnvError(f"the environments returned, after {self.steps} steps in all, {error}") from None
            raise
        seconds = self.stopwatch.seconds
        seconds["acting"] += acted - started
        seconds["environment"] += perf_counter() - acted
        if self._lateness:
            self._lateness.after_step(max(float(step.infos[lane].get("late", 0)) for lane in acting))
        return step

    def settle(self) -> None:
        if not self._unchecked:
            return
        unchecked, self._unchecked, boundary = self._unchecked, [], self._stepper.boundary
        try:
            boundary.check(unchecked, self.steps, self._lengths)
        except BaseException:
            self.has_failed_a_check = True
            self.release_env()
            raise
        if self.boundary.is_discrete:
            for action, count in boundary.count_choices(unchecked).items():
                self.action_counts[action] += count
        columns = joined([each.reward for each in unchecked]), joined([each.ended for each in unchecked])
        rewards, endings = (to_numpy(column).reshape(-1, len(self.running)) for column in columns)
        times = [(each, time) for each in unchecked for time in range(each.step.times)]
        for (each, time), reward, ended, has_ends in zip(times, rewards, endings, endings.any(1).tolist(), strict=True):
            self._returns += reward
            self._lengths += 1
            known = len(self.episodes)
            if self.sums.totals and "episode_info" not in each.step.infos:
                self.sums.clear(self._lengths == 1)  # the lane may have left an episode unfinished
            if has_ends or each.took_part is not None or "episode_info" in each.step.infos:
                self._list_episodes(each, time * len(ended), ended)
            if self.sums.totals:
                self.sums.add_batch(each.step.infos, time * len(ended), each.step.lanes, self.episodes[known:])

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        state = super().state_dict() | {"returns": self._returns.copy(), "lengths": self._lengths.copy()}
        if self.holds_env and self.can_defer and (simulator := self.env.save_state()) is not None:
            state |= {"obs": self.obs, "state": self.state, "mask": self.mask, "simulator": simulator}
            state["fresh"] = self._fresh.copy()
        return state

    def _restore(self, saved: dict[str, Any]) -> bool:
        self.running[:], self._unchecked, self._all_run = False, [], False
        if "lengths" in saved:
            self._returns, self._lengths = to_numpy(saved["returns"]).astype(float), to_numpy(saved["lengths"])
            self.running[:], self._began = saved["running"], self._at_home(self._lengths == 0)
        if "simulator" not in saved or not self.env.restore_state(copy.deepcopy(saved["simulator"])):
            # A run's last evaluation takes a simulator over, and one that can't be saved is not handed back.
            if saved["steps"] and (saved["held"] or (self.env.is_simulator and self.env.save_state() is None)):
                self._start_afresh("has no state_dict() and load_state_dict()")
            return False
        self.env.claim(self._token)
        self.obs, self._fresh[:], self._seeds[0] = self._at_home(saved["obs"]), saved.get("fresh", False), None
        self.state, self.mask = (
            None if saved[name] is None else self._at_home(saved[name]) for name in ("state", "mask")
        )
        self.mask_is_observed, self._has_stepped = self.mask is not None and self.boundary.observes_masks, True
        self._stepper.mask_is_observed = self.mask_is_observed
        return True

    def _take_over(self, scores: Any) -> None:
        reported = {lane: own.reported for lane, own in self._records.items() if own.reported}
        super()._take_over(reported.get(lane, score) if score[1] else score for lane, score in enumerate(scores))
        self._fresh[:], self._all_run = False, False

    def _position(self) -> tuple[Tree, Tree, Tree]:
        return self.obs, self.state, self.mask

    def _at_home(self, tree: Tree) -> Tree:
        return tree_map(Tensor.clone, to_tensors(tree, self._home))

    def _reset_all(self) -> None:
        if self.before_reset is not None:
            self.before_reset()
        seed, self._seeds[0], self.running[:] = self._seeds[0], None, False
        self._take_starts(self.env.reset_all(seed), np.ones(len(self.running), bool))
        if self._staggers:  # the agents of one game share its clock
            self.env.stagger(self._at_home(self._rng.random(self.env.copies, np.float32).repeat(self.width)))
        if self._lateness:
            self._lateness.restart()

    def _take_starts(self, starts: Starts | None, lanes: Array) -> None:
        if starts is None:
            return
        flags, obs = self._at_home(lanes), self._stepper.boundary.read_obs(starts.obs)
        self.obs, self._began = where_rows(flags, obs, self.obs), self._began | flags
        if self.state is not None:
            self.state = where_rows(flags, tree_map(torch.zeros_like, self.state), self.state)
        if (mask := self._stepper.read_mask(starts.infos, obs, self.mask)) is not None:
            if self.mask is None and self._has_stepped:
                raise BadOutput(LATE_MASK)
            self.mask = mask if self.mask is None else where_rows(flags, mask, self.mask)
        self.mask_is_observed = self._stepper.mask_is_observed
        self._returns[lanes] = self._lengths[lanes] = 0
        self._fresh |= lanes
        self._finished &= ~lanes

    def _take(self, lanes: Sequence[int], played: Played, last_ended: Tensor, times: int) -> Step:
        obs, outputs, reward, terminated, truncated, ended, next_obs, next_state, next_mask, mask_now, infos = played[
            :11
        ]
        began, self._began, took_part, (self.obs, state, self.mask) = self._began, last_ended, None, played.following
        if len(lanes) < len(self.running):
            took_part = self._at_home(self.running)
            terminated, truncated, ended = terminated & took_part, truncated & took_part, ended & took_part
            self._began = ended | ~took_part
            state = None if state is None else where_rows(took_part, state, tree_map(torch.zeros_like, state))
        infos = infos if type(infos) is BatchInfos else BatchInfos(infos)
        rounded = reward if reward.dtype is torch.float32 else reward.float()
        flags = began if times == 1 else None, ended
        step = Step(lanes, obs, outputs, rounded, terminated, truncated, next_obs, infos, *flags, next_state, next_mask)
        step.is_checked, step.has_final_obs, step.times = False, played.has_final_obs, times
        self._unchecked.append(Unchecked(step, reward, played.ended, took_part, mask_now))
        self.state, self._has_stepped, self.steps = state, True, self.steps + times * len(lanes)
        return step

    def _list_episodes(self, each: Unchecked, first_row: int, ended: Array) -> None:
        step, returns, lengths = each.step, self._returns, self._lengths
        starts_anew, is_reported = ended, "episode_info" in step.infos
        if each.took_part is not None:
            starts_anew, ended = ended | ~self.running, ended & self.running
        lanes = list(step.lanes) if is_reported else ended.nonzero()[0].tolist()
        scores = zip(lanes, returns[lanes].tolist(), lengths[lanes].tolist(), strict=True)
        if not step.infos:
            self.episodes += [Episode(reward, length, {}, lane) for lane, reward, length in scores]
        for lane, reward, length in scores:
            record = self._records.setdefault(lane, EpisodeRecord())
            record.reward, record.length = reward, length
            self.episodes += record.finished_episodes(lane, step.infos[first_row + lane], ended[lane])
        returns[starts_anew] = lengths[starts_anew] = 0
        if not step.has_final_obs and ended.any():
            self._note_lost_observations(step)

    def _note_lost_observations(self, step: Step) -> None:
        if not self.env.is_known_to_reset_at_once:
            self.release_env()
            raise EnvError(
                'an episode ended with no info["final_obs"], and the environment doesn\'t say when it resets: set '
                'metadata["autoreset_mode"] to what it really does, "SameStep" or "NextStep"'
            )
        if self.is_learned_from and not self._has_said_no_final_obs and (step.truncated & ~step.terminated).any():
            self._has_said_no_final_obs = True
            warnings.warn(LOST_OBSERVATIONS, stacklevel=1)

    def _follow(self, step: Step, played: Played) -> None:
        """Check the step now, and note which lanes have come to an end or a start."""
        self.settle()
        ended, step.is_checked = to_numpy(played.ended), True
        if not (ended & self.running).any():
            step.ended = None
        self.running &= ~ended
        self._fresh = ended if self._resets_at_once else self._finished & ~ended
        self._finished = np.zeros_like(ended) if self._resets_at_once else ended
