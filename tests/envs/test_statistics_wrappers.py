"""Wrappers that keep running statistics are refused wherever they are, unless they are frozen."""

import contextlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd

import rl
from rl.algos.ppo import PPO
from rl.envs import check_env, ensure_vec_env
from rl.errors import UsageError
from tests.toys import Counter, SB3Style, zero_actor


class Centred(gym.ObservationWrapper):
    total, seen = 0.0, 0

    def observation(self, obs):
        self.total, self.seen = self.total + obs, self.seen + 1
        return obs - self.total / self.seen


class ByLargest(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.largest = 1e-3

    def reward(self, reward):
        self.largest = max(self.largest, abs(reward))
        return reward / self.largest


class Smoothed(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.average = 0.0

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.average = 0.95 * self.average + 0.05 * obs
        return obs - self.average, *rest


def holding(**attributes):
    def wrap(env):
        vars(env := gym.Wrapper(env)).update(attributes)
        return env

    return wrap


def frozen(env):
    env.update_running_mean = False
    return env


KEEPERS = {
    "observations": wrappers.NormalizeObservation,
    "rewards": wrappers.NormalizeReward,
    "below a frozen one": lambda env: frozen(wrappers.NormalizeReward(wrappers.NormalizeObservation(env))),
    "own sums": Centred,
    "own step": Smoothed,
    "own maximum": ByLargest,
    "own object": holding(tracker={"position": RunningMeanStd()}),
    "own moments": holding(obs_mean=0.0, obs_var=1.0, count=0),
}


def deep(wrap):
    return lambda: wrappers.TimeLimit(wrap(Counter()), 9)


@pytest.mark.parametrize("kind", KEEPERS)
def test_training_evaluation_and_a_check_name_the_setting_to_use(kind):
    env = deep(KEEPERS[kind])
    for use in PPO, lambda env: rl.rl_evaluate(env, zero_actor, 1):
        with pytest.raises(UsageError, match="norm_obs.*norm_rewards"):
            use(env)
    first = check_env(env, steps=5)[0]
    assert first.level == "error" and "norm_obs" in first.message


class VecNormalize:
    """As much of SB3's as shows from outside."""

    def __init__(self, venv, training=True, norm_obs=True):
        self.venv, self.training, self.norm_obs, self.norm_reward = venv, training, norm_obs, False
        self.ret_rms = RunningMeanStd()

    def __getattr__(self, name):
        return getattr(self.venv, name)


VECTORS = {
    "workers": lambda make: ensure_vec_env([make], workers=1),
    "sync": lambda make: SyncVectorEnv([make]),
    "wrapped sync": lambda make: VectorWrapper(SyncVectorEnv([make])),
    "async": lambda make: AsyncVectorEnv([make]),
    "sb3": lambda make: SB3Style([make]),
}


@pytest.mark.parametrize("vector", VECTORS)
@pytest.mark.parametrize("kind", ["observations", "rewards", "below a frozen one"])
def test_inside_a_vector_environment(vector, kind):
    with pytest.raises(UsageError, match="norm_obs"):
        ensure_vec_env(lambda: VECTORS[vector](deep(KEEPERS[kind])))


@pytest.mark.parametrize("wrap", [wrappers.vector.NormalizeObservation, wrappers.vector.NormalizeReward])
def test_around_a_vector_environment(wrap):
    with pytest.raises(UsageError, match="norm_obs"):
        ensure_vec_env(VectorWrapper(wrap(SyncVectorEnv([Counter]))))
    assert rl.rl_evaluate(frozen(wrap(SyncVectorEnv([Counter]))), zero_actor, 1)["mean_length"] == 3


def test_sb3s_normaliser():
    with pytest.raises(UsageError, match="VecNormalize keeps"):
        ensure_vec_env(VecNormalize(SB3Style([Counter])))
    for idle in {"training": False}, {"norm_obs": False}:
        assert rl.rl_evaluate(VecNormalize(SB3Style([Counter]), **idle), zero_actor, 1)["mean_reward"] == 3


def fixed_statistics():
    env = frozen(wrappers.NormalizeObservation(Counter()))
    env.obs_rms.mean[:], env.obs_rms.var[:] = 1, 4
    return env


@pytest.mark.parametrize("vector", VECTORS)
def test_frozen_statistics_are_used_as_they_are(vector):
    seen = []
    with contextlib.closing(VECTORS[vector](fixed_statistics)) as env:
        rl.rl_evaluate(env, lambda obs: seen.append(obs.item()) or zero_actor(obs), 2)
    assert seen == pytest.approx([-0.5, 0, 0.5] * 2)


def changing(function):
    class Own(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.rng, self.mean, self.std, self.latest = np.random.default_rng(0), 1.0, 2.0, [0.0, 0.0]

        def observation(self, obs):
            self.latest = [self.latest[1], obs]
            return np.float32(function(self, obs))

    return Own


@pytest.mark.parametrize(
    "wrap",
    [
        changing(lambda self, obs: (obs - self.mean) / self.std),
        changing(lambda self, obs: obs + self.rng.normal()),
        changing(lambda self, obs: obs + np.random.normal()),
        changing(lambda self, obs: obs + self.unwrapped.count),
        changing(lambda self, obs: obs - self.latest[0]),
        holding(mean_reward=0.0, episode_count=0),
        wrappers.RecordEpisodeStatistics,
        partial(wrappers.FrameStackObservation, stack_size=2),
        lambda env: frozen(Centred(env)),
    ],
)
def test_other_wrappers_with_a_state_pass(wrap):
    assert rl.rl_evaluate(deep(wrap), zero_actor, 1)["mean_reward"] == 3


def test_a_check_sees_state_of_any_other_shape_outlive_a_reset():
    class Hidden(gym.Wrapper):
        top = 1

        def step(self, action):
            obs, *rest = super().step(action)
            self.top = max(self.top, obs.item())
            return obs / self.top, *rest

    for env in lambda: Hidden(Counter()), Hidden(Counter()):
        assert "norm_obs" in check_env(env, steps=9)[0].message
