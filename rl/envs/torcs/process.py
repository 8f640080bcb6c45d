"""A server that the environment launches, in a process group of its own."""

import os
import shlex
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from rl._support import require
from rl.errors import UsageError

GRACE_SECONDS = 2.0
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
        # A file and not a pipe: the server prints a line for every late tick, and a full pipe would block it.
        self._output = output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            output.close()
            raise UsageError(f"can't run {arguments[0]!r} ({error.strerror}): correct command=") from error
        self.stop = weakref.finalize(self, _stop_group, self._process, output, os.getpid())

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def describe(self) -> str:
        """Its state and last words, for an error message."""
        start = max(os.fstat(self._output.fileno()).st_size - OUTPUT_TAIL_BYTES, 0)
        words = os.pread(self._output.fileno(), OUTPUT_TAIL_BYTES, start).decode(errors="replace").split()
        state = f"exited with status {self._process.returncode}" if self.has_exited() else "was still running"
        return f"its command {state}" + (f", and last printed {' '.join(words)!r}" if words else "")


def _stop_group(process: "subprocess.Popen[bytes]", output: IO[bytes], owner: int) -> None:
    if os.getpid() != owner:  # a forked child inherits this finalizer, but not the server
        return
    # Both signals always go out: TORCS's launcher is a script, whose exit says nothing of its children.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    output.close()
