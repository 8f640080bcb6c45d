"""The Gymnasium environment that plays every row of the scenario table."""

import os
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from rl.common.settings import checked
from rl.common.validation import require
from rl.envs.doom.engine import Engine
from rl.envs.doom.maps import find_files
from rl.envs.doom.scenarios import SCENARIOS, SPARSE_REWARDS, TICS_PER_STEP, Episode
from rl.errors import EnvError, UsageError

FRAME_SIZE = 84
TICS_PER_SECOND = 35

Pixels = NDArray[np.uint8]


class DoomEnv(gym.Env[Pixels, np.int64]):
    """A Doom scenario, seen as its last four frames, oldest first.

    `scenario` is an id without its version, such as "COOM/run_and_gun". For COOM's, `scenarios` is the
    COOM/env/scenarios folder of a checkout (by default $COOM_SCENARIOS) and `variant` names one of its maps.
    `sparse_rewards` pays only for what the scenario is about, as in COOM's sequence COC.
    """

    metadata = {
        "render_modes": ["rgb_array"],
        "render_fps": TICS_PER_SECOND / TICS_PER_STEP,
        "info_keys": ("score", "success", "kills", "health", "ammo"),
    }
    stack_size = 4
    """The frames in an observation. By this name a replay buffer knows to store each frame once."""

    def __init__(
        self,
        scenario: str,
        *,
        scenarios: str | os.PathLike[str] | None = None,
        variant: str = "default",
        sparse_rewards: bool = False,
        render_mode: str | None = None,
    ) -> None:
        scenario, variant = checked("scenario", scenario, str), checked("variant", variant, str)
        require(scenario in SCENARIOS, f"unknown scenario {scenario!r}: choose from {', '.join(SCENARIOS)}")
        require(render_mode in (None, "rgb_array"), f"render_mode must be 'rgb_array', not {render_mode!r}")
        self.render_mode = render_mode
        self._scenario = SCENARIOS[scenario]
        is_sparse = checked("sparse_rewards", sparse_rewards, bool)
        require(
            not is_sparse or scenario in SPARSE_REWARDS, f"{scenario} has its map's rewards: leave out sparse_rewards"
        )
        self._reward = SPARSE_REWARDS[scenario] if is_sparse else self._scenario.reward
        self._engine = Engine(*find_files(scenario, scenarios, variant))
        self._episode: Episode | None = None
        self._screen: Pixels | None = None
        self._frames: Pixels = np.zeros((self.stack_size, FRAME_SIZE, FRAME_SIZE, 3), np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, self._frames.shape, np.uint8)
        self.action_space = gym.spaces.Discrete(len(self._engine.actions))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Pixels, dict[str, Any]]:
        super().reset(seed=seed)
        self._episode = None
        self._engine.new_episode(seed=int(self.np_random.integers(2**31)))
        self._screen = self._engine.screen()
        if self._screen is None:
            raise EnvError("the Doom episode was over before its first step: check that the map is intact")
        self._episode = Episode(self._engine.player())
        self._frames[:] = _shrink(self._screen)
        return self._frames.copy(), {}

    def step(self, action: np.int64) -> tuple[Pixels, float, bool, bool, dict[str, Any]]:
        engine, episode = self._engine, self._episode
        if episode is None:
            raise UsageError("no Doom episode is running: call reset() before step()")
        if np.ndim(action) or action not in range(len(engine.actions)):
            raise UsageError(f"action {action!r} is not one of 0 to {len(engine.actions) - 1}")

        self._episode = None  # stays so if the engine dies
        tics = min(TICS_PER_STEP, engine.time_limit_tics - episode.tics)
        map_reward = engine.play(int(action), tics)
        screen = engine.screen()
        terminated = screen is None
        episode.record(engine.player(), tics, map_reward, terminated)
        truncated = not terminated and episode.tics >= engine.time_limit_tics

        self._frames[:-1] = self._frames[1:]  # with no new screen, the newest frame repeats
        if screen is not None:
            self._screen = screen
            self._frames[-1] = _shrink(screen)

        if terminated or truncated:
            info = self._summary(episode)
        else:
            self._episode, info = episode, {}
        return self._frames.copy(), float(self._reward(episode)), terminated, truncated, info

    def render(self) -> Any:
        """The newest screen at the engine's own 160x120."""
        return None if self._screen is None or self.render_mode is None else self._screen.copy()

    def close(self) -> None:
        self._episode = None
        self._engine.close()

    def get_action_meanings(self) -> list[str]:
        """The buttons that each action presses."""
        return ["+".join(buttons) or "NOOP" for buttons in self._engine.actions]

    def _summary(self, episode: Episode) -> dict[str, float]:
        # All floats: a vector environment takes each key's dtype from its first value.
        score = float(self._scenario.score(episode))
        return {
            "score": score,
            "success": self._scenario.success(score),
            "kills": episode.now.kills,
            "health": max(episode.now.health, 0.0),
            "ammo": max(episode.now.ammo, 0.0),
        }


def _shrink(screen: Pixels) -> NDArray[Any]:
    return cv2.resize(screen, (FRAME_SIZE, FRAME_SIZE), interpolation=cv2.INTER_LINEAR)
