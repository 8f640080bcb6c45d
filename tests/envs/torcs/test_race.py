import math
from dataclasses import replace

import pytest

from rl.envs.torcs.car import control, observe
from rl.envs.torcs.protocol import Controls, parse
from rl.envs.torcs.race import Race
from tests.envs.torcs.conftest import RACING

CRUISING = replace(parse(RACING), angle=0, track_position=0, speed_x=50)


@pytest.mark.parametrize(
    ("change", "reward", "failed"),
    [
        ({}, 1, False),
        ({"speed_x": 100, "angle": math.pi / 3, "track_position": -0.75}, 0.25, False),
        ({"damage": 3}, -1, False),
        ({"track_position": -1.01}, -1, True),
        ({"angle": 2}, -1, True),
    ],
)
def test_reward_and_failure(change, reward, failed):
    race = Race(CRUISING)
    assert race.advance(replace(CRUISING, **change)) == pytest.approx(reward)
    assert race.failed == failed


def test_recorded_sensors_are_scaled():
    assert 0.5 < abs(observe(parse(RACING))).max() <= 2


@pytest.mark.parametrize(
    ("action", "change", "controls"),
    [
        ([0.5], {"speed_x": 0, "gear": 0}, Controls(0.5, 1, 0, 1)),
        ([0], {"speed_x": 55}, Controls(0, 0, 0.5, 1)),
        ([0, -0.25], {"speed_x": 75}, Controls(0, 0, 0.25, 2)),
        ([0, 1], {"speed_x": 65, "gear": 2}, Controls(0, 1, 0, 2)),
        ([0, 1], {"speed_x": 50, "gear": 2}, Controls(0, 1, 0, 1)),
        ([0, 0, -1], {"speed_x": 200}, Controls(gear=1)),
        ([0, 0, 1], {}, Controls(gear=6)),
    ],
)
def test_actions_become_controls(action, change, controls):
    assert control(action, replace(CRUISING, **change), target_speed=50) == controls
