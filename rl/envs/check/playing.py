"""Plays an environment at random for a moment, and reports what would ruin or slow its training."""

import contextlib
import copy
import hashlib
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from gymnasium import spaces

from rl.common.grids import find_code_grids
from rl.common.settings import Count, Natural, checked
from rl.common.spaces import has_mask_part
from rl.common.validation import require
from rl.envs.check.one_lane import OneLane
from rl.envs.check.setup import Level, check_setup
from rl.envs.check.values import (
    Broken,
    as_numbers,
    call_safely,
    checked_random_action,
    is_picture,
    is_scalar,
    leaf_values,
)
from rl.envs.ensure import EnvLike, ensure_vec_env, is_source
from rl.envs.goals.check import GoalStep, goal_findings, goals_in
from rl.envs.multi_agent.one_agent import OneAgent
from rl.envs.multi_agent.parallel_game import ParallelGame
from rl.envs.recipe import EnvRecipe
from rl.envs.vector.adapters.table import is_vector
from rl.envs.vector.base import snapshot
from rl.envs.vector.batched import BatchedVecEnv
from rl.envs.wrappers.actions import mask_misfit
from rl.envs.wrappers.encodable import only_encodable
from rl.envs.wrappers.legacy import as_gymnasium

_PLAY_SECONDS = 10.0  # for each of the two plays; a step that has begun is never interrupted
_REPLAYED_STEPS, _REPEATED_STEPS = 250, 20  # on a new environment, and on the one that has been played
_KEPT_BYTES = 10_000_000  # of observations, to look for grids of codes in
_SLOW_STEP_SECONDS = 0.002
NO_STATISTICS = "if a wrapper keeps statistics, use --norm-obs or --norm-rewards (norm_obs, norm_rewards) in its place"


@dataclass(frozen=True)
class Finding:
    """An "error" breaks training, a "warning" is likely to harm it, and a "note" is worth knowing."""

    level: Level
    """One of "error", "warning" and "note"."""
    message: str
    """What was seen, and what to do about it."""


def check_env(env: EnvLike, *, steps: int = 1000, buffer_size: int = 1_000_000, seed: int = 0) -> list[Finding]:
    """What up to `steps` random legal actions reveal, errors first. A slow environment gets fewer steps.

    `env` is an id, a factory, or an environment or a simulator, which is left open. To find unseeded randomness the
    actions are repeated, where possible on a second environment, after the first is closed. The memory reported is
    for a replay buffer of `buffer_size` steps.
    """
    steps, buffer_size = checked("steps", steps, Count), checked("buffer_size", buffer_size, Count)
    seed = checked("seed", seed, Natural)
    source = EnvRecipe(id=env) if isinstance(env, str) else env
    env = source() if is_source(source) else source
    if not is_vector(env):
        return _findings(_Play(env, seed, owned=env is not source), source, steps, buffer_size)
    lanes = ensure_vec_env(env if env is source else lambda: env)  # which closes only what a factory made
    with contextlib.closing(lanes) if lanes is not source else contextlib.nullcontext():
        one = OneLane(lanes) if isinstance(lanes, BatchedVecEnv) else _first_of(lanes)
        return _findings(_Play(one, seed, owned=False), one, steps, buffer_size)


def _first_of(lanes: Any) -> Any:
    inside = getattr(lanes, "games", lanes)
    require(hasattr(inside, "envs"), "these environments are in other processes: check their id or factory")
    return inside.envs[0]


def _findings(first: "_Play", source: EnvLike, steps: int, buffer_size: int) -> list[Finding]:
    seed, is_batch = first.seed, isinstance(first.env, OneLane)
    with first.session():
        check_setup(first.env, buffer_size, first.report)
        first.play(steps)
        first.check_scales()
        first.check_for_codes()
        first.check_progress(steps)
        notes = first.env.notes() if isinstance(first.env, OneLane) else goal_findings(first.env, first.goal_steps)
        for level, message in notes:
            first.report(level, message)
        repeated = first.digests if first.live else first.repeat()
    if first.finished and first.live:
        first.report("note", "the environment is live, so whether a seed repeats a run was not checked")
    elif first.finished and is_batch:  # there may be no second one
        if _differ(first.digests, repeated):
            first.report("note", "the same seed and actions gave another result, so runs and evaluations will vary")
    elif first.finished:
        second = _Play(source() if is_source(source) else source, seed, owned=is_source(source))
        with second.session():
            second.play(_REPLAYED_STEPS, first.actions)
        if _differ(first.digests, second.digests):
            first.report(
                "warning",
                "the same seed and actions gave another result, so runs can't be repeated or resumed "
                "exactly: call super().reset(seed=seed) in reset() and draw only from self.np_random"
                + f"; {NO_STATISTICS}"
                * (not first.owned),
            )
        else:  # once they differ, the repeated actions may be illegal, and a crash proves nothing
            if _differ(first.digests, repeated):
                problem = "an episode depends on those before it, so evaluation and a resume meet another environment"
                first.report("warning", f"{problem}: let reset() clear that state; {NO_STATISTICS}")
            first.findings = second.findings | first.findings
    return sorted(first.findings.values(), key=lambda finding: get_args(Level).index(finding.level))


