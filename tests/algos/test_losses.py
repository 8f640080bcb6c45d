"""Each algorithm's arithmetic, against numbers worked out by hand."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn, tensor

import rl
from rl.algos.a2c import policy_gradient_loss
from rl.algos.discrete_sac import soft_value
from rl.algos.ppo import approximate_kl, clipped_surrogate_loss, value_loss
from rl.algos.sac import temperature_loss
from rl.nn import Networks
from rl.nn.distributions import Categorical
from tests.algos import toys
from tests.algos.toys import learn, make_agent

LINEAR = Networks(actor=nn.Linear, critic=nn.Linear)


def set_layer(branch, weight, bias):
    branch.head.weight.data.copy_(tensor(weight))
    branch.head.bias.data.copy_(tensor(bias))


def one_transition(action):
    return {"next_obs": tensor([[1.0]]), "obs": tensor([[0.0]]), "action": tensor([action])} | {
        "reward": tensor([1.0]),
        "discount": tensor([0.5]),
    }


def test_the_surrogate_is_clipped_only_where_that_is_pessimistic():
    ratio = tensor([1.5, 0.5, 1.5, 0.5], requires_grad=True)
    loss = clipped_surrogate_loss(ratio, tensor([1.0, 1.0, -1.0, -1.0]), 0.2)
    assert loss.item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4)
    assert torch.autograd.grad(loss, ratio)[0].tolist() == [0, -0.25, 0.25, 0]


def test_the_small_losses():
    value, target, old = tensor([2.0, -1.0]), tensor([3.0, 3.0]), tensor([0.0, 0.0])
    assert value_loss(value, target, old, None) == (1 + 16) / 2
    assert value_loss(value, target, old, 0.5) == (2.5**2 + 16) / 2
    assert approximate_kl(tensor([math.log(2), 0])).item() == pytest.approx((1 - math.log(2)) / 2)
    assert policy_gradient_loss(tensor([-1.0, -2.0]), tensor([3.0, -1.0])) == 0.5
    assert temperature_loss(tensor(2.0), entropy=tensor(1.0), target_entropy=-1) == 4
    value = soft_value(Categorical(torch.zeros(1, 2)), tensor([[1.0, 3.0]]), tensor(0.5))
    assert value.item() == pytest.approx(2 + 0.5 * math.log(2))


@pytest.mark.parametrize(("algo", "next_value"), [("ddpg", 3 + 2 * 0.5), ("td3", 1 - 1 * 0.5)])
def test_deterministic_targets(algo, next_value):
    changes = {"target_noise_std": 0.0} if algo == "td3" else {}
    agent = make_agent(algo, partial(toys.Echo, spaces.Box(-1, 1, (1,))), networks=LINEAR, **changes)
    set_layer(agent.target_actor.network, [[0.0]], [math.atanh(0.5)])
    for branch, weight in zip(agent.target_critics.network.branches, [[3.0, 2.0], [1.0, -1.0]], strict=False):
        set_layer(branch, [weight], [0.0])
    for branch in agent.critics.branches:
        set_layer(branch, [[0.0, 0.0]], [0.0])
    batch = one_transition([0.0])
    assert agent.critic_loss(batch, batch["obs"]).item() == pytest.approx((1 + 0.5 * next_value) ** 2)


@pytest.mark.parametrize(("double", "next_value"), [(True, 2.0), (False, 6.0)])
def test_dqn_targets(double, next_value):
    env = partial(toys.Echo, spaces.Discrete(2))
    agent = make_agent("dqn", env, networks=Networks(actor=nn.Linear), double=double, dueling=False)
    set_layer(agent.policy.actor, [[1.0], [0.0]], [0.0, 0.0])
    set_layer(agent.target.network.actor, [[2.0], [6.0]], [0.0, 0.0])
    assert agent.loss(one_transition(1)).item() == pytest.approx(1 + 0.5 * next_value - 0.5)


@pytest.mark.parametrize(("delta", "loss"), [(2.0, 2 * (4 - 1)), (None, 4**2 / 2)])
def test_dqns_loss_is_linear_above_delta(delta, loss):
    env = partial(toys.Echo, spaces.Discrete(2))
    agent = make_agent("dqn", env, networks=Networks(actor=nn.Linear), double=False, dueling=False, huber_delta=delta)
    set_layer(agent.policy.actor, [[1.0], [0.0]], [0.0, 0.0])
    set_layer(agent.target.network.actor, [[2.0], [6.0]], [0.0, 0.0])
    assert agent.loss(one_transition(1)).item() == pytest.approx(loss)


def test_discrete_sac_adds_the_entropy_to_its_target():
    agent = make_agent("discrete-sac", partial(toys.Echo, spaces.Discrete(2)), networks=LINEAR, temperature=2.0)
    for branch in agent.policy.actor, *agent.critics.branches:
        set_layer(branch, [[0.0], [0.0]], [0.0, 0.0])
    for branch, bias in zip(agent.target_critics.network.branches, [[1.0, 9.0], [5.0, 3.0]], strict=True):
        set_layer(branch, [[0.0], [0.0]], bias)
    batch = one_transition(0)
    assert agent.critic_loss(batch, batch["obs"]).item() == pytest.approx((1 + 0.5 * (2 + 2 * math.log(2))) ** 2)


def test_a_fixed_temperature_stays():
    metrics = learn(make_agent("sac", "Pendulum-v1", learn_temperature=False, temperature=0.25), 30)
    assert metrics["temperature"] == pytest.approx(0.25)


def test_td3_steps_its_actor_every_other_time():
    agent = make_agent("td3", "Pendulum-v1")
    agent.collect()
    assert ["actor_loss" in agent.update() for _ in range(4)] == [False, True, False, True]


def test_gradient_steps_follow_the_transitions_after_the_warm_up():
    agent = make_agent("sac", "Pendulum-v1", gradient_steps=None, update_period=3)
    counts = []
    for _ in range(3):
        agent.collect()
        agent.update()
        counts.append((agent.steps, agent.updates))
    assert counts == [(10, 1), (16, 7), (22, 13)]


@pytest.mark.parametrize(("memory", "sequence_length"), [(None, None), ("lstm", 4), ("gru", 4), ("lstm", 1)])
@pytest.mark.parametrize("rollout_length", [11, None])
def test_before_any_update_the_ratio_is_1(memory, sequence_length, rollout_length):
    settings = {"rollout_length": rollout_length, "norm_obs": True, "lr": 0.05}
    settings |= {"memory": memory, "sequence_length": sequence_length} if memory else {}
    agent = make_agent("ppo", partial(gym.make, "Pendulum-v1", max_episode_steps=7), **settings)
    learn(agent, 20)
    rows = agent.collect()
    for batch in agent.data.sampler():
        evaluation = agent.policy.evaluate(batch)
        torch.testing.assert_close(evaluation.log_prob, batch["log_prob"])
        torch.testing.assert_close(evaluation.value, batch["value"])
        rows -= len(batch["value"])
    assert rows == 0


def steps_taken(optimizer):
    return max((state["step"].item() for state in optimizer.state.values()), default=0)


def test_ppo_reports_and_stops_early_on_kl():
    def gradient_steps(target_kl):
        agent = make_agent("ppo", "CartPole-v1", target_kl=target_kl, lr=0.1, epochs=10)
        metrics = learn(agent, 1)
        assert {"actor_loss", "critic_loss", "kl", "clip_fraction", "entropy", "explained_variance"} <= metrics.keys()
        return steps_taken(agent.optimizer)

    assert gradient_steps(None) == 20
    assert gradient_steps(1e-4) == 1


def test_schedules_are_functions_of_the_steps():
    assert learn(make_agent("ppo", "CartPole-v1", lr=lambda steps: 1 / steps), 32)["lr"] == 1 / 32
    assert [rl.LinearSchedule(1, 0, 10)(steps) for steps in (0, 5, 20)] == [1, 0.5, 0]


def test_ornstein_uhlenbeck_noise_restarts_with_each_environments_own_episode():
    envs = [partial(gym.make, "Pendulum-v1", max_episode_steps=length) for length in (2, 9)]
    agent = make_agent("ddpg", envs, noise="ou", noise_std=0.0, noise_theta=0.5, learning_starts=0)
    agent.collect()
    agent.noise.value.fill_(1.0)
    agent.collect()
    assert agent.noise.value.flatten().tolist() == [0.5, 0.5]
    agent.collect()
    assert agent.noise.value.flatten().tolist() == [0.0, 0.25]


def test_the_warm_up_is_uniform_over_the_bounds():
    agent = make_agent("sac", partial(toys.Echo, spaces.Box(10, 20, (1,))), learning_starts=2000)
    agent.collect()
    actions = agent.data.sample(5000)["action"].numpy()
    np.testing.assert_allclose(np.quantile(actions, [0, 0.25, 0.5, 1]), [10, 12.5, 15, 20], atol=0.4)


def test_replay_holds_raw_observations_and_samples_use_the_current_statistics():
    env = toys.Echo(spaces.Discrete(2))
    agent = make_agent("dqn", env, num_envs=None, norm_obs=True, learning_starts=100, update_period=100, batch_size=500)
    learn(agent, 100)
    env.offset = 1000.0
    learn(agent, 200)
    assert set(agent.data.sample(500)["obs"].flatten().tolist()) == {0, 1, 1000, 1001}
    normalised = next(agent.batches())["obs"]
    torch.testing.assert_close(normalised.abs(), torch.ones_like(normalised), atol=0.01, rtol=0)


def test_evaluating_changes_no_statistics():
    agent = make_agent("ppo", partial(toys.Echo, spaces.Discrete(2), 1000.0), norm_obs=True)
    learn(agent, 32)
    before = {name: value.clone() for name, value in agent.policy.state_dict().items()}
    rl.rl_evaluate(partial(toys.Echo, spaces.Discrete(2)), agent.policy, 5)
    torch.testing.assert_close(dict(agent.policy.state_dict()), before, atol=0, rtol=0)
    assert before["normalizer.parts.0.mean"].item() == pytest.approx(1000.5, abs=0.3)


@pytest.mark.parametrize("keep", [True, False])
def test_an_agent_moves_to_another_environment(keep):
    space = spaces.Box(-1, 1, (1,))
    agent = make_agent("sac", partial(toys.Echo, space))
    learn(agent, 20)
    agent.set_env(partial(toys.Echo, space, offset=50.0), keep_optimizers=keep, keep_buffer=keep)
    assert steps_taken(agent.critic_optimizer) == (6 if keep else 0)
    learn(agent, 40)
    seen = agent.data.sample(200)["obs"]
    assert (agent.steps, len(agent.data.buffer)) == (40, 40 if keep else 20)
    assert seen.max() >= 50 and (seen.min() < 50) == keep
    with pytest.raises(ValueError, match="must be the same"):
        agent.set_env("CartPole-v1")
    assert learn(agent, 44)
