"""The policies of a game's groups."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from rl.common.spaces import Space
from rl.common.tree import CPU
from rl.common.validation import require, suggest
from rl.errors import UsageError
from rl.nn.policies import Policy


class GroupPolicies(nn.Module):
    """`policies[name]` plays that group, and `policies | {name: actor}` is a copy in which another does.

    `agents` has each group's agents, and the spaces are the whole game's.
    """

    use_action_masks = True

    def __init__(
        self,
        actors: Mapping[str, Callable[..., Any]],
        agents: Mapping[str, tuple[str, ...]],
        observation_space: Space,
        action_space: Space,
    ) -> None:
        super().__init__()
        self.agents, self.observation_space, self.action_space = agents, observation_space, action_space
        for name in actors:
            self.require_group(name)
        self._actors = {name: own_actor(actors[name], name) for name in agents if name in actors}
        self.parts = nn.ModuleList(actor for actor in self._actors.values() if isinstance(actor, nn.Module))

    @property
    def device(self) -> torch.device:
        return next((part.device for part in self.parts if isinstance(part, Policy)), CPU)

    def require_group(self, name: str) -> None:
        require(name in self.agents, f"there is no group {name!r}: {suggest(str(name), self.agents)}")

    def __getitem__(self, name: str) -> Any:
        self.require_group(name)
        require(
            name in self._actors,
            f"a script played the group {name}, and code is not stored: give it again with --player "
            f"{name}=MODULE:FUNCTION, or as policy | {{{name!r}: function}}",
        )
        return self._actors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._actors)

    def keys(self) -> list[str]:
        return list(self._actors)

    def items(self) -> list[tuple[str, Any]]:
        return list(self._actors.items())

    def __or__(self, others: Mapping[str, Callable[..., Any]]) -> "GroupPolicies":
        return GroupPolicies({**self._actors, **others}, self.agents, self.observation_space, self.action_space)

    def forward(self, *_: Any, **__: Any) -> Any:
        raise UsageError(f"each group has a policy of its own: take one, as in policy[{next(iter(self.agents))!r}]")

    predict = forward


def own_actor(actor: Any, name: str) -> Any:
    """A whole run's policies stand for the one of this group."""
    return actor[name] if isinstance(actor, GroupPolicies) else actor
