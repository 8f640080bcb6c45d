"""Keeps child processes apart from our signals, and from outliving us."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

# From Windows' job objects: the limits' flags, and the class and layout of JOBOBJECT_EXTENDED_LIMIT_INFORMATION.
_KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 0x2000, 0x1000
_EXTENDED_LIMITS, _LIMITS_WORDS, _FLAGS_WORD = 9, 36, 4
_SET_QUOTA_AND_TERMINATE = 0x0101  # the rights over a process that putting it in a job needs


def own_group(*, own_console: bool = False) -> dict[str, Any]:
    """Popen arguments for a child that is spared the signals meant for us, Ctrl-C among them.

    On Windows, only a child with its `own_console` survives the closing of our window.
    """
    if sys.platform == "win32":
        console = subprocess.CREATE_NO_WINDOW if own_console else 0
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | console}
    return {"start_new_session": True}


class WindowsJob:
    """Holds a process and those that it starts. Windows ends them all at `close()`, or when we end in any way."""

    def __init__(self, pid: int) -> None:
        self._kernel = kernel = vars(ctypes)["WinDLL"]("kernel32")  # type checkers know it only on Windows
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
        self._handle = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        self.hold_new_children(True)
        process = ctypes.c_void_p(kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        kernel.AssignProcessToJobObject(self._handle, process)
        kernel.CloseHandle(process)

    def hold_new_children(self, hold: bool) -> None:
        limits = (ctypes.c_uint32 * _LIMITS_WORDS)()
        limits[_FLAGS_WORD] = _KILL_ON_JOB_CLOSE | (0 if hold else _SILENT_BREAKAWAY_OK)
        self._kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))

    def close(self) -> None:
        self._kernel.TerminateJobObject(self._handle, 1)
        self._kernel.CloseHandle(self._handle)


@contextlib.contextmanager
def children_end_with_us() -> Iterator[None]:
    """On Windows, for processes that a library starts in this block and whose ids it keeps to itself."""
    if sys.platform != "win32":
        yield
        return
    _own_job().hold_new_children(True)
    try:
        yield
    finally:
        _own_job().hold_new_children(False)  # the user's own children stay free


@functools.cache
def _own_job() -> WindowsJob:
    return WindowsJob(os.getpid())
