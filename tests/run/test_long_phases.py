"""Signals and timed checkpoints in a warm-up, a rollout, an update and an evaluation, and the logs afterwards."""

import signal
import sys
import time

import pytest

import rl
from rl.algos.ppo import PPO
from rl.errors import EnvError
from rl.run import ProgressBar
from tests.run.support import (
    PATIENCE,
    Hooked,
    Walk,
    checkpoint_steps,
    logs_without_times,
    metric_rows,
    same_weights,
    tiny,
    train,
    wait_until,
)

LOGGED = {"log_period": 20, "eval_period": 32, "eval_episodes": 2, "info_keys": ["age"]}
PHASES = {
    "warm-up": ("dqn", {"learning_starts": 50, "update_period": 4}),
    "rollout": ("ppo", {"rollout_length": 50}),
    "whole episodes": ("ppo", {"rollout_length": None, "episodes_per_update": 7}),
}


@pytest.fixture(autouse=True)
def every_phase_is_long(monkeypatch, own_folder_and_one_thread):
    monkeypatch.setattr("rl.run.loop.LONG_SECONDS", 0)


def signal_at(steps):
    return Hooked(lambda env: env.steps == steps - 1 and signal.raise_signal(signal.SIGTERM))


def assert_goes_on_as_unbroken(algo, settings, steps=100):
    train(rl.load("run", Walk), steps, "run", **LOGGED)
    train(tiny(algo, Walk, **settings), steps, "unbroken", **LOGGED)
    assert same_weights("run", "unbroken") and logs_without_times("run") == logs_without_times("unbroken")


@pytest.mark.parametrize(("algo", "settings"), PHASES.values(), ids=PHASES)
@pytest.mark.parametrize("total", [30, 100])
@pytest.mark.filterwarnings("ignore:this run would never learn")
def test_a_signal_saves_in_mid_collection(algo, settings, total):
    with pytest.raises(SystemExit):
        train(tiny(algo, signal_at(25), **settings), total, "run", eval_env=Walk, **LOGGED)
    assert checkpoint_steps("run") == [0, 25]
    assert_goes_on_as_unbroken(algo, settings)


@pytest.mark.parametrize(("algo", "settings"), PHASES.values(), ids=PHASES)
@pytest.mark.filterwarnings("ignore:this run would never learn")
def test_timed_checkpoints_come_in_mid_collection_and_change_nothing(algo, settings):
    agent = tiny(algo, Walk, **settings)
    train(agent, 12, "run", checkpoint_seconds=1e-9, keep_checkpoints=99, **LOGGED)
    assert {1, 10, 11} <= {*checkpoint_steps("run")}
    assert rl.load("run/checkpoints/0000000010", Walk).policy.training == agent.policy.training
    assert_goes_on_as_unbroken(algo, settings)


def test_a_users_own_collect_is_called_once_for_each_rollout():
    class Counting(PPO):
        calls = 0

        def collect(self):
            self.calls += 1
            return super().collect()

    agent = tiny(cls=Counting)
    train(agent, 24, "run", checkpoint_seconds=1e-9)
    assert agent.calls == 3


@pytest.mark.parametrize("total", [32, 24, 100])
def test_a_signal_cuts_an_evaluation_short_and_the_resume_makes_up_for_it(total):
    evaluated = signal_at(3)
    evaluated.metadata = evaluated.metadata | {"info_keys": ["age"]}  # so that no episode is played to find the key
    with pytest.raises(SystemExit):
        train(tiny(env=Walk), total, "run", eval_env=evaluated, **LOGGED)
    assert evaluated.steps == 3 and checkpoint_steps("run")[-1] == min(total, 32)
    assert_goes_on_as_unbroken("ppo", {}, total)


def test_a_timed_checkpoint_comes_during_an_evaluation():
    seen = []
    watcher = Hooked(lambda _: seen.append(checkpoint_steps("run")[-1]))
    train(tiny(env=Walk), 8, "run", eval_env=watcher, eval_period=8, checkpoint_seconds=1e-9)
    assert (seen[0], seen[-1]) == (7, 8)


