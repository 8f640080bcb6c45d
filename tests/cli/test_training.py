import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import rl
from rl.algos.dqn import DQN
from rl.errors import UsageError
from rl.run.algorithms import ALGORITHMS
from rl.study import jobs
from tests.run.support import (
    TINY_PPO,
    WALK,
    Walk,
    checkpoint_steps,
    metric_rows,
    run_command,
    same_weights,
    started,
    status_of,
    wait_until,
)

CARTPOLE = "train", "ppo", "CartPole-v1"


def run_file(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())


def printed_command(line):
    program, *words = shlex.split(line.partition("run: ")[2])
    assert program == "rl"
    return words


def test_the_preset_trains_into_a_new_folder_and_the_result_goes_to_stdout(command):
    result = command(*CARTPOLE, "--steps", "1.024e3")
    (folder,) = Path("runs").iterdir()
    assert re.fullmatch(rf"{folder}: 1,024 steps; mean return [\d.]+ \+/- [\d.]+ over 20 episodes, .*\n", result.out)
    assert "1024/1024" in result.err
    assert rl.load(folder).config == rl.preset("ppo", "CartPole-v1")
    assert "already taken 1,024 steps" in command("resume", folder).err


def test_sac_takes_discrete_actions_too(command):
    command("train", "sac", WALK, "--steps", 4, "--learning-starts", 2, "--hidden", 4, "--out", "run")
    assert run_file()["algo"] == "discrete-sac"


