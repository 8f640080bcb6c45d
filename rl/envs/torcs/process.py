"""A server that the environment launches, and that never outlives it."""

import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from rl.common.validation import require
from rl.envs.supervisor import ask_to_stop, supervised
from rl.errors import UsageError

OUTPUT_TAIL_BYTES = 200


def split_command(command: str | Sequence[str]) -> list[str]:
    require(os.name == "posix", "command= needs Linux or macOS: start TORCS yourself and leave it out")
    try:
        arguments = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    except (TypeError, ValueError) as error:
        raise UsageError(f"command must be a command line or a list, not {command!r} ({error})") from error
    require(arguments, "command is empty: name the server's program, or leave it out to use a running one")
    return arguments


class ServerProcess:
    def __init__(self, arguments: list[str]) -> None:
        require(shutil.which(arguments[0]), f"can't run {arguments[0]!r}, which is not a program: correct command=")
        folder = Path(tempfile.mkdtemp(prefix="plain-rl-torcs-"))
        # A file and not a pipe: the server prints a line for every late tick, and a full pipe would block it.
        self._output = output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            supervised(arguments, folder), stdout=output, stderr=output, start_new_session=True
        )
        self.stop = weakref.finalize(self, _stop, self._process, output, folder, os.getpid())

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def describe(self) -> str:
        """Its state and last words, for an error message."""
        start = max(os.fstat(self._output.fileno()).st_size - OUTPUT_TAIL_BYTES, 0)
        words = os.pread(self._output.fileno(), OUTPUT_TAIL_BYTES, start).decode(errors="replace").split()
        state = f"exited with status {self._process.returncode}" if self.has_exited() else "was still running"
        return f"its command {state}" + (f", and last printed {' '.join(words)!r}" if words else "")


def _stop(process: "subprocess.Popen[bytes]", output: IO[bytes], folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits this finalizer, but not the server
        ask_to_stop(folder)
        process.wait()
        output.close()
        shutil.rmtree(folder, ignore_errors=True)
