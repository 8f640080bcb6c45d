"""Real key events, by the names that profiles use."""

import string

from rl.common.validation import import_extra
from rl.envs.screen._guard_process import key_code
from rl.errors import UsageError

_NAMED = (
    *("alt", "alt_r", "ctrl", "ctrl_r", "shift", "shift_r", "up", "down", "left", "right"),
    *("backspace", "delete", "end", "enter", "esc", "home", "page_down", "page_up", "space", "tab"),
    *(f"f{number}" for number in range(1, 13)),
)
KEY_NAMES = frozenset((*_NAMED, *string.ascii_lowercase, *string.digits, *"`-=[]\\;',./"))


class Keyboard:
    def __init__(self) -> None:
        try:
            self._pynput = import_extra("pynput.keyboard", "screen")
        except ImportError as error:
            raise UsageError(
                "can't reach a keyboard: run the host on the game's desktop (on Linux, X11 with DISPLAY set)"
            ) from error
        self._controller = self._pynput.Controller()

    def press(self, key: str) -> None:
        self._controller.press(key_code(self._pynput, key))

    def release(self, key: str) -> None:
        self._controller.release(key_code(self._pynput, key))
