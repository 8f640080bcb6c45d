"""Short runs that settle what random play can't: the memory, the horizon and the family of algorithm."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rl.agent.agent import AnyAgent
from rl.common.tree import Array
from rl.errors import DivergenceError
from rl.run.auto.history import HistoryGain, history_gain
from rl.run.auto.horizon import USUAL_HORIZON, discount_misleads, gains_fade
from rl.run.auto.plan import Approach, Plan
from rl.run.auto.recording import Played, Recording
from rl.run.auto.task import Task

SHARE, LARGEST_SHARE = 0.07, 0.1  # of the run's steps, for one trial
FEWEST_STEPS, FEWEST_EPISODES, EPISODES_OF_A_LANE = 5000, 8, 3
LEAST_LEAD = 0.15  # as a share of the gain over random play, since seeds differ by more than one run's episodes show

Planner: TypeAlias = Callable[[Approach, int], Plan]
"""The plan for an approach and a number of steps."""


@dataclass(frozen=True)
class Trial:
    plan: Plan
    steps: int
    returns: list[float]
    """Of the last quarter of its episodes. Empty if it diverged, or no episode ended."""
    played: Played | None

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def error(self) -> float:
        return float(np.std(self.returns) / max(len(self.returns) - 1, 1) ** 0.5)

    def beats(self, other: "Trial", random_return: float) -> bool:
        if not self.returns or not other.returns:
            return bool(self.returns) and other.played is None
        noise = 1.5 * np.hypot(self.error, other.error)
        return bool(self.mean - other.mean > max(noise, LEAST_LEAD * abs(other.mean - random_return)))

    def last_episodes(self) -> list[Array]:
        episodes = self.played.episodes() if self.played else []
        return episodes[len(episodes) // 2 :]

    def description(self) -> str:
        score = "no episode ended" if self.played else "it diverged"
        score = f"its return was {self.mean:.4g} ± {self.error:.2g}" if self.returns else score
        return f"{self.plan.label} was tried for {self.steps:,} steps: {score}"

    def to_dict(self) -> dict[str, Any]:
        figures = {"return": self.mean, "standard_error": self.error} if self.returns else {}
        described = {"algo": self.plan.algo.name, "settings": self.plan.stored_settings(), "steps": self.steps}
        return described | {"episodes": len(self.returns), **figures}


def trial_steps(task: Task, steps: int) -> int:
    """How long each trial is, or 0 if the run can't spare enough for them to show anything."""
    if task.seen is None or not task.seen.lengths or task.has_opponents or task.has_large_pictures:
        return 0
    episodes = max(FEWEST_EPISODES, EPISODES_OF_A_LANE * (task.fixed_copies or 1)) * task.agents
    length = max(round(SHARE * steps), FEWEST_STEPS, episodes * task.seen.length)
    return length if length <= LARGEST_SHARE * steps else 0


def first_approach(task: Task, may_remember: bool) -> Approach:
    """What the tests on random play call for."""
    if task.seen is None:
        return Approach()
    history = _history_gain(task, task.seen.played) if may_remember else HistoryGain()
    approach = Approach(history=history, has_memory=history.is_certain)
    if discount_misleads(task.seen.played.episodes()):
        reason = "the episodes that look best under the usual discount have the lowest returns"
        return dataclasses.replace(approach, horizon="long", horizon_reason=reason)
    if task.agents > 1 and task.is_dense:
        reason = "rewards are dense, and the other agents make the later ones noisy"
        return dataclasses.replace(approach, horizon="short", horizon_reason=reason)
    return approach


def _history_gain(task: Task, played: Played) -> HistoryGain:
    return history_gain(played, of_motion=task.agents == 1)  # other agents' motion always follows from their past


