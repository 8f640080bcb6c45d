"""Stacks observations for a replay buffer whose environment doesn't stack its own."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from rl.common.spaces import space_tree
from rl.common.tree import Array, Tree, tree_map
from rl.envs.vector import Origin, Outcome, Start, VecEnv
from rl.nn.encoders import image_axes


def with_history(env: VecEnv, length: int) -> VecEnv:
    """`env` if its observations are stacks of `length` frames already, or else a view of it where they are."""
    space = env.single_observation_space
    axes = image_axes(space)
    looks_stacked = axes is not None and axes[0] > 0 and (space.shape or ())[0] == length
    return env if length in (1, env.traits.stack_size) or looks_stacked else _Stacked(env, length)


class _Stacked(VecEnv):
    def __init__(self, env: VecEnv, length: int) -> None:
        space = batch_space(env.single_observation_space, length)
        traits = dataclasses.replace(env.traits, observation_space=space, stack_size=length)
        super().__init__(env.num_envs, traits, env.ownerships)
        self.env, self._length = env, length
        self._structure = space_tree(env.single_observation_space)
        self._stacks: dict[int, Tree] = {}

    def claim(self, token: int) -> None:
        self.env.claim(token)

    def begin(self, origins: Mapping[int, Origin]) -> Iterator[tuple[int, Start]]:
        for lane, start in self.env.begin(origins):
            yield lane, start._replace(obs=self._push(lane, start.obs, is_first=True))

    def advance(self, lanes: Sequence[int], actions: Any) -> list[Outcome]:
        outcomes = zip(lanes, self.env.advance(lanes, actions), strict=True)
        return [(self._push(lane, outcome[0], is_first=False), *outcome[1:]) for lane, outcome in outcomes]

    def call_first(self, method: str, *args: Any) -> Any:
        return self.env.call_first(method, *args)

    def run_beside_first(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.env.run_beside_first(function, *args)

    def get_images(self) -> list[Array | None]:
        return self.env.get_images()

    def first_image(self) -> Array | None:
        return self.env.first_image()

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def _push(self, lane: int, obs: Tree, *, is_first: bool) -> Tree:
        try:
            if is_first:
                stack = tree_map(lambda _, frame: np.stack([frame] * self._length), self._structure, obs)
            else:
                stack = tree_map(lambda old, frame: np.stack([*old[1:], frame]), self._stacks[lane], obs)
        except (IndexError, KeyError, TypeError, ValueError):
            return obs  # it doesn't fit its space, which the collector reports with the lane and the step
        self._stacks[lane] = stack
        return stack
