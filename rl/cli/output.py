"""Keeps stdout for results. What environments, C libraries and child processes print goes to stderr."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import TextIO

STDOUT, STDERR = 1, 2


@contextlib.contextmanager
def results_stream() -> Iterator[TextIO]:
    """Yields the real stdout."""
    stdout, saved = sys.stdout, os.dup(STDOUT)
    divert_stdout()
    with open(saved, "w", buffering=1, encoding=stdout.encoding, errors="backslashreplace") as real:
        try:
            yield real if stdout is sys.__stdout__ else stdout
        finally:
            sys.stdout = stdout
            _flush()
            os.dup2(saved, STDOUT)


def divert_stdout() -> None:
    _flush()
    os.dup2(STDERR, STDOUT)
    sys.stdout = sys.stderr


def _flush() -> None:
    sys.stdout.flush()
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
