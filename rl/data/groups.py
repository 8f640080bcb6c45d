"""Collects for the groups of one game, each into the storage of its own data manager."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

import torch

from rl.common.tree import Batch, to_tensors
from rl.common.validation import require
from rl.data.collect.actors import Actor
from rl.data.collect.groups import GroupCollector, JointActFn
from rl.data.manager import Collection, DataManager
from rl.data.step import Step
from rl.envs.multi_agent.groups import GroupEnv
from rl.envs.vector.base import VecEnv


class GroupsDataManager(DataManager):
    """`groups` are data managers on the `GroupEnv`s of `game`. Those that have no entry in `players` learn."""

    period_name = "rollout_length or update_period"

    def __init__(
        self,
        game: VecEnv,
        groups: Mapping[str, DataManager],
        seed: int,
        use_action_masks: bool,
        step_info_keys: Sequence[str],
        before_step: Callable[[], None],
    ) -> None:
        self.groups, self._before_step, first = groups, before_step, next(iter(groups.values()))
        self._act_fn = JointActFn(game, {name: cast(GroupEnv, data.env) for name, data in groups.items()})
        super().__init__(game, self._act_fn, first.device, seed, use_action_masks, 1, step_info_keys)
        self._collectors = {name: cast(GroupCollector, data.collector) for name, data in groups.items()}
        for name, own in self._collectors.items():
            own.game, own.take_step, self._act_fn.act_fns[name] = self.collector, self._take_step, own.act
        self.players: dict[str, Actor] = {}
        self.have_played: set[str] = set()
        """The groups that learn, and had an agent in the game during the latest collection."""
        self._waiting: list[str] = []

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = "players" in vars(self) and any(name in vars(type(data)) for data in self.groups.values())
        require(not is_setting, f"each group has its own data: change {name} in agent.config, or in agent.groups")
        super().__setattr__(name, value)

    @property
    def learners(self) -> dict[str, DataManager]:
        return {name: data for name, data in self.groups.items() if name not in self.players}

    @property
    def period(self) -> int | None:
        return next(iter((self.learners or self.groups).values())).period

    @property
    def warm_up_left(self) -> int:
        return min((data.warm_up_left * self.nenv // data.nenv for data in self.learners.values()), default=0)

    def some_steps(self, count: int) -> Batch:
        """Only the rewards, since the groups' actions differ."""
        found = [steps["reward"] for data in self.learners.values() if (steps := data.some_steps(count))]
        return {"reward": torch.cat([to_tensors(rewards) for rewards in found])[:count]} if found else {}

    def set_player(self, name: str, actor: Actor | None, generator: torch.Generator) -> None:
        """With None the group learns again. A change ends the episodes under way, as truncated."""
        if actor is self.players.get(name):
            return
        if actor is None:
            self._act_fn.act_fns[name] = self._collectors[name].act
            del self.players[name]
        else:
            self._act_fn.seat(name, actor, generator, deterministic=False)
            self.players[name] = actor
        self.collector.release_env()
        self.collector.state = self._paused = None
        self.have_played.discard(name)

    def collect(self) -> int:
        """Play until a group has what it needs for an update. Returns the transitions of all agents."""
        plans = {(data.period, data.episodes_per_update) for data in self.learners.values()}
        require(plans, "every group is frozen or has a player, so none would learn: leave one free")
        require(len(plans) == 1, f"the groups update together: give them the same {self.period_name}")
        return self._collect()

    def share_episodes(self) -> None:
        for own in self._collectors.values():
            own.take_episodes()

    def continue_from(self, old: Self, keep_buffer: bool, warm_up: bool = False) -> None:
        super().continue_from(old, keep_buffer, warm_up)
        self.have_played = old.have_played

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"have_played": sorted(self.have_played)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.have_played = set(state["have_played"])

    def _play(self, collection: Collection) -> Iterator[None]:
        if not collection.taken:
            self.have_played = set()
            for data in self.groups.values():
                data._paused = None
        while not collection.is_complete:
            self._before_step()
            self._waiting = list(self.learners)
            self._collection = collection
            self._take_step(())
            collection.taken += 1
            yield None

    def _take_step(self, lanes: Sequence[int]) -> Step:
        """Each group's manager takes its step inside the one before's, and the innermost steps the game.

        So all of them see the game as it was until they ask for the step, and as it is afterwards.
        """
        if not self._waiting:
            self._step = self.collector.step(lanes)
            self.steps += len(self._step.lanes)
            return self._step
        name = self._waiting.pop()
        data = self.groups[name]
        self._collectors[name].follow()
        own = data._next_collection()
        item = next(data._play(own))
        if item.lanes if isinstance(item, Step) else item:
            data.absorb(item)
            self.have_played.add(name)
        data._paused = None if own.is_complete else own
        self._collection.is_complete |= own.is_complete
        return self._step
