"""The rules of an episode: its reward, its failures and its results."""

import math

from rl.envs.torcs.protocol import Sensors

UNIT_REWARD_KMH = 50
MISHAP_REWARD = -1.0
STUCK_KMH = 5
STUCK_TICKS = 250


class Race:
    def __init__(self, start: Sensors) -> None:
        self.sensors = start
        self.lap_times: list[float] = []
        self.missed_deadlines = 0
        self._start = start
        self._slow_ticks = 0

    def advance(self, now: Sensors) -> float:
        """Take in a tick's sensors, and return its reward."""
        before, self.sensors = self.sensors, now
        if now.lap_time < before.lap_time and now.last_lap_time > 0:
            self.lap_times.append(now.last_lap_time)
        speed_along_track = now.speed_x * math.cos(now.angle)
        self._slow_ticks = self._slow_ticks + 1 if speed_along_track < STUCK_KMH else 0
        if self.failed or now.damage > before.damage:
            return MISHAP_REWARD
        return speed_along_track / UNIT_REWARD_KMH * (1 - abs(now.track_position))

    @property
    def failed(self) -> bool:
        off_track = abs(self.sensors.track_position) > 1
        facing_backward = math.cos(self.sensors.angle) < 0
        return off_track or facing_backward or self._slow_ticks >= STUCK_TICKS

    def results(self) -> dict[str, float]:
        results = {"distance": self.sensors.distance_raced - self._start.distance_raced, "laps": len(self.lap_times)}
        if self.lap_times:
            results["lap_time"] = min(self.lap_times)
        return results
