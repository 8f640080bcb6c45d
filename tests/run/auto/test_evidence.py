"""The tests that `auto` makes on what was played."""

import contextlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl
from rl.envs import TorchCartPole, ensure_vec_env
from rl.run.auto.choice import choose
from rl.run.auto.horizon import discount_misleads, gains_fade
from rl.run.auto.recording import Recording
from rl.run.auto.survey import survey
from tests.algos import toys
from tests.run.support import Walk


def positions_only():
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: obs[:2], spaces.Box(-1, 1, (2,)))


class Corridor(gym.Env):
    """The first observation tells which way to turn at the end."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=12, shown_to=None):
        self.length, self.shown_to = length, shown_to
        self.observation_space = spaces.Dict({"view": spaces.Discrete(4), shown_to or "blank": spaces.Discrete(2)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = int(self.np_random.integers(2)), 0
        return self.observe(self.cue), {}

    def step(self, action):
        self.age += 1
        ends = self.age == self.length
        return self.observe(2 + (self.age == self.length - 1)), float(ends and action == self.cue), ends, False, {}

    def observe(self, view):
        return {"view": view, self.shown_to or "blank": self.cue if self.shown_to else 0}


class Lottery(Walk):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 3 * self.np_random.normal(), *rest


class Savings(Walk):
    """The first action takes 1 now, or 3 at the end."""

    def __init__(self):
        super().__init__(length=200)

    def step(self, action):
        self.saves = bool(action) if self.age == 0 else self.saves
        obs, _, ends, *rest = super().step(action)
        return obs, 3.0 * ends if self.saves else float(self.age == 1), ends, *rest


@pytest.mark.parametrize(
    ("env", "algo", "expected"),
    [
        (positions_only, "sac", {"memory": "gru", "sequence_length": 8}),
        (Corridor, "ppo", {"memory": "transformer", "memory_window": 16}),
        (partial(Corridor, shown_to="critic"), "ppo", {"memory": "transformer"}),
        (partial(Corridor, shown_to="hint"), "dqn", {"memory": None}),
        ("Pendulum-v1", "crossq", {"memory": None, "gamma": 0.99, "noise_color": 1}),
        ("MountainCarContinuous-v0", "crossq", {"memory": None, "noise_color": 2}),
        (Lottery, "dqn", {"memory": None, "n_step": 1, "huber_delta": None}),
        (Savings, "dqn", {"memory": None, "gamma": 0.9975, "n_step": 10}),
    ],
)
def test_random_play_shows_what_the_task_needs(env, algo, expected, monkeypatch):
    monkeypatch.setattr("rl.run.auto.survey.MOST_STEPS", 2500)
    monkeypatch.setattr("rl.run.auto.history.GRADIENT_STEPS", 200)
    plan = choose(env, 50_000, {}, may_time=False).plan
    assert (plan.algo.name, {name: plan[name] for name in expected}) == (algo, expected)


def test_a_cue_is_remembered_with_no_setting_given():
    agent = rl.auto(toys.RememberTheCue, 4000, seed=0)
    toys.learn(agent, 4000)
    assert toys.score(toys.RememberTheCue, agent) > 0.9


def test_the_user_can_turn_memory_down_and_a_run_from_a_policy_gets_none():
    assert choose(toys.RememberTheCue, 4000, {"memory": "none"}).plan["memory"] is None
    assert choose(toys.RememberTheCue, 4000, {}, is_free=False).plan["memory"] is None
    assert choose(toys.RememberTheCue, 4000, {"hindsight": "none"}).plan["memory"]


@pytest.mark.parametrize("env", [partial(Walk, length=3), lambda: TorchCartPole(3)])
def test_a_recording_has_the_episodes_that_were_played(env):
    with contextlib.closing(toys.make_agent("ppo", env, num_envs=3, rollout_length=60)) as agent:
        recording = Recording(agent)
        agent.collect()
        played = [(rewards.sum(), len(rewards)) for rewards in recording.played().episodes()]
        assert played == [(episode.reward, episode.length) for episode in agent.episodes] != []


def test_each_lane_of_a_simulator_plays_about_one_random_episode():
    seen = survey(ensure_vec_env(rl.envs.TorchPendulum(64)), 10**6, may_time=False, masks=True)
    assert (seen.steps, len(seen.lengths)) == (200, 64)


def episode(early, late):
    return np.repeat([early, late], [100, 200]).astype(float)


def test_the_discount_misleads_only_where_it_reverses_the_order_of_returns():
    shares = np.linspace(0, 1, 8)
    assert discount_misleads([episode(1 - saved, saved) for saved in shares])  # 100 + 100 s, but 63 - 32 s
    assert not discount_misleads([episode(1 - saved, saved / 4) for saved in shares])
    assert not discount_misleads([episode(1 - saved, saved) for saved in shares[:3]])
    assert not discount_misleads([episode(0, 0)] * 8)


def test_gains_fade_where_the_lead_over_random_play_is_all_at_the_start():
    random = [episode(noise, 1) for noise in (0.9, 1.0, 1.1)]
    assert gains_fade([episode(2, 1.2)] * 3, random)
    assert not gains_fade([episode(2, 1.3)] * 3, random)
    assert not gains_fade([episode(1.05, 0)] * 3, random)
    assert not gains_fade([np.full(150, 2.0)] * 3, random)


class Pair:
    """Two agents who see the same. They are paid for differing, or with `sign` -1 the second pays the first."""

    possible_agents, metadata, render_mode = ["player_0", "player_1"], {}, None

    def __init__(self, sign=1):
        self.sign = sign

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.for_both(np.float32([0])), self.for_both({})

    def step(self, actions):
        reward, self.agents = float(actions["player_0"] != actions["player_1"]), []
        rewards = {"player_0": reward, "player_1": self.sign * reward}
        return self.for_both(np.float32([0])), rewards, self.for_both(True), self.for_both(False), self.for_both({})

    def for_both(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def close(self):
        pass


def test_a_team_that_sees_the_same_learns_two_roles():
    agent = rl.auto(Pair, 3000, seed=0)
    toys.learn(agent, 3000)
    assert agent.config.central_critic and rl.rl_evaluate(Pair, agent.policy, 3)["mean_reward"] == 1


def test_opponents_have_no_trials_since_their_mean_return_says_nothing(monkeypatch):
    monkeypatch.setattr("rl.run.auto.survey.MOST_STEPS", 100)
    team, opponents = (choose(partial(Pair, sign), 100_000, {}) for sign in (1, -1))
    assert team.has_room_for_trials and not opponents.has_room_for_trials
    assert not opponents.plan["central_critic"]