class Trials:
    """The first plan is tried, and then one change at a time. A change stays if it is clearly better."""

    def __init__(
        self, task: Task, steps: int, planner: Planner, make: Callable[[Plan], AnyAgent], say: Callable[[str], None]
    ) -> None:
        assert task.seen is not None
        self._task, self._seen, self._steps = task, task.seen, trial_steps(task, steps)
        self._planner, self._make, self._say = planner, make, say
        self.done: list[Trial] = []

    def best_approach(self, approach: Approach) -> Approach:
        may_hide_a_cue = not self._task.is_dense and self._differs(approach, has_memory=True)
        if not (may_hide_a_cue or any(self._changes(approach, self._seen.length))):
            return approach
        if not (best := self._run(approach)):
            return approach
        if (revised := self._revised(approach, best)).has_memory != approach.has_memory:
            best = self._run(revised) if any(self._changes(revised, self._seen.length)) else None
        elif revised.horizon != approach.horizon:
            best = None  # a longer horizon starts more slowly, so no short trial is fair to it
        approach = revised
        if best is None:
            return approach
        lengths = [len(rewards) for rewards in best.last_episodes()]
        length = self._seen.length if self._task.is_about_survival or not lengths else int(np.median(lengths))
        random_return = float(np.mean(self._seen.returns))
        if best.returns and abs(best.mean - random_return) <= 2 * np.hypot(best.error, self._seen.return_error):
            length = min(length, USUAL_HORIZON)  # it has learned nothing yet, and nor would a longer horizon
        for question in range(3):
            if change := self._changes(approach, length)[question]:
                rival = dataclasses.replace(approach, **change)
                if (trial := self._run(rival)) and trial.beats(best, random_return):
                    approach, best = rival, trial
        return approach

    def _changes(self, approach: Approach, length: int) -> list[dict[str, Any]]:
        """For the memory, the horizon and the family, what is worth a trial. `length` is an episode's."""
        task, algo = self._task, self._planner(approach, self._steps).algo
        horizon = {}
        is_noisy = task.is_dense and (approach.has_noisy_rewards or not algo.replays)
        if approach.horizon == "short" and length > 10:
            horizon = {"horizon": "usual"}
        elif approach.horizon == "usual" and is_noisy and length > 10:
            horizon = {"horizon": "short", "horizon_reason": "a short horizon did better in a trial"}
        elif approach.horizon == "usual" and length > 1.5 * USUAL_HORIZON:
            horizon = {"horizon": "long", "horizon_reason": "a long horizon did better in a trial"}
        # With continuous actions, goals or memory the rule is seldom wrong. In a team, replay's early lead is lost.
        is_open = task.agents == 1 and not (task.has_goals or approach.has_memory)
        is_open &= task.has_choices or not algo.replays
        is_open &= not (algo.replays and task.is_dense and task.has_outliers)  # DQN then starts slowly, on purpose
        changes: list[dict[str, Any]] = [
            {"has_memory": True} if approach.history.is_likely else {},
            horizon,
            {"other_family": True} if is_open else {},
        ]
        return [change if self._differs(approach, **change) else {} for change in changes]

    def _differs(self, approach: Approach, **change: Any) -> bool:
        """It doesn't where the user has settled the question."""
        one, other = (self._planner(each, self._steps) for each in (approach, dataclasses.replace(approach, **change)))
        return (one.algo, one.settings) != (other.algo, other.settings)

    def _revised(self, approach: Approach, trial: Trial) -> Approach:
        """The tests again, on the play of a policy that has learned a little, and so gets further."""
        if trial.played and not approach.has_memory and self._differs(approach, has_memory=True):
            history = _history_gain(self._task, trial.played)
            if history.is_certain or (history.is_likely and not approach.history.is_likely):
                approach = dataclasses.replace(approach, history=history, has_memory=history.is_certain)
        if approach.horizon == "usual" and gains_fade(trial.last_episodes(), self._seen.played.episodes()):
            reason = "with the usual discount, the policy gained early in its episodes and hardly at all later"
            approach = dataclasses.replace(approach, horizon="long", horizon_reason=reason)
        return approach

    def _run(self, approach: Approach) -> Trial | None:
        """None if the user's settings leave too few updates."""
        plan, returns = self._planner(approach, self._steps), list[float]()
        with contextlib.closing(self._make(plan)) as agent:
            turn = (agent.data.period or self._seen.length * agent.config.episodes_per_update) * agent.env.num_envs
            if 2 * agent.data.warm_up_left + 4 * turn > self._steps:
                return None
            recording = Recording(agent)
            try:
                while agent.steps < self._steps:
                    agent.collect()
                    returns += [episode.reward for episode in agent.episodes]
                    agent.update()
                trial = Trial(plan, agent.steps, returns[-max(len(returns) // 4, 4) :], recording.played())
            except DivergenceError:
                trial = Trial(plan, agent.steps, [], None)
        self._say(trial.description())
        self.done.append(trial)
        return trial
