"""Everything between two fights: menus, loading screens, and recovery when the game or the host fails."""

import time
import warnings

from rl.envs.screen.client import HostClient, HostLost
from rl.envs.screen.conditions import Condition, Readings
from rl.envs.screen.frames import FrameSource
from rl.envs.screen.profile import Profile
from rl.envs.screen.readings import Reader
from rl.envs.screen.rules import Watchdog
from rl.errors import EnvError

_POLL = 0.03


class _Stuck(Exception):
    """Only a restart of the game will help."""


def report(event: str) -> None:
    # The time helps after a night's run, and keeps Python from hiding a repeat.
    warnings.warn(f"at {time.strftime('%H:%M:%S')}, {event}", stacklevel=2)


class Lobby:
    def __init__(self, profile: Profile, client: HostClient, reader: Reader) -> None:
        self._profile = profile
        self._recovery = profile.recovery
        self._client = client
        self._reader = reader
        self._met_host = False
        self._way_out = "leave"
        self._problem: str | None = None
        self._instant_deaths = 0
        self._restarts = 0

    def fight_ended(self, outcome: str, steps: int, problem: str | None = None) -> None:
        """Note how to get to the next fight. A `problem` calls for a restart of the game."""
        self._way_out = f"after_{outcome}" if outcome in ("win", "death") else "leave"
        self._problem = problem
        self._instant_deaths = self._instant_deaths + 1 if outcome == "death" and steps == 1 else 0
        if self._instant_deaths > self._recovery.max_instant_deaths:
            self._problem = f"{self._instant_deaths} deaths in a row came on the first step"
            self._instant_deaths = 0
        if steps > 1:
            self._restarts = 0

    def start_fight(self, frames: FrameSource) -> Readings:
        """Returns the readings that showed the fight to be on."""
        lost_hosts = 0
        while True:
            self._connect()
            try:
                self._leave_or_launch()
                self._wait_for(self._profile.episode.ready, frames)
                self._play("start")
                return self._wait_for(self._profile.episode.started, frames)
            except _Stuck as stuck:
                self._problem = str(stuck)
            except HostLost:
                lost_hosts += 1
                if lost_hosts > self._recovery.max_restarts:
                    raise

    def _connect(self) -> None:
        # A host that was there may come back. One that never was is a mistake to report at once.
        deadline = time.perf_counter() + (self._recovery.reconnect_timeout if self._met_host else 0)
        while True:
            try:
                self._client.connect()
            except HostLost:
                if time.perf_counter() >= deadline:
                    raise
                time.sleep(0.25)
            else:
                self._met_host = True
                return

    def _leave_or_launch(self) -> None:
        way_out, self._way_out = self._way_out, "leave"
        problem, self._problem = self._problem, None
        if problem:
            if self._restarts >= self._recovery.max_restarts:
                restarts, self._restarts = self._restarts, 0
                raise EnvError(
                    f"no fight after {restarts} restarts of the game, as {problem}: "
                    "see what is read with `rl calibrate`, and check the profile's sequences"
                )
            self._restarts += 1
            report(f"restarting {self._profile.name}, as {problem}")
        elif self._client.send("status").running:
            self._play(way_out)
            return
        self._client.send("restart")
        deadline = time.perf_counter() + self._recovery.patience
        while not self._client.send("status").running:
            if time.perf_counter() >= deadline:
                raise _Stuck(f"no window titled {self._profile.game.window!r} opened, or the game quit")
            time.sleep(_POLL)
        self._play("launch")

    def _play(self, sequence: str) -> None:
        if sequence not in self._profile.sequences:
            return
        status = self._client.send("sequence", sequence)
        while status.playing:
            time.sleep(_POLL)
            status = self._client.send("status")  # also tells the host that we are still here
        if status.cut_short:
            cause = "" if status.focused else " when the game's window could not be focused"
            raise _Stuck(f"the sequence `{sequence}` was cut short{cause}")

    def _wait_for(self, rule: Condition, frames: FrameSource) -> Readings:
        watchdog = Watchdog(self._recovery)
        deadline = time.perf_counter() + self._recovery.patience
        while True:
            now = time.perf_counter()
            readings = self._reader.read(frames.frame_after(now))
            if not self._client.send("status").running:
                raise _Stuck("the game is gone")
            if problem := watchdog.problem(readings, readings, now):
                raise _Stuck(problem)
            if rule.holds(readings):
                return readings
            if now >= deadline:
                raise _Stuck(f"the screen didn't show `{rule.source}` in {self._recovery.patience:g} s")
            time.sleep(_POLL)
