"""Whole commands on the real VMAS, and on a simulator of which a process can have only one."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rl
from rl.envs import check_env
from tests.envs.vector import stand_ins
from tests.run.conftest import command, own_folder_and_one_thread

__all__ = ["command", "own_folder_and_one_thread"]
pytestmark = pytest.mark.filterwarnings("ignore:this simulator doesn't give", "ignore:.*the resume is not exact")
ONLY_ONE = f"{__name__}:only_one"
made = []


def only_one():
    assert not made, "Simulation context already exists"
    made.append(stand_ins.IsaacLab2(33))
    return made[0]


@pytest.fixture
def alone(command):
    """Runs a command as if in a new process, which must close any simulator that it made, once."""

    def run(*words):
        made.clear()
        result = command(*words)
        assert [each.closes for each in made] == [1] * (words[0] != "export")
        return result

    return run


@pytest.mark.parametrize("algo", ["ppo", "sac", "auto"])
def test_every_command_makes_one_simulator(alone, algo):
    small = ["--hidden", 4, "--no-compile", *(["--rollout-length", 5] if algo != "sac" else [])]
    alone("train", algo, ONLY_ONE, *small, "--steps", 165, "--video", "--out", "run")
    assert "330 steps" in alone("resume", "run", "--steps", 330, "--env", ONLY_ONE).out
    with open("run/metrics.csv") as file:
        assert {float(row["eval_length"]) for row in csv.DictReader(file) if row["eval_length"]} == {round(10 / 3, 6)}
    assert json.loads(Path("run/run.json").read_text())["config"]["critic_only"] == ["critic"]
    if algo == "ppo":
        assert "over 3 episodes" in alone("eval", "run", "--episodes", 3, "--env", ONLY_ONE).out
        alone("record", "run", "video.gif", "--env", ONLY_ONE)
        alone("export", "run", "policy.pt2")
        assert Path("video.gif").exists() and Path("policy.pt2").exists() and any(Path("run/videos").iterdir())


def test_check_follows_a_lane_of_it(alone):
    said = alone("check", ONLY_ONE, "--steps", 30).out
    assert "33 lanes together" in said and "no final observation" in said


def test_check_finds_a_nan_in_any_lane():
    class Unstable(stand_ins.Mjlab):
        def step(self, actions):
            outcome = super().step(actions)
            outcome[1][2] = torch.nan
            return outcome

    assert "error" not in {each.level for each in check_env(stand_ins.Mjlab(), steps=20)}
    assert "a reward is NaN" in check_env(Unstable(), steps=20)[0].message


def test_check_does_not_count_the_time_that_a_first_step_takes_to_compile(monkeypatch):
    env = stand_ins.Brax()
    clock = SimpleNamespace(monotonic=lambda: 60.0 * bool(env.lanes.actions), perf_counter=lambda: 0.0)
    monkeypatch.setattr("rl.envs.check.playing.time", clock)
    assert not [each for each in check_env(env, steps=20) if "steps were checked" in each.message]


def test_vmas_resumes_exactly(command):
    env = "vmas:make_env", *(f"--env-arg={each}" for each in ("scenario=balance", "num_envs=2", "max_steps=5"))
    train = "train", "ppo", *env, "--rollout-length", 3, "--epochs", 1, "--no-compile", "--eval-episodes", 2
    command(*train, "--steps", 54, "--out", "whole")
    command(*train, "--steps", 18, "--out", "halves")
    command("resume", "halves", "--steps", 54, "--env", *env)
    whole, halves = (rl.load_policy(name).state_dict() for name in ("whole", "halves"))
    torch.testing.assert_close(whole, halves, rtol=0, atol=0)
