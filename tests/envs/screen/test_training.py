"""`rl.train` on the example game under Xvfb, while its parts are killed in mid-episode."""

import signal

import gymnasium as gym
import pytest

import rl
from examples.boss_fight.script import LEFT, PROFILE
from examples.boss_fight.stage import running_host
from rl.envs import read_episodes
from rl.envs.screen import ScreenEnv
from rl.errors import EnvError
from tests.envs.screen.support import edited_profile, game_of, has_ended, keys_down, needs_desktop, wait_until
from tests.run.support import checkpoint_steps, same_weights, started, status_of, tiny, train

pytestmark = [
    *needs_desktop,
    pytest.mark.usefixtures("desktop"),
    pytest.mark.filterwarnings("ignore:.*(late|is live|restarting|cut short)"),
]


class HoldsLeft(gym.Wrapper):
    """Calls the next of `events` once the key is down. With none left, that ends the episode."""

    def __init__(self, env, *events):
        super().__init__(env)
        self.events, self.is_waiting = list(events), False

    def reset(self, **options):
        self.is_waiting = True
        return super().reset(**options)

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(LEFT)
        if self.is_waiting and not (terminated or truncated) and keys_down() == {"a"}:
            self.is_waiting, truncated = False, not self.events
            if self.events:
                self.events.pop(0)()
        return obs, reward, terminated, truncated, info


def player(env):
    return tiny(env=env, rollout_length=None, image_features=8)


def test_training_recovers_from_a_killed_game_and_stops_with_a_checkpoint_for_a_killed_host(tmp_path):
    run, impatient = (
        tmp_path / "run",
        edited_profile(tmp_path, ("patience = 20", "patience = 20\nreconnect_timeout = 1")),
    )
    games = []

    def kill(victim):
        games.append(game_of(host))
        (host if victim == "host" else games[-1]).kill()

    with running_host(PROFILE) as (host, url):
        with ScreenEnv(impatient, host=url) as env:
            agent = player(HoldsLeft(env, lambda: kill("game"), lambda: kill("host")))
            with pytest.raises(EnvError):
                train(agent, 10**6, run)
        wait_until(lambda: not keys_down() and all(map(has_ended, games)))
    assert games[0] != games[1] and list(read_episodes(run).extras["outcome"]).count("interrupted") >= 2
    assert checkpoint_steps(run)[-1] == agent.steps > 0 and same_weights(run, agent.policy)


def train_until_killed(run, url):
    env = HoldsLeft(ScreenEnv(PROFILE, host=url))
    agent = player(env)
    train(agent, 1, run)
    env.events = [lambda: signal.raise_signal(signal.SIGKILL)]
    train(agent, 10**6, run)


def test_a_killed_client_leaves_no_key_down_and_its_run_goes_on(tmp_path):
    run = tmp_path / "run"
    with running_host(PROFILE) as (_, url):
        with started(train_until_killed, run, url) as client:
            assert status_of(client) == -signal.SIGKILL
        wait_until(lambda: not keys_down())
        saved, episodes = checkpoint_steps(run)[-1], len(read_episodes(run))
        with ScreenEnv(PROFILE, host=url) as env:
            train(rl.load(run, HoldsLeft(env)), saved + 1, run)
        assert checkpoint_steps(run)[-1] > saved > 0 and len(read_episodes(run)) == episodes + 1
        wait_until(lambda: not keys_down())
