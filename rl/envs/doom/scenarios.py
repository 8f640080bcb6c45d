"""The table of tasks: what each one rewards, and how an episode is scored.

The COOM rows follow the benchmark of Tomilin et al. (github.com/TTomilin/COOM).
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

TICS_PER_STEP = 4
LOOKBACK_STEPS = 4


class Player(NamedTuple):
    """The game's variables at one moment. What the two user variables count is up to the map."""

    x: float
    y: float
    z: float
    health: float
    kills: float
    ammo: float
    dead: float
    user1: float
    user2: float


class Episode:
    """What rewards and scores need to remember of the episode so far."""

    def __init__(self, start: Player) -> None:
        self.now = start
        self.earlier: deque[Player] = deque(maxlen=LOOKBACK_STEPS)
        self.tics = 0
        self.map_reward = 0.0
        self.reached_exit = False
        self.steady_health_steps = 0
        self.furthest_earlier_x = start.x
        self.sum_of_x = self.highest_earlier_sum_of_x = 0.0

    def record(self, player: Player, tics: int, map_reward: float, game_over: bool) -> None:
        self.earlier.append(self.now)
        self.furthest_earlier_x = max(self.furthest_earlier_x, self.now.x)
        self.now = player
        self.tics += tics
        self.map_reward = map_reward
        self.reached_exit = game_over and not player.dead
        self.steady_health_steps = 0 if self.change("health") else self.steady_health_steps + 1
        self.highest_earlier_sum_of_x = max(self.highest_earlier_sum_of_x, self.sum_of_x)
        self.sum_of_x += player.x

    def change(self, variable: str) -> float:
        return float(getattr(self.now, variable) - getattr(self.earlier[-1], variable))

    def rose(self, variable: str) -> bool:
        return self.change(variable) > 0

    def fell(self, variable: str) -> bool:
        return self.change(variable) < 0

    @property
    def movement(self) -> float:
        """COOM's bonus for getting away from where the player stood four steps ago."""
        then = self.earlier[0]
        return 0.001 * math.hypot(self.now.x - then.x, self.now.y - then.y)

    @property
    def climbed(self) -> bool:
        return all(self.now.z > then.z for then in self.earlier)

    @property
    def gain_at_furthest_x(self) -> float:
        return self.change("x") if self.now.x > self.furthest_earlier_x else 0.0


Measure = Callable[[Episode], float]


@dataclass(frozen=True)
class Scenario:
    reward: Measure
    score: Measure
    low: float
    high: float

    def success(self, score: float) -> float:
        return min(max((score - self.low) / (self.high - self.low), 0.0), 1.0)


def kills(episode: Episode) -> float:
    return episode.now.kills


def tics_survived(episode: Episode) -> float:
    return episode.tics


def reached_exit(episode: Episode) -> float:
    return episode.reached_exit


def map_reward(episode: Episode) -> float:
    return episode.map_reward


SCENARIOS = {
    "COOM/run_and_gun": Scenario(lambda e: 5 * e.rose("kills") + e.movement, kills, 7.5, 20),
    "COOM/chainsaw": Scenario(lambda e: 5 * e.rose("kills") + e.movement, kills, 10, 40),
    "COOM/health_gathering": Scenario(lambda e: 15 * e.rose("health") - 0.01, tics_survived, 800, 2500),
    "COOM/hide_and_seek": Scenario(
        lambda e: 5 * e.rose("health") - 5 * e.fell("health") + e.movement, tics_survived, 900, 2500
    ),
    "COOM/raise_the_roof": Scenario(lambda e: 15 * e.rose("user2") + 0.01 + e.movement, tics_survived, 640, 2500),
    "COOM/arms_dealer": Scenario(
        lambda e: 15 * e.rose("user1") + 30 * e.rose("user2") - 0.1 + e.movement, lambda e: e.now.user2, 0, 10
    ),
    "COOM/floor_is_lava": Scenario(
        lambda e: e.climbed + 0.1 * e.steady_health_steps - 0.1 * e.fell("health"), tics_survived, 700, 2500
    ),
    "COOM/pitfall": Scenario(lambda e: 0.1 * e.gain_at_furthest_x - e.now.dead, lambda e: e.sum_of_x, 20_000, 150_000),
    "Doom/basic": Scenario(map_reward, kills, 0, 1),
    "Doom/simpler_basic": Scenario(map_reward, kills, 0, 1),
    "Doom/rocket_basic": Scenario(map_reward, kills, 0, 1),
    "Doom/predict_position": Scenario(map_reward, kills, 0, 1),
    "Doom/defend_the_center": Scenario(map_reward, kills, 0, 26),  # the pistol's bullets
    "Doom/defend_the_line": Scenario(map_reward, tics_survived, 0, 2100),
    "Doom/health_gathering": Scenario(map_reward, tics_survived, 0, 2100),
    "Doom/health_gathering_supreme": Scenario(map_reward, tics_survived, 0, 2100),
    "Doom/take_cover": Scenario(map_reward, tics_survived, 0, 2100),
    "Doom/deadly_corridor": Scenario(map_reward, reached_exit, 0, 1),
    "Doom/my_way_home": Scenario(map_reward, reached_exit, 0, 1),
}

SPARSE_REWARDS: dict[str, Measure] = {
    **dict.fromkeys(["COOM/run_and_gun", "COOM/chainsaw"], lambda e: 5 * e.rose("kills")),
    **dict.fromkeys(
        ["COOM/health_gathering", "COOM/hide_and_seek", "COOM/raise_the_roof", "COOM/floor_is_lava"], lambda e: 0.01
    ),
    "COOM/arms_dealer": lambda e: 30 * e.rose("user2"),
    # COOM compares x itself with this bound on its sum.
    "COOM/pitfall": lambda e: e.highest_earlier_sum_of_x < SCENARIOS["COOM/pitfall"].high <= e.sum_of_x,
}
