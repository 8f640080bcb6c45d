"""Plays environments with an `act_fn`. The data managers and evaluation are all built on it."""

import copy
import dataclasses
import inspect
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from rl.common.spaces import zeros
from rl.common.tree import Array, Batch, Tree, leaves, put, take, to_numpy, to_tensors, tree_map
from rl.data.boundary import BadOutput, Boundary, read_reward, require_rows
from rl.data.episodes import Episode, EpisodeRecord
from rl.data.timing import LatenessWatch, Stopwatch
from rl.envs.vector import Info, Origin, Ownership, VecEnv
from rl.errors import EnvError, UsageError

ActFn: TypeAlias = Callable[..., Mapping[str, Tree]]


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters
    except ValueError:  # built-in and compiled functions
        return {}


def needs_state(function: Callable[..., Any]) -> bool:
    """Whether `function` can't be called without a recurrent state after its observations."""
    positional = [item for item in parameters_of(function).values() if item.kind <= item.POSITIONAL_OR_KEYWORD]
    by_name = "action_mask", "deterministic", "generator"
    return sum(item.default is item.empty and item.name not in by_name for item in positional) > 1


@dataclass(slots=True)
class Step:
    """One step of the vector environment. Arrays have a row for every lane; only `lanes` are real."""

    lanes: list[int]
    obs: Tree
    outputs: Batch  # the act_fn's, with the state and the action mask that it was given
    reward: Array
    next_obs: Tree
    terminated: list[bool]
    truncated: list[bool]
    first: list[bool]
    infos: list[Info]


