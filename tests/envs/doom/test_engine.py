"""The engine's process and files, whichever way the program ends."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rl.errors import EnvError

pytest.importorskip("vizdoom", reason="needs the doom extra")
pytestmark = pytest.mark.skipif(os.name != "posix", reason="the engine is supervised on POSIX only")

TRAINER = """
import gc, os, signal, sys, gymnasium as gym, rl.envs.doom
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
env = gym.make("Doom/basic-v0")
env.reset()
print("done", flush=True)
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Trainer:
    """A process with a running engine, which executes the lines it is sent."""

    def __init__(self, folder):
        self.folder = folder
        self.process = subprocess.Popen(
            [sys.executable, "-c", TRAINER],
            cwd=folder,
            env={**os.environ, "TMPDIR": str(folder), "PYTHONPATH": str(Path(__file__).parents[3])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert self.process.stdout.readline() == "done\n"
        self.children = psutil.Process(self.process.pid).children(recursive=True)
        arguments = self.children[-1].cmdline()
        self.instance = arguments[arguments.index("+viz_instance_id") + 1]

    def run(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self.process.stdout.readline() == "done\n"

    def leftovers(self):
        files = [*self.folder.iterdir(), *Path("/dev/shm").glob(f"*{self.instance}")]
        return files + [child for child in self.children if is_alive(child)]


@pytest.fixture
def trainer(tmp_path):
    trainer = Trainer(tmp_path)
    yield trainer
    trainer.process.kill()
    trainer.process.communicate()


@pytest.mark.parametrize(
    "ending", ["env.close()", "del env; gc.collect()", "1 / 0", "os.kill(os.getpid(), signal.SIGKILL)"]
)
def test_nothing_is_left_behind(trainer, ending):
    assert trainer.leftovers()
    trainer.run(ending)
    deadline = time.monotonic() + 30
    while trainer.leftovers() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not trainer.leftovers()


def test_signals_to_the_process_group_spare_the_engine(trainer):
    for number in (signal.SIGINT, signal.SIGTERM):
        os.killpg(trainer.process.pid, number)
        assert trainer.run("[env.step(0) for _ in range(30)]")


def test_a_forked_child_leaves_the_engine_alone(trainer):
    assert trainer.run("os.wait() if os.fork() else (env.close(), os._exit(0))")
    assert trainer.run("env.step(0)")


def test_a_dead_engine_is_an_error_and_reset_starts_another(make):
    before = set(psutil.Process().children(recursive=True))
    env = make("Doom/basic-v0")
    first, _ = env.reset(seed=0)
    started = set(psutil.Process().children(recursive=True)) - before
    (engine,) = (process for process in started if process.name() == "vizdoom")
    engine.kill()
    with pytest.raises(EnvError, match="engine died"):
        env.step(0)
    assert (env.reset(seed=0)[0] == first).all()
