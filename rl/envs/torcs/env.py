"""The Gymnasium environment for a car on a TORCS server."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from rl.common.settings import Count, Positive, checked
from rl.common.validation import require
from rl.envs.torcs import car
from rl.envs.torcs.client import Client
from rl.envs.torcs.process import split_command
from rl.envs.torcs.protocol import TICK_SECONDS
from rl.envs.torcs.race import Race
from rl.errors import UsageError

Vector = NDArray[np.float32]


class TorcsEnv(gym.Env[Vector, Vector]):
    """Drives the SCR car at `host:port`. The first reset connects, after launching `command` if given.

    The agent steers, while cruise control holds `target_speed` (km/h). With `throttle` it also works the
    pedals, and with `gears` the gearbox too. An episode is truncated after `laps` laps or `time_limit` steps,
    each one tick of 20 ms. The server has `timeout` seconds for a tick, and `connect_timeout` to start a race.
    """

    metadata = {"render_modes": [], "live": True, "info_keys": ("distance", "laps", "lap_time", "missed_deadlines")}

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 3001,
        command: str | Sequence[str] | None = None,
        throttle: bool = False,
        gears: bool = False,
        target_speed: float = 50.0,
        laps: int = 1,
        time_limit: int = 30_000,
        timeout: float = 5.0,
        connect_timeout: float = 60.0,
        render_mode: None = None,
    ) -> None:
        require(host and isinstance(host, str), f"host must be a name or an IPv4 address, not {host!r}")
        port = checked("port", port, Count)
        require(port < 2**16, f"port must be from 1 to 65535, not {port}")
        throttle, gears = checked("throttle", throttle, bool), checked("gears", gears, bool)
        require(throttle or not gears, "gears=True needs throttle=True as well")
        timeout = checked("timeout", timeout, Positive)
        connect_timeout = checked("connect_timeout", connect_timeout, Positive)
        require(render_mode is None, "SCR sends no pictures: leave out render_mode and watch TORCS's window")

        arguments = None if command is None else split_command(command)
        self._client = Client(host, port, arguments, timeout, connect_timeout)
        self._target_speed: float = checked("target_speed", target_speed, Positive)
        self._laps: int = checked("laps", laps, Count)
        self._time_limit: int = checked("time_limit", time_limit, Count)
        self._race: Race | None = None
        self._steps = 0
        limit = car.OBSERVATION_LIMIT
        self.observation_space = gym.spaces.Box(-limit, limit, (car.OBSERVATION_SIZE,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (1 + throttle + gears,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Vector, dict[str, Any]]:
        super().reset(seed=seed)
        self._race, self._steps = None, 0
        self._race = Race(self._client.start_race())
        return car.observe(self._race.sensors), {}

    def step(self, action: Vector) -> tuple[Vector, float, bool, bool, dict[str, Any]]:
        race = self._race
        if race is None:
            raise UsageError("no race is running: call reset() before step()")
        if np.shape(action) != self.action_space.shape or not np.isfinite(action).all():
            raise UsageError(f"an action must be finite, of shape {self.action_space.shape}, not {action!r}")

        self._race = None  # stays so if the server fails
        tick = self._client.drive(car.control(np.clip(action, -1, 1).tolist(), race.sensors, self._target_speed))
        reward = 0.0 if tick.sensors is None else race.advance(tick.sensors)
        self._steps += 1
        race.missed_deadlines += tick.skipped
        info = {"late": tick.skipped * TICK_SECONDS, "missed_deadlines": race.missed_deadlines}

        terminated = race.failed
        at_limit = tick.race_over or len(race.lap_times) >= self._laps or self._steps >= self._time_limit
        if terminated or at_limit:
            # Now and not at the next reset, or the car would drive on while the agent learns.
            self._client.leave_race()
            info |= race.results()
        else:
            self._race = race
        return car.observe(race.sensors), reward, terminated, at_limit and not terminated, info

    def close(self) -> None:
        self._race = None
        self._client.close()
