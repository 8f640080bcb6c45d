"""The game as the host sees it: the one process that it may have started, and a window."""

import contextlib
import subprocess
import sys
from collections.abc import Callable

from rl.common.validation import require
from rl.envs.screen._guard_process import end_group
from rl.envs.screen.guard import own_group
from rl.envs.screen.profile import Game
from rl.envs.screen.window import Window
from rl.errors import UsageError

_SECONDS_TO_QUIT = 3


class GameProcess:
    """`on_change` is told the id of each process that starts, and 0 once it is gone."""

    def __init__(self, game: Game, window: Window | None, on_change: Callable[[int], None]) -> None:
        self._game = game
        self._window = window
        self._on_change = on_change
        self._process: subprocess.Popen[bytes] | None = None

    def running(self) -> bool:
        alive = self._alive()
        if self._window:
            return self._window.exists()
        return alive or not self._game.command

    def focus(self) -> bool:
        """Whether keys will reach the game, as far as this platform can tell."""
        return self._window.focus() if self._window else self.running()

    def restart(self) -> None:
        require(
            self._game.command,
            "the host can't start the game, as its profile has no game.command: add one, or start it by hand",
        )
        require(
            self._alive() or not self.running(),
            "the game needs a restart, but the host stops only a game that it started: close it by hand",
        )
        self.stop()
        program, *arguments = self._game.command
        if program == "{python}":
            program = sys.executable
        elif (self._game.directory / program).is_file():
            program = str(self._game.directory / program)
        try:
            self._process = subprocess.Popen(
                [program, *arguments], cwd=self._game.directory, stdin=subprocess.DEVNULL, **own_group()
            )
        except (OSError, ValueError) as error:
            raise UsageError(f"can't start the game ({error}): check game.command and game.directory") from error
        self._on_change(self._process.pid)

    def stop(self) -> None:
        if not self._alive():
            return
        process = self._process
        assert process
        end_group(process.pid, force=False)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_QUIT)
        if sys.platform != "win32":
            end_group(process.pid, force=True)
        process.wait()
        self._alive()

    def _alive(self) -> bool:
        if self._process and self._process.poll() is not None:
            # From here on its id may be given to a stranger's process.
            self._process = None
            self._on_change(0)
        return self._process is not None
