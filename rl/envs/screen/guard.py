"""Cleans up after a host that was killed outright and could run no code of its own.

The host tells a small process which keys are down and which game it started. When the pipe between
them closes, for whatever reason, the guard lets go of those keys and stops that game.
"""

import contextlib
import subprocess
import sys

from rl.common.processes import own_group
from rl.envs.screen import _guard_process
from rl.envs.screen.keyboard import Keyboard


class Guard:
    """The host's end: a keyboard that keeps the guard process informed."""

    def __init__(self) -> None:
        self._keyboard = Keyboard()
        self._process = subprocess.Popen(
            [sys.executable, "-P", _guard_process.__file__],
            stdin=subprocess.PIPE,
            bufsize=0,
            **own_group(own_console=True),
        )

    def press(self, key: str) -> None:
        self._tell(f"down {key}")
        self._keyboard.press(key)

    def release(self, key: str) -> None:
        self._keyboard.release(key)
        self._tell(f"up {key}")

    def watch_game(self, pid: int) -> None:
        """Name the game's process, or 0 for none."""
        self._tell(f"game {pid}")

    def close(self) -> None:
        self._process.communicate()

    def _tell(self, message: str) -> None:
        assert self._process.stdin
        # Without its guard the host still works, and must still be able to let go of keys.
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(f"{message}\n".encode())
