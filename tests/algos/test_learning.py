"""Toy tasks that must be learned. Where a feature is the point, the task fails without it."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import rl
from rl import LinearSchedule
from tests.algos import toys
from tests.algos.toys import CONTINUOUS, DISCRETE, learn, make_agent, score

BOX = spaces.Box(np.float32([10, -300]), np.float32([12, 100]))
# A narrow critic or a fast actor can leave the actions stuck at their bounds.
STEADY = {"lr": 3e-3, "hidden": (32, 32), "learning_starts": 500, "gradient_steps": 2}
QUICK = {
    "ppo": {"num_envs": 8, "batch_size": 64, "epochs": 4, "lr": 1e-2},
    "a2c": {"num_envs": 8, "rollout_length": 2, "lr": 1e-2, "norm_advantages": True},
    "ddpg": {**STEADY, "noise_std": 0.3},
    "td3": {**STEADY, "noise_std": 0.3},
    "sac": {**STEADY, "temperature": 0.1},
    "tqc": {**STEADY, "temperature": 0.1, "quantiles": 5, "dropped_quantiles": 1},
    "crossq": {**STEADY, "temperature": 0.1, "policy_delay": 1},
    "flashsac": {"lr": LinearSchedule(2e-2, 0, 2500), "hidden": (32,), "policy_delay": 1, "gradient_steps": 2},
    "dqn": {"lr": 1e-2, "epsilon": 0.3},
    "discrete-sac": {"lr": 1e-2},
}


def quick_agent(algo, env, **changes):
    replay = {} if algo in toys.ON_POLICY else {"num_envs": 8, "batch_size": 64, "learning_starts": 200}
    return make_agent(algo, env, **replay | QUICK[algo] | changes)


@pytest.mark.parametrize(
    ("algo", "space"),
    [
        *[(algo, BOX) for algo in CONTINUOUS],
        *[(algo, spaces.Discrete(3, start=-5)) for algo in DISCRETE],
        ("ppo", spaces.MultiDiscrete([2, 4], start=[3, -1])),
        ("ppo", spaces.MultiBinary([2, 2])),
    ],
)
def test_each_algorithm_learns_to_echo_a_cue(algo, space):
    env = partial(toys.Echo, space)
    agent = quick_agent(algo, env)
    learn(agent, 2500)
    assert score(env, agent) > 0.85


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_observations_near_1000_need_normalising(algo):
    env = partial(toys.Echo, spaces.Discrete(2), offset=1000.0)
    agents = [quick_agent(algo, env, norm_obs=norm_obs) for norm_obs in (True, False)]
    for agent in agents:
        learn(agent, 1000)
    assert score(env, agents[0]) == 1
    assert score(env, agents[1]) < 0.75


@pytest.mark.parametrize(("memory", "masked"), [("lstm", False), ("gru", True), (None, False)])
def test_a_cue_is_remembered_only_with_memory(memory, masked):
    env = partial(toys.RememberTheCue, masked)
    recurrent = {"memory": memory, "memory_size": 16, "sequence_length": 4} if memory else {}
    agent = quick_agent("ppo", env, rollout_length=16, batch_size=128, **recurrent)
    learn(agent, 3500)
    assert score(env, agent) == 1 if memory else score(env, agent) < 0.75


@pytest.mark.parametrize("algo", toys.ON_POLICY)
def test_masks_are_obeyed_in_training_and_evaluation(algo):
    agent = quick_agent(algo, toys.PickALegalOne)
    learn(agent, 2000)
    assert score(toys.PickALegalOne, agent) > 0.8
    with pytest.raises(AssertionError):
        learn(quick_agent(algo, toys.PickALegalOne, use_action_masks=False), 100)


@pytest.mark.parametrize(
    ("algo", "nested", "changes"),
    [("ppo", False, {"share_encoder": False}), ("ppo", True, {}), ("discrete-sac", False, {"layer_norm": True})],
)
def test_a_dot_is_found_in_a_picture(algo, nested, changes):
    env = partial(toys.FindTheDot, nested)
    agent = quick_agent(algo, env, image_features=16, hidden=(32,), lr=3e-3, **changes)
    learn(agent, 2000 if nested else 1200)
    assert score(env, agent) > 0.9


def test_bits_are_flipped_only_with_hindsight():
    def success(hindsight):
        settings = {"hidden": (128,), "num_envs": 16, "batch_size": 128, "lr": 5e-3, "gamma": 0.8, "target_period": 10}
        agent = quick_agent("dqn", toys.BitFlipping, hindsight=hindsight, epsilon=0.2, buffer_size=20_000, **settings)
        learn(agent, 10_000)
        return rl.rl_evaluate(toys.BitFlipping, agent.policy, 50, seed=0)["success_rate"]

    assert success("future") > 0.8
    assert success(None) < 0.2


@pytest.mark.parametrize(("n_step", "expected"), [(5, 1.0), (1, 0.3)])
def test_n_step_returns_reach_a_late_reward_before_the_target_network_has_moved(n_step, expected):
    agent = quick_agent("dqn", toys.LateReward, n_step=n_step, target_period=10**6, dueling=False, lr=3e-3, epsilon=1.0)
    for parameter in agent.target.network.parameters():
        parameter.zero_()
    learn(agent, 1500)
    assert score(toys.LateReward, agent, 1) == pytest.approx(expected)


def test_priorities_find_the_one_transition_that_matters():
    def value_of_the_rare_reward(seed, **priorities):
        env = partial(toys.Echo, spaces.Discrete(2))
        settings = {"gradient_steps": 300, "lr": 1e-2, **priorities}
        agent = make_agent("dqn", env, seed=seed, num_envs=1, batch_size=32, buffer_size=2000, **settings)
        buffer, obs = agent.data.buffer.buffers[0], np.float32([0])
        for _ in range(999):
            buffer.add(obs, np.int64(0), 0.0, obs, True)
        buffer.add(obs + 0.3, np.int64(0), 1.0, obs, True)
        agent.update()
        return agent.policy.q_values(agent.policy.features(agent.data.sample(1)["next_obs"] + 0.3))[0, 0].item()

    assert min(value_of_the_rare_reward(seed, priority_alpha=1.0, priority_beta=0.0) for seed in range(3)) > 0.9
    # Uniform draws meet it about ten times, which now and then is enough.
    assert np.mean([value_of_the_rare_reward(seed) for seed in range(3)]) < 0.7


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_learning_between_episodes(algo):
    env = partial(toys.Echo, BOX)
    changes = {"rollout_length": None} if algo == "ppo" else {"update_period": None, "gradient_steps": 8}
    agent = quick_agent(algo, env, episodes_per_update=8, **changes)
    while agent.steps < 2500:
        agent.collect()
        assert agent.between_episodes
        agent.update()
    assert score(env, agent) > 0.85


@pytest.mark.parametrize("algo", ["sac", "discrete-sac"])
def test_the_entropy_settles_at_its_target(algo):
    env = partial(toys.Echo, BOX if algo == "sac" else spaces.Discrete(4))
    metrics = learn(quick_agent(algo, env, lr=LinearSchedule(3e-2, 1e-3, 4000)), 4000)
    assert metrics["target_entropy"] == pytest.approx(-2 if algo == "sac" else 0.5 * np.log(4))
    assert metrics["entropy"] == pytest.approx(metrics["target_entropy"], abs=0.4 if algo == "sac" else 0.1)
