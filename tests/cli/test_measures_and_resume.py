import json
import shutil
import signal
from pathlib import Path

import pytest

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.cli.arguments import read_setting_flags, setting_flags, setting_groups
from rl.envs import read_episodes
from rl.errors import UsageError
from rl.files.tables import Table
from rl.run.run_folder import read_run
from tests.run.support import TINY_PPO, Walk, logs_without_times, metric_rows, same_weights, tiny, train

BATTERY = f"{__name__}:Battery"
TRAIN = ["train", "ppo", BATTERY, *TINY_PPO, "--no-progress"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Battery(Walk):
    _max_episode_steps, stop_at = 7, None

    def step(self, action):
        obs, reward, *flags, info = super().step(action)
        if self.steps == Battery.stop_at:
            Battery.stop_at = None
            signal.raise_signal(signal.SIGTERM)
        info |= {"profit": 3 * reward, "cell": {"heat": self.age / 2}, "mode": "idle"}
        return obs, reward, *flags, info | ({"fine": 2} if self.age == 3 else {})


def test_a_last_value_and_a_sum_are_logged_evaluated_and_stored(command):
    keys = ["--info-keys", "cell.heat", "sum:fine", "mode", "--metric", "sum:profit"]
    line = command(*TRAIN, *keys, "--steps", 32, "--out", "run").out
    episodes, row = read_episodes("run"), metric_rows("run")[-1]
    assert list(episodes.extras["sum:profit"]) == list(3 * episodes.rewards) and {*episodes.extras["mode"]} == {"idle"}
    assert float(row["eval_info_sum:profit"]) == pytest.approx(3 * float(row["eval_reward"]))
    assert [row[name] for name in ("info_cell.heat", "info_sum:fine", "eval_info_sum:fine")] == ["3.5", "2.0", "2.0"]
    final = json.loads(Path("run/evaluation.json").read_text())
    assert final["steps"] == 32 and final["episode_info"]["sum:profit"] == [3 * r for r in final["episode_rewards"]]
    assert "cell.heat 3.5, sum:fine 2, sum:profit " in line
    played = command("eval", "run/best", "--env", BATTERY, "--episodes", 2, "--info-keys", "sum:age").out
    assert "sum:profit" in played and played.endswith("sum:age 28\n")


@pytest.mark.parametrize("minimize", [False, True])
def test_the_metric_chooses_the_best(minimize):
    rows, agent = [], tiny(env=Battery, lr=0.02)
    options = {"eval_period": 8, "eval_deterministic": False, "on_metrics": rows.append}
    train(agent, 48, "run", metric="sum:profit", minimize=minimize, **options)
    scores = {row["steps"]: row["eval_info_sum:profit"] for row in rows}
    assert len({*scores.values()}) > 1
    assert scores[rl.load("run/best", env=Battery).steps] == (min if minimize else max)(scores.values())
    with pytest.raises(UsageError, match="move it away"):
        train(agent, 128, "run", metric="length")


@pytest.mark.parametrize("flags", [["--metric", "proft"], ["--info-keys", "sum:proft", "--seeds", 0, 1]])
def test_a_key_that_never_appears_is_refused_before_training(mistake, flags):
    line = mistake(*TRAIN, *flags, "--out", "run")
    assert "'proft' never appeared" in line and "age, cell.heat, is_success, mode, profit" in line
    assert not Path("run").exists()


def test_other_mistaken_measures(mistake):
    assert "not one finite number" in mistake(*TRAIN, "--metric", "mode")
    with pytest.raises(UsageError, match="'proft' never appeared"):
        rl.rl_evaluate(Battery, tiny(env=Battery).policy, 2, info_keys=["proft"])
    with pytest.raises(UsageError, match="'proft' never appeared"):
        train(agent := tiny(env=Battery()), 10_000, info_keys=["proft"])
    assert agent.steps < 200


def test_one_command_starts_and_continues_and_its_status_tells(command, mistake, monkeypatch):
    words = [*TRAIN, "--steps", 64, "--info-keys", "sum:profit", "--lr", "1e-2", "--log-period", 16]
    command(*words, "--out", "unbroken")
    monkeypatch.setattr(Battery, "stop_at", 12)
    command(*words, "--out", "run", "--resume", status=75)
    assert "lr was 0.01, and is now 0.02" in mistake(*words, "--out", "run", "--resume", "--lr", 0.02)
    assert "log_period was 16, and is now not given" in mistake(*words[:-2], "--out", "run", "--resume")
    assert "seed was 0" in mistake(*words, "--out", "run", "--resume", "--seed", 1)
    with monkeypatch.context() as patch:
        patch.setattr("rl.envs.wrappers.monitor.Table", None)  # the episodes are not parsed
        patch.setattr("rl.files.csv_log.Table", lambda path, expect: Table(path) if expect == "steps" else None)
        finished = command(*words, "--lr", 0.01, "--out", "run", "--resume").out
    assert same_weights("run", "unbroken") and logs_without_times("run") == logs_without_times("unbroken")
    assert command(*words, "--out", "run", "--resume").out == finished


def test_a_run_that_reached_its_target_stays_finished(command):
    words = [*TRAIN, "--steps", 640, "--target-reward", 0, "--eval-period", 16, "--out", "run", "--resume"]
    assert command(*words).out == command(*words).out and read_run(Path("run"))["steps"] == 16


def test_more_seeds_join_a_folder(command, monkeypatch):
    monkeypatch.setattr("rl.cli.seeds.run_seeds", lambda *_: 0)
    words = [*TRAIN, "--steps", 16, "--resume"]
    command(*words, "--out", "run", "--seeds", 0)
    command(*words, "--out", "run", "--seeds", 0, 5)
    command("resume", "run/seed5", "--env", BATTERY)
    command(*words, "--out", "alone", "--seed", 5)
    assert same_weights("run/seed5", "alone")


@pytest.mark.parametrize("name", ["format-1-ppo", "format-2-ppo"])
def test_a_run_of_an_earlier_format_goes_on(command, mistake, name):
    run = read_run(Path(shutil.copytree(FIXTURES / name, "run")))
    words = ["train", "ppo", run["env"]["id"], "--seed", run["seed"], "--out", "run", "--resume"]
    assert "gamma was" in mistake(*words, "--gamma", 0.5)
    command(*words, "--steps", run["steps"] + 1)
    assert rl.load("run").steps > run["steps"]


def test_text_stays_whole_as_flags():
    settings = {"info_keys": ["sum:net profit", "age"], "metric": "--x y"}
    assert read_setting_flags(setting_flags(settings), setting_groups(), "ppo")[2] == settings


def test_python_stores_its_last_evaluation():
    agent = PPO("tests.run.support:Walk", PPOConfig(rollout_length=8, epochs=1, hidden=(8,)), seed=0)
    row = rl.train(agent, 16, "run", progress=False, metric="sum:age")
    final = json.loads(Path("run/evaluation.json").read_text())
    assert (final["steps"], final["mean_info"]["sum:age"]) == (16, row["eval_info_sum:age"])
