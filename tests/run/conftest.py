import gc
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from rl.cli import main

ROOT = Path(__file__).parents[2]


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def own_folder_and_one_thread(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
    # On a busy machine any phase may seem long.
    monkeypatch.setattr("rl.run.loop.LONG_SECONDS", 600)
    monkeypatch.setattr("rl.run.signals.GRACE_SECONDS", 600)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    gc.unfreeze()


@pytest.fixture
def command(capsys):
    """Runs `rl WORDS...` in this process, and expects `status`."""

    def run(*words, status=0):
        capsys.readouterr()
        result = Result(main([str(word) for word in words]), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def mistake(command):
    """Runs a command that must end in one line and status 2, and returns the line."""

    def run(*words):
        result = command(*words, status=2)
        assert not result.out and result.err.startswith("rl: error: ") and result.err.count("\n") == 1, result.err
        return result.err

    return run
