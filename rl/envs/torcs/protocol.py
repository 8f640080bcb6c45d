"""The datagrams of SCR, the Simulated Car Racing protocol, to and from Python values."""

import math
import re
from dataclasses import dataclass
from enum import Enum

from rl.errors import EnvError

TICK_SECONDS = 0.02
RANGE_FINDER_DEGREES = (-90, -75, -60, -45, -30, -20, -15, -10, -5, 0, 5, 10, 15, 20, 30, 45, 60, 75, 90)
HELLO = f"SCR(init {' '.join(map(str, RANGE_FINDER_DEGREES))})".encode()

_GROUP = re.compile(rb"\(([^()]*)\)")


class Notice(Enum):
    IDENTIFIED = b"***identified***"
    RESTART = b"***restart***"
    SHUTDOWN = b"***shutdown***"


@dataclass(frozen=True)
class Sensors:
    """One tick, in the server's units: radians, metres, seconds and km/h."""

    angle: float
    track_position: float  # 1 at the left edge, -1 at the right
    speed_x: float
    speed_y: float
    speed_z: float
    ranges: tuple[float, ...]
    wheel_spin: tuple[float, ...]
    rpm: float
    gear: int
    damage: float
    distance_raced: float
    lap_time: float  # below 0 in the countdown
    last_lap_time: float


@dataclass(frozen=True)
class Controls:
    steer: float = 0.0  # positive is left
    accelerate: float = 0.0
    brake: float = 0.0
    gear: int = 1
    restart: bool = False

    def encode(self) -> bytes:
        return (
            f"(accel {self.accelerate:.4f})(brake {self.brake:.4f})(gear {self.gear})"
            f"(steer {self.steer:.4f})(clutch 0)(focus 0)(meta {self.restart:d})"
        ).encode()


def parse(datagram: bytes) -> Sensors | Notice:
    """Read a server's datagram. Groups are found by name, and those that forks add are ignored."""
    text = datagram.rstrip(b"\0")
    try:
        return Notice(text) if text.startswith(b"***") else _parse_sensors(text)
    except ValueError as error:
        raise EnvError(
            f"malformed datagram from the TORCS server ({str(error)[:80]}), starting {datagram[:40]!r}: "
            "check that host and port are those of an SCR server"
        ) from error


def _parse_sensors(text: bytes) -> Sensors:
    if _GROUP.sub(b"", text).strip():
        raise ValueError("it is not a series of (name value...) groups")
    groups = {words[0]: words[1:] for words in map(bytes.split, _GROUP.findall(text)) if words}

    def numbers(name: str, count: int) -> tuple[float, ...]:
        words = groups.get(name.encode(), [])
        if len(words) != count:
            raise ValueError(f"{name} has {len(words)} values, not {count}")
        values = tuple(map(float, words))
        if not all(map(math.isfinite, values)):
            raise ValueError(f"{name} is not finite")
        return values

    def number(name: str) -> float:
        return numbers(name, 1)[0]

    return Sensors(
        angle=number("angle"),
        track_position=number("trackPos"),
        speed_x=number("speedX"),
        speed_y=number("speedY"),
        speed_z=number("speedZ"),
        ranges=numbers("track", len(RANGE_FINDER_DEGREES)),
        wheel_spin=numbers("wheelSpinVel", 4),
        rpm=number("rpm"),
        gear=int(number("gear")),
        damage=number("damage"),
        distance_raced=number("distRaced"),
        lap_time=number("curLapTime"),
        last_lap_time=number("lastLapTime"),
    )