def _differ(digests: list[bytes], others: list[bytes]) -> bool:
    return any(ours != theirs for ours, theirs in zip(digests, others, strict=False))


class _Play:
    """One environment from its first reset to its closing, and what was seen on the way."""

    def __init__(self, env: Any, seed: int, *, owned: bool) -> None:
        self.owned, self.seed = owned, seed
        env = env if isinstance(env, ParallelGame) else as_gymnasium(env)
        self.env = OneAgent(env) if isinstance(env, ParallelGame) else only_encodable(env)
        self.live = bool((self.env.metadata or {}).get("live"))
        self.finished = False
        self.findings: dict[str, Finding] = {}
        self.actions: list[Any] = []
        self.digests: list[bytes] = []
        self.durations: list[float] = []
        self.episodes = 0
        self.peaks: dict[str, Any] = {}
        self.previous: list[tuple[str, Any, Any]] = []
        self.obs: Any = None
        self.early_observations: list[Any] = []
        self.goal_steps: list[GoalStep] = []

    def report(self, level: Level, message: str) -> None:
        # What follows the first bracket or colon may vary from step to step: the fault is still the same.
        self.findings.setdefault(message.partition(": ")[0].partition(" (")[0], Finding(level, message))

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        try:
            yield
            self.finished = True
        except Broken as error:
            self.report("error", str(error))
        finally:
            try:
                if self.owned:
                    call_safely("close()", self.env.close)
            except Broken as error:
                self.report("error", str(error))

    def play(self, steps: int, script: list[Any] | None = None) -> None:
        sampler = copy.deepcopy(self.env.action_space)
        sampler.seed(self.seed + 1)  # or it would draw the very numbers that the environment does
        info, ended = self._reset(seed=self.seed), False
        for step in range(steps if script is None else min(steps, len(script))):
            if ended:
                info = self._reset()
            action = checked_random_action(sampler, *self._mask(info)) if script is None else script[step]
            self.actions.append(copy.deepcopy(action))
            info, ended = self._step(action)
            self.episodes += ended
            if step == 0:  # which may have compiled the simulator
                deadline = time.monotonic() + _PLAY_SECONDS
            elif time.monotonic() > deadline:
                break

    def repeat(self) -> list[bytes]:
        """The digests of the first steps, played again on this same environment."""
        again = _Play(self.env, self.seed, owned=False)
        with again.session():
            again.play(_REPEATED_STEPS, self.actions)
        return again.digests

    def _reset(self, seed: int | None = None) -> Mapping[str, Any]:
        fix = "define reset(self, *, seed=None, options=None) and return (obs, info)"
        result = call_safely("reset()", lambda: self.env.reset(seed=seed), api_fix=fix)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise Broken(f"reset() does not return (obs, info), as in the old Gym API: {fix}")
        self._observe(result[0], ())
        return result[1]

    def _step(self, action: Any) -> tuple[Mapping[str, Any], bool]:
        fix = "return (obs, reward, terminated, truncated, info), not the old Gym API's four values"
        before = goals_in(self.env.observation_space, self.obs)
        started = time.perf_counter()
        result = call_safely("step()", lambda: self.env.step(action), api_fix=fix)
        self.durations.append(time.perf_counter() - started)
        if not isinstance(result, tuple) or len(result) != 5:
            got = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
            raise Broken(f"step() returns {got}: {fix}")
        obs, reward, terminated, truncated, info = result
        if not is_scalar(reward, "biuf"):
            raise Broken(f"the reward is {reward!r:.60}, not a number: return a float")
        if not np.isfinite(reward):
            self.report("error", "a reward is NaN or infinite: look for a division by zero or an overflow")
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if not is_scalar(flag, "biu") or flag not in (0, 1):
                raise Broken(f"{name} is {flag!r:.60}: return True or False")
        if not isinstance(info, Mapping):
            raise Broken(f"the info of step() is a {type(info).__name__}: return a dict, even an empty one")
        self._observe(obs, (float(reward), bool(terminated), bool(truncated)))
        if before:
            after = goals_in(self.env.observation_space, obs)
            self.goal_steps.append(GoalStep(before, after, snapshot(dict(info)), float(reward), bool(terminated)))
        return info, bool(terminated or truncated)

    def _observe(self, obs: Any, outcome: tuple[object, ...]) -> None:
        for name, array, kept in self.previous:
            if isinstance(array, np.ndarray) and array.tobytes() != kept.tobytes():
                self.report(
                    "warning", f"{name} reuses one array, so an observation that was kept changes later: return a copy"
                )
        self.previous = []
        digest = hashlib.blake2b(repr(outcome).encode())
        for name, space, value in leaf_values(self.env.observation_space, obs, "observation"):
            array = as_numbers(value)
            if array is None or array.shape != space.shape:
                got = f"is {value!r:.60}" if array is None else f"has shape {array.shape}"
                raise Broken(f"{name} {got}, but its space has shape {space.shape}: make them agree")
            self.previous.append((name, value, array.copy()))
            digest.update(array.tobytes())
            if not np.isfinite(array).all():
                self.report("error", f"{name} holds NaN or infinity: look for a division by zero or overflow")
                continue
            stored = array.astype(space.dtype)
            if stored.dtype.kind != "f" and (stored != array).any():
                self.report("error", f"{name} has values that {space.dtype} can't hold: fix the space's dtype")
            elif not space.contains(stored):
                self.report(
                    "warning" if isinstance(space, spaces.Box) else "error",
                    f"{name} is outside its space (values from {array.min():g} to {array.max():g}): "
                    "widen the space or clip the observation",
                )
            if isinstance(space, spaces.Box) and not is_picture(space):
                self.peaks[name] = np.maximum(self.peaks.get(name, 0), np.abs(array.astype(float)).ravel())
        self.digests.append(digest.digest())
        self.obs = obs
        if len(self.early_observations) * sum(kept.nbytes for _, _, kept in self.previous) < _KEPT_BYTES:
            self.early_observations.append(copy.deepcopy(obs))

    def _mask(self, info: Mapping[str, Any]) -> tuple[Any, bool]:
        """The mask or None, and whether it is part of the observation."""
        if "action_mask" in info:
            return info["action_mask"], False
        if callable(masks := self._find("action_masks")):
            return call_safely("action_masks()", masks), False
        is_observed = has_mask_part(self.env.observation_space, self.env.action_space)
        if problem := mask_misfit(self.env.observation_space, self.env.action_space, self._find("stack_size")):
            raise Broken(problem)
        return self.obs["action_mask"] if is_observed else None, is_observed

    def _find(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None

    def check_scales(self) -> None:
        peaks = np.concatenate([np.zeros(0), *self.peaks.values()])
        peaks = peaks[peaks > 1e-6]  # smaller ones are rounding noise around zero
        if len(peaks) and (not 0.01 < peaks.max() < 100 or peaks.max() > 1000 * peaks.min()):
            largest = max(self.peaks, key=lambda name: self.peaks[name].max(initial=0))
            self.report(
                "warning",
                f"observation scales run from {peaks.min():.3g} to {peaks.max():.3g} (in {largest}), but "
                "networks learn best from values near 1: use --norm-obs",
            )

    def check_for_codes(self) -> None:
        if found := find_code_grids(self.env.observation_space, self.early_observations):
            flag = " ".join(["--code-grids", *(() if found is True else found)])
            self.report(
                "note",
                "the observation has a grid of small whole numbers, which look like codes and not like pixels or "
                f"amounts: in Python, set code_grids={found!r}; rl train sets {flag} by itself",
            )

    def check_progress(self, steps: int) -> None:
        taken = len(self.durations)
        if taken < steps:
            self.report("note", f"only {taken:,} of {steps:,} steps were checked, to save time")
        seconds = statistics.median(self.durations)
        if seconds > _SLOW_STEP_SECONDS and not isinstance(self.env, OneLane):
            cost = f"a step takes {seconds * 1e3:,.0f} ms, so a million take {seconds * 1e6 / 3600:.1f} hours"
            if self.live:
                self.report("note", f"{cost}: an off-policy algorithm needs the fewest")
            else:
                self.report("warning", f"{cost}: run several at once, with --num-envs N and --workers N")
        limit = getattr(self.env.spec, "max_episode_steps", None)
        if not self.episodes and not (limit or self._find("_max_episode_steps")):
            self.report(
                "warning" if taken >= 1000 else "note",
                f"no episode ended in {taken:,} steps, and evaluation waits for an end: unless episodes are "
                f"just long, {'give it a time limit' if isinstance(self.env, OneLane) else 'use --time-limit N'}",
            )
