import re
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rl.envs.torcs.protocol import Controls, Notice, Sensors, parse
from rl.errors import EnvError
from tests.envs.torcs.conftest import COUNTDOWN, RACING, RECORDED

GROUPS = re.findall(rb"\(.*?\)", RACING)
unhurried = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])


def with_group(name, values):
    return re.sub(rf"\({name} .*?\)".encode(), f"({name} {values})".encode(), RACING)


def test_recorded_sensors():
    sensors = parse(COUNTDOWN)
    assert (sensors.angle, sensors.track_position) == (7.78829e-07, 0.000300121)
    assert (sensors.speed_x, sensors.speed_y, sensors.speed_z) == (-0.0964454, -0.0294793, -0.00649173)
    assert (sensors.lap_time, sensors.rpm, sensors.gear) == (-0.982, 942.478, 0)
    assert sensors.ranges[::9] == (7.06895, 200, 7.07319)
    assert sensors.wheel_spin == (0, 0, 2.41988, -2.39665)


def test_recorded_notices():
    assert {parse(datagram) for _, datagram in RECORDED if datagram.startswith(b"*")} == set(Notice)


def test_controls_match_those_the_real_server_accepted():
    def fields(datagram):
        return [(name, float(value)) for name, value in re.findall(rb"\((\w+) (.*?)\)", datagram)]

    accepted = next(datagram for _, datagram in RECORDED if b"(meta 1)" in datagram)
    assert fields(Controls(accelerate=0.6, restart=True).encode()) == fields(accepted)


@unhurried
@given(st.permutations(GROUPS), st.text("abc019 .-", max_size=30))
def test_order_and_unknown_groups_change_nothing(groups, extra):
    assert parse(b"".join(groups) + f"(img {extra})\0".encode()) == parse(RACING)


@unhurried
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=19, max_size=19))
def test_numbers_come_back_exactly(ranges):
    assert parse(with_group("track", " ".join(map(repr, ranges)))).ranges == tuple(ranges)


@unhurried
@given(st.integers(0, RACING.index(b"(z ") - 1))
def test_a_datagram_cut_short_is_an_error(length):
    with pytest.raises(EnvError, match="malformed"):
        parse(RACING[:length])


@unhurried
@given(st.integers(0, len(RACING)), st.integers(0, len(RACING)), st.binary(max_size=20))
def test_damage_raises_nothing_but_env_error(start, length, junk):
    with suppress(EnvError):
        assert isinstance(parse(RACING[:start] + junk + RACING[start + length :]), Sensors | Notice)


@pytest.mark.parametrize(
    ("datagram", "cause"),
    [
        (with_group("gear", "inf"), "gear is not finite"),
        (with_group("angle", "-nan"), "angle is not finite"),
        (with_group("track", "1 2"), "track has 2 values, not 19"),
        (with_group("rpm", "fast"), "fast"),
        (b"***hello***", "hello"),
        (b"HTTP/1.1 400", "not a series"),
    ],
    ids=range(6),
)
def test_the_error_names_the_cause(datagram, cause):
    with pytest.raises(EnvError, match=cause):
        parse(datagram)
