"""Runs `rl` commands as jobs of an executor: by default in local processes, one for each core."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import psutil

from rl.common.machine import available_cores
from rl.common.validation import require
from rl.errors import UsageError
from rl.files.locks import locked
from rl.run.launch import STOP_AT_END_OF_INPUT
from rl.run.signals import STOPPED, StopSignals

K = TypeVar("K", bound=Hashable)
IS_JOB = "PLAIN_RL_IS_JOB"
POLL_SECONDS, LOCK_SECONDS = 0.05, 2.0
_STARTING = threading.Lock()


class Executor(Protocol):
    """Such as those of `concurrent.futures`, submitit and Dask. What it returns needs `done`, `result` and `cancel`."""

    def submit(self, function: Callable[[], Any], /) -> Any: ...


class Ending(NamedTuple):
    status: int
    output: str = ""
    error: str = ""
    """The last line of its log, or what became of its job."""


class Command:
    """`rl WORDS...` in a new process, here or wherever this is sent. That machine must see the same files.

    The process saves and stops when its stdin closes, which works on Windows too, and also when its parent is killed.
    With a `folder`, stderr goes to a log in it, and the command waits for any earlier job that is still at work there.
    """

    def __init__(self, words: Sequence[str], folder: Path | None = None, threads: int | None = None) -> None:
        self.words, self.folder, self.cwd = list(words), folder and folder.absolute(), os.getcwd()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.variables = {STOP_AT_END_OF_INPUT: "1", IS_JOB: "1", "PYTHONPATH": path}
        self.variables |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopped = False

    def __call__(self) -> Ending:
        ending = self._run()
        if not (ending.status == 2 and "another process is writing" in ending.error):
            return ending
        while self._is_held() and not self._is_stopped:
            time.sleep(LOCK_SECONDS)
        return self._run()

    def stop(self) -> bool:
        """Ask it to save and stop. Returns whether it has been started from this process."""
        with _STARTING:
            self._is_stopped = True
            if self._process and self._process.stdin:
                self._process.stdin.close()
        return self._process is not None

    def checkpoint(self) -> Any:
        """submitit calls this from a signal's handler, before it requeues the job."""
        from submitit.helpers import DelayedSubmission

        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(process.pid).wait()  # the code that was interrupted holds the lock of `process.wait`
        return DelayedSubmission(self)

    def _run(self) -> Ending:
        with contextlib.ExitStack() as stack:
            output, log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")), None
            if self.folder:
                self.folder.mkdir(parents=True, exist_ok=True)
                log = stack.enter_context((self.folder / "log.txt").open("a+", errors="replace"))
            with _STARTING:
                if self._is_stopped:
                    return Ending(STOPPED)
                # Without -P, a file of the user's such as signal.py would hide the module of that name.
                words, variables = [sys.executable, "-P", "-m", "rl", *self.words], os.environ | self.variables
                self._process = process = subprocess.Popen(
                    words, stdin=subprocess.PIPE, stdout=output, stderr=log, env=variables, cwd=self.cwd
                )
            stack.callback(process.stdin.close)  # type: ignore[union-attr]
            status = process.wait()
            for file in filter(None, [output, log]):
                file.seek(0)
            last = log.read().strip().rpartition("\n")[2] if log and status > 0 else ""
            return Ending(status, output.read(), last.removeprefix("rl: error: "))

    def _is_held(self) -> bool:
        with contextlib.suppress(UsageError), locked(self.folder or Path()):
            return False
        return True


class Jobs(Generic[K]):
    """The commands under way. In its block, Ctrl-C and SIGTERM stop them all, and set `signals.received`."""

    def __init__(self, executor: Executor | None, parallel: int | None = None) -> None:
        require(executor is None or callable(getattr(executor, "submit", None)), "an executor needs the method submit")
        self._stack, self.signals = contextlib.ExitStack(), StopSignals()
        self._executor = executor or self._stack.enter_context(ThreadPoolExecutor(parallel or available_cores()))
        self.running: dict[K, tuple[Command, Any]] = {}

    def __enter__(self) -> Self:
        self._stack.enter_context(self.signals)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self._stop()

    def submit(self, key: K, command: Command) -> None:
        self.running[key] = command, self._executor.submit(command)

    def ended(self) -> dict[K, Ending]:
        """Waits a moment, and takes out those that have ended. A status below 0 is of a job that was killed."""
        time.sleep(POLL_SECONDS)
        endings = dict.fromkeys(self._stop() if self.signals.received else (), Ending(STOPPED))
        for key, (_, future) in list(self.running.items()):
            if future.done():
                del self.running[key]
                try:
                    endings[key] = future.result()
                except Exception as error:  # each executor has its own for a worker that died
                    endings[key] = Ending(-1, error=f"its job failed: {error!r:.200}")
                if self.signals.received and endings[key].status not in (0, 1, 2):  # it was starting up, or had saved
                    endings[key] = Ending(STOPPED)
        return endings

    def _stop(self) -> list[K]:
        """Takes out the jobs that are not ours to wait for."""
        others = [key for key, (command, _) in self.running.items() if not command.stop()]
        for key in others:
            try:
                self.running.pop(key)[1].cancel()
            except Exception as error:
                warnings.warn(f"a job could not be cancelled: {error}", stacklevel=1)
        return others


def side_by_side(
    commands: Mapping[K, Command], executor: Executor | None = None
) -> Generator[tuple[K, Ending], None, None]:
    """Yields each command's key and ending, as it ends."""
    with Jobs[K](executor) as jobs:
        for key, command in commands.items():
            jobs.submit(key, command)
        while jobs.running:
            yield from jobs.ended().items()
