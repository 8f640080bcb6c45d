import time
import warnings

import pytest

import rl
from rl.data.collect.timing import LatenessWatch, Stopwatch
from rl.envs import FixedRate
from rl.errors import UsageError
from rl.run import Checkpointer, Evaluator, Logger
from tests.run.support import Hooked, episode_log, live_walk, tiny, train

pytestmark = pytest.mark.filterwarnings("ignore:steps are up to")


@pytest.mark.parametrize(
    ("algo", "settings", "background"),
    [
        ("ppo", {"rollout_length": None}, False),
        ("ppo", {"rollout_length": None, "num_envs": 2}, False),
        ("ppo", {"rollout_length": 5}, False),
        ("ppo", {"rollout_length": 5}, True),
        ("dqn", {"update_period": None}, False),
        ("dqn", {"update_period": 1}, False),
        ("dqn", {"update_period": 7}, False),  # after 9 steps of warm-up, no update falls on an episode's end
        ("dqn", {"update_period": 1}, True),
    ],
)
def test_nothing_is_logged_saved_or_evaluated_in_mid_episode(monkeypatch, algo, settings, background):
    agent, calls = tiny(algo, live_walk, **settings), []
    games = [env.unwrapped for env in agent.env.envs]
    for part, name in (Logger, "write"), (Checkpointer, "save"), (Evaluator, "evaluate"):
        original = getattr(part, name)

        def watched(self, original=original, name=name, **extra):
            assert all(game.age in (0, game.length) for game in games), name
            calls.append(name)
            return original(self, **extra)

        monkeypatch.setattr(part, name, watched)
    options = {"log_period": 3, "checkpoint_period": 10, "eval_period": 15, "eval_episodes": 1, "target_reward": 99}
    last = train(agent, 40, "run", background=background, **options)
    assert agent.steps == 42 and [length for _, length in episode_log("run")] == [7] * 6
    assert min(calls.count(name) for name in ("write", "save", "evaluate")) >= 2
    assert "eval_reward" in last


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_pausing_at_episode_ends_leaves_the_updates_where_they_were(algo):
    agent, updated_at = tiny(algo, live_walk, **{"ppo": {}, "dqn": {"update_period": 8}}[algo]), []
    agent.update = lambda: updated_at.append(agent.steps) or {}
    train(agent, 34)
    assert updated_at == {"ppo": [8, 16, 24, 32], "dqn": [9, 17, 25, 33]}[algo]


def test_several_live_environments_that_would_never_pause_are_refused():
    with pytest.raises(UsageError, match="rollout_length is None"):
        train(tiny(env=live_walk, num_envs=2), 8)


def test_late_steps_get_one_warning_with_the_phase_and_its_cure():
    now = [0.0]
    env = FixedRate(Hooked(lambda _: None, length=30), 10)
    env.clock = type(env.clock)(10, now=lambda: now[0], sleep=lambda seconds: now.__setitem__(0, now[0] + seconds))
    agent = tiny(env=env, rollout_length=4)

    def slow_update():
        now[0] += 1000
        return {}

    agent.update, clock = slow_update, time.perf_counter
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: clock() + now[0])
        patch.setattr("rl.data.collect.lanes.perf_counter", time.perf_counter)
        warnings.simplefilter("always")
        train(agent, 30)
    (message,) = (str(warning.message) for warning in caught if "late" in str(warning.message))
    assert "updating phase" in message and "rollout_length=None" in message and "background=True" in message


def test_steps_that_are_barely_late_are_not_called_0_ms_late():
    watch = LatenessWatch(Stopwatch())
    with pytest.warns(UserWarning, match="up to 1 ms late"):
        for _ in range(3):
            watch.after_step(0.0002)


def test_a_resume_starts_a_new_episode_and_says_so():
    agent = tiny(env=live_walk)
    agent.collect()
    rl.save(agent, "saved")
    env = live_walk()
    with pytest.warns(UserWarning, match="is live.*a new episode starts"):
        loaded = rl.load("saved", env)
    assert env.unwrapped.steps == 0
    train(loaded, 15, "run")
    assert env.unwrapped.steps == 7 and [length for _, length in episode_log("run")] == [7]
