import contextlib
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from rl.files.locks import locked
from rl.study import jobs
from rl.study.jobs import Command, Ending, side_by_side


def test_a_job_waits_for_an_earlier_one_in_its_folder(monkeypatch):
    with contextlib.ExitStack() as earlier:
        earlier.enter_context(locked(Path("run")))
        command = Command(["train"], Path("run"))
        monkeypatch.setattr(jobs.time, "sleep", lambda seconds: earlier.close())
        monkeypatch.setattr(
            command, "_run", lambda: Ending(*[(0, "done"), (2, "", "another process is writing")][command._is_held()])
        )
        assert command() == Ending(0, "done")


def test_a_file_of_the_users_hides_no_module_from_a_job(monkeypatch):
    monkeypatch.setattr("sys.path", [path for path in sys.path if path not in ("", ".", str(Path.cwd()))])
    Path("statistics.py").write_text("raise SystemExit(9)")
    assert Command(["--version"])().status == 0


def test_a_worker_that_died_is_a_killed_job():
    class Broken:
        def submit(self, function):
            (future := Future()).set_exception(RuntimeError("lost"))
            return future

    ((key, ending),) = side_by_side({"a": Command([])}, Broken())
    assert key == "a" and ending.status < 0 and "lost" in ending.error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--slurm", "give --out"),
        ("--out run --slurm time=1:00:00", "in minutes"),
        ("--out run --lr x --slurm", "lr must be"),
        ("--out 100% --slurm", "pattern"),
    ],
)
def test_a_mistake_is_found_before_anything_is_submitted(mistake, monkeypatch, words, message):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert message in mistake("train", "ppo", "CartPole-v1", *words.split())
