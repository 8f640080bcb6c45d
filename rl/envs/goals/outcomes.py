"""Asks a goal environment about other goals, and holds its answers against the steps that it really took.

The methods are those of Gymnasium-Robotics' `GoalEnv`: `compute_reward`, and where it has them, `compute_terminated`
and `compute_truncated`.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from rl.common.goals import Answer, Question, answer, as_batch, flat, joined, one_by_one
from rl.common.tree import Array, Tree, leaves, take, tree_map
from rl.common.validation import require
from rl.envs.goals.ends import GoalEnds, Nearness
from rl.envs.goals.infos import FEWEST_STEPS, depends_on_the_goal, name_of, paths_in, with_other_values
from rl.errors import UsageError

FLAG_METHODS = "compute_terminated", "compute_truncated"
CONTRADICTED = (
    "hindsight can't be used, because {name} doesn't give what step() gave for the same goals and info: {computed:g}, "
    "not {real:g}. It must take batches or single steps, and give it all: put what else it needs in the info, and "
    "give a wrapper that changes rewards, goals or ends its own {name}"
)
IGNORES_THE_GOAL = (
    "hindsight can't be used, because compute_reward gives the same reward whatever its desired_goal is: work the "
    "reward out from its arguments, and not from the real goal in the info or in the environment"
)


class RealSteps(NamedTuple):
    question: Question
    achieved_before: Tree
    reward: Array
    terminated: Array

    @classmethod
    def of(cls, obs: Tree, question: Question, reward: Array, terminated: Array) -> Self:
        """Without the steps in which the goal changed, since their outcome may be for either."""
        rows = (flat(obs["desired_goal"]) == flat(question.desired)).all(1)
        return cls(question.rows(rows), take(obs["achieved_goal"], rows), reward[rows], terminated[rows])


class GoalOutcomes:
    def __init__(self, run: Callable[..., Any]) -> None:
        """`run` is as `VecEnv.run_beside_first`."""
        self._run, self._lacking = run, set[str]()
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return {"ends": dataclasses.asdict(self.ends), "singly": self._asks_singly, "goal_matters": self._goal_matters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ends = GoalEnds(**copy.deepcopy(state.get("ends", {})))
        self._asks_singly, self._goal_matters = state.get("singly", False), state.get("goal_matters", False)

    def for_new_goals(self, real: Question, reward: Array, terminated: Array, goals: Tree) -> tuple[Array, ...]:
        """The rewards and terminal flags that real steps would have had with `goals`, and whether those are known."""
        question, ended = real._replace(desired=goals), terminated.nonzero()[0]
        rewards, flags = self.rewards(question), self.flags("compute_terminated", question)
        is_over, is_known = np.zeros(len(rewards), bool) if flags is None else flags, np.ones(len(rewards), bool)
        if self.ends.may_be_at_goal:
            is_at_goal, is_known = self.ends.judge(self._nearness(question))
            is_over = is_over | is_at_goal
            is_known |= is_over
        if len(ended):
            own = real.rows(ended)
            near, explained = self._nearness(own), self.flags("compute_terminated", own)
            stays, is_doubtful = self.ends.judge_real(near) & (True if explained is None else ~explained)
            is_known[ended] = stays | is_over[ended] | (is_known[ended] & ~is_doubtful)
            is_known[ended] &= _agree(near.reward, reward[ended])  # compute_reward may not know a crash's penalty
            is_over[ended] |= stays
        return rewards, is_over, is_known

    def examine(self, steps: RealSteps) -> None:
        """Learn from real steps where episodes end, and refuse methods that contradict them."""
        question, _, reward, terminated = steps
        if not len(reward):
            return
        near = self._nearness(question)
        is_odd, is_penalty = ~_agree(near.reward, reward), terminated & (reward < near.reward)
        try:
            self._require_rounding("compute_reward", question, reward, is_odd & ~is_penalty)
        except UsageError:
            singly = self._ask("compute_reward", question, one_by_one).values
            if self._asks_singly or singly is None or _agree(singly, near.reward).all():
                raise
            self._asks_singly = True  # it runs on a batch, but is right only without
            self.examine(steps)
            return
        self._goal_matters |= bool(near.distance.any())
        explained = self.flags("compute_terminated", question)
        self.ends.are_declared = explained is not None
        if explained is not None:
            self._require_rounding("compute_terminated", question, terminated, explained & ~terminated)
            terminated = terminated & ~explained
        near.success[is_odd & is_penalty & (near.success < 0)] = 0
        self.ends.learn(near, went_on=~steps.terminated & ~is_odd, ended=terminated & (is_penalty | ~is_odd))

    def examine_infos(self, steps: RealSteps) -> list[str]:
        """The infos that the methods read, undeclared. Refuses those that are seen to depend on the real goal."""
        if not (count := len(steps.reward)):
            return []
        both, found = joined(steps.question, steps.question.as_if_reached()), list[str]()
        usual = {name: self._values(name, both) for name in ("compute_reward", *FLAG_METHODS)}
        for path in paths_in(both.infos):
            changed = both._replace(infos=with_other_values(both.infos, path))
            for name, values in usual.items():
                other = None if values is None else self._ask(name, changed, *self._ways(name)).values
                if values is None or (other is not None and _agree(other, values).all()):
                    continue
                if path[0] not in self._run(_declared_infos):
                    found.append(name_of(path))
                    require(
                        not depends_on_the_goal(path, steps.question, steps.achieved_before),
                        f"hindsight can't be used, because {name} reads {found[-1]}, which seems to hold only for the "
                        "real goal, or has always been 0: work that out from achieved_goal and desired_goal instead. "
                        f"If it holds for any goal, give the environment goal_independent_infos = [{path[0]!r}]",
                    )
                if name == "compute_reward" and other is not None:
                    self._goal_matters |= bool((other[:count] != other[count:]).any())
        if not self._goal_matters:  # every step may have been at its own goal
            swapped = steps.question._replace(desired=take(steps.question.desired, np.s_[::-1]))
            self._goal_matters = not np.array_equal(self.rewards(swapped), self.rewards(steps.question))
        require(self._goal_matters or count < FEWEST_STEPS, IGNORES_THE_GOAL)
        return found

    def reproduces(self, question: Question, reward: Array) -> Array:
        """Which of these steps the methods can answer for, and with their real `reward`."""
        rewards = self._ask("compute_reward", question, *self._ways("compute_reward")).values
        if rewards is None or any(self._ask(name, question, *self._ways(name)).problems for name in FLAG_METHODS):
            return np.zeros(len(reward), bool)
        return _agree(rewards, reward)

    def rewards(self, question: Question) -> Array:
        rewards = self._values("compute_reward", question)
        if rewards is None:
            raise UsageError(_failure("compute_reward", ()))
        require(np.isfinite(rewards).all(), "compute_reward gave a NaN or an infinity: rewards must be finite")
        return rewards

    def flags(self, name: str, question: Question) -> Array | None:
        """None if the environment lacks the method `name`."""
        values = self._values(name, question)
        return None if values is None else values != 0

    def _nearness(self, question: Question) -> Nearness:
        return Nearness.of(question, *self.rewards(joined(question, question.as_if_reached())).reshape(2, -1))

    def _require_rounding(self, name: str, question: Question, real: Array, is_odd: Array) -> None:
        """A stored goal may have been rounded, and so have crossed the very edge of a goal's region."""
        if not is_odd.any():
            return
        odd, real = question.rows(is_odd), real[is_odd].astype(float)
        values = self._values(name, joined(odd, _nudged(odd, -1), _nudged(odd, 1)))
        assert values is not None
        values = values.reshape(3, -1)
        for row in np.flatnonzero(~_agree(real.clip(values.min(0), values.max(0)), real)):
            raise UsageError(CONTRADICTED.format(name=name, computed=values[0, row], real=real[row]))

    def _values(self, name: str, question: Question) -> Array | None:
        values, problems = self._ask(name, question, *self._ways(name))
        if problems:
            raise UsageError(_failure(name, problems))
        return values

    def _ways(self, name: str) -> tuple[Callable[..., Any], ...]:
        return (one_by_one, as_batch) if self._asks_singly or name in FLAG_METHODS else (as_batch, one_by_one)

    def _ask(self, name: str, question: Question, *ways: Callable[..., Any]) -> Answer:
        if name in self._lacking:
            return Answer(None)
        count = len(question.infos)
        # With as many goals as a goal has numbers, a method that takes no batch might seem to.
        while any(len(question.infos) in leaf.shape[1:] for leaf in leaves(question.achieved)):
            question = joined(question, question.rows([0]))
        values, problems = self._run(answer, name, question, ways)
        if values is None and not problems:
            self._lacking.add(name)
        return Answer(None if values is None else values[:count], problems)


def _declared_infos(find: Callable[[str], Any]) -> tuple[str, ...]:
    return tuple(find("goal_independent_infos") or ())


def _nudged(question: Question, outward: int) -> Question:
    """With the achieved goals a little further from the desired ones, or for -1 a little nearer."""

    def nudge(achieved: Array, desired: Array) -> Array:
        if achieved.dtype.kind != "f":
            return achieved
        offset = achieved - desired
        step = 1e-3 * offset + 4 * np.sign(offset) * np.spacing(np.abs(achieved))
        return np.asarray(achieved + outward * step, achieved.dtype)

    return question._replace(achieved=tree_map(nudge, question.achieved, question.desired))


def _agree(computed: Array, real: Array) -> Array:
    agree: Array = np.abs(computed - real) <= 1e-4 * (1 + np.abs(real))
    return agree


def _failure(name: str, problems: tuple[str, ...]) -> str:
    return (
        f"hindsight can't use {name}(achieved_goal, desired_goal, info): {'; '.join(problems) or 'it is not written'}. "
        "It gets each step's info, without values that are over 4 kB or not numbers, text, arrays, lists or dicts"
    )
