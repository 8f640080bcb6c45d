"""Turns Ctrl-C and SIGTERM into a request that the loop answers when the agent is whole."""

import _thread
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

GRACE_SECONDS = 5.0
STOPPED = 75
"""The exit status of a run that has work left: EX_TEMPFAIL, which asks to be tried again."""


class Terminated(SystemExit):
    """Training was stopped by SIGTERM."""


class Overdue(BaseException):
    """Raised in the main thread, wherever it is, when a request to stop has waited for `GRACE_SECONDS`."""


class StopSignals:
    """The first signal sets `received`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._may_interrupt, self._waiting_since = False, 0.0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def interruptible(self, allowed: bool) -> Iterator[None]:
        """Whether `Overdue` may be raised in this block."""
        before, self._may_interrupt = self._may_interrupt, allowed
        try:
            yield
        finally:
            self._may_interrupt, self._waiting_since = before, time.monotonic()

    def interrupt_if_overdue(self) -> None:
        """For another thread to call now and then."""
        if self._is_overdue():
            terminate_main_thread()

    def _is_overdue(self) -> bool:
        return bool(self.received and self._may_interrupt and time.monotonic() - self._waiting_since > GRACE_SECONDS)

    def _note(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is None:
            self.received, self._waiting_since = number, time.monotonic()
        elif self._is_overdue():
            self._waiting_since = time.monotonic()
            raise Overdue


def terminate_main_thread() -> None:
    """SIGTERM to this process, in a way that runs Python's handler on Windows too."""
    if sys.platform != "win32":
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)  # also ends a blocking call
    elif callable(signal.getsignal(signal.SIGTERM)):
        _thread.interrupt_main(signal.SIGTERM)
    else:
        signal.raise_signal(signal.SIGTERM)
