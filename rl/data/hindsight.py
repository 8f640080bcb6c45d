"""Hindsight replay (Andrychowicz et al., 2017): pretend that a goal which was reached had been the aim.

The environment says what a step would have given for another goal, as in Gymnasium-Robotics' `GoalEnv`:
`compute_reward`, and where it has them, `compute_terminated` and `compute_truncated`.
"""

import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from rl.common.goals import Answer, Question, answer, as_batch, one_by_one
from rl.common.tree import Array, Batch, Tree, leaves, put, take, tree_map
from rl.common.validation import require
from rl.data.infos import has_info, stored_infos
from rl.data.ring import Ring
from rl.envs.vector import VecEnv

Strategy: TypeAlias = Literal["future", "final", "episode"]

CHECKED_ROWS = 8  # of each batch, which are also asked about with their real goals
BROKEN_PROMISE = (
    "{name} doesn't give what step() gave for the same goals and info ({computed:g}, not {real:g}), so hindsight's "
    "transitions disagree with the real ones. If a wrapper changes that, give the wrapper its own {name}"
)
UNKNOWN_ENDS = (
    "episodes end when their goal is reached, but hindsight can't tell where they would end for another goal, so it "
    "keeps the real flags: give the environment compute_terminated(achieved_goal, desired_goal, info)"
)


class Windows(NamedTuple):
    """For each sampled transition, it and the ones that follow. Arrays have the shape (batch, n_step)."""

    rows: Array
    reward: Array
    terminated: Array
    is_last: Array


