"""Stacks observations for a replay buffer whose environment doesn't stack its own."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from rl._spaces import space_tree
from rl._tree import Array, Tree, tree_map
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
        super().__init__(env.num_envs, traits, env.leases)
        self.env, self._length = env, length
        self._structure = space_tree(env.single_observation_space)
        self._stacks: dict[int, Tree] = {}

    def claim(self, token: int) -> None:
        self.env.claim(token)

    def begin(self, origins: Mapping[int, Origin]) -> Iterator[tuple[int, Start]]:
        for lane, start in self.env.begin(origins):
            self._stacks[lane] = tree_map(lambda _, frame: np.stack([frame] * self._length), self._structure, start.obs)
            yield lane, start._replace(obs=self._stacks[lane])

    def advance(self, lanes: Sequence[int], actions: Any) -> list[Outcome]:
        outcomes = []
        for lane, outcome in zip(lanes, self.env.advance(lanes, actions), strict=True):
            self._stacks[lane] = tree_map(
                lambda stack, frame: np.stack([*stack[1:], frame]), self._stacks[lane], outcome[0]
            )
            outcomes.append((self._stacks[lane], *outcome[1:]))
        return outcomes

    def call_first(self, method: str, *args: Any) -> Any:
        return self.env.call_first(method, *args)

    def get_images(self) -> list[Array | None]:
        return self.env.get_images()

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()
