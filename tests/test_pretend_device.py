"""Every algorithm keeps its tensors where a GPU needs them, and seldom waits for it."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rl
from rl.run.algorithms import ALGORITHMS
from tests.algos import toys
from tests.algos.toys import make_agent
from tests.pretend_device import PlacementError, PretendDevice
from tests.run.support import same_weights

CASES = [
    *((algo, "CartPole-v1" if algo in toys.DISCRETE else "Pendulum-v1", {}) for algo in ALGORITHMS),
    ("ppo", "Pendulum-v1", {"norm_obs": True, "norm_rewards": True}),
    ("ppo", partial(toys.RememberTheCue, masked=True), {"memory": "lstm", "sequence_length": 4}),
    ("a2c", partial(toys.FindTheDot, nested=True), {"image_features": 8}),
    ("dqn", partial(toys.BitFlipping, 3), {"hindsight": "future"}),
    ("sac", "Pendulum-v1", {"norm_obs": True, "n_step": 3, "priority_alpha": 0.6}),
]


def agent_on(device, algo, env, **changes):
    config = make_agent(algo, env, **changes).config
    return ALGORITHMS[algo](env, config, seed=0, device=device)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize(("algo", "env", "changes"), CASES)
def test_learning_evaluating_saving_and_loading(tmp_path, kind, algo, env, changes):
    with PretendDevice(kind) as gpu:
        agent = agent_on(kind, algo, env, **changes)
        toys.learn(agent, 16)
        assert {parameter.device for parameter in agent.policy.parameters()} == {gpu.device}
        short = gym.wrappers.TimeLimit(env() if callable(env) else gym.make(env), 3)
        rl.rl_evaluate(short, agent.policy, 1, device=kind)
        rl.save(agent, tmp_path / "saved")
        loaded = rl.load(tmp_path / "saved", env, device=kind)
        loaded.collect()
        assert any("loss" in name for name in loaded.update())
    assert gpu.operations > 100
    assert same_weights(tmp_path / "saved", agent.policy)  # on a machine with no GPU


@pytest.mark.parametrize("algo", [algo for algo in ALGORITHMS if algo != "a2c"])  # whose update is one step
def test_more_gradient_steps_need_no_more_waits(algo):
    def waits(steps):
        env = "CartPole-v1" if algo in toys.DISCRETE else "Pendulum-v1"
        with PretendDevice("cuda") as gpu:
            agent = agent_on("cuda", algo, env, **{"epochs" if algo == "ppo" else "gradient_steps": steps})
            agent.collect()
            before = gpu.waits
            agent.update()
        return gpu.waits - before

    assert 0 < waits(3) == waits(6)


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("cuda", lambda x: x + torch.ones(2)),
        ("cuda", lambda x: torch.nn.Linear(2, 1)(x)),
        ("cuda", lambda x: copy.deepcopy(x)[:1] * x.cpu()),
        ("cuda", lambda x: torch.ones(2)[x.long()]),
        ("cuda", lambda x: torch.zeros(()).add_(x[0])),
        ("cuda", lambda x: torch.stack([x[0], torch.tensor(1.0)])),
        ("cuda", lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0] + torch.ones(2)),
        ("cuda", lambda x: x.normal_(generator=torch.Generator())),
        ("cuda", lambda x: torch.rand(2, generator=torch.Generator("cuda"))),
        ("cuda", lambda x: x.numpy()),
        ("cuda", np.asarray),
        ("mps", lambda x: x.double()),
        ("mps", lambda x: torch.as_tensor(np.zeros(2), device="mps")),
    ],
)
def test_the_pretend_device_refuses_what_a_real_one_would(kind, mistake):
    with PretendDevice(kind), pytest.raises(PlacementError):
        mistake(torch.ones(2, device=kind))


def test_the_pretend_device_counts_waits_and_allows_what_a_real_one_would():
    with PretendDevice("cuda") as gpu:
        x = torch.ones(2).to("cuda")
        x = (x * torch.tensor(2.0))[torch.tensor([1, 0])].copy_(torch.ones(2))
        assert (x.device, gpu.waits) == (gpu.device, 0)
        x[0].item(), bool(x[0]), x.tolist(), x.cpu().numpy(), x[x > 0], torch.zeros(2).copy_(x)
        assert gpu.waits == 6
