"""Each part of FlashSAC's recipe against numbers worked out by hand, and tasks that the whole must learn."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn, tensor

import rl
from examples.torch_simulator import PointMasses
from rl.algos.flashsac import FlashSAC, FlashSACConfig
from rl.errors import UsageError
from rl.nn.held_noise import HeldNoise
from rl.nn.optimizer import current_lr
from rl.nn.residual import ResidualNetwork, project_weights
from rl.run.init_policy import init_from
from tests.algos import toys
from tests.algos.test_losses import LINEAR, one_transition, set_layer
from tests.algos.toys import learn, make_agent
from tests.continual import toys as continual
from tests.data.collect.test_simulator import Waits
from tests.demos.support import at_random
from tests.toys import Counter

BOX = spaces.Box(-1, 1, (1,))
ECHO = partial(toys.Echo, BOX)


class Paid(Counter):
    action_space = BOX


def layers_of(network, kind):
    return [layer for layer in network.modules() if isinstance(layer, kind)]


def give_returns(critics, *distributions):
    """Whatever its input, each critic gives one of these {return: probability}."""
    for branch, probs in zip(critics.branches, distributions, strict=True):
        logits = [math.log(probs.get(atom / 10, 1e-30)) for atom in range(-50, 51)]
        set_layer(branch, [[0.0, 0.0]] * 101, logits)


def joint_features(batch):
    return torch.cat([batch["obs"], batch["next_obs"]])


def test_the_defaults_are_the_recipes():
    agent = FlashSAC("Pendulum-v1", FlashSACConfig(buffer_size=10))
    config, actor, critic = agent.config, agent.policy.actor, agent.critics.branches[1]
    shapes = [[tuple(layer.weight.shape) for layer in layers_of(each, nn.Linear)] for each in (actor, critic)]
    assert shapes[0] == [(128, 3), *2 * [(512, 128), (128, 512)], (2, 128)]
    assert shapes[1] == [(256, 4), *2 * [(1024, 256), (256, 1024)], (101, 256)]
    assert [layer.bias is None for layer in layers_of(critic, nn.Linear)] == 5 * [True] + [False]
    assert {(layer.momentum, layer.eps) for layer in layers_of(critic, nn.BatchNorm1d)} == {(0.01, 1e-5)}
    narrowing = layers_of(actor, nn.Linear)[2].weight.detach()
    torch.testing.assert_close(narrowing @ narrowing.T, torch.eye(128))
    torch.testing.assert_close(agent.critics.atoms, torch.arange(-50, 51) / 10)
    assert (config.batch_size, config.learning_starts, config.tau, config.gamma) == (512, 10_000, 0.01, 0.99)
    assert (config.lr, config.max_grad_norm, config.n_step, config.policy_delay) == (3e-4, None, 1, 2)
    assert (agent.log_temperature.exp().item(), agent.target_entropy) == pytest.approx((0.01, -0.47818), abs=1e-5)


def test_the_trunk_is_its_formula():
    torch.manual_seed(0)
    network, inputs = ResidualNetwork(3, 2, width=4, blocks=2), 100 + 9 * torch.randn(6, 3)
    for parameter in network.parameters():
        nn.init.normal_(parameter)
    take = partial(next, network.parameters())

    def norm(x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() * take() + take()

    x = norm(inputs) @ take().T
    for _ in range(2):
        x = x + norm(norm(x @ take().T).relu() @ take().T).relu()
    expected = (x / x.square().mean(1, keepdim=True).sqrt() * take()) @ take().T + take()
    torch.testing.assert_close(network(inputs), expected, atol=1e-4, rtol=1e-4)


def test_the_projection_spares_the_last_bias_frozen_weights_and_other_networks():
    network, other = ResidualNetwork(2, 1, width=2, blocks=0), nn.Linear(2, 1)
    batch_norm, embedding, rms_norm, output = network.layers
    for parameter in [*network.parameters(), *other.parameters()]:
        parameter.data[:] = tensor([3.0, 4.0]) if parameter.numel() > 1 else 7.0
    batch_norm.bias.data[:] = tensor([0.0, 5.0])
    embedding.weight.data[1] = 0.0
    project_weights(nn.Sequential(other, network))
    assert [*batch_norm.weight.tolist(), *batch_norm.bias.tolist()] == pytest.approx([0.6, 0.8, 0, 1])
    assert embedding.weight.flatten().tolist() == pytest.approx([0.6, 0.8, 0, 0])
    assert rms_norm.weight.tolist() == pytest.approx([0.6 * 2**0.5, 0.8 * 2**0.5])
    assert [*output.weight[0].tolist(), output.bias.item()] == pytest.approx([0.6, 0.8, 7])
    output.requires_grad_(False).weight[:] = other.weight.detach()
    project_weights(network)
    assert output.weight.tolist() == other.weight.tolist() == [[3, 4]]


@pytest.mark.parametrize("steps", [0, 10, 12])
def test_weights_have_their_norms_at_first_and_after_each_step(steps):
    agent = make_agent("flashsac", ECHO, lr=0.1)
    if steps:
        learn(agent, steps)
    for network in agent.policy, agent.critics:
        rows = [layer.weight.square().sum(1) for layer in layers_of(network, nn.Linear)]
        norms = layers_of(network, nn.BatchNorm1d | nn.RMSNorm)
        sizes = torch.cat([*rows, *(sum(part**2 for part in layer.parameters()).mean()[None] for layer in norms)])
        torch.testing.assert_close(sizes, torch.ones_like(sizes))


def test_the_log_spread_is_mapped_by_tanh():
    policy = make_agent("flashsac", ECHO, networks=LINEAR).policy
    set_layer(policy.actor, [[0.0], [1.0]], [0.0, 0.0])
    log_std = policy.distribution(tensor([[-99.0], [0.0], [math.atanh(0.5)], [99.0]])).log_std
    assert log_std.flatten().tolist() == pytest.approx([-10, -4, -1, 2])


def test_mass_is_split_between_neighbours_and_clamped():
    critics = make_agent("flashsac", ECHO).critics
    probs = critics.onto_atoms(tensor([[-9.0, 0.0, 0.025, 5.0, 6.0]]), tensor([[0.1, 0.2, 0.4, 0.1, 0.2]]))
    expected = torch.zeros(101).index_put((tensor([0, 50, 51, 100]),), tensor([0.1, 0.5, 0.1, 0.3]))
    torch.testing.assert_close(probs[0], expected)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("discount", "target"), [(0.5, {0.0: 0.25, 0.1: 0.25, 2.0: 0.25, 2.1: 0.25}), (0.0, {1.0: 1})])
def test_the_critics_learn_the_whole_distribution_of_the_lower_target(order, discount, target, monkeypatch):
    agent = make_agent("flashsac", ECHO, networks=LINEAR, temperature=0.05)
    monkeypatch.setattr(
        rl.nn.SquashedGaussian, "sample_with_log_prob", lambda *_: (torch.zeros(1, 1), tensor([-2.0]))
    )  # so that z becomes 1 + discount * (z + 0.1)
    give_returns(agent.target_critics.network, *[{-2.0: 0.5, 2.0: 0.5}, {0.5: 1.0}][::order])
    online = {0.0: 0.1, 0.1: 0.2, 1.0: 0.2, 2.0: 0.2, 2.1: 0.3}, {0.0: 0.6, 0.1: 0.1, 1.0: 0.1, 2.0: 0.1, 2.1: 0.1}
    give_returns(agent.critics, *online)
    errors = []
    agent.prioritize = lambda batch, found: errors.extend(found.flatten().tolist())
    batch = one_transition([0.0]) | {"discount": tensor([discount]), "weight": tensor([0.5]), "index": tensor([0])}
    cross_entropies = [-sum(mass * math.log(probs[value]) for value, mass in target.items()) for probs in online]
    loss = agent.critic_loss(batch, joint_features(batch))
    assert loss.item() == pytest.approx(0.5 * np.mean(cross_entropies), abs=1e-3)
    assert errors == pytest.approx([mean - (1 + discount * 0.1) for mean in (1.25, 0.52)], abs=1e-4)
    assert not torch.autograd.grad(loss, agent.critics.branches[0].head.weight)[0].any()  # only s' is not 0


def test_the_actor_climbs_the_lower_critic_at_the_current_observations_and_the_temperature_has_no_log():
    agent = make_agent("flashsac", ECHO, networks=LINEAR, temperature=0.2, target_entropy=-1.0)
    give_returns(agent.critics, {3.0: 1.0}, {0.0: 0.5, 4.0: 0.5})
    set_layer(agent.policy.actor, [[9.0], [9.0]], [0.0, 0.0])
    noise = torch.empty(()).normal_(generator=copy.deepcopy(agent.generator)).item()
    entropy = noise**2 / 2 - 4 + math.log(2 * math.pi) / 2 + math.log(1 - math.tanh(noise * math.exp(-4)) ** 2)
    batch = one_transition([0.0])
    loss = agent.actor_loss(batch, joint_features(batch))
    assert loss.item() == pytest.approx(-(2 + 0.2 * entropy) + 0.2 * (entropy + 1), abs=1e-5)
    assert torch.autograd.grad(loss, agent.log_temperature)[0].item() == pytest.approx(0.2 * (entropy + 1), abs=1e-5)


def test_the_order_of_the_steps_and_whose_statistics_each_pass_uses():
    agent, events = make_agent("flashsac", ECHO, lr=0.1), []
    critic, target = agent.critics.branches[0], agent.target_critics.network.branches[0]
    learn(agent, 12)
    for name, branch in {"actor": agent.policy.actor, "critic": critic, "target": target}.items():
        layers_of(branch, nn.BatchNorm1d)[-1].register_forward_hook(
            lambda norm, inputs, _, name=name: events.append(
                (name, "batch" if norm.training else "running", len(*inputs))
            )
        )
    agent.actor_optimizer.register_step_post_hook(lambda *_: events.append("actor step"))
    agent.critic_optimizer.register_step_post_hook(lambda *_: events.append("critic step"))
    learn(agent, 14)
    before = copy.deepcopy(target)
    learn(agent, 16)
    acting = [("actor", "running", 2)]
    actor_step = [("actor", "batch", 16), ("critic", "running", 8), "actor step"]
    critic_step = [("actor", "running", 8), ("target", "batch", 16), ("critic", "batch", 16), "critic step"]
    assert events == acting + actor_step + critic_step + acting + critic_step
    for old, new, source in zip(before.parameters(), target.parameters(), critic.parameters(), strict=True):
        torch.testing.assert_close(new, 0.99 * old + 0.01 * source)


@pytest.mark.parametrize(
    ("steps", "critic", "actor"), [(0, 1, 1), (20, 0.875, 0.75 + 3**0.5 / 8), (60, 0.5, 0.75), (999, 0.5, 0.5)]
)
def test_the_rates_fall_to_half_along_a_cosine_and_the_actors_at_half_the_pace(steps, critic, actor):
    agent = make_agent("flashsac", ECHO, anneal_steps=60, lr=0.1, critic_lr=0.2)
    agent.data.steps, agent.schedule_start = steps + 5, 5
    rates = current_lr(agent.critic_optimizer), current_lr(agent.actor_optimizer)
    assert rates == pytest.approx((0.2 * critic, 0.1 * actor))


def test_noise_is_held_for_k_steps_with_a_chance_of_one_over_k_squared_on_one_clock():
    noise, generator = HeldNoise(2, 1), torch.Generator().manual_seed(0)
    draws = torch.cat([noise.sample(generator).T.clone() for _ in range(6000)])
    holds, others = (lane.unique_consecutive(return_counts=True)[1] for lane in draws.T)
    assert torch.equal(holds, others) and (draws[:, 0] != draws[:, 1]).all()
    weights = 1 / torch.arange(1, 17) ** 2
    torch.testing.assert_close(holds.bincount()[1:] / len(holds), weights / weights.sum(), atol=0.02, rtol=0)
    assert torch.std_mean(draws) == pytest.approx((1, 0), abs=0.05)


def test_exploration_scales_the_held_noise_and_ignores_resets():
    agent = make_agent("flashsac", ECHO, networks=LINEAR, learning_starts=0, num_envs=1, update_period=5)
    set_layer(agent.policy.actor, [[0.0], [0.0]], [0.3, math.atanh(0.5)])
    agent.held_noise.value.fill_(2.0), agent.held_noise.steps_left.fill_(4)
    agent.collect()
    is_held = np.isclose(agent.data.some_steps(5)["action"], math.tanh(0.3 + 2 / math.e))
    assert is_held.flatten().tolist() == [True, True, True, True, False]


def paid_agent(rewards=(1.0, -4.0), kind=FlashSAC, demos=None, **changes):
    """Two lanes with episodes of three and of two steps, the second of which terminate."""
    envs = [partial(Paid, 3, rewards[0]), partial(Paid, 2, rewards[1], "terminated")]
    settings = {"hidden": (2,), "batch_size": 64, "gamma": 0.5, "learning_starts": 4, "gradient_steps": 1} | changes
    return kind(envs, FlashSACConfig(buffer_size=100, **settings), seed=0, demos=demos)


RETURNS = [1, 1.5, 1.75, 1, 1.5, 1.75, -4, -6, -4, -6, -4, -6]


@pytest.mark.parametrize("period", [1, 2, 6])
def test_rewards_are_divided_by_the_spread_of_each_lanes_running_return(period):
    agent = paid_agent(update_period=period)
    learn(agent, 12)
    assert agent.return_scale.largest == 6
    assert next(agent.batches())["reward"].unique().tolist() == pytest.approx(np.array([-4, 1]) / np.std(RETURNS))
    assert set(agent.data.sample(64)["reward"].tolist()) == {1, -4}


def test_where_returns_vary_little_the_largest_comes_to_the_last_atom_and_no_reward_is_no_fault():
    agent = paid_agent((-3.0, -3.0), gamma=0.1)
    learn(agent, 12)
    assert agent.return_scale.divisor.item() == pytest.approx(3.33 / 5)
    assert math.isfinite(learn(paid_agent((0.0, 0.0)), 8)["critic_loss"])


def test_the_scale_is_of_the_rewards_that_are_learned_from_and_covers_the_demos():
    class Tenfold(FlashSAC):
        def compute_rewards(self, batch):
            return 10 * batch["reward"]

    agent = paid_agent(kind=Tenfold, demos=at_random(Paid(2, 100.0)))
    learn(agent, 12)
    assert agent.return_scale.moments.std.item() == pytest.approx(10 * np.std(RETURNS))
    assert agent.return_scale.divisor.item() == pytest.approx(1500 / 5)


@pytest.mark.parametrize("keep_buffer", [False, True])
def test_the_scale_goes_on_in_another_environment_and_counts_each_step_once(keep_buffer):
    agent = paid_agent()
    learn(agent, 4)  # the first lane is in mid-episode
    agent.set_env(partial(Paid, 9, 8.0), keep_buffer=keep_buffer)
    learn(agent, 8)
    assert agent.return_scale.moments.mean.item() == pytest.approx(np.mean([1, 1.5, -4, -6, 8, 12, 8, 12]))


@pytest.mark.parametrize(("keep_normalizers", "largest"), [(False, 1), (True, 50)])
def test_a_new_task_has_a_scale_of_its_own(keep_normalizers, largest):
    agent = continual.make("ewc", "flashsac", partial(Paid, 1, 50.0), keep_normalizers=keep_normalizers)
    continual.train_task(agent, None, 12)
    continual.train_task(agent, partial(Paid, 1, 1.0), 12)
    assert agent.return_scale.largest == largest


def test_neither_acting_nor_learning_waits_for_the_device():
    agent = make_agent("flashsac", PointMasses(8), num_envs=None, n_step=3)
    learn(agent, 24)
    agent.collect()
    with Waits() as waits:
        agent.act(torch.zeros(8, 4))
        for _ in range(2):
            agent.take_gradient_step(next(agent.batches()))
    assert waits.found == []


class LateEchoes(PointMasses):
    """The first action must repeat two numbers. Its miss is shown next, and charged only at the second step."""

    def step(self, actions):
        is_over = self.bodies[:, 2] > 0
        miss = torch.cat([actions - self.bodies[:, :2], torch.ones_like(actions)], dim=1)
        reward = -self.bodies[:, :2].abs().mean(1) * is_over
        self.bodies = torch.where(is_over[:, None], self.new_bodies(), miss)
        return self.bodies, reward, is_over, torch.zeros_like(is_over), {"final_obs": miss}


def test_a_thousand_lanes_learn_from_a_reward_that_only_the_targets_carry_back():
    steps, settings = 150 * 1024, {"gradient_steps": 2, "learning_starts": 4096, "buffer_size": 50_000, "tau": 0.2}
    settings["lr"] = rl.LinearSchedule(2e-2, 0, steps)
    agent = FlashSAC(LateEchoes(1024), FlashSACConfig(hidden=(32,), batch_size=64, policy_delay=1, **settings), seed=0)
    learn(agent, steps)
    assert rl.rl_evaluate(LateEchoes(200), agent.policy, 200, seed=1)["mean_reward"] > -0.25  # doing nothing gets -0.5


@pytest.mark.parametrize(
    ("algo", "changes", "message"),
    [("sac", {}, "residual actor"), ("flashsac", {"hidden": (8, 8)}, r"hidden=\(8, 8\)")],
)
def test_a_policy_that_does_not_fit_is_refused_with_the_cause(algo, changes, message):
    with pytest.raises(UsageError, match=message):
        init_from(make_agent("flashsac", ECHO), make_agent(algo, ECHO, **changes).policy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden": ()}, "one width"),
        ({"hidden": (8, 4)}, "one width"),
        ({"layer_norm": True}, "layer_norm needs"),
        ({"reward_scale": "auto"}, "reward_scale needs"),
    ],
)
def test_settings_that_make_no_sense_are_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        make_agent("flashsac", ECHO, **changes)
