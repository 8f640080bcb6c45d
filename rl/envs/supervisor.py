"""Runs a game for its owner, and ends the game's process group when asked to or when the owner is gone.

An owner that is killed outright can run no code, so this is a process of its own, in a session that the
terminal's Ctrl-C doesn't reach. It runs as a script and imports nothing of `rl`, so it starts fast. POSIX only.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 0.2
GRACE_SECONDS = 2.0


def supervised(command: list[str], folder: Path) -> list[str]:
    """`command` under a supervisor, for this process to start. If this process is killed, `folder` is deleted."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(folder), *command]


def ask_to_stop(folder: Path) -> None:
    """By a file and not a signal, as ViZDoom starts the supervisor and keeps its id to itself."""
    folder.mkdir(mode=0o700, exist_ok=True)  # old temporary files get swept away in a long run
    (folder / "stop").touch()


def _supervise(owner: int, folder: Path, command: list[str]) -> int:
    with suppress(PermissionError):  # it leads a session already
        os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: None)  # the owner's to handle: it saves first
    try:
        game = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        sys.exit(str(error))
    while game.poll() is None and os.getppid() == owner and not (folder / "stop").exists():
        with suppress(subprocess.TimeoutExpired):
            game.wait(POLL_SECONDS)

    # Both signals always go out: TORCS's launcher is a script, whose exit says nothing of its children.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(game.pid, number)
        with suppress(subprocess.TimeoutExpired):
            game.wait(GRACE_SECONDS)

    if os.getppid() != owner:
        shutil.rmtree(folder, ignore_errors=True)
        _free_doom_memory(command)
    status = game.poll() or 0
    return status if status >= 0 else 128 - status  # as a shell reports a signal


def _free_doom_memory(command: list[str]) -> None:
    if "+viz_instance_id" in command:
        instance = command[command.index("+viz_instance_id") + 1]
        for shared_memory in Path("/dev/shm").glob(f"ViZDoom*{instance}"):
            shared_memory.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(_supervise(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
