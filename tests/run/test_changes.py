"""What changes in mid-run holds everywhere, and a run that outlasts its preset still learns."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rl
from rl.algos.dqn import DQN, DQNConfig
from rl.algos.ppo import PPO, PPOConfig
from rl.envs import EnvRecipe, FixedRate
from rl.errors import UsageError
from rl.run.algorithms import all_presets
from rl.run.checkpoint.migrations import migrated_description
from rl.run.run_folder import read_run
from tests.algos.toys import learn, make_agent
from tests.run.support import TINY_PPO, metric_rows, same_weights

LEVEL = "tests.run.test_changes:Level"


class Level(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 4, (1,)), gym.spaces.Discrete(2)

    def __init__(self, pay=1, length=4):
        self.pay, self.length = pay, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.float32([0]), {}

    def step(self, action):
        self.age += 1
        return np.float32([0]), self.pay, self.age == self.length, False, {}


class Corridor(Level):
    """Ends only after a step of each kind, which a policy that sees nothing and draws nothing never takes."""

    def reset(self, *, seed=None, options=None):
        self.taken = set()
        return super().reset(seed=seed)

    def step(self, action):
        self.taken.add(action)
        return np.float32([0]), 0.0, len(self.taken) == 2, False, {}


def promoting(agent, rows, env):
    def on_metrics(row):
        rows.append(row)
        if len(rows) == 1:
            agent.set_env(env)

    return on_metrics


@pytest.mark.parametrize("background", [False, True])
def test_set_env_in_a_callback_reaches_evaluation_the_best_agent_and_a_resume(background, monkeypatch):
    monkeypatch.setattr("rl.run.background.COLLECT_SECONDS", 0)
    agent, rows = DQN(EnvRecipe(LEVEL, args={"pay": 5}), DQNConfig(hidden=(4,), learning_starts=8), seed=0), []
    easier = EnvRecipe(LEVEL, args={"pay": 1})
    options = {"log_period": 16, "eval_period": 16, "background": background, "progress": False}
    rl.train(agent, 64, "run", on_metrics=promoting(agent, rows, easier), **options)
    assert [(row["episode_reward"], row["eval_reward"]) for row in (rows[0], rows[-1])] == [(20, 20), (4, 4)]
    scores = [json.loads(Path("run", name, "checkpoint.json").read_text())["score"] for name in ("best-env1", "best")]
    assert scores == [20, 4] and read_run(Path("run"))["env"]["args"] == {"pay": 1}
    assert agent.data.between_steps is None


def test_set_env_in_a_callback_moves_a_live_game_too():
    def game(pay):
        return FixedRate(Level(pay), 5000)

    agent, rows = PPO(functools.partial(game, 1), PPOConfig(rollout_length=6, epochs=1), seed=0), []
    rl.train(agent, 48, on_metrics=promoting(agent, rows, functools.partial(game, 5)), log_period=8, progress=False)
    assert (rows[0]["episode_reward"], rows[-1]["episode_reward"]) == (4, 20)


def test_no_preset_leaves_a_longer_run_at_a_rate_of_zero():
    rates = [rl.preset(algo, ids.split()[0]).lr for algo, tables in all_presets().items() for ids in tables]
    assert all((lr(10**9) if callable(lr) else lr) > 0 for lr in rates) and any(map(callable, rates))


def test_train_and_resume_go_on_alike_past_a_presets_end(command, monkeypatch):
    monkeypatch.setitem(all_presets()["ppo"], "Level*", {"steps": 32, "lr": "1e-2:0:32:1e-3"})
    command("train", "ppo", LEVEL, *TINY_PPO, "--log-period", 16, "--out", "short")
    before = rl.load_policy("short")
    said = command("resume", "short", "--steps", 64, "--env", LEVEL).err
    said_too = command("train", "ppo", LEVEL, *TINY_PPO, "--steps", 64, "--out", "long").err
    assert "after that lr is 0.001" in said and "after that lr is 0.001" in said_too
    assert [float(row["lr"]) for row in metric_rows("short")] == [5e-3, 0, 1e-3, 1e-3]
    assert same_weights("short", rl.load_policy("long")) and not same_weights("short", before)


@pytest.mark.parametrize("stored, after", [("0.002:0.0:131072", 2e-4), ("0.002:0.0:131073", None)])
def test_an_old_runs_preset_gets_a_rate_past_its_end_and_a_users_schedule_does_not(stored, after):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-2-ppo", "run")
    run = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(run | {"config": run["config"] | {"lr": stored}}))
    assert rl.LinearSchedule(*map(float, read_run(Path("run"))["config"]["lr"].split(":"))).after == after


def test_episodes_that_never_end_are_refused_before_training(monkeypatch, mistake, command):
    monkeypatch.setattr("rl.eval.evaluate.ENDLESS_STEPS", 50)
    words = "train", "ppo", LEVEL, "--env-arg", "length=0", *TINY_PPO, "--steps", 16, "--out", "run"
    assert "--time-limit" in mistake(*words) and not Path("run/run.json").exists()
    result = command(*words, "--eval-period", "none")
    assert result.out == "run: 16 steps\n" and "warning" not in result.err
    with pytest.raises(UsageError, match="time_limit"):
        rl.train(PPO(functools.partial(Level, length=0), seed=0), 16)


def test_a_policy_that_never_ends_its_episodes_is_evaluated_once_and_is_no_success(monkeypatch, command):
    monkeypatch.setattr("rl.eval.evaluate.ENDLESS_STEPS", 50)
    monkeypatch.setattr("rl.cli.running.evaluate_unless_endless", None)
    words = "train", "ppo", "tests.run.test_changes:Corridor", *TINY_PPO, "--steps", 16, "--out", "run"
    assert "has no score" in command(*words, status=1).err and rl.load_policy("run")


@pytest.mark.parametrize(
    ("algo", "config", "after"),
    [
        ("dqn", {"lr": "0.002:0.0:3000", "epsilon": "1.0:0.0:900", "layer_norm": True}, 2e-4),
        ("dqn", {"lr": "0.002:0.0:3000", "epsilon": "1.0:0.05:900", "layer_norm": True}, None),
        ("ppo", {"lr": "0.0003:0.0:131072", "critic_lr": "0.002:0.0:131072"}, 3e-5),
        ("ppo", {"lr": "0.0003:0.0:131072", "critic_lr": None}, None),
    ],
)
def test_so_do_the_old_rates_of_auto_and_of_init(algo, config, after):
    lr = migrated_description({"version": 2, "algo": algo, "config": config})["config"]["lr"]
    assert PPOConfig.from_dict({"lr": lr}).lr.after == after


def test_a_setting_that_a_change_left_with_no_effect_still_loads(tmp_path):
    agent = make_agent("sac", "Pendulum-v1", target_entropy=-3.0)
    agent.config = dataclasses.replace(agent.config, learn_temperature=False, priority_beta=0.7)
    rl.save(agent, tmp_path)
    assert rl.load(tmp_path).config == agent.config
    with pytest.raises(UsageError, match="priority_beta needs"):
        rl.load(tmp_path, config=dataclasses.replace(agent.config, priority_beta=0.8))


@pytest.mark.parametrize("name", ["norm_rewards", "norm_advantages"])
def test_a_flag_that_is_set_on_the_data_lasts(name, tmp_path):
    agent = make_agent("ppo", "CartPole-v1")
    setattr(agent.data, name, value := not getattr(agent.data, name))
    rl.save(agent, tmp_path)
    assert getattr(rl.load(tmp_path).data, name) is value


def test_evaluation_follows_set_env_to_an_object():
    agent = make_agent("ppo", Level, num_envs=1)

    def move_on(row):
        if not agent.set_env_count:
            agent.set_env(Level(pay=5))

    row = rl.train(agent, 64, on_metrics=move_on, log_period=16, eval_period=32, progress=False)
    assert row["eval_reward"] == 20


def test_one_fine_tuning_does_not_replace_another(tmp_path):
    rl.train(make_agent("ppo", "CartPole-v1"), 16, tmp_path / "base", eval_period=None, progress=False)
    rl.save(rl.load(tmp_path / "base"), tmp_path / "tuned")
    learn(first := rl.load(tmp_path / "base"), 64)
    rl.save(first, tmp_path / "tuned")
    learn(second := rl.load(tmp_path / "base"), 96)
    with pytest.raises(UsageError, match="another agent's"):
        rl.save(second, tmp_path / "tuned")
    assert rl.load(tmp_path / "tuned").steps == 64


def test_init_from_takes_prepare(tmp_path):
    hooked = make_agent("ppo", Level)
    hooked.policy.actor.register_forward_hook(lambda *arguments: None)
    rl.save(hooked, tmp_path)
    assert "took the" in rl.init_from(make_agent("ppo", Level), tmp_path, prepare=lambda agent: None)
