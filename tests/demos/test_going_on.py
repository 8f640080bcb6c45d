"""Demonstrations and a taken policy while an agent acts, changes its environment, or is loaded."""

import dataclasses

import numpy as np
import pytest
import torch

import rl
from rl.envs import EnvRecipe
from rl.errors import UsageError
from rl.run.checkpoint.agents import make_agent as agent_from
from rl.run.checkpoint.description import describe
from rl.run.checkpoint.migrations import migrated_description
from tests.algos.toys import PickALegalOne, learn, make_agent
from tests.demos.support import idle, needs_minari, offline_agent
from tests.demos.test_algorithms import with_demos


def test_random_actions_are_held_for_a_while_and_only_during_the_warm_up():
    agent = make_agent("td3", "Pendulum-v1", num_envs=50, noise_std=0.0, learning_starts=0, update_period=10)
    rl.init_from(agent, make_agent("td3", "Pendulum-v1", seed=1).policy, critic_warm_up=1000)
    shares = []
    for _ in range(3):
        obs = torch.randn(2, 50, 3)
        first, second = (agent.act(each)["action"] for each in obs)
        is_random = ~first.isclose(agent.policy(obs[0]).action)
        assert torch.equal(first[is_random], second[is_random])
        shares.append(is_random.float().mean().item())
        learn(agent, agent.steps + 1)
    assert min(shares[:2]) > 0.15 and max(shares) < 0.45 and shares[2] == 0, shares


def test_those_actions_obey_masks():
    agent = make_agent("discrete-sac", PickALegalOne)  # it insists on legal ones
    rl.init_from(agent, agent.policy)
    assert np.isfinite(learn(agent, 100)["critic_loss"])


@needs_minari
def test_set_env_checks_the_demos_and_clips_their_rewards():
    rl.collect_demos(EnvRecipe("Pendulum-v1", time_limit=9), idle, "demos", 4)
    agent = with_demos("sac", "Pendulum-v1", "demos")
    other = EnvRecipe("Pendulum-v1", args={"g": 1}, clip_rewards=True)
    with pytest.raises(UsageError, match="g=10.0"):
        agent.set_env(other)
    assert agent.env.source.args == {} and agent._attached_demos.rewards.min() < -1
    agent.config = dataclasses.replace(agent.config, demos_from_other_env=True)
    agent.set_env(other)
    rl.save(agent, "saved")
    assert agent._attached_demos.rewards.min() == rl.load("saved")._attached_demos.rewards.min() == -1


@needs_minari
def test_a_run_from_before_the_setting_keeps_its_demos_of_another_environment():
    rl.collect_demos(EnvRecipe("Pendulum-v1", args={"g": 1}, time_limit=2), idle, "demos", 1)
    stored = describe(offline_agent("bc", "Pendulum-v1", "demos", demos_from_other_env=True))
    del stored["config"]["demos_from_other_env"]
    assert len(agent_from(migrated_description(stored | {"version": 2}), None, "cpu").demos) == 2
