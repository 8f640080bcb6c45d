"""PettingZoo's parallel environments, which are recognised by their shape."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np

from rl.common.spaces import Space
from rl.common.tree import Tree
from rl.common.validation import require
from rl.envs.multi_agent.unlike_agents import PARTS, AmongUnlike, find_parts
from rl.envs.vector.base import Info, Outcome, Ownership
from rl.envs.wrappers.encodable import only_encodable
from rl.envs.wrappers.layers import layers
from rl.errors import EnvError, UsageError

Preprocessing: TypeAlias = Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]
Arrivals: TypeAlias = dict[int, tuple[Tree, Info]]
"""The first observation and info of each agent that enters the game, by its place in `possible_agents`."""

PAID_AFTER_LEAVING = (
    "{} got a reward after it had left the game, when its last transition can no longer earn it: "
    "keep it in the game until it is paid, or pay it on its last step"
)
BLACK_DEATH = (
    "black_death_v3 makes up steps for agents that have left, which would be learned from, and hides how the game "
    "ends: leave it out, since agents may leave without it"
)


class GameStep(NamedTuple):
    outcomes: dict[int, Outcome]  # of the agents that acted
    arrivals: Arrivals
    idle_rewards: dict[int, float]  # of the agents that did not act
    paid_after_leaving: list[str]  # those of them that have acted in this game, and are not coming back just now


def is_multi_agent(env: Any) -> bool:
    """Whether its spaces are functions of the agent, as PettingZoo's are."""
    return not inspect.isclass(env) and callable(getattr(env, "observation_space", None)) and hasattr(env, "step")


def is_turn_based(env: Any) -> bool:
    return is_multi_agent(env) and hasattr(env, "agent_iter")


def spaces_of_agents(env: Any) -> list[tuple[Space, Space]]:
    """Each agent's observation space and action space."""
    agents = getattr(env, "possible_agents", ())
    require(agents, f"{env} has no possible_agents: list there every agent that can ever take part")
    return [(env.observation_space(agent), env.action_space(agent)) for agent in agents]