class Collector:
    """Resets an environment only when its next step is asked for, so that an update can come in between."""

    def __init__(
        self, env: VecEnv, act_fn: ActFn, device: torch.device, seed: int | None, *, masks: bool = True
    ) -> None:
        self.env, self.act_fn, self.device = env, act_fn, device
        self.boundary = Boundary(env.single_observation_space, env.single_action_space, env.num_envs)
        self.is_live = bool(env.metadata.get("live"))
        self.stopwatch = Stopwatch()
        self.episodes: list[Episode] = []
        self.steps = 0
        self.action_counts: defaultdict[int, int] = defaultdict(int)  # for Discrete actions
        self.obs: Tree = zeros(env.single_observation_space, env.num_envs)
        self.state: Tree = None
        self.mask: Array | None = None
        self.running = [False] * env.num_envs
        self.records = [EpisodeRecord() for _ in self.running]
        self._token = Ownership.new_token()
        self._rng = np.random.default_rng(seed)
        self._seeds: list[int | None] = [None if seed is None else seed + lane for lane in range(env.num_envs)]
        self._lateness = LatenessWatch(self.stopwatch) if self.is_live else None
        self._wants_masks = masks and "action_mask" in parameters_of(act_fn) and self.boundary.choices is not None
        self._needs_state = needs_state(act_fn)
        self._has_stepped = False
        self.before_reset: Callable[[], None] | None = None  # slow work for when no episode is under way

    @property
    def holds_env(self) -> bool:
        """False once something else, such as an evaluation, has reset the environments."""
        return self.env.is_held_by(self._token)

    def start(self, lanes: Sequence[int]) -> list[int]:
        """Begin an episode in those of `lanes` that are between episodes. Returns the lanes that can step."""
        if not self.env.is_held_by(self._token):
            self._take_over()
        waiting = [lane for lane in lanes if not self.running[lane]]
        if not waiting:
            return list(lanes)
        if self.before_reset is not None and not any(self.running):
            self.before_reset()
        with self.stopwatch.measure("environment"):
            self._begin({lane: self._seeds[lane] for lane in waiting})
            while not (ready := [lane for lane in lanes if self.running[lane]]):
                self.env.advance([], ())  # these lanes reset only as part of a step
                self._begin(dict.fromkeys(waiting))
        if self._lateness:
            self._lateness.restart()
        return ready

    def step(self, lanes: Sequence[int]) -> Step:
        active = self.start(lanes)
        started = time.perf_counter()
        outputs = self.ask(self.obs, self.state, self.mask)
        next_state = outputs.pop("state", None)
        if next_state is not None:
            if self.state is None:
                require_rows({"state": next_state}, self.env.num_envs)
                self.state = tree_map(np.zeros_like, next_state)
            outputs["state"], self.state = self.state, next_state
        if self.mask is not None:
            outputs["action_mask"] = self.mask.copy()
        actions = self.boundary.legal_actions(outputs["action"])
        acted = time.perf_counter()
        step = self._advance(active, actions, outputs)
        self.steps += len(active)
        if type(actions[0]) is int:
            for lane in active:
                self.action_counts[actions[lane]] += 1
        seconds = self.stopwatch.seconds
        seconds["acting"] += acted - started
        seconds["environment"] += time.perf_counter() - acted
        if self._lateness:
            self._lateness.after_step(max(float(info.get("late", 0)) for info in step.infos))
        return step

    def whole_episodes(self, count: int) -> Iterator[Step]:
        """The steps of `count` episodes in each environment, leaving all of them between episodes."""
        remaining = dict.fromkeys(range(self.env.num_envs), count)
        while lanes := [lane for lane, left in remaining.items() if left]:
            step = self.step(lanes)
            for lane in step.lanes:
                remaining[lane] -= not self.running[lane]
            yield step

    def ask(self, obs: Tree, state: Tree, mask: Array | None, function: Callable[..., Any] | None = None) -> Batch:
        """Call the act_fn, or another `function` like it, on copies of its inputs."""
        arguments = [to_tensors(tree_map(np.ndarray.copy, obs), self.device)]
        if state is not None or self._needs_state:
            arguments.append(None if state is None else to_tensors(to_numpy(state), self.device))
        keywords = {} if mask is None else {"action_mask": to_tensors(mask.copy(), self.device)}
        with torch.no_grad():
            outputs = (function or self.act_fn)(*arguments, **keywords)
        if function is None and not (isinstance(outputs, Mapping) and "action" in outputs):
            raise UsageError(f'act_fn must return a dict with "action", not {type(outputs).__name__} {outputs!r:.80}')
        return {key: to_numpy(value) for key, value in outputs.items() if value is not None}

    def state_dict(self) -> dict[str, Any]:
        records = [
            {**dataclasses.asdict(record), "actions": np.array(record.actions, np.uint8)} for record in self.records
        ]
        return {
            **{name: copy.deepcopy(getattr(self, name)) for name in ("steps", "obs", "state", "running")},
            "trails": records,
            "seeds": list(self._seeds),
            "rng": self._rng.bit_generator.state,
            "held": self.holds_env,
            "seconds": dict(self.stopwatch.seconds),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take the environments to where they were, by replaying each one's latest episode."""
        self.steps = saved["steps"]
        self.stopwatch.seconds.update(saved["seconds"])
        self._rng.bit_generator.state = saved["rng"]
        records = [
            EpisodeRecord(**{**record, "actions": bytearray(record["actions"].tobytes())}) for record in saved["trails"]
        ]
        if not saved["held"]:
            self.records, self.running = records, list(saved["running"])
        elif self._replay(records, saved):
            self.records, self.state = records, to_numpy(saved["state"]) if saved["state"] is not None else None
        else:
            self.running = [False] * self.env.num_envs
            self._draw_seeds()
            reason = "is live" if self.is_live else "did not repeat its saved episode"
            warnings.warn(f"the environment {reason}, so the resume is not exact: a new episode starts", stacklevel=2)
            return
        self._seeds = list(saved["seeds"])

    def _replay(self, records: list[EpisodeRecord], saved: dict[str, Any]) -> bool:
        self.env.claim(self._token)
        if self.is_live or any(record.origin is None for record in records):
            return False
        self._begin({lane: record.origin for lane, record in enumerate(records)})
        actions = [record.stored_actions(self.env.single_action_space) for record in records]
        for age in range(max(map(len, actions))):
            row = {lane: own[age] for lane, own in enumerate(actions) if age < len(own)}
            if not all(self.running[lane] for lane in row):
                break
            self._advance(list(row), row, {})
        self.episodes = []
        same_obs = all(leaves(tree_map(np.array_equal, self.obs, saved["obs"])))
        same_score = [(t.reward, t.length) for t in self.records] == [(t.reward, t.length) for t in records]
        return same_obs and same_score and self.running == saved["running"]

    def _take_over(self) -> None:
        """Another user has reset these environments, so the episodes under way ended there, as truncated."""
        self.env.claim(self._token)
        for lane, record in enumerate(self.records):
            if self.running[lane] and record.length:
                reward, length = record.reported or (record.reward, record.length)
                self.episodes.append(Episode(reward, length, {}, lane))
        self.running = [False] * self.env.num_envs
        if self.steps:
            self._draw_seeds()  # or every evaluation's seed would lead to the same training episodes

    def _draw_seeds(self) -> None:
        first = int(self._rng.integers(2**31))
        self._seeds = [first + lane for lane in range(self.env.num_envs)]

    def _begin(self, origins: Mapping[int, Origin]) -> None:
        self.obs = to_numpy(self.obs)  # the last Step still holds the old arrays
        for lane, (obs, info, origin) in self.env.begin(origins):
            self.records[lane] = EpisodeRecord(None if self.is_live else origin)
            try:
                self.boundary.write_obs(self.obs, lane, obs)
                self._read_mask(lane, info)
            except BadOutput as problem:
                raise EnvError(f"environment {lane} returned, from its reset at step {self.steps}, {problem}") from None
            self.running[lane], self._seeds[lane] = True, None
            if self.state is not None:
                put(self.state, lane, tree_map(np.zeros_like, take(self.state, lane)))

    def _advance(self, lanes: list[int], actions: Any, outputs: Batch) -> Step:
        count, self._has_stepped = self.env.num_envs, True
        next_obs = tree_map(np.ndarray.copy, self.obs)
        flags = [False] * count, [False] * count, [False] * count
        step = Step(lanes, self.obs, outputs, np.zeros(count, np.float32), next_obs, *flags, [])
        for lane in lanes:
            self.records[lane].add_action(actions[lane])
        for lane, outcome in zip(lanes, self.env.advance(lanes, actions), strict=True):
            record = self.records[lane]
            step.first[lane] = record.length == 0
            record.length += 1
            try:
                if len(outcome) != 5:
                    raise BadOutput(f"{len(outcome)} values, not (obs, reward, terminated, truncated, info)")
                obs, reward, terminated, truncated, info = outcome
                if type(info) is not dict and not isinstance(info, Mapping):
                    raise BadOutput(f"the info {info!r:.60}: return a dict, even an empty one")
                self.boundary.write_obs(next_obs, lane, obs)
                step.reward[lane] = reward = read_reward(reward)
                if ended := bool(terminated or truncated):
                    step.terminated[lane], step.truncated[lane] = bool(terminated), bool(truncated)
                    self.running[lane] = False
                elif info or self.mask is not None:
                    self._read_mask(lane, info)
            except BadOutput as problem:
                when = f"at step {record.length} of its episode ({self.steps} steps in all)"
                raise EnvError(f"environment {lane} returned, {when}, {problem}") from None
            record.reward += reward
            step.infos.append(info)
            if (ended or "episode_info" in info) and (episode := record.finished_episode(lane, info, ended)):
                self.episodes.append(episode)
        self.obs = next_obs
        return step

    def _read_mask(self, lane: int, info: Info) -> None:
        if self._wants_masks and "action_mask" in info:
            mask = self.boundary.read_mask(info["action_mask"])
            if self.mask is None:
                if self._has_stepped:  # the steps stored so far have no place for one
                    raise BadOutput("its first action mask: give one from the first reset() on")
                self.mask = np.ones((self.env.num_envs, len(mask)), bool)
            self.mask[lane] = mask
        elif self.mask is not None:
            self.mask[lane] = True
