"""What works in a plain torch script works on an agent, between any two updates."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import lr_scheduler

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.algos.sac import SAC
from rl.errors import UsageError
from rl.nn import ActorCritic, Adam, Networks
from rl.run.algorithms import ALGORITHMS
from tests.algos.test_contract import NESTED, OPTIONS, VECTOR, env_for, every_algorithm, observations, same_weights
from tests.algos.toys import learn, make_agent

EVERY_OPTIMIZER = [
    kind for kind in vars(optim).values() if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
]
ELEMENTWISE = [k for k in EVERY_OPTIMIZER if k.__name__ not in ("Optimizer", "LBFGS", "SparseAdam", "Muon")]


def networks_of(agent):
    return nn.ModuleList(part for part in vars(agent).values() if isinstance(part, nn.Module))


def values(module):
    return [parameter.detach().clone() for parameter in module.parameters()]


def unchanged(before, module):
    return [torch.equal(*pair) for pair in zip(before, module.parameters(), strict=True)]


def first(policy):
    return policy.actor.head[0]


class Positive(nn.Module):
    def forward(self, weight):
        return weight.abs()


def reinitialise(policy, optimizer):
    first(policy).reset_parameters()
    for parameter in first(policy).parameters():
        optimizer.state.pop(parameter)


def swap_head(policy, optimizer):
    policy.actor.head[-1] = nn.Linear(16, 2)
    optimizer.add_param_group({"params": policy.actor.head[-1].parameters(), "lr": 0.1})


def reparametrised(change):
    def apply(policy, optimizer):
        known = set(policy.parameters())
        change(first(policy))
        if new := [parameter for parameter in policy.parameters() if parameter not in known]:
            optimizer.add_param_group({"params": new})

    return apply


IDIOMS = {
    "nothing": lambda policy, optimizer: None,
    "freeze": lambda policy, _: first(policy).requires_grad_(False),
    "assign data": lambda policy, _: setattr(first(policy).weight, "data", torch.randn(16, 3)),
    "vector": lambda policy, _: nn.utils.vector_to_parameters(
        0.5 * nn.utils.parameters_to_vector(policy.parameters()).detach(), policy.parameters()
    ),
    "other strides": lambda policy, _: setattr(first(policy).weight, "data", torch.randn(3, 16).t()),
    "load": lambda policy, _: policy.actor.load_state_dict({k: 2 * v for k, v in policy.actor.state_dict().items()}),
    "init": lambda policy, _: nn.init.xavier_uniform_(first(policy).weight),
    "move": lambda policy, _: policy.actor.double().float().to("cpu"),
    "reinitialise": reinitialise,
    "swap head": swap_head,
    "insert": lambda policy, _: policy.actor.head.insert(1, nn.GELU()),
    "prune": reparametrised(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "prune the spread": lambda policy, _: prune.l1_unstructured(policy.actions, "log_std", 0.5),
    "weight norm": reparametrised(parametrizations.weight_norm),
    "spectral norm": reparametrised(lambda layer: parametrizations.spectral_norm(layer).eval()),
    "orthogonal": reparametrised(parametrizations.orthogonal),
    "parametrize": reparametrised(lambda layer: parametrize.register_parametrization(layer, "weight", Positive())),
    "forward hook": lambda policy, _: first(policy).register_forward_hook(lambda m, i, output: 2 * output),
    "pre-hook": lambda policy, _: policy.critic.register_forward_pre_hook(lambda m, inputs: (-inputs[0],)),
    "backward hook": lambda policy, _: policy.actor.head[1].register_full_backward_hook(lambda m, g, o: (0 * g[0],)),
    "tensor hook": lambda policy, _: first(policy).weight.register_hook(lambda grad: grad.clamp(min=0)),
    "grad hook": lambda policy, _: first(policy).bias.register_post_accumulate_grad_hook(
        lambda parameter: setattr(parameter, "grad", -parameter.grad)
    ),
    "step hook": lambda policy, optimizer: optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_value_(policy.parameters(), 1e-3)
    ),
    "set lr": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.05, betas=(0.5, 0.9), weight_decay=0.1),
    "stale gradient": lambda policy, _: first(policy).weight.sum().backward(),
}


def plain_update(agent, optimizer):
    """What a twenty-line script does."""
    for batch in agent.batches():
        optimizer.zero_grad()
        agent.loss(batch, agent.policy.evaluate(batch)).backward()
        nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.5)
        optimizer.step()


def compare_with_plain_torch(agent, twin, optimizer, change=IDIOMS["nothing"]):
    for update in range(3):
        for each, its_optimizer in (agent, agent.optimizer), (twin, optimizer):
            if update == 1:
                torch.manual_seed(0)
                change(each.policy, its_optimizer)
            each.collect()
        agent.update()
        plain_update(twin, optimizer)
    torch.testing.assert_close(agent.policy.state_dict(), twin.policy.state_dict())
    gradients = [[parameter.grad for parameter in each.policy.parameters()] for each in (agent, twin)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_does_what_it_does_in_plain_torch(idiom):
    agent, twin, untouched = [make_agent("ppo", env_for("ppo"), lr=0.01, log_std=-1) for _ in range(3)]
    compare_with_plain_torch(agent, twin, optim.Adam(twin.policy.parameters(), 0.01, eps=1e-5), IDIOMS[idiom])
    learn(untouched, agent.steps)
    obs = observations(VECTOR)
    is_same = torch.equal(agent.policy(obs).action, untouched.policy(obs).action)
    assert is_same == (idiom in ("nothing", "move", "stale gradient"))


@pytest.mark.parametrize("kind", ELEMENTWISE, ids=lambda kind: kind.__name__)
@pytest.mark.filterwarnings("error")
def test_any_optimiser_fits_and_resumes(kind, tmp_path):
    def make(policy):
        rest = [*policy.actions.parameters(), *policy.actor.parameters()]
        return kind([{"params": rest}, {"params": policy.critic.parameters(), "lr": 0.02}], lr=0.01)

    agent, twin = [make_agent("ppo", env_for("ppo")) for _ in range(2)]
    agent.optimizer = make(agent.policy)
    compare_with_plain_torch(agent, twin, make(twin.policy))
    rl.save(agent, tmp_path)
    resumed = rl.load(tmp_path, env_for("ppo"))
    assert type(resumed.optimizer) is kind
    assert (metrics := learn(resumed, 80)) == learn(agent, 80) and same_weights(resumed, agent)
    assert metrics["lr"] == 0.01


def test_an_optimiser_that_needs_a_closure_says_so():
    agent = make_agent("ppo", "CartPole-v1")
    agent.optimizer = optim.LBFGS(agent.policy.parameters())
    with pytest.raises(UsageError, match="step\\(closure\\)"):
        learn(agent, 8)


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 6]),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=50),
    "warm-up": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [3]
    ),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("own_optimizer", [False, True])
@pytest.mark.filterwarnings("error")
def test_a_scheduler_sets_the_rate_and_resumes(scheduler, own_optimizer, tmp_path):
    class Scheduled(SAC):
        def build(self, architecture):
            super().build(architecture)
            if own_optimizer:
                self.critic_optimizer = optim.AdamW(self.critics.parameters(), 0.01)
            self.scheduler = SCHEDULERS[scheduler](self.critic_optimizer)

        def update(self):
            metrics = super().update()
            self.scheduler.step()
            return metrics

    agent = Scheduled("Pendulum-v1", make_agent("sac", "Pendulum-v1", lr=rl.LinearSchedule(0.01, 0, 99)).config, seed=0)
    learn(agent, 16)
    rl.save(agent, tmp_path)
    resumed = rl.load(tmp_path, algo=Scheduled)
    assert learn(resumed, 26) == learn(agent, 26) and same_weights(resumed, agent)
    reference = SCHEDULERS[scheduler](optim.AdamW([torch.zeros(1, requires_grad=True)], 0.01))
    for _ in range(agent.updates):
        reference.optimizer.step()
        reference.step()
    assert resumed.critic_optimizer.param_groups[0]["lr"] == reference.get_last_lr()[0]


def test_changes_in_mid_run_are_resumed(tmp_path):
    agent = make_agent("sac", "Pendulum-v1", lr=rl.LinearSchedule(0.01, 0, 99), layer_norm=True)
    learn(agent, 16)
    agent.actor_optimizer.param_groups[0].update(lr=0.123, weight_decay=0.5)
    agent.critics.branches[0].requires_grad_(False).eval()
    agent.critic_optimizer = Adam(agent.critics.branches[1].parameters(), 0.02, max_grad_norm=0.1)
    agent.critic_optimizer.add_param_group({"params": agent.critics.branches[0].parameters()})
    learn(agent, 20)
    rl.save(agent, tmp_path)
    for other in rl.load(tmp_path), copy.deepcopy(agent):
        assert learn(other, 30)["lr"] == 0.123 and not other.critics.branches[0].training
        assert same_weights(other, continued := rl.load(tmp_path)) is False
        assert learn(continued, 30) and same_weights(other, continued)
    assert learn(agent, 30) and same_weights(agent, continued)


def test_an_optimiser_that_cannot_be_made_again_is_refused_at_loading(tmp_path):
    agent = make_agent("ppo", "CartPole-v1")
    agent.optimizer = Adam(agent.policy.parameters(), lambda: 0.1)
    rl.save(agent, tmp_path)
    with pytest.raises(UsageError, match="self.optimizer was made or changed after build"):
        rl.load(tmp_path)


@every_algorithm
def test_gradients_stay_and_every_module_is_called(algo):
    agent, called = make_agent(algo, env_for(algo, NESTED), norm_obs=True, image_features=4, **OPTIONS[algo]), set()
    parts = {
        module
        for module in networks_of(agent).modules()
        if not isinstance(module, nn.ModuleList) and (list(module.parameters()) or module is agent.policy.normalizer)
    } - {agent.policy}
    for module in parts:
        module.register_forward_hook(lambda module, inputs, output: called.add(module))
    learn(agent, 32)
    assert called == parts
    assert all(parameter.grad is not None for parameter in networks_of(agent).parameters())
    assert {type(module) for module in parts if list(module.parameters(recurse=False))} - {
        type(agent.policy.actions)
    } <= {*(nn.Linear, nn.Conv2d, nn.LayerNorm, nn.LSTMCell, nn.GRUCell, rl.nn.BatchRenorm, nn.BatchNorm1d, nn.RMSNorm)}


@every_algorithm
@pytest.mark.parametrize("part", ["encoder", "actor", "all"])
def test_freezing_and_thawing(algo, part):
    agent = make_agent(algo, env_for(algo), networks=Networks(encoder=nn.Linear(3, 5)))
    module = networks_of(agent) if part == "all" else getattr(agent.policy, part)
    learn(agent, 16)
    before = values(module.requires_grad_(False))
    learn(agent, 32)
    assert all(unchanged(before, module)) and not any(parameter.requires_grad for parameter in module.parameters())
    module.requires_grad_(True)
    learn(agent, 48)
    assert not any(unchanged(before, module))


def test_a_module_that_starts_frozen_can_be_thawed():
    agent = make_agent("sac", env_for("sac"), networks=Networks(encoder=nn.Linear(3, 5).requires_grad_(False)))
    before = values(agent.policy.encoder.requires_grad_(True))
    learn(agent, 16)
    assert not any(unchanged(before, agent.policy.encoder))


def test_a_target_follows_replaced_parameters_and_refuses_other_ones():
    agent = make_agent("sac", "Pendulum-v1", tau=1.0)
    layer = agent.critics.branches[0].head[0]
    layer.weight = nn.Parameter(torch.ones_like(layer.weight))
    learn(agent, 10)
    assert agent.target_critics.network.branches[0].head[0].weight.eq(1).all()
    parametrizations.spectral_norm(layer)
    with pytest.raises(UsageError, match="make a new Target"):
        learn(agent, 12)


def test_per_sample_gradients_by_torch_func():
    agent = make_agent("ppo", env_for("ppo", NESTED), norm_obs=True, image_features=4)
    learn(agent, 16)
    policy, obs = agent.policy, torch.utils._pytree.tree_map(torch.from_numpy, observations(NESTED, 3))
    weights = {name: parameter.detach() for name, parameter in policy.named_parameters()}

    def total(weights, one):
        return torch.func.functional_call(policy, weights, (torch.utils._pytree.tree_map(lambda x: x[None], one),))[
            0
        ].sum()

    found = torch.func.vmap(torch.func.grad(total), in_dims=(None, 0))(weights, obs)
    name, parameter = next(policy.named_parameters())
    expected = [torch.autograd.grad(policy(obs).action[row].sum(), parameter)[0] for row in range(3)]
    torch.testing.assert_close(found[name], torch.stack(expected))


def test_weights_can_be_averaged():
    agent = make_agent("ppo", "CartPole-v1")
    average, seen = optim.swa_utils.AveragedModel(agent.policy), []
    for steps in 16, 32:
        learn(agent, steps)
        average.update_parameters(agent.policy)
        seen.append(first(agent.policy).weight.clone())
    torch.testing.assert_close(first(average.module).weight, (seen[0] + seen[1]) / 2)


@pytest.mark.parametrize("when", ["make_policy", "later"])
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_every_policy_acts_in_evaluation_mode(algo, when):
    class Normed(ALGORITHMS[algo]):
        @classmethod
        def make_policy(cls, architecture, config):
            policy = super().make_policy(architecture, config)
            if when == "make_policy":
                policy.actor.head.insert(0, nn.BatchNorm1d(3))
            return policy

    agent = Normed("Pendulum-v1", make_agent(algo, "Pendulum-v1", num_envs=1).config, seed=0)
    if when == "later":
        agent.policy.actor.head.insert(0, nn.BatchNorm1d(3))
    learn(agent, 16)
    batches = first(agent.policy).num_batches_tracked.item()
    agent.collect()
    agent.act(torch.zeros(1, 3))
    agent.policy.predict(VECTOR.sample())
    rl.rl_evaluate("Pendulum-v1", agent.policy, 1)
    assert first(agent.policy).num_batches_tracked == batches > 0 and first(agent.policy).training


@pytest.mark.parametrize("algo", [algo for algo in ALGORITHMS if algo != "dqn"])
def test_the_critic_has_its_own_rate(algo):
    agent = make_agent(algo, env_for(algo), lr=1e-30, critic_lr=0.1)
    critic = agent.policy.critic if isinstance(agent.policy, ActorCritic) else agent.critics
    actor_before, critic_before = values(agent.policy.actor), values(critic)
    assert learn(agent, 32)["lr"] == pytest.approx(1e-30, abs=0, rel=1e-6)
    rounding = 1e-6 if algo == "flashsac" else 1e-20  # of its projection
    torch.testing.assert_close(actor_before, values(agent.policy.actor), atol=rounding, rtol=0)
    assert not any(unchanged(critic_before, critic))


def test_betas_and_weight_decay_reach_the_networks_and_spare_the_temperature():
    agent = make_agent("sac", "Pendulum-v1", betas=(0.5, 0.6), weight_decay=0.25)
    groups = agent.actor_optimizer.param_groups + agent.critic_optimizer.param_groups
    assert [(group["betas"], group["weight_decay"]) for group in groups] == [((0.5, 0.6), d) for d in (0.25, 0, 0.25)]
    assert groups[1]["params"][0] is agent.log_temperature
    with pytest.raises(UsageError, match="critic_lr needs a critic"):
        make_agent("dqn", "CartPole-v1", critic_lr=0.1)


def test_a_setting_that_a_subclass_declares_again_is_the_librarys_with_another_default():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(PPOConfig):
        betas: tuple[float, float] = (0.5, 0.9)

    class OtherDefault(PPO):
        config_class = Config

    assert OtherDefault("CartPole-v1").optimizer.param_groups[0]["betas"] == (0.5, 0.9)


@pytest.mark.parametrize("passes_it_on", [False, True])
def test_an_optimiser_of_ones_own_must_take_the_settings_that_were_changed(passes_it_on):
    class Own(PPO):
        def build(self, architecture):
            self.optimizer = optim.AdamW(self.policy.parameters(), weight_decay=self.config.weight_decay * passes_it_on)

    with (
        contextlib.nullcontext() if passes_it_on else pytest.raises(UsageError, match="weight_decay needs an optimiser")
    ):
        assert Own("CartPole-v1", PPOConfig(weight_decay=0.25)).optimizer.param_groups[0]["weight_decay"] == 0.25


def test_a_grown_layer_is_an_error_as_in_torch():
    layer = nn.Linear(2, 2, bias=False)
    optimizer = Adam(layer.parameters(), 0.1)
    optimizer.minimize(layer.weight.sum())
    layer.weight.data = torch.ones(9, 2)
    with pytest.raises(RuntimeError, match="size"):
        optimizer.minimize(layer.weight.sum())


def test_a_module_with_its_own_train_is_told_of_evaluation():
    class Noisy(nn.Linear):
        noise = 1.0

        def train(self, mode=True):
            self.noise = float(mode)
            return super().train(mode)

        def forward(self, inputs):
            return super().forward(inputs) + self.noise * torch.randn(())

    policy, obs = make_agent("ppo", env_for("ppo"), networks=Networks(actor=Noisy)).policy, observations(VECTOR)
    assert torch.equal(policy(obs).action, policy(obs).action) and policy.actor.head.noise == 1


def test_a_second_optimiser_that_gets_no_gradients_is_pointed_out():
    agent, extra = make_agent("ppo", "CartPole-v1"), nn.Linear(1, 1)
    agent.extra_optimizer = optim.SGD(extra.parameters())
    agent.optimizer.minimize(agent.policy.value(torch.ones(1, 4)).sum() + extra.weight.sum())
    with pytest.warns(UserWarning, match="steps with no gradients"):
        agent.extra_optimizer.step()
