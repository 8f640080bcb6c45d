"""The conversation with an SCR server: handshake, ticks, restart and shutdown."""

import errno
import socket
import time
from contextlib import suppress
from typing import NamedTuple

from rl.envs.torcs.process import ServerProcess
from rl.envs.torcs.protocol import HELLO, Controls, Notice, Sensors, parse
from rl.errors import EnvError, UsageError

RETRY_SECONDS = 0.25
REFUSED_RETRY_SECONDS = 0.02
MAX_DATAGRAM_BYTES = 65_536
RESTART_REQUEST = Controls(restart=True).encode()


class Tick(NamedTuple):
    sensors: Sensors | None  # the newest; None if the race ended before any came
    skipped: int
    race_over: bool


class Client:
    """Opens its socket, and launches `command` if there is one, at the first `start_race`."""

    def __init__(self, host: str, port: int, command: list[str] | None, timeout: float, connect_timeout: float) -> None:
        self._address = (host, port)
        self._command = command
        self._timeout = timeout
        self._connect_timeout = connect_timeout
        self._socket: socket.socket | None = None
        self._server: ServerProcess | None = None
        self._racing = False
        self._has_raced = False
        self._shut_down = False

    def start_race(self) -> Sensors:
        """End any race under way, begin a new one and sit out its countdown."""
        self._backlog()
        self.leave_race()
        self._handshake()
        tick = self._next_tick([])
        while not tick.race_over and tick.sensors is not None:
            if tick.sensors.lap_time >= 0:
                return tick.sensors
            tick = self.drive(Controls())
        raise self._failure("ended the race in its countdown", "check the race's settings")

    def drive(self, controls: Controls) -> Tick:
        # Whatever came before the controls were sent can't be their result, and shows that we are late.
        backlog = self._backlog()
        if self._racing:
            self._send(controls.encode())
        return self._next_tick(backlog)

    def leave_race(self) -> None:
        """Ask for a restart. The server then waits for a handshake, however long that takes."""
        if self._racing:
            self._racing = False
            self._send(RESTART_REQUEST)

    def close(self) -> None:
        self.leave_race()
        if self._socket is not None:
            self._socket.close()
            self._socket = None
        self._stop_server()

    def _handshake(self) -> None:
        deadline = time.monotonic() + self._connect_timeout
        message: Sensors | Notice | None = None
        while message is not Notice.IDENTIFIED:
            self._ensure_server()
            if time.monotonic() > deadline:
                raise self._failure(
                    f"did not answer the handshake within {self._connect_timeout:g} s",
                    "start a new race with an scr_server driver on that port, give each environment a port of its "
                    "own, or raise connect_timeout",
                )
            # Sensors mean that the old race is still on: our request for a restart was lost.
            self._send(RESTART_REQUEST if isinstance(message, Sensors) else HELLO)
            message = self._receive(RETRY_SECONDS)
            if message is None:
                time.sleep(REFUSED_RETRY_SECONDS)
        self._racing = self._has_raced = True

    def _next_tick(self, backlog: list[Sensors]) -> Tick:
        received = list(backlog)
        deadline = time.monotonic() + self._timeout
        while self._racing and len(received) == len(backlog):
            message = self._receive(max(deadline - time.monotonic(), 0))
            if isinstance(message, Sensors):
                received += [message, *self._backlog()]
            elif message is None:
                raise self._failure(
                    f"is gone, or was silent for {self._timeout:g} s",
                    "check that it has not crashed or been paused, or raise timeout",
                )
        return Tick(received[-1] if received else None, max(len(received) - 1, 0), not self._racing)

    def _backlog(self) -> list[Sensors]:
        messages = iter(lambda: self._receive(0), None)
        return [message for message in messages if isinstance(message, Sensors)]

    def _receive(self, seconds: float) -> Sensors | Notice | None:
        """The next message, or None if none comes in time or nobody is listening."""
        connection = self._connection()
        connection.settimeout(seconds)
        try:
            message = parse(connection.recv(MAX_DATAGRAM_BYTES))
        except OSError:
            return None
        if message in (Notice.RESTART, Notice.SHUTDOWN):
            self._racing = False
            self._shut_down = message is Notice.SHUTDOWN
        return message

    def _send(self, datagram: bytes) -> None:
        with suppress(OSError):  # like any lost datagram, it shows as a missing answer
            self._connection().send(datagram)

    def _connection(self) -> socket.socket:
        if self._socket is None:
            connection = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            try:
                connection.connect(self._address)  # from now on, other senders are filtered out
            except OSError as error:
                connection.close()
                raise UsageError(f"can't reach host {self._address[0]!r} ({error}): correct host=") from error
            self._socket = connection
        return self._socket

    def _ensure_server(self) -> None:
        if self._shut_down:
            self._shut_down = False
            self._stop_server()
        if self._server is not None and self._server.has_exited():
            if not self._has_raced:
                raise self._failure("did not start", "correct command=, which has to stay in the foreground")
            self._stop_server()  # a restart can crash TORCS, at any point of the next handshake
        if self._server is None and self._command is not None:
            self._await_free_port()
            self._server, self._has_raced = ServerProcess(self._command), False

    def _await_free_port(self) -> None:
        """Otherwise we would drive somebody else's server. One that we just stopped may need a moment."""
        deadline = time.monotonic() + min(self._timeout, self._connect_timeout)
        while _is_taken(self._address):
            if time.monotonic() > deadline:
                raise UsageError(
                    f"port {self._address[1]} is taken, perhaps by another TORCS server: stop that one, "
                    "choose another port, or leave out command= to connect to it"
                )
            time.sleep(REFUSED_RETRY_SECONDS)

    def _stop_server(self) -> None:
        if self._server is not None:
            self._server.stop()
            self._server = None

    def _failure(self, what: str, fix: str) -> EnvError:
        """Also closes, so that the next race starts afresh."""
        state = "" if self._server is None else f" ({self._server.describe()})"
        self.close()
        return EnvError(f"the TORCS server at {self._address[0]}:{self._address[1]} {what}{state}: {fix}")


def _is_taken(address: tuple[str, int]) -> bool:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind(address)
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