class ParallelGame(gym.Env[Any, Any]):
    """A whole game as one environment, which can then be stepped here or in a worker like any other.

    It takes `{place: action}`, and its "observations" are `Arrivals` and `GameStep`s, which `MultiAgentVecEnv`
    shares out among the lanes. The spaces are one agent's. `preprocess` wraps each agent's view of the game.
    """

    def __init__(self, env: Any, preprocess: Preprocessing | None = None, time_limit: int | None = None) -> None:
        _require_simultaneous_moves(env)
        require(not _has_wrapper(env, "black_death_par"), BLACK_DEATH)
        own_spaces = spaces_of_agents(env)
        self.env, self.agents, self.time_limit = env, tuple(env.possible_agents), time_limit
        self._rl_ownership = Ownership.shared_with(env)
        self._seats = [_Seat(*own) for own in own_spaces]
        self.views = [only_encodable(preprocess(seat) if preprocess else seat) for seat in self._seats]
        self.metadata = dict(getattr(env, "metadata", None) or {})
        if parts := find_parts(self.agents, own_spaces):
            views = {part.key: view for part, view in zip(parts, self.views, strict=True)}
            self.views = [AmongUnlike(view, part.key, views) for part, view in zip(parts, self.views, strict=True)]
            self.metadata[PARTS] = parts
        self.observation_space, self.action_space = self.views[0].observation_space, self.views[0].action_space
        self.render_mode = render_mode_of(env)
        self._places = {agent: place for place, agent in enumerate(self.agents)}
        self._age, self._have_acted = 0, set[Any]()

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Arrivals, Info]:
        super().reset(seed=seed)
        # These environments keep their generators anywhere. With a seed from ours, a resume can repeat the game.
        result = self.env.reset(seed=int(self.np_random.integers(2**31)) if seed is None else seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise EnvError(f"the reset() of {self.env} returned {result!r:.60}: return (observations, infos), as dicts")
        if not self.env.agents:
            raise EnvError(f"{self.env} has no agents after its reset(): list those that start in its agents")
        self._age, self._have_acted = 0, set()
        return {self._place(agent): self._arrive(agent, *result) for agent in self.env.agents}, {}

    def step(self, action: Mapping[int, Any]) -> tuple[GameStep, float, bool, bool, Info]:
        moves = {self.agents[place]: _unwrapped_action(self.views[place], own) for place, own in action.items()}
        result = self.env.step(moves)
        if not (len(result) == 5 and all(isinstance(part, Mapping) for part in result)):
            raise EnvError(
                f"the step() of {self.env} returned {result!r:.60}: return the observations, rewards, terminations, "
                "truncations and infos, as five dicts by agent"
            )
        observations, rewards, terminations, truncations, infos = result
        self._have_acted.update(moves)
        self._age += 1
        is_cut, remaining = self._age == self.time_limit, set(self.env.agents)
        outcomes = {}
        for place, own in action.items():
            agent, seat = self.agents[place], self._seats[place]
            terminated, truncated = bool(terminations.get(agent)), bool(truncations.get(agent))
            if agent not in rewards or not (terminated or truncated or agent in remaining):
                problem = "left with neither flag set" if agent in rewards else "acted but got no reward"
                raise EnvError(
                    f"in {self.env}, {agent} {problem}: report every agent that acted, and on its last step set its "
                    "termination or truncation"
                )
            # Nothing is learned from the observation after a termination, so it may be missing.
            obs = (
                seat.outcome[0] if terminated and agent not in observations else self._observation(agent, observations)
            )
            seat.outcome = obs, rewards[agent], terminated, truncated or is_cut, infos.get(agent, {})
            outcomes[place] = self.views[place].step(own)
        arrivals = {
            self._place(agent): self._arrive(agent, observations, infos)
            for agent in self.env.agents
            if not (is_cut or self._place(agent) in action or terminations.get(agent) or truncations.get(agent))
        }
        idle = {agent: float(reward) for agent, reward in rewards.items() if agent not in moves and reward}
        late = [str(agent) for agent in idle if agent in self._have_acted and agent not in remaining]
        idle_rewards = {self._place(agent): reward for agent, reward in idle.items()}
        return GameStep(outcomes, arrivals, idle_rewards, late), 0.0, False, False, {}

    def state(self) -> Tree:
        return copy.deepcopy(self.env.state())

    def find_state_space(self) -> Space | None:
        """None if the game has no `state()`, which only a call shows. That takes a reset."""
        if not callable(getattr(self.env, "state", None)):
            return None
        self.reset(seed=0)
        try:
            state = self.state()
        except NotImplementedError:
            return None
        except TypeError:
            if callable(getattr(self.env, "unwrapped", self.env).state):
                raise
            return None  # some of PettingZoo's games keep a dict under that name, below their wrappers
        if isinstance(declared := getattr(self.env, "state_space", None), gym.Space):
            return declared
        require(np.asarray(state).dtype.kind in "biuf", f"the state() of {self.env} is no array: give it a state_space")
        return gym.spaces.Box(-np.inf, np.inf, np.shape(state))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _place(self, agent: Any) -> int:
        if agent not in self._places:
            raise EnvError(f"{agent!r} has entered {self.env}, but is not among its possible_agents: list it there")
        return self._places[agent]

    def _observation(self, agent: Any, observations: Mapping[Any, Tree]) -> Tree:
        if agent not in observations:
            raise EnvError(
                f"{self.env} gave no observation for {agent}: give one for each of its agents, and for those that "
                "were just truncated"
            )
        return observations[agent]

    def _arrive(self, agent: Any, observations: Mapping[Any, Tree], infos: Any) -> tuple[Tree, Info]:
        place = self._place(agent)
        self._seats[place].outcome = self._observation(agent, observations), 0.0, False, False, infos.get(agent, {})
        return self.views[place].reset()


class _Seat(gym.Env[Any, Any]):
    """Passes on what the game has just given one agent, so that Gymnasium's wrappers can work on it."""

    outcome: Outcome

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        return self.outcome[0], self.outcome[4]

    def step(self, action: Any) -> Outcome:
        return self.outcome


def render_mode_of(env: Any) -> str | None:
    """Not every one of PettingZoo's and SuperSuit's wrappers passes it on."""
    return getattr(env, "render_mode", None) or getattr(getattr(env, "unwrapped", env), "render_mode", None)


def _unwrapped_action(view: gym.Env[Any, Any], action: Any) -> Any:
    while isinstance(view, gym.Wrapper):
        action, view = view.action(action) if isinstance(view, gym.ActionWrapper) else action, view.env
    return action


def _require_simultaneous_moves(env: Any) -> None:
    self_play = (
        "train it as rl.envs.SelfPlay(game, opponent), which plays the other seats; from the command, and against "
        "random play, that is rl.envs:SelfPlay --env-arg game=ID"
    )
    if is_turn_based(env):
        is_simultaneous = getattr(env, "metadata", {}).get("is_parallelizable")
        cure = "use its parallel_env(), or pettingzoo.utils.aec_to_parallel(env)" if is_simultaneous else self_play
        raise UsageError(f"{env} has PettingZoo's turn-based (AEC) interface: {cure}")
    require(
        not _has_wrapper(env, "turn_based_aec_to_parallel_wrapper"),
        f"{env} ignores the actions of all but one agent, which would be learned from all the same: {self_play}",
    )


def _has_wrapper(env: Any, name: str) -> bool:
    return any(type(layer).__name__ == name for layer in layers(env))
