"""One collector plays a whole game. These share its acting out among the groups, and its steps among their storage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.common.spaces import zeros
from rl.common.tree import Batch, Tree, put, take, to_numpy, to_tensors, tree_map
from rl.data.collect.acting import call_act_fn
from rl.data.collect.actors import Actor, act_fn_of, checked_actor, takes_masks
from rl.data.collect.boundary import Boundary, require_rows
from rl.data.collect.collector import Collector
from rl.data.step import Rows, Step
from rl.envs.multi_agent.groups import GroupEnv
from rl.envs.vector.base import VecEnv
from rl.errors import UsageError

GroupActFn = Callable[[Tree, Tree, Tensor | None], Mapping[str, Tree]]


class JointActFn:
    """The game's `act_fn`. Its recurrent state is a dict by group."""

    def __init__(self, game: VecEnv, envs: Mapping[str, GroupEnv]) -> None:
        self.envs, self._game = envs, game
        self.act_fns: dict[str, GroupActFn] = {}
        self._limits = {
            name: Boundary(env.single_observation_space, env.single_action_space, env.num_envs).actions
            for name, env in envs.items()
        }

    def seat(self, name: str, actor: Actor, generator: torch.Generator, deterministic: bool) -> None:
        """Let a policy or a script play a group."""
        try:
            actor = checked_actor(actor, self.envs[name])
        except UsageError as error:
            raise UsageError(f"for the group {name}, {error}") from None
        act, has_masks = act_fn_of(actor, self.envs[name], generator, deterministic), takes_masks(actor)
        self.act_fns[name] = lambda obs, state, mask: act(obs, state, mask if has_masks else None)

    def __call__(self, obs: Tree, state: Tree = None, action_mask: Tensor | None = None) -> Batch:
        actions, states = zeros(self._game.single_action_space, self._game.num_envs), {}
        for name, env in self.envs.items():
            own_state = take(state[name], env.lanes) if state and name in state else None
            outputs = self.act_fns[name](env.observations(obs), own_state, env.masks(action_mask))
            put(env.part_of(actions), env.lanes, self._limits[name].legal_actions(to_numpy(outputs["action"])))
            if outputs.get("state") is not None:
                states[name] = self._in_all_lanes(outputs["state"], env)
        return {"action": actions, "state": states or None}

    def _in_all_lanes(self, state: Tree, env: GroupEnv) -> Tree:
        def spread(rows: Tensor) -> Tensor:
            whole = rows.new_zeros(self._game.num_envs, *rows.shape[1:])
            whole[env.lanes] = rows
            return whole

        return tree_map(lambda rows: spread(rows if isinstance(rows, Tensor) else to_tensors(rows)), state)


class GroupCollector(Collector):
    """What a group's data manager takes for its collector. The game's own holds the episodes and their state."""

    env: GroupEnv
    game: Collector
    take_step: Callable[[Sequence[int]], Step]
    """Steps these lanes of the game, once every group has asked."""

    def _set_up(self) -> None:
        self._outputs: Batch = {}
        self._copies: list[int] = []
        self.mask_is_observed = self.boundary.observes_masks
        self.was_restricted = False
        """Whether a mask has ruled anything out. If only other groups have masks, this one's allow everything."""

    @property
    def holds_env(self) -> bool:
        return self.game.holds_env

    @property
    def lengths(self) -> list[int]:
        lengths: list[int] = np.array(self.game.lengths)[self.env.lanes].tolist()
        return lengths

    @property
    def starting(self) -> Sequence[int] | Rows:
        if isinstance(starting := self.game.starting, Tensor):
            return starting[self.env.lanes]
        return self._own(starting)

    def follow(self) -> None:
        """Catch up with the game."""
        game, env = self.game, self.env
        self.running = np.array(game.running)[env.lanes]
        if not game.holds_env:  # only then are they read
            self.obs, self.state = env.observations(game.obs), self._state_in(game.state)

    def take_episodes(self) -> None:
        place = {lane: own for own, lane in enumerate(self.env.lanes.tolist())}
        self.episodes = [replace(each, lane=place[each.lane]) for each in self.game.episodes if each.lane in place]
        self.obs = self.env.observations(self.game.obs)

    def act(self, obs: Tree, state: Tree, mask: Tensor | None) -> Batch:
        """For the `JointActFn`."""
        outputs = self._outputs = self.ask(obs, state, mask if self._wants_masks else None)
        require_rows(outputs, self.env.num_envs)
        return outputs

    def ask(self, obs: Tree, state: Tree, mask: Tree) -> Batch:
        obs, state, mask = (None if tree is None else self.tensors_of(tree) for tree in (obs, state, mask))
        outputs = call_act_fn(self.act_fn, obs, state, mask, self.needs_state)
        copied = self.game.tensors_of if self.env.properties.device else to_numpy
        return {key: copied(value) for key, value in outputs.items() if value is not None}

    def step(self, lanes: Sequence[int] | None = None, *, times: int = 1) -> Step:
        game, env = self.game, self.env
        copies = [] if lanes is None else super().copies_of(lanes)
        step = self.take_step([lane for copy in copies for lane in game.lanes_of(copy)] or game.all_lanes)
        outputs, self._copies = self._outputs, game.copies_of(step.lanes)
        if "state" in outputs:
            before = self._state_in(step.outputs["state"])
            outputs["state"] = tree_map(lambda rows: rows * 0, outputs["state"]) if before is None else before
        if "info" in step.outputs:
            outputs["info"] = take(step.outputs["info"], env.lanes)
        if self._wants_masks and "action_mask" in step.outputs:
            outputs["action_mask"], self.mask = env.masks(step.outputs["action_mask"]), env.masks(step.next_mask)
            self.was_restricted = self.was_restricted or not outputs["action_mask"].all()
        rows: dict[str, Any] = {
            name: None if (flags := getattr(step, name)) is None else flags[env.lanes]
            for name in ("reward", "terminated", "truncated", "began", "ended")
        }
        rows |= {"obs": env.observations(step.obs), "next_obs": env.observations(step.next_obs), "infos": None}
        rows |= {"next_state": self._state_in(step.next_state), "next_mask": self.mask}
        return replace(step, lanes=self._own(step.lanes), outputs=outputs, **rows)

    def copies_of(self, lanes: Any) -> list[int]:
        """Those that stepped last, since a game may end after this group has left it."""
        return self._copies

    def is_over(self, copy: int) -> bool:
        return self.game.is_over(copy)

    def stagger_episodes(self) -> None:
        """That is the game's to do."""

    def tensors_of(self, tree: Tree) -> Tree:
        return self.game.tensors_of(tree)

    def state_dict(self) -> dict[str, Any]:
        return {"running": list(map(bool, self.running)), "was_restricted": self.was_restricted}

    def load_state_dict(self, saved: dict[str, Any]) -> bool:
        self.was_restricted = saved["was_restricted"]
        return True

    def _own(self, lanes: Any) -> list[int]:
        flags = np.zeros(self.game.env.num_envs, bool)
        flags[list(lanes)] = True
        own: list[int] = np.flatnonzero(flags[self.env.lanes]).tolist()
        return own

    def _state_in(self, state: Tree) -> Tree:
        return take(state[self.env.name], self.env.lanes) if state and self.env.name in state else None