class Hindsight:
    def __init__(self, env: VecEnv, strategy: Strategy, share: float) -> None:
        space = env.single_observation_space
        require(
            isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= set(space),
            f"hindsight needs Dict observations with achieved_goal and desired_goal, not {space}",
        )
        require(
            env.traits.has_goals,
            "hindsight needs the environment to have compute_reward(achieved_goal, desired_goal, info): add it",
        )
        self.env, self.strategy, self.share = env, strategy, share
        self._has_relabelled = False
        self._lacking: set[str] = set()
        self._warned: set[str] = set()
        self._disagreeing: set[tuple[str, int]] = set()

    def relabel(self, ring: Ring, windows: Windows, rng: np.random.Generator) -> Callable[[Batch], None]:
        """Give a share of `windows` the outcomes of new goals, in place. Returns what puts those goals in a batch."""
        chosen, goals = self._choose_goals(ring, windows.rows, rng)
        if chosen.any():
            rows, width = windows.rows[chosen].ravel(), windows.rows.shape[1]
            checked = rows[::width][:CHECKED_ROWS]
            was_terminal = ring.fields["terminated"][rows] > 0
            real = np.concatenate([checked, rows[was_terminal]])
            question = _question(ring, rows, take(goals, np.arange(len(rows)) // width), real)
            windows.reward[chosen] = self._rewards(ring, question, real)[: len(rows)].reshape(-1, width)
            windows.terminated[chosen] = self._terminated(ring, question, real, was_terminal).reshape(-1, width)
            windows.is_last[chosen] |= windows.terminated[chosen] > 0
            if width > 1 and (truncated := self._flags("compute_truncated", question)) is not None:
                windows.is_last[chosen] |= truncated[: len(rows)].reshape(-1, width)
            self._has_relabelled = True

        def set_goals(batch: Batch) -> None:
            for key in "obs", "next_obs":
                put(batch[key]["desired_goal"], chosen, goals if ring.history == 1 else take(goals, np.s_[:, None]))

        return set_goals

    def _choose_goals(self, ring: Ring, windows: Array, rng: np.random.Generator) -> tuple[Array, Tree]:
        rows = windows[:, 0]
        chosen = rng.random(len(rows)) < self.share
        if self.strategy == "final":  # an episode that is under way has no final state yet
            chosen &= ring.episode[rows] != ring.open_episodes[rows % ring.lanes]
        is_known = has_info(ring, windows)
        if not is_known.all():
            is_known[~is_known] = self._needs_no_info(ring, windows[~is_known])
            chosen &= is_known.all(1)
        rows = rows[chosen]
        steps = ring.steps_after(rows)
        if self.strategy != "final" and len(rows):
            steps = rng.integers(-ring.steps_before(rows) if self.strategy == "episode" else 0, steps + 1)
        return chosen, take(ring.frames["achieved_goal"], ring.shift(rows, steps))

    def _needs_no_info(self, ring: Ring, rows: Array) -> Array:
        """Which of these transitions, whose infos weren't stored, come out as they really did with an empty one."""
        question = _question(ring, rows[:0], take(ring.frames["desired_goal"], rows[:0]), rows)
        rewards = self._ask("compute_reward", question, as_batch, one_by_one).values
        ends = [self._ask(name, question, one_by_one, as_batch) for name in ("compute_terminated", "compute_truncated")]
        if rewards is None or any(end.values is None and end.problems for end in ends):
            return np.zeros(len(rows), bool)
        return _agree(rewards, ring.fields["reward"][rows])

    def _rewards(self, ring: Ring, question: Question, real: Array) -> Array:
        """A reward for each row of `question`, whose last rows are the transitions `real` with their own goals."""
        name, stored, tail = "compute_reward", ring.fields["reward"][real], slice(-len(real), None)
        # With as many goals as a goal has numbers, a method that takes no batch might seem to.
        is_square = any(len(question.infos) in leaf.shape[1:] for leaf in leaves(question.achieved))
        rewards, problems = self._ask(name, question, *[(as_batch, one_by_one), (one_by_one, as_batch)][is_square])
        require(rewards is not None, _failure(name, problems))
        assert rewards is not None
        require(np.isfinite(rewards).all(), "compute_reward gave a NaN or an infinity: rewards must be finite")
        if _agree(rewards[tail], stored).all():
            return rewards
        require(
            not problems or self._has_relabelled or _agree(rewards[tail], stored).any(),
            f"compute_reward must take batches, or give step()'s reward for one step, and does neither: {problems[:1]}",
        )
        singly = self._ask(name, Question(*take(tuple(question), tail)), one_by_one).values
        if singly is not None and _agree(singly, stored).all():  # it runs on a batch, but is right only without
            rewards = self._ask(name, question, one_by_one).values
            assert rewards is not None
        self._compare(ring, name, real, rewards[tail], stored)
        return rewards

    def _terminated(self, ring: Ring, question: Question, real: Array, was_terminal: Array) -> Array:
        """Whether the relabelled steps terminate. `real` ends with those of them that really did."""
        name, count = "compute_terminated", len(was_terminal)
        ends = slice(len(question.infos) - was_terminal.sum(), None)
        if (flags := self._flags(name, question)) is None:
            if was_terminal.any() and UNKNOWN_ENDS not in self._warned and _any_success(*take(tuple(question), ends)):
                self._warn(UNKNOWN_ENDS, UNKNOWN_ENDS)
            return was_terminal
        terminated, stored = flags[:count], ring.fields["terminated"][real]
        # An end that the real goal doesn't explain, such as a wrapper's, is the same for every goal.
        terminated[was_terminal] |= ~flags[ends]
        self._compare(ring, name, real, np.maximum(flags[count:], stored), stored)
        return terminated

    def _flags(self, name: str, question: Question) -> Array | None:
        flags, problems = self._ask(name, question, one_by_one, as_batch)
        require(flags is not None or not problems, _failure(name, problems))
        return None if flags is None else flags != 0

    def _ask(self, name: str, question: Question, *ways: Callable[..., Any]) -> Answer:
        if name in self._lacking:
            return Answer(None)
        result: Answer = self.env.run_beside_first(answer, name, question, ways)
        if result.values is None and not result.problems:
            self._lacking.add(name)
        return result

    def _compare(self, ring: Ring, name: str, rows: Array, computed: Array, real: Array) -> None:
        """Warn once that two transitions break the promise. One may be rounding, at the very edge of a goal."""
        for place in () if name in self._warned else np.flatnonzero(~_agree(computed, real)):
            before, after = (ring.observations(rows[[place]], after=after)["desired_goal"] for after in (False, True))
            if all(leaves(tree_map(np.array_equal, before, after))):  # else its outcome may be for either goal
                self._disagreeing.add((name, int(rows[place])))
            if sum(other == name for other, _ in self._disagreeing) > 1:
                self._warn(name, BROKEN_PROMISE.format(name=name, computed=computed[place], real=real[place]))
                return

    def _warn(self, topic: str, message: str) -> None:
        self._warned.add(topic)
        warnings.warn(message, stacklevel=2)


def _question(ring: Ring, rows: Array, goals: Tree, real: Array) -> Question:
    """About `rows` with `goals`, and then about the rows `real` with the goals that they had."""
    every_row = np.concatenate([rows, real])
    desired = tree_map(
        lambda own, new: np.concatenate([new.astype(own.dtype), own[real]]), ring.frames["desired_goal"], goals
    )
    return Question(take(ring.frames["achieved_goal"], every_row), desired, stored_infos(ring, every_row))


def _agree(computed: Array, real: Array) -> Array:
    agree: Array = np.abs(computed - real) <= 1e-4 * (1 + np.abs(real))
    return agree


def _any_success(achieved: Tree, desired: Tree, infos: Array) -> bool:
    return any(
        np.any(info.get("is_success", info.get("success")))
        or all(leaves(tree_map(np.array_equal, take(achieved, row), take(desired, row))))
        for row, info in enumerate(infos)
    )


def _failure(name: str, problems: tuple[str, ...]) -> str:
    return (
        f"hindsight can't use {name}(achieved_goal, desired_goal, info): {'; '.join(problems) or 'it is not written'}. "
        "It gets each step's info, without values that are over 4 kB or not numbers, text, arrays, lists or dicts"
    )
