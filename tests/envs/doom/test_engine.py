"""The engine's process and files, whichever way the program ends."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import rl
from rl.algos.ppo import PPO
from rl.errors import EnvError
from tests.envs.waiting import has_ended, wait_until

pytest.importorskip("vizdoom", reason="needs the doom extra")
pytestmark = pytest.mark.skipif(os.name != "posix", reason="the engine is supervised on POSIX only")

TRAINER = """
import gc, os, signal, sys, gymnasium as gym, rl.envs.doom, rl.errors
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
env = gym.make("Doom/basic-v0")
env.reset()
print("done", flush=True)
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""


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
        return files + [child for child in self.children if not has_ended(child)]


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
    wait_until(lambda: not trainer.leftovers())


def test_signals_to_the_process_group_spare_the_engine(trainer):
    for number in (signal.SIGINT, signal.SIGTERM):
        os.killpg(trainer.process.pid, number)
        assert trainer.run("[env.step(0) for _ in range(30)]")


def test_a_forked_child_leaves_the_engine_alone(trainer):
    assert trainer.run("os.wait() if os.fork() else (env.close(), os._exit(0))")
    assert trainer.run("env.step(0)")


def running_engine():
    (engine,) = (process for process in psutil.Process().children(recursive=True) if process.name() == "vizdoom")
    return engine


def test_a_dead_engine_is_an_error_and_reset_starts_another(make):
    env = make("Doom/basic-v0")
    first, _ = env.reset(seed=0)
    running_engine().kill()
    with pytest.raises(EnvError, match="engine died"):
        env.step(0)
    assert (env.reset(seed=0)[0] == first).all()


def test_a_dead_engine_leaves_the_last_checkpoint_intact(tmp_path):
    config = rl.preset("ppo", "Doom/basic-v0", num_envs=1, rollout_length=8, batch_size=8, bfloat16=False)
    agent = PPO("Doom/basic-v0", config, seed=0)
    with closing(agent.env):
        rl.train(agent, 8, out=tmp_path, progress=False)
        running_engine().kill()
        with pytest.raises(EnvError, match="engine died"):
            rl.train(agent, 16, out=tmp_path, progress=False)
    loaded = rl.load(tmp_path)
    with closing(loaded.env):
        assert loaded.steps == 8
        loaded.collect()


def test_a_hung_engine_is_an_error_and_reset_starts_another(trainer):
    assert trainer.run("env.unwrapped._engine._watchdog.seconds = 1")  # only now, as starting may take longer
    trainer.children[-1].suspend()
    assert trainer.run("import pytest; pytest.raises(rl.errors.EnvError, env.step, 0).match('hung for 1 s')")
    assert trainer.run("env.reset(); env.step(0)")


def test_a_hung_engine_does_not_block_close(trainer):
    trainer.children[-1].suspend()
    assert trainer.run("env.close()")
    assert not trainer.leftovers()
