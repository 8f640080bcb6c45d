"""Notices a call that never returns, which ViZDoom would wait on for ever."""

import threading
from collections.abc import Callable

POLLS = 60


class Watchdog:
    """Calls `on_hang`, from a thread of its own, once a `with` block has lasted `seconds`."""

    def __init__(self, seconds: float, on_hang: Callable[[], None]) -> None:
        self.seconds, self.fired = seconds, False
        self._block: object | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=[on_hang], name="doom-watchdog", daemon=True).start()

    def __enter__(self) -> None:
        self._block = object()

    def __exit__(self, *_: object) -> None:
        self._block = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self, on_hang: Callable[[], None]) -> None:
        # Polls are counted and no clock is read, so that a trainer suspended with Ctrl-Z keeps its engine.
        seen, polls = None, 0
        while not self._closed.wait(self.seconds / POLLS):
            block = self._block
            polls = polls + 1 if block is not None and block is seen else 0
            seen = block
            if polls == POLLS:
                self.fired = True
                on_hang()
