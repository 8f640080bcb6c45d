"""Asks a goal environment what its steps would have given for other goals. It runs in the environment's process."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rl.common.tree import Array, Tree, take

Find = Callable[[str], Any]


class Question(NamedTuple):
    """The arguments of `compute_reward` and its like, with a row for each step."""

    achieved: Tree
    desired: Tree
    infos: Array


class Answer(NamedTuple):
    """A value for each step. None if the environment lacks the method, or if it failed in every way of calling it."""

    values: Array | None
    problems: tuple[str, ...] = ()


def as_batch(method: Callable[..., Any], question: Question) -> Any:
    """Stable-Baselines3's convention, which many environments follow. The infos are an array of dicts."""
    return method(*question)


def one_by_one(method: Callable[..., Any], question: Question) -> Any:
    """All that Gymnasium-Robotics promises. Given a batch, its mazes' `compute_terminated` returns one flag."""
    achieved, desired = (
        goals if isinstance(goals, np.ndarray) else [take(goals, row) for row in range(len(question.infos))]
        for goals in question[:2]
    )
    return list(map(method, achieved, desired, question.infos))


def answer(find: Find, name: str, question: Question, ways: Sequence[Callable[..., Any]]) -> Answer:
    """The results of the method `name`, by the first of `ways` that works."""
    method, count, problems = find(name), len(question.infos), list[str]()
    for way in ways if method else ():
        given = "a batch" if way is as_batch else "one step"
        try:
            results = np.asarray(way(method, question))
            if results.dtype == object and all(result is None for result in results.flat):  # a body of `pass`
                return Answer(None)
            values = results.astype(float).ravel()
        except NotImplementedError:  # as in GoalEnv itself
            return Answer(None)
        except Exception as error:
            problems.append(f"given {given}, it raised {type(error).__name__}: {error}")
            continue
        if len(values) == count:
            return Answer(_transformed(find, values) if name == "compute_reward" else values, tuple(problems))
        problems.append(f"given {given}, it gave {len(values)} values for {count} goals")
    return Answer(None, tuple(problems))


def _transformed(find: Find, rewards: Array) -> Array:
    """After the `TransformReward` and `ClipReward` wrappers that are above `compute_reward`."""
    outermost, wrappers = find("reward"), []
    layer = outermost.__self__ if inspect.ismethod(outermost) else None
    while isinstance(layer, gym.Wrapper) and not hasattr(layer, "compute_reward"):
        if isinstance(layer, gym.wrappers.TransformReward):
            wrappers.append(layer)
        layer = layer.env
    owner = find("compute_reward").__self__ if wrappers and inspect.ismethod(find("compute_reward")) else layer
    if not wrappers or owner is not layer:  # a wrapper further out has a compute_reward of its own
        return rewards
    distinct, places = np.unique(rewards, return_inverse=True)
    for wrapper in reversed(wrappers):
        distinct = np.array([float(wrapper.reward(reward)) for reward in distinct])
    return distinct[places]
