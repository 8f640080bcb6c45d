"""Sorts a game's agents into groups, and gives each group its own lanes and spaces."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

import numpy as np
import torch
from gymnasium import spaces

from rl.common.added_inputs import AGENT_ID, STATE, added_part, space_with_added, with_added, without_added
from rl.common.spaces import choice_counts
from rl.common.tree import Tree, take
from rl.common.validation import require, suggest
from rl.envs.multi_agent.unlike_agents import PARTS, own_part, parts_of
from rl.envs.vector.base import Start, VecEnv

Groups: TypeAlias = Mapping[str, tuple[str, ...]]
"""The agents of each group, by their names."""


def find_groups(env: VecEnv, rules: Iterable[str] = ()) -> Groups:
    """A rule is NAME=AGENTS+AGENTS, or AGENTS alone: a name, a name without its number, or a pattern with * or ?.

    The other agents are grouped by their names without the numbers, as far as their spaces are the same.
    """
    agents, parts = env.properties.agents, parts_of(env)
    require(agents, "groups are for games with several agents, as PettingZoo's parallel ones are: leave them out")
    groups: dict[str, tuple[str, ...]] = {}
    for rule in rules:
        name, equals, patterns = rule.rpartition("=")
        name = name if equals else _as_name(patterns)
        require(re.fullmatch(r"[^\W\d][\w-]*", name), f"a group's name is a word, such as team_1: rename {name!r}")
        require(name.casefold() not in map(str.casefold, groups), f"two groups are named {name}: rename one")
        found = {agent for pattern in patterns.split("+") for agent in _matching(pattern, agents)}
        for other, own in groups.items():
            require(found.isdisjoint(own), f"{min(found & {*own}, default='')} is in {other} and in {name}: choose one")
        groups[name] = tuple(agent for agent in agents if agent in found)
    rest: dict[tuple[str, str], list[str]] = {}
    for place, agent in enumerate(agents):
        if not any(agent in own for own in groups.values()):
            rest.setdefault((_stem(agent), parts[place].key if parts else ""), []).append(agent)
    for (stem, _), alike in rest.items():
        name = _as_name(stem if stem and [other for other, _ in rest].count(stem) == 1 else alike[0])
        while name.casefold() in map(str.casefold, groups):  # it names files
            name += "_"
        groups[name] = tuple(alike)
    return groups


def _matching(pattern: str, agents: Sequence[str]) -> list[str]:
    found = [pattern] if pattern in agents else [a for a in agents if pattern == _stem(a) or fnmatchcase(a, pattern)]
    require(found, f"no agent of this game is named {pattern!r}: {suggest(pattern, agents)}")
    return found


def _stem(agent: str) -> str:
    return re.sub(r"[\W_]*\d*$", "", agent)


def _as_name(text: str) -> str:
    name = re.sub(r"\W+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"agent_{name}".rstrip("_")


class GroupEnv(VecEnv):
    """A group's share of a game. It is not stepped by itself: it picks the group's rows out of the game's."""

    def __init__(self, game: VecEnv, name: str, agents: Sequence[str]) -> None:
        everyone, self._parts = game.properties.agents, parts_of(game)
        for agent in agents:
            require(agent in everyone, f"the group {name} has {agent}, but this game has {', '.join(everyone)}")
        places = [everyone.index(agent) for agent in agents]
        self.game, self.name, self._place = game, name, places[0]
        self.lanes = (np.arange(game.copies)[:, None] * len(everyone) + places).ravel()
        """The game's lane for each of this group's."""
        whole, action_space = game.single_observation_space, self.part_of(game.single_action_space)
        added = {
            STATE: added_part(whole, STATE),
            AGENT_ID: added_part(whole, AGENT_ID) and spaces.Discrete(len(agents)),
        }
        self._added = {key: space for key, space in added.items() if space is not None}
        metadata = {key: value for key, value in game.metadata.items() if key != PARTS}
        self._choices = slice(None)
        if self._parts:
            key, *own_spaces = self._parts[self._place]
            for agent, place in zip(agents, places, strict=True):
                require(
                    self._parts[place].key == key,
                    f"the group {name} shares a policy, but {agents[0]} has the spaces {own_spaces} and {agent} has "
                    f"{list(self._parts[place][1:])}: put them into different groups",
                )
            if preprocessing := metadata.get("preprocessing"):
                own = dict(zip(("observation_space", "action_space"), own_spaces, strict=True))
                metadata["preprocessing"] = dataclasses.replace(preprocessing, **own)
            counts = {part.key: choice_counts(game.single_action_space[part.key]).sum() for part in self._parts}  # type: ignore[index]
            first = sum(count for other, count in counts.items() if other < key)
            self._choices = slice(first, first + counts[key])
        properties = dataclasses.replace(
            game.properties,
            observation_space=space_with_added(self.part_of(without_added(whole)), self._added),
            action_space=action_space,
            metadata=metadata,
            agents=tuple(agents),
            has_goals=False,
        )
        super().__init__(len(self.lanes), properties, game.ownerships)
        self._has_choices = len(choice_counts(action_space)) > 0

    def part_of(self, tree: Tree) -> Tree:
        return own_part(tree, self._parts, self._place)

    def observations(self, obs: Tree) -> Tree:
        """From those of all the game's lanes, as arrays or tensors."""
        own = take(self.part_of(without_added(obs)), self.lanes)
        added = {STATE: take(obs[STATE], self.lanes)} if STATE in self._added else {}
        if AGENT_ID in self._added:
            ids, like = np.arange(self.num_envs) % len(self.properties.agents), obs[AGENT_ID]
            added[AGENT_ID] = like.new_tensor(ids) if isinstance(like, torch.Tensor) else ids
        return with_added(own, added) if added else own

    def masks(self, mask: Tree) -> Tree:
        """Likewise. None where there are none."""
        return mask[self.lanes, self._choices] if mask is not None and self._has_choices else None

    def sample_starts(self, seed: int | None) -> Iterable[Start]:
        return self.game.sample_starts(seed)
