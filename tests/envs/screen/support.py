import importlib.util
import shutil
import sys

import pytest

from examples.boss_fight.script import PROFILE
from tests.envs.waiting import has_ended, wait_until

__all__ = ["has_ended", "wait_until"]


def needs(*modules, programs=()):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    missing += [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


needs_tesseract = needs(programs=["tesseract"])
needs_desktop = [
    pytest.mark.skipif(sys.platform != "linux", reason="the virtual desktop is X11"),
    needs("mss", "flask", "waitress", "pynput", "psutil", programs=["Xvfb", "tesseract"]),
]


def edited_profile(folder, *edits):
    """The example's profile with each (old, new) replaced."""
    text = PROFILE.read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    path = folder / "edited.toml"
    path.write_text(text, encoding="utf-8")
    return path


class RecordingKeyboard:
    def __init__(self):
        self.events = []

    def press(self, key):
        self.events.append(f"+{key}")

    def release(self, key):
        self.events.append(f"-{key}")


def keys_down():
    """What the X server itself holds to be down."""
    from Xlib.display import Display

    display = Display()
    try:
        bits = display.query_keymap()
        codes = [code for code in range(256) if bits[code // 8] >> code % 8 & 1]
        return {chr(display.keycode_to_keysym(code, 0)) for code in codes}
    finally:
        display.close()


def game_of(host):
    import psutil

    (game,) = (child for child in psutil.Process(host.pid).children() if "game.py" in child.cmdline())
    return game
