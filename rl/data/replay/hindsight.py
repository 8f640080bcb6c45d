"""Hindsight replay (Andrychowicz et al., 2017): pretend that a goal which was reached had been the aim."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from rl.common.goals import Question, has_goal_keys
from rl.common.tree import Array, Batch, Tree, put, take, tree_map
from rl.common.validation import require
from rl.data.replay.infos import has_info, stored_infos
from rl.data.replay.ring import FRAMES, Ring
from rl.envs.goals.outcomes import GoalOutcomes, RealSteps
from rl.envs.vector.base import VecEnv
from rl.envs.wrappers.layers import rescaling_layers

Strategy: TypeAlias = Literal["future", "final", "episode"]

EXAMINED_ROWS = 1024  # at a time


class Windows(NamedTuple):
    """For each sampled transition, it and the ones that follow. Arrays have the shape (batch, n_step)."""

    rows: Array
    reward: Array
    terminated: Array
    is_last: Array


class Hindsight:
    def __init__(self, env: VecEnv, strategy: Strategy, share: float) -> None:
        space = env.single_observation_space
        require(not env.properties.agents, "hindsight can't relabel the rewards of several agents' games: turn it off")
        require(
            has_goal_keys(space), f"hindsight needs Dict observations with achieved_goal and desired_goal, not {space}"
        )
        require(
            env.properties.has_goals,
            "hindsight needs the environment to have compute_reward(achieved_goal, desired_goal, info): add it",
        )
        require(
            not (names := rescaling_layers(env)),
            f"hindsight can't apply {' and '.join(names)} to new rewards: put TransformReward on each environment",
        )
        self.strategy, self.share = strategy, share
        self.outcomes = GoalOutcomes(env.run_beside_first)
        self.infos_read: list[str] = []
        """Those that were last seen to make a difference to the environment's answers."""
        self._infos_due_at = 0

    def examine(self, ring: Ring, new_rows: Array) -> None:
        """Take in what the real transitions show, and refuse an environment whose answers they contradict."""
        for start in range(0, len(new_rows), EXAMINED_ROWS):
            rows = new_rows[start : start + EXAMINED_ROWS]
            self.outcomes.examine(_real_steps(ring, rows[self._can_be_asked_about(ring, rows)]))
        if len(new_rows) and (added := ring.counts.sum()) >= self._infos_due_at:
            counts = np.minimum(ring.filled, -(-EXAMINED_ROWS // ring.lanes))
            rows = np.concatenate([ring.rows_back(lane, np.arange(count)) for lane, count in enumerate(counts)])
            self.infos_read = self.outcomes.examine_infos(_real_steps(ring, rows[has_info(ring, rows)]))
            self._infos_due_at = 2 * added

    def relabel(self, ring: Ring, windows: Windows, rng: np.random.Generator) -> Callable[[Batch, int], None]:
        """Give a share of `windows` the outcomes of new goals, in place. Returns what puts those goals in a batch.

        A window whose outcome for its new goal can't be known keeps the real goal.
        """
        chosen, goals = self._choose_goals(ring, windows.rows, rng)
        if chosen.any():
            rows, width = windows.rows[chosen].ravel(), windows.rows.shape[1]
            real = _question(ring, rows)
            desired = tree_map(lambda own, new: new.astype(own.dtype).repeat(width, 0), real.desired, goals)
            outcomes = self.outcomes.for_new_goals(real, ring.fields["reward"][rows], _ended(ring, rows), desired)
            reward, terminated, is_known = (column.reshape(-1, width) for column in outcomes)
            is_last = windows.is_last[chosen] | terminated
            truncated = self.outcomes.flags("compute_truncated", real._replace(desired=desired)) if width > 1 else None
            if truncated is not None:
                is_last |= truncated.reshape(-1, width)
            is_usable = (is_known | (np.arange(width) > is_last.argmax(1)[:, None])).all(1)
            chosen[chosen.nonzero()] = is_usable
            goals, reward, terminated, is_last = take((goals, reward, terminated, is_last), is_usable)
            windows.reward[chosen], windows.terminated[chosen], windows.is_last[chosen] = reward, terminated, is_last

        def set_goals(batch: Batch, repeats: int) -> None:
            new = tree_map(
                lambda goal: goal.repeat(repeats, 0), goals if ring.history == 1 else take(goals, np.s_[:, None])
            )
            for key in "obs", "next_obs":
                put(batch[key]["desired_goal"], chosen.repeat(repeats), new)

        return set_goals

    def _choose_goals(self, ring: Ring, windows: Array, rng: np.random.Generator) -> tuple[Array, Tree]:
        rows = windows[:, 0]
        chosen = rng.random(len(rows)) < self.share
        if self.strategy == "final":  # an episode that is under way has no final state yet
            chosen &= ~ring.is_under_way(rows)
        chosen &= self._can_be_asked_about(ring, windows).all(1)
        rows = rows[chosen]
        steps = ring.steps_after(rows)
        if self.strategy != "final" and len(rows):
            steps = rng.integers(-ring.steps_before(rows) if self.strategy == "episode" else 0, steps + 1)
        return chosen, take(ring.fields[FRAMES]["achieved_goal"], ring.shift(rows, steps))

    def _can_be_asked_about(self, ring: Ring, rows: Array) -> Array:
        """A transition whose info wasn't stored must come out as it really did with an empty one."""
        is_known = has_info(ring, rows)
        if len(lacking := rows[~is_known]):
            is_known[~is_known] = self.outcomes.reproduces(_question(ring, lacking), ring.fields["reward"][lacking])
        return is_known


def _question(ring: Ring, rows: Array) -> Question:
    achieved, desired = take((ring.fields[FRAMES]["achieved_goal"], ring.fields[FRAMES]["desired_goal"]), rows)
    return Question(achieved, desired, stored_infos(ring, rows))


def _ended(ring: Ring, rows: Array) -> Array:
    ended: Array = ring.fields["terminated"][rows] > 0
    return ended


def _real_steps(ring: Ring, rows: Array) -> RealSteps:
    before = ring.observations(rows) if ring.history == 1 else take(ring.observations(rows), np.s_[:, -1])
    return RealSteps.of(before, _question(ring, rows), ring.fields["reward"][rows], _ended(ring, rows))
