"""The guard's own end. It runs as a script and imports nothing of `rl`, so it stays small and starts fast."""

import contextlib
import ctypes
import functools
import importlib
import os
import signal
import sys
from types import ModuleType
from typing import Any

# The keys of a US keyboard: in the order of their codes on macOS, and with their virtual key codes on Windows.
_MAC_KEYS = "asdfhgzxcv bqweryt123465=97-80]ou[ip lj'k;\\,/nm.  `"
_WINDOWS_PUNCTUATION = dict(zip(";=,-./`[\\]'", [*range(0xBA, 0xC1), *range(0xDB, 0xDF)], strict=True))


def key_code(pynput: ModuleType, key: str) -> Any:
    if len(key) > 1:
        return pynput.Key[key]
    # pynput types a character as text, on X11 always and elsewhere under shift. Games never see that as a key.
    return pynput.KeyCode.from_vk(virtual_key(key, sys.platform))


@functools.cache  # the key that went down comes up, though the layout is switched meanwhile
def virtual_key(key: str, platform: str) -> int:
    if platform == "darwin":
        return _MAC_KEYS.index(key)
    if platform != "win32":
        return ord(key)
    if key.isalnum():
        return ord(key.upper())
    user32 = vars(ctypes)["WinDLL"]("user32")  # not the shared one, whose argument types pynput changes
    code = user32.VkKeyScanW(ord(key)) & 0xFFFF  # its high byte holds the modifiers needed
    return int(code) if code <= 0xFF else _WINDOWS_PUNCTUATION[key]


def end_group(pid: int, *, force: bool) -> None:
    """End a POSIX process group. On Windows a job does that, with no help from the guard."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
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
