"""ale-py's and Gymnasium's own vector environments, and a stand-in for EnvPool."""

import gymnasium as gym
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv

import rl
from rl.data import RolloutDataManager
from rl.envs import EnvRecipe, ensure_vec_env
from rl.errors import UsageError
from tests.envs.vector.stand_ins import envpool
from tests.envs.vector.test_simulators import standing_still, valued_by_count

SHORT_GAME = {"num_envs": 1, "num_threads": 1, "max_num_frames_per_episode": 500, "noop_max": 0}


def firing(obs):
    return torch.ones(len(obs), dtype=torch.long)


def score(env):
    return rl.rl_evaluate(env, firing, 1, seed=0)["mean_reward"]


def test_ale_logs_raw_returns_and_learns_from_clipped_rewards():
    raw = score(AtariVectorEnv("space_invaders", **SHORT_GAME, reward_clipping=False))
    env = gym.make_vec("ALE/SpaceInvaders-v5", **SHORT_GAME, repeat_action_probability=0.0)
    manager = RolloutDataManager(env, lambda obs: {"action": firing(obs), "value": torch.zeros(1)}, "cpu", seed=0)
    manager.rollout()
    assert manager.episodes[0].reward == raw >= 5 and manager.storage.batch["reward"].max() == 1
    assert score(EnvRecipe("ale_py.vector_env:AtariVectorEnv", args={"game": "space_invaders", **SHORT_GAME})) == raw


def test_ale_that_is_known_to_clip_below_a_wrapper_is_refused():
    with pytest.raises(UsageError, match="reward_clipping=False"):
        ensure_vec_env(gym.vector.VectorWrapper(gym.make_vec("ALE/SpaceInvaders-v5", **SHORT_GAME)))


def test_ale_whose_arguments_are_lost_says_that_its_returns_may_be_clipped():
    with pytest.warns(UserWarning, match="clipped returns"):
        score(AtariVectorEnv("space_invaders", **SHORT_GAME))


@pytest.mark.parametrize("make", [lambda: AtariVectorEnv("pong", 3, batch_size=2), lambda: envpool(batch_size=2)])
def test_a_batch_of_only_some_lanes_is_refused(make):
    with pytest.raises(UsageError, match="gives 2 of its 3 lanes.*leave out its batch_size"):
        ensure_vec_env(make())


def test_envpool_follows_the_seed():
    env = envpool()
    first, other, again = (rl.rl_evaluate(env, standing_still, 3, seed=seed)["episode_rewards"] for seed in (1, 2, 1))
    assert first == again != other


def test_envpool_logs_raw_returns_and_learns_from_clipped_rewards():
    manager = RolloutDataManager(envpool(reward_clip=True), valued_by_count, "cpu", rollout_length=6, seed=7)
    manager.rollout()
    pay = manager.collector.env.env.unwrapped.config["seed"]
    assert {episode.reward / episode.length for episode in manager.episodes} == {pay} and pay > 1
    assert (manager.storage.batch["reward"] == 1).all()
