"""The command on other machines: devices, threads, memory, shells, and what else prints or dies."""

import ctypes
import json
import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import rl
from rl.cli import quoting
from rl.common import machine
from rl.common.limits import LIMITS
from rl.errors import UsageError
from rl.run import BackgroundLearner, best_threads, launch
from rl.run.devices import choose_device
from tests.run.support import (
    TINY_PPO,
    Hooked,
    checkpoint_steps,
    in_new_process,
    metric_rows,
    posix_only,
    run_command,
    started,
    tiny,
    wait_until,
)

VECTOR, IMAGE = gym.spaces.Box(-1, 1, (17,)), gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)


@pytest.fixture
def gpus(monkeypatch):
    def pretend(cuda=0, mps=False, ranks=1):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        for name, value in ("WORLD_SIZE", ranks), ("LOCAL_WORLD_SIZE", ranks), ("RANK", 1), ("LOCAL_RANK", ranks - 1):
            monkeypatch.setenv(name, str(value))

    return pretend


@pytest.mark.parametrize(
    ("present", "space", "changes", "background", "device"),
    [
        ({}, IMAGE, {}, False, "cpu"),
        ({"cuda": 1}, VECTOR, {}, False, "cpu"),
        ({"cuda": 1}, VECTOR, {"hidden": [512, 512]}, False, "cuda"),
        ({"cuda": 1}, IMAGE, {}, True, "cuda"),
        ({"mps": True}, IMAGE, {}, False, "mps"),
        ({"mps": True}, IMAGE, {}, True, "cpu"),
        ({"mps": True, "ranks": 2}, IMAGE, {}, False, "cpu"),
        ({"cuda": 1, "ranks": 2}, IMAGE, {}, False, "cpu"),
        ({"cuda": 2, "ranks": 2}, IMAGE, {}, False, "cuda"),
    ],
)
def test_auto_follows_its_rule(gpus, present, space, changes, background, device):
    gpus(**present)
    assert choose_device(rl.preset("sac", "", **changes), lambda: (space, None), background=background)[0] == device


def test_the_command_says_which_device_and_why(command, monkeypatch):
    monkeypatch.setattr("rl.run.devices.resolve_device", lambda _: torch.device("cuda"))
    said = command("train", "ppo", "CartPole-v1", *TINY_PPO, "--steps", 16).err
    assert "--device auto chose cpu: networks this small are faster there" in said


