import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from rl.envs.doom.watchdog import Watchdog


def test_only_one_long_block_is_a_hang():
    hung = threading.Event()
    with closing(Watchdog(0.5, hung.set)) as watchdog:
        assert not hung.wait(0.8)
        for _ in range(800):
            with watchdog:
                time.sleep(0.001)
        assert not watchdog.fired
        with watchdog:
            assert hung.wait(60)
        assert watchdog.fired


@pytest.mark.skipif(os.name != "posix", reason="needs SIGSTOP")
def test_time_spent_suspended_is_no_hang():
    script = """
import os, signal, time
from rl.envs.doom.watchdog import Watchdog
with Watchdog(2, lambda: os._exit(1)):
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.1)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[3]) as process:
        os.waitpid(process.pid, os.WUNTRACED)
        time.sleep(2.5)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == 0
