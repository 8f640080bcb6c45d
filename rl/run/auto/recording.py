"""Keeps the latest steps that an agent plays, for tests on the data."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl.agent.agent import AnyAgent
from rl.common.spaces import Space, choice_counts, space_tree
from rl.common.tree import Array, Tree, leaves, take, to_numpy, tree_map
from rl.data.step import Step

MOST_ROWS, FEWEST_TIMES, MOST_COPIES, MOST_FEATURES = 30_000, 2000, 32, 256


class Played(NamedTuple):
    """Arrays of (time, lane, ...). Choices are one-hot, and observations that are too large have no features."""

    obs: Array
    action: Array
    reward: Array
    terminated: Array
    began: Array
    ended: Array
    took_part: Array
    is_quantity: Array
    """For each feature of `obs`, whether it is a real number, and not a flag, a code or a pixel."""

    def lane_by_lane(self, *parts: Array) -> list[Array]:
        """The rows of each part, from each lane's first start of an episode on."""
        valid = self.took_part & np.logical_or.accumulate(self.began & self.took_part)
        return [part.swapaxes(0, 1)[valid.T] for part in parts]

    def episodes(self) -> list[Array]:
        """The rewards of each whole episode, in the order in which they ended."""
        times = np.indices(self.reward.shape)[0]
        reward, began, ended, time = self.lane_by_lane(self.reward, self.began, self.ended, times)
        starts, ends = np.flatnonzero(began), np.flatnonzero(ended)
        ends = ends[time[ends].argsort(kind="stable")]
        return [reward[starts[starts.searchsorted(end, "right") - 1] : end + 1] for end in ends]


class Recording:
    """It has what the actor sees, without what only the critic does."""

    def __init__(self, agent: AnyAgent) -> None:
        env, collector, self._action_space = agent.env, agent.data.collector, agent.env.single_action_space
        self._lanes = min(env.num_envs, MOST_COPIES * collector.width)
        tree = space_tree(env.single_observation_space)
        self._keys = [key for key in tree if key not in agent.config.critic_only] if isinstance(tree, dict) else None
        self._structure = self._shown(tree)
        self._parts = leaves(self._structure)
        self._has_obs = sum(map(spaces.flatdim, self._parts)) <= MOST_FEATURES
        self._rows: deque[Any] = deque(maxlen=max(MOST_ROWS // self._lanes, FEWEST_TIMES))
        take_step = collector.step

        def step(*args: Any, **options: Any) -> Step:
            self._add(taken := take_step(*args, **options))
            return taken

        vars(collector)["step"] = step

    def played(self) -> Played:
        obs, action, reward, *flags = tree_map(lambda *rows: np.stack(rows), *self._rows)
        terminated, truncated, began, took_part = (flag.astype(bool) for flag in flags)
        parts = self._parts if self._has_obs else []
        is_quantity = [[part.dtype.kind == "f"] * spaces.flatdim(part) for part in parts]
        actions = leaves(space_tree(self._action_space))
        action = [  # as the environment gets them
            value.clip(part.low, part.high) if isinstance(part, spaces.Box) else value
            for part, value in zip(actions, action, strict=True)
        ]
        return Played(
            _features(parts, obs, reward.shape),
            _features(actions, action, reward.shape),
            reward.astype(float),
            terminated,
            began,
            terminated | truncated,
            took_part,
            np.array([flag for flags in is_quantity for flag in flags], bool),
        )

    def _shown(self, obs: Tree) -> Tree:
        return obs if self._keys is None else {key: obs[key] for key in self._keys}

    def _add(self, step: Step) -> None:
        took_part, began = np.zeros((2, len(step.reward)), bool)
        took_part[np.asarray(step.lanes, int)] = True
        obs = leaves(self._shown(step.obs), self._structure) if self._has_obs else []
        action = leaves(step.outputs["action"], space_tree(self._action_space))
        flags = step.terminated, step.truncated, began if step.began is None else step.began, took_part
        self._rows.append(to_numpy(take((tuple(obs), tuple(action), step.reward, *flags), slice(self._lanes))))


def _features(parts: list[Space], values: Sequence[Array], shape: tuple[int, ...]) -> Array:
    columns = [np.zeros((*shape, 0))]
    for part, value in zip(parts, values, strict=True):
        value = value.reshape(*shape, -1)
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            codes = np.moveaxis(value - np.ravel(part.start), 2, 0)
            columns += [code[..., None] == np.arange(n) for code, n in zip(codes, choice_counts(part), strict=True)]
        else:
            columns.append(value)
    return np.concatenate(columns, axis=2, dtype=np.float32, casting="unsafe")
