"""What an agent of a game is shown beside its own observation: the central critic's state, and who it is."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from rl.common.spaces import Space
from rl.common.tree import Tree

# No environment's own keys look like these, so they can be taken out again by name.
OWN, STATE, AGENT_ID = "@obs", "@critic", "@agent_id"


def with_added(obs: Tree, added: Mapping[str, Tree]) -> Tree:
    """A Dict keeps its keys, where masks and goals are looked for. Anything else goes under `OWN`."""
    return {**obs, **added} if isinstance(obs, dict) else {OWN: obs, **added}


def space_with_added(space: Space, added: Mapping[str, Space]) -> Space:
    return spaces.Dict(with_added(space.spaces if isinstance(space, spaces.Dict) else space, added)) if added else space


def has_added(obs: Any) -> bool:
    """For an observation or its space."""
    return isinstance(obs, dict | spaces.Dict) and not {OWN, STATE, AGENT_ID}.isdisjoint(obs.keys())


def without_added(obs: Any) -> Any:
    """The game's own observation, or its space."""
    if not has_added(obs):
        return obs
    own = {key: part for key, part in obs.items() if key not in (STATE, AGENT_ID)}
    return own.get(OWN, type(obs)(own))


def added_part(space: Space, key: str) -> Any:
    """Its space, or None."""
    return space.spaces.get(key) if isinstance(space, spaces.Dict) else None