def test_an_update_that_outlasts_the_grace_is_left_and_little_is_lost(monkeypatch):
    monkeypatch.setattr("rl.run.signals.GRACE_SECONDS", 0)
    agent, now, clock = tiny(env=Walk), [0.0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + now[0])
    update = agent.update

    def slow_update():
        now[0] += 10_000
        if agent.steps == 24:
            signal.raise_signal(signal.SIGTERM)
            for _ in range(20 * PATIENCE):
                time.sleep(0.05)
        return update()

    agent.update, agent.unsaved_attributes = slow_update, ("update",)
    with pytest.raises(SystemExit), pytest.warns(UserWarning, match="too long to wait"):
        train(agent, 100, "run", checkpoint_seconds=None, **LOGGED)
    first, latest = checkpoint_steps("run")
    assert first == 0 and 16 <= latest < 24
    assert_goes_on_as_unbroken("ppo", {})


def test_the_bar_moves_during_a_long_phase(monkeypatch):
    ticks = []
    monkeypatch.setattr(ProgressBar, "_tick", lambda _: ticks.append(1))
    train(tiny(env=Hooked(lambda _: wait_until(lambda: ticks))), 8, progress=True)
    assert ticks


@pytest.mark.parametrize("stop", [8, 24, 40, 64])
def test_a_finished_run_that_is_made_longer_has_the_logs_of_an_unbroken_one(stop):
    train(tiny(env=Walk), stop, "run", **LOGGED)
    assert metric_rows("run")[-1]["eval_reward"]
    before = logs_without_times("run")
    with pytest.warns(UserWarning, match="already taken"):
        train(rl.load("run", Walk), stop, "run", **LOGGED)
    assert logs_without_times("run") == before
    assert_goes_on_as_unbroken("ppo", {})


def test_training_in_stages_keeps_each_stages_evaluation():
    agent = tiny(env=Walk)
    for steps in 8, 16, 24:
        train(agent, steps, "run", **LOGGED)
    assert [row["steps"] for row in metric_rows("run") if row["eval_reward"]] == ["8", "16", "24"]


def test_a_run_that_would_never_learn_says_so_first_and_keeps_to_its_steps(command):
    result = command("train", "sac", "Pendulum-v1", "--steps", 16, "--learning-starts", 20_000, "--time-limit", 2)
    assert result.err.startswith("rl: warning: this run would never learn") and ": 16 steps;" in result.out
    with pytest.warns(UserWarning, match="lower rollout_length"):
        train(tiny(rollout_length=16), 4)


@pytest.mark.parametrize("code", [None, 0, 3, "bye"])
def test_an_environment_that_exits_has_failed_and_what_was_learned_is_saved(code):
    def exit_at(steps):
        return Hooked(lambda env: env.steps == steps and sys.exit(code))

    with pytest.raises(EnvError, match="sys.exit"):
        train(tiny(env=exit_at(30)), 100, "run")
    with pytest.raises(EnvError, match="sys.exit"):
        train(tiny(env=Walk), 100, "evaluated", eval_env=exit_at(2), eval_period=16)
    assert (checkpoint_steps("run")[-1], checkpoint_steps("evaluated")[-1]) == (30, 16)


def test_on_metrics_gets_each_row_and_its_exception_leaves_a_whole_run():
    class Pruned(Exception):
        pass

    rows = []

    def on_metrics(row):
        rows.append(row)
        if "eval_reward" in row:
            raise Pruned

    with pytest.raises(Pruned):
        train(tiny(env=Walk), 100, "run", on_metrics=on_metrics, **LOGGED)
    assert [row["steps"] for row in rows] == [int(row["steps"]) for row in metric_rows("run")] == [24, 32]
    assert checkpoint_steps("run")[-1] == rl.load("run/best", Walk).steps == 32
    assert_goes_on_as_unbroken("ppo", {})
