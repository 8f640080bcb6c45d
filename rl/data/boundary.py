"""Checks and converts what crosses between an environment and the learner."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rl.common.spaces import Space, action_bounds, choice_counts, require_action_space, space_tree
from rl.common.tree import Array, Batch, Tree, leaves
from rl.errors import DivergenceError, UsageError

LARGEST_REWARD = 3e38  # float32's range
NAN_ACTION = "an action is NaN or infinite: lower lr, or scale the observations and rewards"
NAN_OBS = "with a NaN or an infinity: observations must be finite"
NO_LEGAL_ACTION = "an action mask with no legal action: end the episode there, or allow a pass"
LATE_MASK = "its first action mask: give one from the first reset() on"


class BadOutput(Exception):
    """Says what an environment returned. The catcher adds which one, and when."""


class Boundary:
    def __init__(self, observation_space: Space, action_space: Space, num_envs: int) -> None:
        require_action_space(action_space)
        self._structure = space_tree(observation_space)
        self._action_space = action_space
        self._action_shape = (num_envs, *(action_space.shape or ()))
        self._low, self._high = action_bounds(action_space)
        self.is_discrete = isinstance(action_space, spaces.Discrete)
        self._first_choice, self._last_choice = self._low.min().item(), self._high.max().item()
        self.choices = None if isinstance(action_space, spaces.Box) else choice_counts(action_space)

    def write_obs(self, batch: Tree, lane: int, obs: Tree) -> None:
        """Copy one environment's observation into its row of `batch`."""
        _write(self._structure, batch, lane, obs, "an observation")

    def read_mask(self, mask: Any) -> Array:
        assert self.choices is not None
        flat = (np.hstack(mask) if isinstance(mask, list | tuple) and mask else np.ravel(mask)).astype(bool)
        if len(flat) != self.choices.sum():
            raise BadOutput(
                f"an action mask of {len(flat)} values, where {self._action_space} needs {self.choices.sum()}"
            )
        if not self.allows_an_action(flat):
            raise BadOutput(NO_LEGAL_ACTION)
        return flat

    def allows_an_action(self, masks: Array) -> bool:
        """Whether every one of `masks` leaves a choice for each element of the action."""
        assert self.choices is not None
        return bool(np.logical_or.reduceat(masks, self.choices.cumsum() - self.choices, axis=-1).all())

    def legal_actions(self, actions: Array) -> Array:
        """The actions clipped to the space and in its type."""
        if actions.shape != self._action_shape:
            require_action_shape(actions.shape, self._action_shape)
            actions = actions.reshape(self._action_shape)
        dtype = self._action_space.dtype
        assert dtype is not None
        if actions.dtype.kind == "f":
            if not is_finite(actions):
                raise DivergenceError(NAN_ACTION)
            if dtype.kind != "f":
                actions = actions.round()
        clipped: Array = np.minimum(np.maximum(actions, self._low), self._high).astype(dtype, copy=False)
        return clipped

    def lane_actions(self, actions: Array) -> Any:
        """`legal_actions` as single environments take them: ints for a Discrete space, and otherwise arrays."""
        if not self.is_discrete:
            legal = self.legal_actions(actions)
            return legal if legal.ndim > 1 else [np.array(action) for action in legal]
        if actions.shape == self._action_shape and actions.dtype.kind == "i":
            choices = actions.tolist()
            if self._first_choice <= min(choices) and max(choices) <= self._last_choice:
                return choices
        return self.legal_actions(actions).tolist()


def require_action_shape(given: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if math.prod(given) != math.prod(needed):
        raise UsageError(f"the actions have shape {given}, but the environments take {needed}")


def read_reward(reward: Any) -> float:
    try:
        value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise BadOutput(f"the reward {reward!r}, which is not one number") from None
    if not abs(value) < LARGEST_REWARD:
        raise BadOutput(f"the reward {value}: rewards must be finite")
    return value


def require_rows(values: Batch, count: int, what: str = "environments") -> None:
    for key, tree in values.items():
        for leaf in leaves(tree) if isinstance(tree, dict | tuple) else (tree,):
            if leaf.shape[:1] != (count,):
                raise UsageError(f"{key!r} has shape {tuple(leaf.shape)}: it needs a row for each of {count} {what}")


def is_finite(array: Array) -> bool:
    # A sum is finite only if its terms are. For the few numbers that most environments have, Python's is fastest.
    return (array.size <= 128 and math.isfinite(sum(array.ravel().tolist()))) or bool(np.isfinite(array).all())


def _write(space: Tree, batch: Tree, lane: int, obs: Tree, name: str) -> None:
    if type(batch) is not np.ndarray:
        for key in space if isinstance(space, dict) else range(len(space)):
            try:
                part = obs[key]
            except (KeyError, IndexError, TypeError):
                raise BadOutput(f"{name} with no part {key!r}, which its space has") from None
            _write(space[key], batch[key], lane, part, f"{name}[{key!r}]")
        return
    try:
        array = np.asarray(obs)
    except ValueError:
        raise BadOutput(f"{name} that is not an array") from None
    if array.shape != batch.shape[1:] or array.dtype.kind not in "biuf":
        raise BadOutput(f"{name} of shape {array.shape} and type {array.dtype}, but its space is {space}")
    if array.dtype.kind == "f" and not is_finite(array):
        raise BadOutput(f"{name} {NAN_OBS}")
    batch[lane] = array
    if array.dtype != batch.dtype:
        stored = batch[lane]
        if not (is_finite(stored) if batch.dtype.kind == "f" else (stored == array).all()):
            raise BadOutput(f"{name} with values that {batch.dtype} can't hold: scale it, or widen the space's type")
