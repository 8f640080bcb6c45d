"""One ViZDoom process: starting it, playing it, and leaving nothing of it behind."""

import itertools
import os
import shlex
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl._support import import_extra, require
from rl.envs.doom.scenarios import Player
from rl.errors import EnvError

# In the order of Player's fields.
VARIABLES = [
    *("POSITION_X", "POSITION_Y", "POSITION_Z"),
    *("HEALTH", "KILLCOUNT", "SELECTED_WEAPON_AMMO", "DEAD", "USER1", "USER2"),
]
OPPOSITES = [("TURN_RIGHT", "TURN_LEFT"), ("MOVE_RIGHT", "MOVE_LEFT"), ("MOVE_FORWARD", "MOVE_BACKWARD")]
DEFAULT_TIME_LIMIT_TICS = 2100
FRAMES_TO_SETTLE = 17  # the sway is at most 16 units, and falls by one for each frame drawn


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
        self._failures = tuple(getattr(vizdoom, name) for name in dir(vizdoom) if name.endswith("Exception"))
        self._variables = [getattr(vizdoom.GameVariable, name) for name in VARIABLES]
        self._executable = vizdoom.exe_path
        self._cleanup: weakref.finalize[Any, Engine] | None = None

        self._game = game = vizdoom.DoomGame()
        understood = game.load_config(str(settings))
        buttons = [button.name for button in game.get_available_buttons()]
        require(understood and buttons, f"{settings} is not a ViZDoom settings file: restore the original")
        self.actions = button_combinations(buttons)
        self._pressed = [[float(button in action) for button in buttons] for action in self.actions]

        # At its own time-out the engine gives no frame, so the caller keeps the time.
        self.time_limit_tics: int = game.get_episode_timeout() or DEFAULT_TIME_LIMIT_TICS
        game.set_episode_timeout(0)
        game.set_doom_scenario_path(str(wad))
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.set_window_visible(False)

    def new_episode(self, seed: int) -> None:
        with self._reporting_failure():
            if self._cleanup is None:
                self._start()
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
        if self._cleanup is not None:
            self._cleanup()
            self._cleanup = None

    def _start(self) -> None:
        folder = Path(tempfile.mkdtemp(prefix="plain-rl-doom-"))
        self._cleanup = weakref.finalize(self, _stop, self._game, folder, os.getpid())
        self._game.set_doom_config_path(str(folder / "engine.ini"))
        self._game.set_vizdoom_path(_supervised(self._executable, folder))
        self._game.init()

    def _settle_weapon(self) -> None:
        """The renderer carries the weapon's sway into the next episode. Standing still winds it down."""
        self._game.new_episode()
        for _ in range(FRAMES_TO_SETTLE):
            self._game.make_action(self._pressed[0], 1)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            self.close()
            raise EnvError(
                f"the Doom engine died on {self._wad} ({str(error).rstrip('.')}): check that the map is "
                "intact and that memory has not run out; reset() starts a new engine"
            ) from error


def _supervised(executable: str, folder: Path) -> str:
    """A program that takes the engine's arguments and runs it under supervisor.py, where that can work."""
    supervisor = Path(__file__).with_name("supervisor.py")
    command = [sys.executable, "-I", "-S", str(supervisor), str(os.getpid()), str(folder), executable]
    script = folder / "engine.sh"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o700)
    return str(script) if os.name == "posix" and os.access(script, os.X_OK) else executable


def _stop(game: Any, folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits this finalizer, but not the engine
        game.close()
        shutil.rmtree(folder, ignore_errors=True)
