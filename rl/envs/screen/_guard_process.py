"""The guard's own end. It runs as a script and imports nothing of `rl`, so it stays small and starts fast."""

import contextlib
import importlib
import os
import signal
import sys
from types import ModuleType
from typing import Any


def key_code(pynput: ModuleType, key: str) -> Any:
    if len(key) > 1:
        return pynput.Key[key]
    # On X11 pynput sends characters as synthetic events, which games never see as held.
    if sys.platform == "linux":
        return pynput.KeyCode.from_vk(ord(key))
    return pynput.KeyCode.from_char(key)


def end_group(pid: int, *, force: bool) -> None:
    """End a process that leads its own group, and on POSIX its children too."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL if force else signal.SIGTERM)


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
        pynput = importlib.import_module("pynput.keyboard")
        controller = pynput.Controller()
        for key in down:
            controller.release(key_code(pynput, key))


if __name__ == "__main__":
    _main()
