"""Cleans up after a host that was killed outright and could run no code of its own.

The host tells this small process which keys are down and which game it started. When the pipe between
them closes, for whatever reason, the guard lets go of those keys and stops that game.
"""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Any

from rl.envs.screen.keyboard import Keyboard


def own_group() -> dict[str, Any]:
    """Popen arguments for a child that is spared the signals meant for us, Ctrl-C among them."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def end_group(pid: int, *, force: bool) -> None:
    """End a process that was started with `own_group()`, and on POSIX its children too."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL if force else signal.SIGTERM)


class Guard:
    """The host's end: a keyboard that keeps the guard process informed."""

    def __init__(self) -> None:
        self._keyboard = Keyboard()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, bufsize=0, **own_group()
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


def _main() -> None:
    down: set[str] = set()
    game = 0
    for line in sys.stdin:
        match line.split():
            case ["down", key]:
                down.add(key)
            case ["up", key]:
                down.discard(key)
            case ["game", pid]:
                game = int(pid)
    if game:
        end_group(game, force=True)
    if down:
        keyboard = Keyboard()
        for key in down:
            keyboard.release(key)


if __name__ == "__main__":
    _main()
