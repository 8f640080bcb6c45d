from contextlib import closing

import numpy as np
import pytest

import rl
from rl.algos.ddpg import DDPG
from rl.envs import EnvRecipe
from rl.envs.torcs import TorcsEnv
from rl.errors import UsageError
from tests.envs.torcs.conftest import drive, follow_the_road
from tests.envs.waiting import PATIENT, wait_until

STRAIGHT = np.zeros(1, np.float32)


def test_a_script_drives_a_lap(make, serve):
    env = make(port=serve().port)
    steps = drive(env)
    _, _, terminated, truncated, info = steps[-1]
    assert (terminated, truncated) == (False, True)
    assert (info["laps"], info["missed_deadlines"]) == (1, 0)
    assert info["distance"] == pytest.approx(400, abs=1)
    assert info["lap_time"] == pytest.approx(0.02 * len(steps))
    assert set(env.metadata["info_keys"]) <= set(info)
    assert all(obs in env.observation_space and info["late"] == 0 for obs, *_, info in steps)
    assert 0.7 < np.mean([step[1] for step in steps]) < 1


def test_leaving_the_track_terminates_and_parks_the_server_at_once(make, serve):
    server = serve()
    env = make(port=server.port)
    obs, reward, terminated, truncated, info = drive(env, lambda obs: [0.3])[-1]
    assert (reward, terminated, truncated) == (-1, True, False)
    assert obs[1] > 1 and "lap_time" not in info
    wait_until(lambda: server.restarts == 1)
    with pytest.raises(UsageError, match="call reset"):
        env.step(STRAIGHT)
    assert env.reset()[0][1] == 0
    assert server.races == 2


def test_standing_still_terminates(make, serve):
    steps = drive(make(port=serve().port, throttle=True), lambda obs: [0, -1])
    assert (len(steps), steps[-1][2]) == (250, True)


def test_pedals_and_gears_reach_the_server(make, serve):
    server = serve()
    env = make(port=server.port, throttle=True, gears=True)
    env.reset()
    env.step(np.array([7, -0.5, 0.1], np.float32))
    assert server.controls.items() >= {"steer": 1, "accel": 0, "brake": 0.5, "gear": 4}.items()


def test_the_step_limit_truncates(make, serve):
    server = serve()
    steps = drive(make(port=server.port, time_limit=7))
    assert (len(steps), *steps[-1][2:4]) == (7, False, True)
    assert server.car.lap_ticks == 7


def test_the_end_of_the_race_truncates(make, serve):
    steps = drive(make(port=serve(lap_length=20, race_laps=2).port, laps=5))
    assert (*steps[-1][2:4], steps[-1][4]["laps"]) == (False, True, 2)


def test_a_late_client_gets_the_newest_sensors_and_is_told(make, serve):
    server = serve()
    env = make(port=server.port)
    obs, _ = env.reset()
    env.step(STRAIGHT)
    server.ticks_to_miss = missed = 20
    wait_until(lambda: server.missed_when_last_sent == missed)
    obs, *_, info = env.step(STRAIGHT)
    assert obs[2] == pytest.approx(0.036 * server.car.speed, rel=1e-4)
    assert info["late"] == pytest.approx(0.02 * missed)
    assert info["missed_deadlines"] == missed
    info = env.step(np.array(follow_the_road(obs), np.float32))[4]
    assert info == {"late": 0, "missed_deadlines": missed}
    env.reset()
    assert env.step(STRAIGHT)[4]["missed_deadlines"] == 0


def test_reset_after_a_pause_that_overflowed_the_socket(make, serve):
    server = serve()
    env = make(port=server.port)
    start, _ = env.reset()
    env.step(STRAIGHT)
    server.ticks_to_miss = 600
    wait_until(lambda: server.missed_when_last_sent == 600)
    assert np.array_equal(env.reset()[0], start)


def test_closing_frees_the_server_for_the_next_client(make, serve):
    server = serve()
    for _ in range(2):
        env = make(port=server.port)
        env.reset()
        env.close()
    assert server.races == 2


def test_numpy_numbers_are_settings_too(make, serve):
    assert len(drive(make(port=np.int64(serve().port), time_limit=np.int32(2), target_speed=np.float32(30)))) == 2


def test_the_ddpg_preset_learns_between_episodes_and_logs_the_race(serve, tmp_path):
    server = serve()
    env = EnvRecipe(id="Torcs-v0", args={"port": server.port, "time_limit": 40, "timeout": PATIENT})
    agent = DDPG(env, rl.preset("ddpg", "Torcs-v0", learning_starts=40, gradient_steps=2), seed=0)
    with closing(agent.env):
        rl.train(agent, 120, out=tmp_path, progress=False)
    assert server.missed == 0
    assert "distance,laps,lap_time,missed_deadlines" in (tmp_path / "monitor.csv").read_text()
    assert "critic_loss" in (tmp_path / "metrics.csv").read_text()


@pytest.mark.parametrize("action", [[np.nan], [0.0, 0.0]])
def test_bad_actions_are_refused(make, serve, action):
    env = make(port=serve().port)
    env.reset()
    with pytest.raises(UsageError, match="finite, of shape"):
        env.step(np.array(action))


@pytest.mark.parametrize(
    "setting",
    [
        {"port": 70_000},
        {"port": "3001"},
        {"host": ""},
        {"gears": True},
        {"throttle": "no"},
        {"laps": 0},
        {"time_limit": 2.5},
        {"target_speed": True},
        {"timeout": float("nan")},
        {"command": ""},
        {"command": "torcs 'unclosed"},
        {"render_mode": "rgb_array"},
    ],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        TorcsEnv(**setting)
