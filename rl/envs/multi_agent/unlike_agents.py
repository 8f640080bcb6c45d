"""A game whose agents have different spaces, as one vector environment.

Its observations and actions are Dicts with a part for each pair of spaces, under the name of the first agent that has
it. A lane uses its own agent's part. No network sees the others, since a group is shown its own alone.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import spaces

from rl.common.spaces import Space, has_mask_part, zeros
from rl.common.tree import Tree, take
from rl.envs.vector.base import Info, Outcome, VecEnv
from rl.envs.wrappers.actions import observed_mask
from rl.errors import UsageError

PARTS = "parts_of_agents"  # in the metadata


class Part(NamedTuple):
    """An agent's key in the Dicts, and its spaces before any preprocessing."""

    key: str
    observation_space: Space
    action_space: Space


def find_parts(agents: Sequence[Any], own_spaces: Sequence[tuple[Space, Space]]) -> tuple[Part, ...]:
    """One for each agent, or none if they are all alike."""
    parts = tuple(Part(str(agents[own_spaces.index(own)]), *own) for own in own_spaces)
    return parts if len({part.key for part in parts}) > 1 else ()


def parts_of(env: VecEnv) -> tuple[Part, ...]:
    return tuple(env.metadata.get(PARTS, ()))


def own_part(tree: Any, parts: Sequence[Part], place: int) -> Any:
    """Of the game's observations, actions or their spaces, those of the agent at `place`."""
    return tree[parts[place].key] if parts else tree


class AmongUnlike(gym.ActionWrapper[Any, Any, Any]):
    """Gives one agent's view the spaces of the whole game. `views` has one agent's view for each key."""

    def __init__(self, view: gym.Env[Any, Any], key: str, views: dict[str, gym.Env[Any, Any]]) -> None:
        super().__init__(view)
        self.observation_space = spaces.Dict({name: own.observation_space for name, own in views.items()})
        self.action_space = spaces.Dict({name: own.action_space for name, own in views.items()})
        self._key, self._blank = key, take(zeros(self.observation_space, 1), 0)
        self._observes_masks = has_mask_part(view.observation_space, view.action_space)

    def action(self, action: Any) -> Any:
        return action[self._key]

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Tree, Info]:
        return self._in_its_part(*self.env.reset())

    def step(self, action: Any) -> Outcome:
        obs, reward, terminated, truncated, info = super().step(action)
        obs, info = self._in_its_part(obs, info)
        return obs, reward, terminated, truncated, info

    def _in_its_part(self, obs: Tree, info: Info) -> tuple[Tree, Info]:
        if "action_mask" in info:
            info = {**info, "action_mask": {self._key: info["action_mask"]}}
        elif self._observes_masks:
            with contextlib.suppress(UsageError):  # the group's collector refuses it, unless masks are off
                info = {**info, "action_mask": {self._key: observed_mask(self.env.action_space, obs["action_mask"])}}
        return {**self._blank, self._key: obs}, info
