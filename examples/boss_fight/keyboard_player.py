"""Stands in for a person at the keyboard: it looks at the desktop and presses real keys, until it is stopped.

    python -m examples.boss_fight.keyboard_player

It knows nothing of the host or of `rl play`, which records it as it would a person.
"""

import signal
import time

import mss
import numpy as np

from examples.boss_fight.script import LEFT, RIGHT, STRIKE, scripted_action
from rl.envs.screen.keyboard import Keyboard

KEYS = {LEFT: "a", RIGHT: "d", STRIKE: "space"}
GAME = {"left": 0, "top": 0, "width": 256, "height": 256}
REACTION_SECONDS = 0.02


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    keyboard, held = Keyboard(), "space"
    with mss.MSS() as desktop:
        print("Playing", flush=True)
        try:
            while True:
                picture = np.asarray(desktop.grab(GAME))[::4, ::4, 2::-1]  # 64x64 RGB
                wanted = KEYS[scripted_action(picture)]
                time.sleep(REACTION_SECONDS)
                if wanted != held:
                    keyboard.release(held)
                keyboard.press(held := wanted)
        except KeyboardInterrupt:
            keyboard.release(held)


if __name__ == "__main__":
    main()
