"""One seat of a turn-based game, as a Gymnasium environment."""

import copy
from typing import Any, Protocol

import gymnasium as gym
import torch

from rl.common.spaces import flat_mask
from rl.common.tree import Tree
from rl.common.validation import require
from rl.envs.multi_agent.parallel_game import is_turn_based, render_mode_of, spaces_of_agents
from rl.envs.registry import find_game
from rl.envs.vector.base import Info, Outcome, Ownership
from rl.envs.wrappers.actions import random_legal_action
from rl.errors import EnvError

MOST_DEALS = 1000


class Opponent(Protocol):
    """What `SelfPlay` uses of a policy."""

    @property
    def device(self) -> torch.device: ...

    def predict(
        self, obs: Tree, state: Any, *, action_mask: Any, deterministic: bool, generator: torch.Generator
    ) -> tuple[Any, Any]: ...


class SelfPlay(gym.Env[Any, Any]):
    """A PettingZoo turn-based (AEC) `game`, or its id, in which `opponent` plays every seat but the agent's.

    The agent gets a random seat in each episode, and a step lasts until its next turn. `opponent` is a policy,
    usually an earlier copy of the agent's, whose moves are sampled. None plays random legal moves.
    `render_mode` is for a game that is given by its id.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}

    def __init__(self, game: Any, opponent: Opponent | None = None, *, render_mode: str | None = None) -> None:
        if isinstance(game, str) and (make := find_game(game, ("aec",))):
            game = make(**({"render_mode": render_mode} if render_mode else {}))
        require(
            is_turn_based(game),
            f"SelfPlay takes a PettingZoo turn-based (AEC) environment, or an id such as 'classic/tictactoe_v3', "
            f"not {game!r}; a parallel environment trains as it is",
        )
        require(
            opponent is None or hasattr(opponent, "predict"),
            f"the opponent must be a policy, such as rl.load_policy(path), not {type(opponent).__name__}",
        )
        self.game, self.opponent = game, opponent
        self.seat: Any = None
        """The agent's name in the game under way."""
        first, *others = spaces_of_agents(game)
        for agent, own in zip(game.possible_agents[1:], others, strict=True):
            require(
                own == first,
                f"one policy plays every seat, but {game.possible_agents[0]} has the spaces {first} and {agent} has "
                f"{own}: make them equal in a factory, as supersuit's pad_observations_v0 and pad_action_space_v0 do",
            )
        self.observation_space, self.action_space = first
        self.metadata, self.render_mode = dict(getattr(game, "metadata", {})), render_mode_of(game)
        self._rl_ownership = Ownership.shared_with(game)
        self._sampler = copy.deepcopy(self.action_space)
        self._memories: dict[Any, Any] = {}  # a recurrent opponent's state in each seat
        self._owed = 0.0  # what the agent was paid before its first turn

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        for _ in range(MOST_DEALS):  # a game may end before the agent's first turn
            game_seed, opponent_seed = self.np_random.integers(2**31, size=2).tolist()
            self.game.reset(seed=game_seed, options=options)
            self.seat, self._memories = self.game.agents[self.np_random.integers(len(self.game.agents))], {}
            if self.opponent is None:
                self._sampler.seed(opponent_seed)
            else:
                self._generator = torch.Generator(self.opponent.device).manual_seed(opponent_seed)
            obs, self._owed, terminated, truncated, info = self._play_until_own_turn()
            if not (terminated or truncated):
                return obs, info
        raise EnvError(f"{MOST_DEALS} games of {self.game} ended before the agent's first turn: check its reset()")

    def step(self, action: Any) -> Outcome:
        self.game.step(action)
        obs, reward, terminated, truncated, info = self._play_until_own_turn()
        reward, self._owed = reward + self._owed, 0.0
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _play_until_own_turn(self) -> Outcome:
        while self.seat in self.game.agents:
            obs, reward, terminated, truncated, info = self.game.last()
            if self.game.agent_selection == self.seat:
                return obs, float(reward), bool(terminated), bool(truncated), dict(info)
            self.game.step(None if terminated or truncated else self._reply(self.game.agent_selection, obs, info))
        raise EnvError(f"{self.seat} left {self.game} with no last turn: select each agent once more after it ends")

    def _reply(self, seat: Any, obs: Tree, info: Info) -> Any:
        mask = info.get("action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)
        mask = None if mask is None else flat_mask(self.action_space, mask)
        if self.opponent is None:
            return random_legal_action(self._sampler, mask)
        action, self._memories[seat] = self.opponent.predict(
            obs, self._memories.get(seat), action_mask=mask, deterministic=False, generator=self._generator
        )
        return action
