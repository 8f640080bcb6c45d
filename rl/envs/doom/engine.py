"""One ViZDoom process: starting it, playing it, and leaving nothing of it behind."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl.common.processes import children_end_with_us
from rl.common.validation import import_extra, require
from rl.envs.doom.scenarios import Player
from rl.envs.doom.watchdog import Watchdog
from rl.envs.supervisor import ask_to_stop, supervised
from rl.errors import EnvError

# In the order of Player's fields.
VARIABLES = [
    *("POSITION_X", "POSITION_Y", "POSITION_Z"),
    *("HEALTH", "KILLCOUNT", "SELECTED_WEAPON_AMMO", "DEAD", "USER1", "USER2"),
]
OPPOSITES = [("TURN_RIGHT", "TURN_LEFT"), ("MOVE_RIGHT", "MOVE_LEFT"), ("MOVE_FORWARD", "MOVE_BACKWARD")]
DEFAULT_TIME_LIMIT_TICS = 2100
HANG_SECONDS = 60.0
OUTPUT_TAIL_BYTES = 120
FRAMES_TO_SETTLE = 17  # the sway is at most 16 units, and falls by one for each frame drawn
HIDDEN_WEAPON = re.compile(rb"^\s*render_?weapon\s*=\s*false", re.IGNORECASE | re.MULTILINE)  # ViZDoom has no getter


def button_combinations(buttons: list[str]) -> list[tuple[str, ...]]:
    """Every set of buttons with no two opposites. On COOM's four, the index is 4*turn + 2*forward + own."""
    axes = [[button for button in pair if button in buttons] for pair in OPPOSITES]
    axes += [[button] for button in buttons if not any(button in pair for pair in OPPOSITES)]
    choices = itertools.product(*(["", *axis] for axis in axes))
    return [tuple(filter(None, choice)) for choice in choices]


class Engine:
    """The process starts with the first episode, so that merely looking at the spaces is free."""

    def __init__(self, settings: Path, wad: Path) -> None:
        vizdoom = import_extra("vizdoom", "doom")
        self._wad = wad
        self._failures = OSError, *(getattr(vizdoom, name) for name in dir(vizdoom) if name.endswith("Exception"))
        self._variables = [getattr(vizdoom.GameVariable, name) for name in VARIABLES]
        self._executable = vizdoom.exe_path
        self._base_game = Path(vizdoom.install_path, "freedoom2.wad")
        self._running = False
        self._cleanup: Callable[[], object] = lambda: None

        self._game = game = vizdoom.DoomGame()
        understood = game.load_config(str(settings))
        buttons = [button.name for button in game.get_available_buttons()]
        require(understood and buttons, f"{settings} is not a ViZDoom settings file: restore the original")
        self.actions = button_combinations(buttons)
        self._pressed = [[float(button in action) for button in buttons] for action in self.actions]
        self._shows_weapon = not HIDDEN_WEAPON.search(settings.read_bytes())

        # At its own time-out the engine gives no frame, so the caller keeps the time.
        self.time_limit_tics: int = game.get_episode_timeout() or DEFAULT_TIME_LIMIT_TICS
        game.set_episode_timeout(0)
        game.set_doom_scenario_path(str(wad))
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.set_window_visible(False)

    def new_episode(self, seed: int) -> None:
        if not self._running:
            self._start()
        with self._reporting_failure():
            if self._shows_weapon:  # settling loads the map again, which doubles a reset's cost
                self._settle_weapon()
            self._game.set_seed(seed)
            self._game.new_episode()

    def play(self, action: int, tics: int) -> float:
        """Hold an action's buttons, and return the map's reward."""
        with self._reporting_failure():
            return float(self._game.make_action(self._pressed[action], tics))

    def player(self) -> Player:
        return Player(*map(self._game.get_game_variable, self._variables))

    def screen(self) -> NDArray[np.uint8] | None:
        """None once the player has died or left the map."""
        state = self._game.get_state()
        return None if state is None else state.screen_buffer

    def close(self) -> None:
        self._running = False
        self._cleanup()

    def _start(self) -> None:
        self._cleanup()  # of a start that Ctrl-C cut short
        folder = Path(tempfile.mkdtemp(prefix="plain-rl-doom-"))
        self._watchdog = Watchdog(HANG_SECONDS, lambda: ask_to_stop(folder))
        self._cleanup = weakref.finalize(self, _stop, self._game, self._watchdog, folder, os.getpid())
        with self._reporting_failure():
            if launcher := _launcher(self._executable, folder):
                self._try_out(launcher)
            self._game.set_doom_config_path(str(folder / "engine.ini"))
            self._game.set_vizdoom_path(launcher or self._executable)
            with children_end_with_us():
                self._game.init()
        self._running = True

    def _try_out(self, launcher: str) -> None:
        """Load the map and quit. An engine that fails to start inside `init()` segfaults our own process."""
        files = ["-iwad", str(self._base_game), "-file", str(self._wad), "-config", "trial.ini"]
        unseen = ["+viz_window_hidden", "1", "+viz_noxserver", "1", "-nosound", "-nojoy"]
        trial = subprocess.Popen([launcher, *files, *unseen, "+quit"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        words = trial.communicate()[0][-OUTPUT_TAIL_BYTES:].decode(errors="replace").split()
        if trial.returncode or self._watchdog.fired:
            raise ChildProcessError(f"at its start, it last printed {' '.join(words)!r}")

    def _settle_weapon(self) -> None:
        """The renderer carries the weapon's sway into the next episode. Standing still winds it down."""
        self._game.new_episode()
        for _ in range(FRAMES_TO_SETTLE):
            self._game.make_action(self._pressed[0], 1)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            with self._watchdog:
                yield
        except self._failures as error:
            self.close()
            cause = f"it hung for {self._watchdog.seconds:g} s" if self._watchdog.fired else str(error).rstrip(".")
            raise EnvError(
                f"the Doom engine died on {self._wad} ({cause}): check that the map is intact and that memory "
                "has not run out; reset() starts a new engine"
            ) from error


def _launcher(executable: str, folder: Path) -> str | None:
    """A program that runs the engine supervised and in `folder`, where that can work.

    Left to itself the engine writes into the working folder, dies of the terminal's Ctrl-C before the trainer
    has saved, and outlives a trainer that is killed.
    """
    script = folder / "engine.sh"
    command = shlex.join(supervised([executable], folder))
    script.write_bytes(os.fsencode(f'#!/bin/sh\ncd {shlex.quote(str(folder))} && exec {command} "$@"\n'))
    script.chmod(0o700)
    return str(script) if os.name == "posix" and os.access(script, os.X_OK) else None


def _stop(game: Any, watchdog: Watchdog, folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits this finalizer, but not the engine
        watchdog.close()
        ask_to_stop(folder)  # or a hung engine would block the next line
        game.close()
        shutil.rmtree(folder, ignore_errors=True)
