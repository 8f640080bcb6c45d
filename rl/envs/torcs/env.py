"""The Gymnasium environment for a car on a TORCS server."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from rl._support import require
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
    pedals, and with `gears` the gearbox too. An episode is truncated after `laps` laps or `max_steps` steps
    of `ticks_per_step` 20 ms ticks. The server has `timeout` seconds for a tick, and `connect_timeout` to
    start a race.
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
        max_steps: int = 30_000,
        ticks_per_step: int = 1,
        timeout: float = 5.0,
        connect_timeout: float = 60.0,
        render_mode: None = None,
    ) -> None:
        require(host and isinstance(host, str), f"host must be a name or an IPv4 address, not {host!r}")
        require(type(port) is int and 0 < port < 2**16, f"port must be from 1 to 65535, not {port!r}")
        for name, flag in {"throttle": throttle, "gears": gears}.items():
            require(isinstance(flag, bool), f"{name} must be true or false, not {flag!r}")
        require(throttle or not gears, "gears=True needs throttle=True as well")
        for name, count in {"laps": laps, "max_steps": max_steps, "ticks_per_step": ticks_per_step}.items():
            require(type(count) is int and count > 0, f"{name} must be a whole number above 0, not {count!r}")
        amounts = {"target_speed": target_speed, "timeout": timeout, "connect_timeout": connect_timeout}
        for name, amount in amounts.items():
            valid = isinstance(amount, int | float) and 0 < amount < math.inf
            require(valid, f"{name} must be a number above 0, not {amount!r}")
        require(render_mode is None, "SCR sends no pictures: leave out render_mode and watch TORCS's window")

        arguments = None if command is None else split_command(command)
        self._client = Client(host, port, arguments, timeout, connect_timeout)
        self._target_speed = target_speed
        self._laps = laps
        self._max_steps = max_steps
        self._ticks_per_step = ticks_per_step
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
        reward, skipped, race_over = self._hold(np.clip(action, -1, 1).tolist(), race)
        self._steps += 1
        race.missed_deadlines += skipped
        info = {"late": skipped * TICK_SECONDS, "missed_deadlines": race.missed_deadlines}

        terminated = race.failed
        at_limit = race_over or len(race.lap_times) >= self._laps or self._steps >= self._max_steps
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

    def _hold(self, action: list[float], race: Race) -> tuple[float, int, bool]:
        """Drive one step's ticks. Returns their mean reward, the ticks missed, and whether the race ended."""
        total, skipped = 0.0, 0
        for _ in range(self._ticks_per_step):
            tick = self._client.drive(car.control(action, race.sensors, self._target_speed))
            skipped += tick.skipped
            reward = 0.0 if tick.sensors is None else race.advance(tick.sensors)
            if race.failed:
                return reward, skipped, tick.race_over
            total += reward
            if tick.race_over:
                break
        return total / self._ticks_per_step, skipped, tick.race_over
