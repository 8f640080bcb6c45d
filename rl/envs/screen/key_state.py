"""Asks the system whether certain keys are down. There is no hook, so no other typing ever reaches the host."""

import ctypes
import sys
from collections.abc import Callable, Collection

from rl.common.validation import import_extra
from rl.envs.screen._guard_process import key_code


def make_key_reader(keys: Collection[str]) -> Callable[[], set[str]]:
    """A function that gives those of `keys` that are down now. Call it from one thread at a time."""
    pynput = import_extra("pynput.keyboard", "screen")
    found = {key: key_code(pynput, key) for key in keys}
    codes = {key: (code.value if isinstance(code, pynput.Key) else code).vk for key, code in found.items()}
    if sys.platform == "win32":
        user32 = vars(ctypes)["WinDLL"]("user32")
        return lambda: {key for key, code in codes.items() if user32.GetAsyncKeyState(code) & 0x8000}
    if sys.platform == "darwin":
        quartz = import_extra("Quartz", "screen")  # comes with pynput
        source = quartz.kCGEventSourceStateCombinedSessionState
        return lambda: {key for key, code in codes.items() if quartz.CGEventSourceKeyState(source, code)}
    display = import_extra("Xlib.display", "screen").Display()
    places = {key: divmod(display.keysym_to_keycode(code), 8) for key, code in codes.items()}

    def read() -> set[str]:
        keymap = display.query_keymap()
        return {key for key, (byte, bit) in places.items() if keymap[byte] >> bit & 1}

    return read
