"""Views of a game in which each observation also has the game's state, or the agent's id."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces

from rl.common.added_inputs import AGENT_ID, STATE, has_added, space_with_added, with_added
from rl.common.spaces import Space, zeros
from rl.common.tree import Array, Tree, take
from rl.common.validation import require
from rl.envs.multi_agent.lanes import MultiAgentVecEnv
from rl.envs.multi_agent.unlike_agents import own_part, parts_of
from rl.envs.vector.base import Origin, Outcome, Ownership, Start, VecEnv
from rl.envs.vector.batched import BatchedVecEnv, Outcomes, Starts


def with_added_inputs(env: VecEnv, state: bool | Literal["observations"], ids: bool) -> VecEnv:
    """The state is the game's `state()`, or else each agent's observation and then which of them are in the game."""
    if not (state or ids) or has_added(env.single_observation_space):
        return env
    require(
        env.properties.agents,
        f"{'central_critic' if state else 'agent_ids'} is for games with several agents, such as PettingZoo's parallel "
        "environments: turn it off" + ", and see critic_only for what only the critic sees" * bool(state),
    )
    return _Lanes(env, state, ids) if isinstance(env, MultiAgentVecEnv) else _Batches(env, state, ids)


class _View(VecEnv):
    def _show(self, env: VecEnv, state: Space | None, ids: bool) -> None:
        self._width, self._parts = len(env.properties.agents), parts_of(env)
        added = {STATE: state} if state else {}
        added |= {AGENT_ID: spaces.Discrete(self._width)} if ids else {}
        space, self._added = space_with_added(env.single_observation_space, added), tuple(added)
        properties = dataclasses.replace(env.properties, observation_space=space, stack_size=None)
        VecEnv.__init__(self, env.num_envs, properties, env.ownerships)
        for name in "source", "takes_any_count", "is_simulator", "time_limit", "metrics":
            setattr(self, name, getattr(env, name))

    def _with(self, obs: Tree, state: Tree, agent_id: Any) -> Tree:
        return with_added(obs, {key: state if key == STATE else agent_id for key in self._added})

    @staticmethod
    def _all_observations(env: VecEnv) -> Space:
        count = len(env.properties.agents)
        each = [own_part(env.single_observation_space, parts_of(env), place) for place in range(count)]
        return spaces.Tuple([*each, spaces.MultiBinary(count)])


class _Lanes(_View, MultiAgentVecEnv):
    def __init__(self, env: MultiAgentVecEnv, state: bool | str, ids: bool) -> None:
        MultiAgentVecEnv.__init__(self, env.games)
        self.claim(Ownership.new_token())
        own = env.games.call_first("find_state_space") if state is True else None
        self._show(env, own or (self._all_observations(env) if state else None), ids)
        self._asks_the_game, self._absent = own is not None, take(zeros(env.single_observation_space, 1), 0)
        self._states: dict[int, Tree] = {}  # by copy, for the agents that are in the game

    def begin(self, origins: Mapping[int, Origin]) -> Iterator[tuple[int, Start]]:
        starts, width = dict(super().begin(origins)), self._width
        new = sorted({lane // width for lane in origins})
        self._states |= self._states_of(new, {lane: start.obs for lane, start in starts.items()})
        for lane, start in starts.items():
            yield lane, start._replace(obs=self._with(start.obs, self._states.get(lane // width), lane % width))

    def advance(self, lanes: Sequence[int], actions: Any) -> list[Outcome]:
        outcomes, width = dict(zip(lanes, super().advance(lanes, actions), strict=True)), self._width
        games = sorted({lane // width for lane in lanes})
        alive = {lane: outcome[0] for lane, outcome in outcomes.items() if not outcome[2]}
        alive |= {game * width + at: own[0] for game in games for at, own in self._arrivals.get(game, {}).items()}
        # An agent that is cut off bootstraps from the game as it would have gone on. For the others it has left.
        last = self._states_of(games, alive)
        staying = {lane: obs for lane, obs in alive.items() if lane not in outcomes or not outcomes[lane][3]}
        self._states |= last if self._asks_the_game or len(staying) == len(alive) else self._states_of(games, staying)
        return [
            (self._with(own[0], (last if own[3] else self._states).get(lane // width), lane % width), *own[1:])
            for lane, own in outcomes.items()
        ]

    def _states_of(self, games: list[int], seen: Mapping[int, Tree]) -> dict[int, Tree]:
        """`seen` has the observations of the lanes that are in their games. The others are masked."""
        if STATE not in self._added or not games:
            return {}
        if self._asks_the_game:
            return dict(zip(games, self.games.call_each(games, "state"), strict=True))
        states = {}
        for game in games:
            lanes = range(game * self._width, (game + 1) * self._width)
            each = [own_part(seen.get(lane, self._absent), self._parts, at) for at, lane in enumerate(lanes)]
            states[game] = *each, np.array([lane in seen for lane in lanes], np.int8)
        return states


class _Batches(_View, BatchedVecEnv):
    """For a simulator, whose agents are all there all the time."""

    def __init__(self, env: Any, state: bool | str, ids: bool) -> None:
        self._show(env, self._all_observations(env) if state else None, ids)
        self.env, self.resets, self._ours = env, env.resets, None
        self._ids = torch.arange(self.num_envs, device=env.properties.device) % self._width
        self._first_lanes = torch.arange(self.num_envs, device=env.properties.device) - self._ids

    def reset_all(self, seed: int | None) -> Starts:
        obs, infos = self.env.reset_all(seed)
        return Starts(self._completed(obs), infos)

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        outcome: Outcomes = self.env.step_all(actions, info_keys)
        return outcome._replace(obs=self._completed(outcome.obs), final_obs=self._completed(outcome.final_obs))

    def stagger(self, shares: torch.Tensor) -> bool:
        return bool(self.env.stagger(shares))

    def save_state(self) -> Any:
        return self.env.save_state()

    def restore_state(self, state: Any) -> bool:
        return bool(self.env.restore_state(state))

    def get_images(self) -> list[Array | None]:
        return list(self.env.get_images())

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def _completed(self, obs: Tree) -> Tree:
        places = range(self._width if STATE in self._added else 0)
        each = [take(own_part(obs, self._parts, at), self._first_lanes + at) for at in places]
        return self._with(obs, (*each, self._ids.new_ones(self.num_envs, self._width, dtype=torch.int8)), self._ids)
