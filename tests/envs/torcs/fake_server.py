"""A small SCR server on loopback: a simple car on a winding road, for tests and benchmarks.

Like the real one, it drives on when the client is late, reads one datagram a tick, and loses the first
handshake after a restart. `with FakeServer() as server` runs it on a thread, at `server.port`.
`python fake_server.py --port 3001 --realtime` runs it as a process. It needs only the standard library.
"""

import argparse
import math
import re
import socket
import threading
import time

TICK = 0.02
COUNTDOWN_TICKS = 50
HALF_WIDTH = 6.0
TIGHTEST_BEND = 1 / 60
TIGHTEST_TURN = 1 / 8


class Car:
    """A bicycle model in the road's own coordinates. The road bends left, then right, once a lap."""

    def __init__(self, lap_length, finder_degrees):
        self.lap_length = lap_length
        self.finders = [math.radians(degrees) for degrees in finder_degrees]
        self.distance = self.offset = self.heading = self.speed = self.last_lap_time = 0.0
        self.lap_ticks = -COUNTDOWN_TICKS
        self.laps = self.gear = 0

    def advance(self, controls):
        self.lap_ticks += 1
        if self.lap_ticks <= 0:
            return
        self.gear = int(controls["gear"])
        self.speed = max(self.speed + TICK * (8 * controls["accel"] - 15 * controls["brake"] - 0.3), 0)
        moved = self.speed * TICK
        bend = TIGHTEST_BEND * math.sin(2 * math.pi * self.distance / self.lap_length)
        self.heading += moved * (controls["steer"] * TIGHTEST_TURN - bend * math.cos(self.heading))
        self.offset += moved * math.sin(self.heading)
        self.distance += moved * math.cos(self.heading)
        if self.distance >= (self.laps + 1) * self.lap_length:
            self.laps, self.last_lap_time, self.lap_ticks = self.laps + 1, self.lap_ticks * TICK, 0

    def range_to_edge(self, finder):
        """As if the road ahead were straight."""
        if abs(self.offset) > HALF_WIDTH:
            return -1
        leftward = math.sin(self.heading - finder)
        return min((math.copysign(HALF_WIDTH, leftward) - self.offset) / leftward, 200) if leftward else 200

    def datagram(self):
        groups = {
            "angle": [math.remainder(-self.heading, math.tau)],
            "curLapTime": [self.lap_ticks * TICK],
            "damage": [0],
            "distRaced": [self.distance],
            "gear": [self.gear],
            "lastLapTime": [self.last_lap_time],
            "rpm": [900 + 300 * self.speed / max(self.gear, 1)],
            "speedX": [3.6 * self.speed],
            "speedY": [0],
            "speedZ": [0],
            "track": [self.range_to_edge(finder) for finder in self.finders],
            "trackPos": [self.offset / HALF_WIDTH],
            "wheelSpinVel": [self.speed / 0.33] * 4,
        }
        return "".join(f"({name} {' '.join(f'{v:g}' for v in values)})" for name, values in groups.items())


class FakeServer:
    """Waits `patience` seconds for each action. With `realtime`, ticks are 20 ms apart."""

    def __init__(self, port=0, patience=0.01, realtime=False, lap_length=400.0, race_laps=100, crash_on_restart=False):
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.bind(("127.0.0.1", port))
        self.port = self.socket.getsockname()[1]
        self.patience, self.realtime = patience, realtime
        self.lap_length, self.race_laps = lap_length, race_laps
        self.crash_on_restart = crash_on_restart
        self.races = self.restarts = self.missed = self.ticks_to_miss = 0
        self.car = self.controls = self.client = self.missed_when_last_sent = None
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.serve, daemon=True)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.thread.join()

    def serve(self):
        with self.socket:
            while self.identify() and self.race():
                self.send("***restart***")
                self.restarts += 1
                self.receive(0.05)
                if self.crash_on_restart:
                    break

    def identify(self):
        while not self.stopping.is_set():
            text, self.client = self.receive(1)
            if hello := re.fullmatch(r"SCR\(init (.*)\)", text):
                self.car = Car(self.lap_length, map(float, hello[1].split()))
                self.races += 1
                self.send("***identified***")
                return True
        return False

    def race(self):
        """True if the client asked for a restart."""
        self.controls = {"accel": 0, "brake": 0, "gear": 0, "steer": 0, "meta": 0}
        next_tick = time.monotonic()
        while not self.stopping.is_set():
            self.send(self.car.datagram())
            self.missed_when_last_sent = self.missed
            text, _ = self.receive(self.patience)
            while text.startswith("SCR(init"):  # repeated because our answer was slow, so it is no action
                text, _ = self.receive(self.patience)
            self.missed += not text
            self.controls |= {name: float(value) for name, value in re.findall(r"\((\w+) (\S+?)\)", text)}
            if self.controls["meta"]:
                return True
            if self.car.laps >= self.race_laps:
                self.send("***shutdown***")
                break
            self.car.advance(self.controls)
            if self.realtime:
                next_tick = max(next_tick + TICK, time.monotonic())
                time.sleep(max(next_tick - time.monotonic(), 0))
        return False

    def send(self, text):
        self.socket.sendto(text.encode() + b"\0", self.client)

    def receive(self, seconds):
        deadline = time.monotonic() + seconds
        while not self.stopping.is_set():
            if self.ticks_to_miss:
                self.ticks_to_miss -= 1
                break
            self.socket.settimeout(min(seconds, 0.02))
            try:
                datagram, sender = self.socket.recvfrom(1000)
                return datagram.decode(), sender
            except TimeoutError:
                if time.monotonic() >= deadline:
                    break
        return "", None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=3001)
    parser.add_argument("--patience", type=float, default=0.01)
    parser.add_argument("--realtime", action="store_true")
    parser.add_argument("--lap-length", type=float, default=400.0)
    parser.add_argument("--race-laps", type=int, default=100)
    parser.add_argument("--crash-on-restart", action="store_true")
    FakeServer(**vars(parser.parse_args())).serve()
