"""Runs the game with no monitor: a private X server (Xvfb), and a key host on it."""

import contextlib
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def virtual_desktop() -> Iterator[subprocess.Popen[str]]:
    """Inside, this process and its children use a new display and a new token."""
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "320x320x24", "-nolisten", "tcp", "-noreset"]
    with _running(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        number = server.stdout.readline().strip()
        if not number:
            raise RuntimeError(f"Xvfb did not start: run `{' '.join(command)}` to see why")
        variables = {
            "DISPLAY": f":{number}",
            "SDL_VIDEODRIVER": "x11",
            "PYGAME_HIDE_SUPPORT_PROMPT": "1",
            "RL_HOST_TOKEN": secrets.token_hex(16),
        }
        with mock.patch.dict(os.environ, variables):
            yield server


@contextlib.contextmanager
def running_host(profile: Path, port: int = 0) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """The host's process and its URL."""
    command = [sys.executable, "-m", "rl", "host", str(profile), "--port", str(port)]
    with _running(command, stderr=subprocess.PIPE) as host:
        said = ""
        while not (line := host.stderr.readline()).startswith("Hosting"):
            if not line:
                raise RuntimeError(f"the host did not start:\n{said}")
            said += line
        threading.Thread(target=sys.stderr.writelines, args=[host.stderr], daemon=True).start()
        yield host, line.split()[-1]


@contextlib.contextmanager
def keyboard_player() -> Iterator[None]:
    """A script that plays with real keys, for `rl play` to record."""
    with _running([sys.executable, "-m", "examples.boss_fight.keyboard_player"], stdout=subprocess.PIPE) as player:
        if not player.stdout.readline():  # or the first fight would teach standing still
            raise RuntimeError("the keyboard player did not start")
        yield


@contextlib.contextmanager
def _running(command: list[str], **pipes: int) -> Iterator[subprocess.Popen[str]]:
    process = subprocess.Popen(command, text=True, **pipes)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
