"""Tests wait for what they need, with a limit that only a real fault reaches on a busy machine."""

import time

import psutil

PATIENT = 120  # seconds


def wait_until(condition, seconds=PATIENT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