@pytest.mark.parametrize(
    ("count", "has_nccl", "expected"), [(2, True, (1, "nccl")), (1, True, (0, "gloo")), (2, False, (1, "gloo"))]
)
def test_a_rank_takes_a_gpu_that_exists_and_a_backend_that_works(gpus, monkeypatch, count, has_nccl, expected):
    gpus(cuda=count, ranks=2)
    backends = []
    monkeypatch.setattr(launch.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(launch.dist, "init_process_group", backends.append)
    monkeypatch.setattr(launch.dist, "destroy_process_group", lambda: None)
    with launch.process_group("cuda:0") as device:
        assert (device.index, *backends) == expected


def test_mps_is_refused_for_ranks_and_for_the_background(gpus):
    agent = tiny()
    agent.device = torch.device("mps")
    with pytest.raises(UsageError, match="MPS"):
        BackgroundLearner(agent)
    gpus(mps=True, ranks=2)
    with pytest.raises(UsageError, match="MPS"), launch.process_group("mps"):
        pass


@pytest.mark.parametrize(
    ("variable", "files", "threads"),
    [
        ("", {"cpu.max": "max 100000"}, 8),
        ("1", {}, 1),
        ("3,1", {}, 3),
        ("many", {"cpu.max": "250000 100000"}, 2),
        ("", {"job/cpu.max": "50000 100000"}, 1),
        ("", {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ("", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_keep_to_the_variable_and_the_quota(monkeypatch, variable, files, threads):
    for name, text in {**files, "own": "0::/job/step\n"}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", Path())
    monkeypatch.setattr(machine, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert best_threads(tiny(batch_size=2**24)) == threads


@pytest.mark.parametrize(
    ("flags", "program", "expected", "words"),
    [
        (["--steps", 10**7], sys.executable, True, "--no-compile turns that off"),
        (["--steps", 10**7], "no-such-compiler", False, "running eagerly"),
        (["--steps", 10**7, "--no-compile"], sys.executable, False, ""),
        (["--steps", 100], sys.executable, False, ""),
    ],
)
def test_a_long_run_is_compiled_unless_told_otherwise(command, monkeypatch, flags, program, expected, words):
    monkeypatch.setenv("CXX", program)
    monkeypatch.setattr("rl.cli.seeds.run_seeds", lambda *_: 0)
    said = command("train", "ppo", "CartPole-v1", *flags, "--seeds", 0, "--out", "run").err
    assert is_compiled("run/seed0") == expected and words in said and ("compil" in said) == bool(words)
    command("resume", "run", "--no-compile")
    assert not is_compiled("run/seed0")


def is_compiled(folder):
    return json.loads(Path(folder, "run.json").read_text())["config"]["compile"]


def test_a_resume_stores_compile_only_if_it_can_work(command, mistake, monkeypatch):
    command("train", "ppo", "CartPole-v1", *TINY_PPO, "--steps", 16, "--out", "run")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in mistake("resume", "run", "--compile") and not is_compiled("run")
    monkeypatch.setenv("CXX", sys.executable)
    assert "not exact" in command("resume", "run", "--compile").err and is_compiled("run")


def whole_number_settings(algo):
    kinds = rl.preset(algo, "").__dataclass_fields__
    return [(algo, name) for name, field in kinds.items() if "Annotated[int" in str(field.type)]


SIZES = [*whole_number_settings("ppo"), *whole_number_settings("sac")]
SIZES += [("ppo", name) for name in ("frame_stack", "threads", "eval_episodes")]
HARMLESS = ("ppo", "batch_size"), ("sac", "learning_starts")  # the whole rollout, and a warning


@posix_only
@pytest.mark.parametrize(("algo", "name"), [size for size in SIZES if size not in HARMLESS])
def test_every_huge_size_is_one_line(mistake, algo, name):
    line = mistake("train", algo, "Pendulum-v1", "--" + name.replace("_", "-"), 10**12, "--out", "run")
    assert name in line and not os.listdir()


def test_sizes_within_their_limits_must_still_fit_in_memory(mistake, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 10**8)
    assert "lower hidden" in mistake("train", "ppo", "CartPole-v1", "--hidden", 4000, 4000)
    frames = "--resize", 999, 999, "--frame-stack", 99
    assert "lower frame_stack" in mistake("train", "ppo", "tests.envs.test_recipe:camera", *frames)


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_any_other_allocation_that_fails_is_one_line(mistake, monkeypatch, allocate):
    monkeypatch.setattr("rl.algos.ppo.PPO.build", lambda *_: allocate(2**55))
    assert "out of memory" in mistake("train", "ppo", "CartPole-v1")


def test_the_limits_are_documented():
    page = (Path(__file__).parents[2] / "docs/runs.md").read_text(encoding="utf-8").splitlines()
    assert all(any(f"`{name}`" in line and f"| {limit:,} |" in line for line in page) for name, limit in LIMITS.items())


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\runs\ppo-1", r"C:\runs\ppo-1"),
        ("my run\\", r'"my run\\"'),
        ("R&D\\", r'"R&D\\"'),
        ("it's", '"it\'s"'),
        ("", '""'),
        ('a=["x&y"]', r'^"a=[\^"x^&y\^"]^"'),
        ("%PATH%", '^"^%PATH^%^"'),
    ],
)
def test_commands_are_quoted_for_cmd(monkeypatch, word, quoted):
    monkeypatch.setattr(quoting, "USES_CMD", True)
    assert quoting.command_line(["rl", word]) == f"rl {quoted}"


def noisy():
    def shout(_):
        print("from Python")
        os.write(1, b"from a descriptor\n")
        ctypes.CDLL(None).puts(b"from C")

    return Hooked(shout)


def into_file(*words):
    os.dup2(os.open("stdout", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    try:
        run_command(*words)
    finally:
        ctypes.CDLL(None).fflush(None)


def test_only_results_reach_stdout():
    env = f"{__name__}:noisy"
    words = "train", "ppo", env, *TINY_PPO, "--steps", 16, "--workers", 2, "--out", "run"
    assert in_new_process(into_file, *words, log="log") == 0
    (line,) = Path("stdout").read_text().splitlines()
    assert line.startswith("run: 16 steps")
    assert in_new_process(into_file, "eval", "run", "--env", env, "--json", log="log") == 0
    assert json.loads(Path("stdout").read_text())["mean_length"] == 7
    assert all(words in Path("log").read_text() for words in ("from Python", "from a descriptor", "from C"))


def exiting():
    sys.exit(0)


def test_an_environment_that_exits_while_it_is_made_is_a_failure(command):
    assert "sys.exit(0)" in command("train", "ppo", f"{__name__}:exiting", status=1).err


def test_seeds_save_and_end_when_their_parent_is_killed(command):
    words = "train", "ppo", "CartPole-v1", *TINY_PPO, "--lr", 1e-3, "--log-period", 16
    with started(run_command, *words, "--steps", 10**9, "--seeds", 0, "--out", "run", log="log") as parent:
        wait_until(lambda: Path("run/seed0/metrics.csv").exists() and metric_rows("run/seed0"))
        (child,) = psutil.Process(parent.pid).children()
        try:
            os.kill(parent.pid, signal.SIGKILL)
            wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
        finally:
            if child.is_running():
                child.kill()
    assert checkpoint_steps("run/seed0")[-1] > 0
    command("resume", "run/seed0", "--steps", 1)
