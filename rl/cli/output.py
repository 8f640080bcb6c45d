"""Keeps stdout for results. What environments, C libraries and child processes print goes to stderr."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import TextIO

STDOUT, STDERR = 1, 2


@contextlib.contextmanager
def results_stream(*, for_good: bool) -> Iterator[TextIO]:
    """Yields the real stdout. `for_good` is for a process that is about to end, as libraries print at exit too."""
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    sys.stdout = sys.stderr
    with open(saved, "w", buffering=1, encoding=stdout.encoding, errors="backslashreplace") as real:
        try:
            yield real if stdout is sys.__stdout__ else stdout
        finally:
            if not for_good:
                stdout.flush()
                ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
                os.dup2(saved, STDOUT)
                sys.stdout = stdout