CONFIG = """\
# réglages
steps = 16
seed = 3
num-envs = 2
rollout_length = 8
lambda = 0.5
hidden = [4, 4]
lr = "1e-3:0:1e4"

[env]
time_limit = 5
args = { sutton_barto_reward = true }

[train]
eval_period = "none"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_flags_override_the_file_which_overrides_the_preset(command, encoding):
    Path("my.toml").write_text(CONFIG, encoding=encoding, newline="\r\n")
    flags = "--hidden", 3, 2, "--value-coef=1", "--norm-obs", "--no-norm-advantages", "--time_limit", 6
    command(*CARTPOLE, "--config", "my.toml", *flags, "--out", "run")
    run = run_file()
    from_file = {"num_envs": 2, "rollout_length": 8, "lambda_": 0.5, "lr": rl.LinearSchedule(1e-3, 0, 10_000)}
    from_flags = {"hidden": (3, 2), "value_coef": 1, "norm_obs": True, "norm_advantages": False}
    assert run["config"] == rl.preset("ppo", "CartPole-v1", **from_file, **from_flags).to_dict()
    assert (run["steps"], run["seed"], run["train"]["eval_period"]) == (16, 3, None)
    assert (run["env"]["time_limit"], run["env"]["args"]) == (6, {"sutton_barto_reward": True})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("gama = 0.9", "did you mean 'gamma'"),
        ("[trian]\nvideo = true", "did you mean 'train'"),
        ("[train]\nvidoe = true", "did you mean 'video'"),
        ("[env]\nframe_stak = 2", "did you mean 'frame_stack'"),
        ("video = true", "belongs under [train]"),
        ("[env]\nid = 'os:getcwd'", "can't name the environment"),
        ("env = 'CartPole-v1'", "must be tables"),
        ("gamma = 0,9", "line 1"),
        ("seed = 1\ngamma =\xa00.9", "'gamma =\\xa00.9'"),
        ("steps = 0", "steps must be"),
    ],
)
def test_a_bad_config_file_is_named(mistake, text, words):
    Path("my.toml").write_text(text, encoding="utf-8")
    line = mistake(*CARTPOLE, "--config", "my.toml")
    assert "my.toml" in line and words in line


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("", "COMMAND"),
        ("trian", "'train'"),
        ("train ppo", "rl train ppo CartPole-v1"),
        ("train --lr 1e-3 ppo CartPole-v1", "and then any flags"),
        ("train pop CartPole-v1", "did you mean 'ppo'"),
        ("train ppo Cartpole-v1", "did you mean 'CartPole-v1'"),
        ("train ppo no_such_module:make", "can't import"),
        ("train ddpg CartPole-v1", "needs Box actions"),
        ("train ppo CartPole-v1 extra", "unexpected argument"),
        ("train ppo CartPole-v1 --gama 0.9", "did you mean '--gamma'"),
        ("train ppo CartPole-v1 --step 9", "did you mean '--steps'"),
        ("train ppo CartPole-v1 --gamma 2", "from 0 to 1"),
        ("train ppo CartPole-v1 --lr", "--lr needs a value"),
        ("train ppo CartPole-v1 --info-keys", "--info-keys needs a value"),
        ("train ppo CartPole-v1 --info-keys r", "also a column"),
        ("train ppo CartPole-v1 --steps 0", "1 or more"),
        ("train ppo CartPole-v1 --steps 10k", "whole number"),
        ("train ppo CartPole-v1 --device tpu", "device"),
        ("train ppo CartPole-v1 --env-arg gravity", "NAME=VALUE"),
        ("train ppo CartPole-v1 --env-arg gravity=3", "takes no argument"),
        ("train ppo CartPole-v1 --config none.toml", "can't read none.toml"),
        ("train ppo CartPole-v1 --out file", "is a file"),
        ("train ppo CartPole-v1 --out file/run", "can't write"),
        ("train ppo CartPole-v1 --seeds 1 1", "twice"),
        ("train ppo CartPole-v1 --seeds 1 2 --target-reward 9 --eval-period none", "need an eval_period"),
        ("train ddpg CartPole-v1 --seeds 1 2", "needs Box actions"),
        ("train sac Pendulum-v1 --buffer-size 1e13", "buffer_size"),
        ("resume nowhere", "no run.json"),
        ("resume nowhere --gamma 1", "unrecognized"),
        ("eval nowhere", "doesn't exist"),
        ("eval .", "has no checkpoint.json"),
        ("eval . --episodes 0", "1 or more"),
        ("export file x.pt2", "not a folder"),
        ("plot nowhere --out x.png", "nowhere"),
        ("check Nope-v0", "unknown environment"),
        ("host none.toml", "none.toml"),
        ("calibrate none.toml", "none.toml"),
    ],
)
def test_a_mistake_is_one_line_with_status_2_and_leaves_nothing(mistake, typed, words):
    Path("file").touch()
    assert words in mistake(*typed.split())
    assert os.listdir() == ["file"]


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_help_shows_every_setting(command, algo):
    shown = command("train", algo, "--help").out
    assert all(f"--{name.strip('_').replace('_', '-')} " in shown for name in rl.preset(algo, "").to_dict())


def test_a_factory_must_be_named_again_and_the_printed_command_works(command, mistake, monkeypatch):
    label = 'it\'s  "True"\n'
    given = ["--env-arg", "length=3", "--env-arg", f"label={json.dumps(label)}", "--env-arg", 'continuous="True"']
    Path("my_game.py").write_text("from tests.run.support import Walk\n")
    monkeypatch.delitem(sys.modules, "my_game", raising=False)
    command("train", "ppo", "my_game:Walk", *TINY_PPO, *given, "--frame-stack", 2, "--steps", 16, "--out", "my run")
    before = run_file("my run")["env"]
    for words in ["resume", "my run", "--steps", 32], ["eval", "my run"], ["eval", "my run", *given[:2]]:
        del sys.modules["my_game"]
        line = mistake(*words)
        assert "my_game" not in sys.modules
        assert "mean length 3.0" in command(*printed_command(line)).out
    assert run_file("my run")["env"] == before and before["args"]["label"] == label
    with pytest.raises(UsageError, match="runs no code"):
        rl.load("my run")


@pytest.mark.parametrize("env_id", ["Torcs-v0", "ScreenGame-v0"])
def test_stored_arguments_that_reach_outside_are_not_used_unless_given_again(command, mistake, monkeypatch, env_id):
    made = []

    def stand_in(command=None, host=None):
        made.append((command, host))
        return Walk()

    monkeypatch.setitem(gym.registry, env_id, gym.envs.registration.EnvSpec(env_id, stand_in))
    given = "--env-arg", 'command=["game", "-x"]', "--env-arg", "host=game-pc"
    defaults = "--episodes-per-update", 1, "--image-features", 512
    command("train", "ppo", env_id, *TINY_PPO, *defaults, *given, "--steps", 16, "--out", "run")
    for words in ["resume", "run"], ["eval", "run"], ["record", "run", "x.mp4"]:
        for extra in [], ["--env", env_id], ["--env", env_id, *given[2:]]:
            made.clear()
            line = mistake(*words, *extra)
            assert not made
            if words[0] != "record":
                command(*printed_command(line))
                assert made[0] == (["game", "-x"], "game-pc")
    for env in None, env_id:
        with pytest.raises(UsageError, match="runs no code"):
            rl.load("run", env)


def with_one_core(*words):
    jobs.available_cores = lambda: 1
    run_command(*words)


def test_seeds_stop_together_and_resume_with_those_that_had_not_begun(command, mistake):
    words = "train", "ppo", WALK, *TINY_PPO, "--env-arg", "length=5", "--log-period", 16
    with started(with_one_core, *words, "--steps", 10**9, "--seeds", 4, 7, "--out", "run", log="log") as process:
        wait_until(lambda: Path("run/seed4/metrics.csv").exists() and metric_rows("run/seed4"))
        os.killpg(process.pid, signal.SIGINT)
        assert status_of(process) == 0
    assert "error" not in Path("log").read_text() and not Path("run/seed7/checkpoints").exists()

    steps = checkpoint_steps("run/seed4")[-1] // 16 * 16 + 32  # a busy machine may stop it in mid-rollout
    *lines, answer = command(*printed_command(mistake("resume", "run", "--steps", steps))).out.splitlines()
    assert answer.startswith("ppo: return ") and "mean of 2 runs, which are too few" in answer
    assert sorted(line.partition(";")[0] for line in lines) == [f"run/seed{seed}: {steps:,} steps" for seed in (4, 7)]
    command(*words, "--steps", steps, "--seed", 7, "--out", "alone")
    assert same_weights("run/seed7", "alone") and not same_weights("run/seed4", "alone")
    assert "run/seed4" in mistake("eval", "run")
    command("plot", "run", "--out", "seeds.png")


def test_the_installed_command_reports_a_mistake_without_a_traceback():
    program = Path(sys.executable).with_name("rl")
    done = subprocess.run([program, "train", "ppo", "Nope-v0"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


class Maskless(DQN):
    def explore(self, features):
        return super().explore(features)


def test_a_run_that_fails_before_its_first_step_leaves_its_folder_free(command):
    words = "train", f"{__name__}:Maskless", "Taxi", "--steps", 4, "--learning-starts", 2, "--hidden", 4, "--out", "run"
    assert "masks" in command(*words, status=2).err
    assert "4 steps" in command(*words, "--no-use-action-masks", "--time-limit", 3).out


def test_resume_leaves_a_finished_run_as_it_is(command):
    command(*CARTPOLE, *TINY_PPO, "--steps", 32, "--out", "run")
    command("resume", "run", "--steps", 8)
    assert run_file()["steps"] == 32

    command(*CARTPOLE, *TINY_PPO, "--steps", 64, "--eval-period", 16, "--target-reward", 1, "--out", "reached")
    assert "already taken 16 steps" in command("resume", "reached").err
    assert checkpoint_steps("reached")[-1] == 16


def test_help_and_hints_speak_of_the_settings_that_apply(command, mistake):
    assert "those of discrete-sac apply" in command("train", "sac", "FrozenLake-v1", "--help").out
    assert "did you mean '--rollout-length'" in mistake(*CARTPOLE, "--n-steps", 8)
    assert "leave out .py" in mistake("train", "ppo", "grid.py:Grid")
