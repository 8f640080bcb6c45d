"""With a simulator, the waits for its device don't grow with the steps or with the gradient steps."""

import functools

import pytest

import rl
from rl.envs import TorchCartPole, TorchPendulum
from rl.run.algorithms import ALGORITHMS
from tests.algos.toys import CONTINUOUS, make_agent
from tests.data.collect.test_lost_observations import Forgetful
from tests.data.collect.test_simulator import Waits
from tests.pretend_device import PretendDevice

OPTIONS = [(name, {}) for name in ALGORITHMS] + [
    ("ppo", {"desired_kl": 0.01, "norm_obs": True, "norm_rewards": True, "memory": "gru", "sequence_length": 2}),
    ("sac", {"n_step": 3, "priority_alpha": 0.6, "norm_obs": True, "reward_scale": "auto", "noise_color": 1.0}),
    ("ddpg", {"noise": "ou"}),
    ("dqn", {"memory": "gru", "sequence_length": 2, "previous_action": True, "n_step": 2, "priority_alpha": 0.6}),
]


def waits_of_a_turn(name, options, count, device, waits):
    env = (TorchPendulum if name in CONTINUOUS else TorchCartPole)(4, device)
    if ALGORITHMS[name].replays:
        sizes = {"update_period": count, "gradient_steps": count, "learning_starts": 8}
    else:
        sizes = {"rollout_length": 2 * count} | ({"batch_size": 8} if name == "ppo" else {})
    agent = make_agent(name, env, device=device, num_envs=None, **sizes, **options)
    for _ in range(2):
        agent.collect()
        agent.update()
    before = waits()
    agent.collect()
    collecting = waits() - before
    agent.update()
    return collecting, waits() - before


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_on_a_gpu(name, options):
    with PretendDevice("cuda") as gpu:
        few, many = (waits_of_a_turn(name, options, count, "cuda", lambda: gpu.waits) for count in (3, 6))
    assert few == many and (few[0] == 0 or not ALGORITHMS[name].replays)


@pytest.mark.filterwarnings("ignore:this simulator doesn't give")
def test_collecting_for_replay_reads_no_value_even_with_lost_observations():
    agent = make_agent("dqn", Forgetful(), num_envs=None, learning_starts=6)
    agent.collect()
    with Waits() as waits:
        for _ in range(5):
            agent.collect()
            agent.data.sample(8)
    assert waits.found == []


def test_evaluation_looks_only_now_and_then():
    with PretendDevice("cuda") as gpu:
        make = functools.partial(TorchPendulum, 4, "cuda")
        policy = make_agent("sac", make(), device="cuda", num_envs=None).policy
        before = gpu.waits
        assert rl.rl_evaluate(make(), policy, 6, seed=0)["episode_lengths"] == [200] * 6
    assert gpu.waits - before < 400 / 4
