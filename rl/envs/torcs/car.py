"""Between the agent's scaled vectors and the car's sensors and controls."""

import numpy as np
from numpy.typing import NDArray

from rl.envs.torcs.protocol import RANGE_FINDER_DEGREES, Controls, Sensors

OBSERVATION_SIZE = 11 + len(RANGE_FINDER_DEGREES)
OBSERVATION_LIMIT = 5.0
TOP_GEAR = 6
UPSHIFT_KMH = (70, 110, 150, 190, 230)
DOWNSHIFT_MARGIN_KMH = 15
FULL_PEDAL_KMH = 10  # cruise control presses a pedal fully at this distance from the target speed


def observe(sensors: Sensors) -> NDArray[np.float32]:
    values = [
        sensors.angle,
        sensors.track_position,
        *(speed / 100 for speed in (sensors.speed_x, sensors.speed_y, sensors.speed_z)),
        sensors.rpm / 10_000,
        sensors.gear / TOP_GEAR,
        *(spin / 100 for spin in sensors.wheel_spin),
        *(metres / 100 for metres in sensors.ranges),
    ]
    return np.clip(values, -OBSERVATION_LIMIT, OBSERVATION_LIMIT).astype(np.float32)


def control(action: list[float], sensors: Sensors, target_speed: float) -> Controls:
    """`action` is steering, then optionally the pedal, then the gear. What it leaves out is automatic."""
    pedal = action[1] if len(action) > 1 else (target_speed - sensors.speed_x) / FULL_PEDAL_KMH
    gear = min(1 + int((action[2] + 1) / 2 * TOP_GEAR), TOP_GEAR) if len(action) > 2 else _shift(sensors)
    return Controls(action[0], min(max(pedal, 0.0), 1.0), min(max(-pedal, 0.0), 1.0), gear)


def _shift(sensors: Sensors) -> int:
    lowest = 1 + sum(sensors.speed_x > speed for speed in UPSHIFT_KMH)
    highest = 1 + sum(sensors.speed_x > speed - DOWNSHIFT_MARGIN_KMH for speed in UPSHIFT_KMH)
    return min(max(sensors.gear, lowest), highest)
