"""Compiled and eager agree to rounding, or else the step runs eagerly with one warning."""

import copy
import dataclasses
import math
import random
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn, optim
from torch.nn.functional import dropout, one_hot

import rl
from rl.algos.ppo import PPO
from rl.algos.sac import SAC
from rl.nn import Networks
from rl.run import BackgroundLearner
from tests.agent.test_idioms import ELEMENTWISE, IDIOMS, SCHEDULERS, first, networks_of
from tests.algos import toys
from tests.algos.test_contract import NESTED, OPTIONS, env_for, same_weights, weights
from tests.algos.toys import learn, make_agent

pytestmark = pytest.mark.usefixtures("quick_backend")
FALLING = rl.LinearSchedule(0.01, 0.001, 50)


def compare(make, updates=5, between=lambda agent, update: None):
    """Trains `make(compile)` both ways. Returns the compiled agent, and its warnings."""
    results = []
    for compile in False, True:
        random.seed(0)
        np.random.seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            agent, metrics = make(compile), []
            for update in range(updates):
                torch.manual_seed(update)
                between(agent, update)
                agent.collect()
                metrics.append(agent.update())
        gradients = [parameter.grad for parameter in networks_of(agent).parameters()]
        numbers = {name: value for name, value in vars(agent).items() if type(value) in (int, float)}
        results.append((metrics, weights(agent), gradients, numbers))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    return agent, [str(warning.message) for warning in caught if "compile" in str(warning.message)]


def is_compiled(agent, said):
    steps = [name for name in agent._compiler._graphs if name.endswith("take_gradient_step")]
    return not said and steps and agent._compiler.compiled_calls > 0


def of_class(kind, algo, env=None, **changes):
    env = env or env_for(algo)
    return lambda compile: kind(env, make_agent(algo, env, compile=compile, **changes).config, seed=0)


CASES = {
    f"{algo} options": (algo, env_for(algo, NESTED), {"norm_obs": True, "image_features": 4, **options})
    for algo, options in OPTIONS.items()
} | {
    "short last minibatch": ("ppo", "CartPole-v1", {"batch_size": 6, "clip_range": FALLING}),
    "entropy that reaches 0": (
        "ppo",
        "Pendulum-v1",
        {"entropy_coef": rl.LinearSchedule(0.5, 0, 40), "critic_lr": 0.02},
    ),
    "whole episodes": ("ppo", "CartPole-v1", {"rollout_length": None, "betas": (0.8, 0.9), "weight_decay": 0.1}),
    "masks": ("a2c", toys.PickALegalOne, {"activation": "elu", "entropy_coef": FALLING}),
    "several choices": ("ppo", env_for("ppo", action_space=spaces.MultiDiscrete([2, 5])), {"layer_norm": True}),
    "wide": ("sac", "Pendulum-v1", {"hidden": (256, 256), "batch_size": 64, "learn_temperature": False, "lr": 1e-5}),
    "critic only": ("td3", env_for("td3", NESTED), {"critic_only": ("a",), "image_features": 4, "max_grad_norm": 0.1}),
    "bfloat16": ("a2c", toys.FindTheDot, {"bfloat16": True, "image_features": 4, "lr": 1e-6}),
    "goals": ("dqn", toys.BitFlipping, {"hindsight": "future", "double": False, "dueling": False, "target_period": 2}),
    "entropy target": ("discrete-sac", "CartPole-v1", {"target_entropy_share": rl.LinearSchedule(0.9, 0.1, 30)}),
    "dropout and batch norm": (
        *("ddpg", "Pendulum-v1"),
        {"networks": Networks(encoder=nn.Sequential(nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout()))},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_algorithm_and_option(case, tmp_path):
    algo, env, changes = CASES[case]
    agent, said = compare(lambda compile: make_agent(algo, env, compile=compile, **{"lr": FALLING} | changes))
    assert is_compiled(agent, said)
    assert max(agent._compiler._recordings.values()) <= 5
    rl.save(agent, tmp_path)
    resumed, steps = rl.load(tmp_path, env, networks=changes.get("networks")), agent.steps + 20
    assert learn(resumed, steps) == learn(agent, steps) and same_weights(resumed, agent)


SCALE = 1.0
TABLE = {"scale": 1.0}


def helper(value):
    return SCALE * TABLE["scale"] * value


def edit_batch(self, batch, x):
    batch["advantage"] = batch["advantage"] * 2
    batch["value_target"] += 1
    return x


def count_calls(self, batch, x):
    self.calls += 1
    return x * self.calls


def recorded(self, batch, x):
    self.record(item=x.item(), steps=self.steps, rows=batch["reward"], constant=3)
    return x


def running_mean(self, batch, x):
    self.held.lerp_(x.detach(), 0.5)
    return x * self.held


def gradient_penalty(self, batch, x):
    obs = batch["obs"].clone().requires_grad_()
    return torch.autograd.grad(self.policy.value(obs).sum(), obs, create_graph=True)[0].square().mean()


def straight_through(self, batch, x):
    hard = x * 1
    hard.data = hard.data.sign()
    return hard * hard


def fill_cache(self, batch, x):
    if self.steps > 20 and not hasattr(self, "cache"):
        self.cache = torch.ones(3)
    return x * getattr(self, "cache", x).sum()


def scale_gradient(self, batch, x):
    x.register_hook(lambda gradient: gradient * torch.tensor([gradient.abs()]).sum())
    return x * x


def keep_last(self, batch, x):
    self.kept = [x.detach()]
    return x


def replace_a_number(self, batch, x):
    scale, self.calls = (1, None) if self.calls is not None else (-1, 1)
    return x * scale


def swallowed(self, batch, x):
    try:
        return x if x > 0 else -x
    except Exception:
        return 0 * x


# Terms that are added to PPO's loss. x is the mean value.
COMPILED_TERMS = {
    "attribute": lambda self, batch, x: self.beta * x,
    "attribute in clamp": lambda self, batch, x: (
        (batch["advantage"] * x).clamp(-self.beta, 1).add(x, alpha=self.beta).sum()
    ),
    "branch on a counter": lambda self, batch, x: x if self.steps % 32 == 0 else -x,
    "ramp": lambda self, batch, x: min(1, self.steps / 40) * x,
    "math": lambda self, batch, x: math.exp(-self.beta) * x,
    "flag": lambda self, batch, x: x if self.mode == "on" else 0 * x,
    "globals": lambda self, batch, x: helper(x),
    "class attribute": lambda self, batch, x: type(self).weight * x,
    "config": lambda self, batch, x: self.config.gamma * self.data.gamma * x,
    "late attribute": lambda self, batch, x: (getattr(self, "anchor", 0) - x) ** 2,
    "growing list": lambda self, batch, x: sum((x - old) ** 2 for old in self.memories) + x,
    "rebound tensor": lambda self, batch, x: self.target * x,
    "tensor in place": running_mean,
    "new tensor": lambda self, batch, x: (torch.tensor([1.0, 2.0]) * x * torch.tensor(self.beta)).sum(),
    "own generator": lambda self, batch, x: x * torch.randn(3, generator=self.generator).sum(),
    "global generator": lambda self, batch, x: (dropout(batch["obs"] * x) * torch.rand_like(batch["obs"])).sum(),
    "permutation": lambda self, batch, x: x * batch["advantage"][torch.randperm(8)[:2]].sum() * torch.randint(3, ()),
    "item": lambda self, batch, x: x / (1 + abs(x.item())),
    "int, then float": lambda self, batch, x: x * self.current(lambda steps: min(1, 20 / steps)),
    "schedule of the step's values": lambda self, batch, x: (
        x * self.current(partial(lambda k, steps: k * steps / 50, self.beta))
    ),
    "math on a counter": lambda self, batch, x: x * math.cos(self.steps / 100) * (1 + int(self.steps / 1000)),
    "assigned data": straight_through,
    "tensor of tensors": lambda self, batch, x: (
        x * torch.tensor([x.detach(), batch["value"][0], self.beta]).softmax(0)[0]
    ),
    "small integers": lambda self, batch, x: x * (batch["obs"].abs().mul(255).byte() / (self.calls + 256)).sum(),
    "one hot": lambda self, batch, x: x * one_hot((batch["advantage"] > 0).long(), 2)[:, 0].sum(),
    "validated distribution": lambda self, batch, x: (lambda d: d.log_prob(d.sample()))(
        torch.distributions.Normal(x, 2.0)
    ),
    "cache": fill_cache,
    "record": recorded,
    "counter": count_calls,
    "edited batch": edit_batch,
    "gradient penalty": gradient_penalty,
    "isinstance": lambda self, batch, x: x if isinstance(self.beta, float) else -x,
    "torch's distributions": lambda self, batch, x: (
        torch.distributions.Normal(x, 2.0, validate_args=False).rsample() ** 2
    ),
}
EAGER_TERMS = {
    "depends on a tensor's value": lambda self, batch, x: x if x > 0 else -x,
    "depends on a tensor's value,": swallowed,
    "tensor's value, as": lambda self, batch, x: x * math.sin(x.item()),
    "tensor's value, as `": lambda self, batch, x: x * float(np.median(batch["advantage"])),
    "`float(tensor)` do (<lambda>, line": lambda self, batch, x: x * torch.Tensor([x.detach()]).sum(),
    "changes the shape": lambda self, batch, x: x * batch["reward"].unsqueeze_(1).sum(),
    "self.path, which is a": lambda self, batch, x: x * self.path.exists(),
    "shape that": lambda self, batch, x: x * batch["advantage"][batch["advantage"] > 0].sum(),
    "uses random": lambda self, batch, x: x * random.random(),
    "<lambda> uses random": lambda self, batch, x: x * np.random.rand(),
    "self.rng, which is a Generator": lambda self, batch, x: x * self.rng.normal(),
    "self.array, which is a ndarray": lambda self, batch, x: x * float(self.array[0]),
    "uses time": lambda self, batch, x: x * (time.time() > 0),
    "uses print": lambda self, batch, x: print(end="") or x,
    "uses tolist": lambda self, batch, x: x * batch["reward"].tolist()[0],
    "changes self.log": lambda self, batch, x: self.log.append(1) or x * len(self.log),
    "which is Python's state": keep_last,
    "calls, which is Python's state": replace_a_number,
    "self.data.storage": lambda self, batch, x: x * self.data.storage.batch["reward"].mean(),
    "multinomial": lambda self, batch, x: x * torch.multinomial(batch["obs"].softmax(1), 1).sum(),
    "computes the name": lambda self, batch, x: x * getattr(self, "be" + self.suffix),
    "shares its memory": lambda self, batch, x: x * self.view.sum(),
    "samples from a space": lambda self, batch, x: x * (self.policy.action_space.sample() is not None),
}


def with_term(term, monkeypatch, updates=5):
    class Extended(PPO):
        weight = 1.0
        unsaved_attributes = ("view",)

        def build(self, architecture):
            super().build(architecture)
            self.path = Path()
            self.calls, self.log, self.memories, self.suffix = 0, [], [], "ta"
            self.held, self.rng, self.array = torch.ones(()), np.random.default_rng(0), np.ones(1)
            self.view = self.policy.critic.head[0].weight.detach()

        def loss(self, batch, evaluation):
            extra = term(self, batch, evaluation.value.mean())
            return super().loss(batch, evaluation) + extra

    def between(agent, update):
        agent.beta, agent.mode, agent.target = (
            0.1 + 0.3 * min(update, 2),
            "on" if update % 2 else "off",
            torch.randn(()),
        )
        agent.array[0], Extended.weight = update, 1.0 if update < 3 else -1.0
        monkeypatch.setitem(globals(), "SCALE", float(update))
        monkeypatch.setitem(TABLE, "scale", 1.0 if update < 2 else -1.0)
        if update == 3:
            agent.anchor, agent.config = torch.ones(()), dataclasses.replace(agent.config, gamma=0.1)
            agent.memories.append(torch.ones(()))

    return compare(of_class(Extended, "ppo", lr=0.01), updates, between)


@pytest.mark.parametrize("term", COMPILED_TERMS)
def test_python_in_a_loss_is_followed(term, monkeypatch):
    assert is_compiled(*with_term(COMPILED_TERMS[term], monkeypatch))


@pytest.mark.parametrize("sees_into_backward", [True, False])
def test_a_hook_that_makes_a_tensor_of_tensors_is_followed_or_runs_eagerly(sees_into_backward, monkeypatch):
    if not sees_into_backward:  # as in torch 2.11
        monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    agent, said = with_term(scale_gradient, monkeypatch)
    assert is_compiled(agent, said) if hasattr(torch.overrides, "redispatch_function") else "torch.stack" in said[0]


@pytest.mark.parametrize("cause", EAGER_TERMS)
def test_what_a_graph_cannot_do_runs_eagerly_with_one_warning(cause, monkeypatch):
    _, (warning,) = with_term(EAGER_TERMS[cause], monkeypatch)
    assert cause in warning and "PPO.take_gradient_step is not compiled" in warning


def test_a_step_that_needs_ever_new_graphs_ends_up_eager(monkeypatch, request):
    if request.config.getoption("broad"):
        pytest.skip("it would only compile eight graphs")
    _, (warning,) = with_term(lambda self, batch, x: x * float(self.steps), monkeypatch, updates=10)
    assert "keeps changing" in warning


def test_without_the_checks_a_changed_flag_would_be_missed(monkeypatch):
    monkeypatch.setattr("rl.compiling.watch.Watch.holds", lambda self: True)
    with pytest.raises(AssertionError, match="not close"):
        with_term(COMPILED_TERMS["flag"], monkeypatch)


EAGER_IDIOMS = {"prune", "prune the spread", "orthogonal"}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_in_mid_run(idiom):
    def between(agent, update):
        if update == 2:
            IDIOMS[idiom](agent.policy, agent.optimizer)

    agent, said = compare(partial(of_class(PPO, "ppo", lr=0.01, log_std=-1)), between=between)
    assert is_compiled(agent, said) or idiom in EAGER_IDIOMS


def test_a_hook_that_looks_sees_every_step():
    seen = []

    def between(agent, update):
        if update == 2:
            seen.append(own := [])
            agent.policy.critic.register_forward_hook(lambda module, inputs, output: own.append(output.sum().item()))

    _, said = compare(of_class(PPO, "ppo"), between=between)
    assert said and seen[0] == pytest.approx(seen[1], abs=1e-4)


def test_freezing_and_thawing_and_another_environment():
    def between(agent, update):
        agent.critics.branches[0].requires_grad_(update not in (2, 3))
        if update == 5:
            agent.set_env(env_for("sac"), keep_optimizers=False)

    assert is_compiled(*compare(of_class(SAC, "sac", lr=0.01), 8, between))


@pytest.mark.parametrize(
    "kind",
    [*ELEMENTWISE, partial(optim.SGD, momentum=0.9, nesterov=True), partial(optim.AdamW, fused=True, amsgrad=True)],
)
def test_any_optimiser(kind):
    def between(agent, update):
        if update == 0:
            agent.optimizer = kind(agent.policy.parameters(), lr=0.003)

    agent, said = compare(of_class(PPO, "ppo"), between=between)
    branches_on_tensors = optim.ASGD, optim.RAdam, optim.Adafactor
    assert len(said) == 1 if kind in branches_on_tensors else is_compiled(agent, said)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_scheduler_needs_no_new_graph(scheduler):
    class Scheduled(PPO):
        def build(self, architecture):
            super().build(architecture)
            self.scheduler = SCHEDULERS[scheduler](self.optimizer)

        def update(self):
            metrics = super().update()
            self.scheduler.step()
            return metrics

    agent, said = compare(of_class(Scheduled, "ppo", lr=0.01))
    assert is_compiled(agent, said) and len(agent._compiler._graphs["PPO.take_gradient_step"]) == 1


def test_a_step_written_in_plain_torch_is_compiled_whole():
    class Plain(SAC):
        def take_gradient_step(self, batch):
            self.critic_optimizer.zero_grad()
            self.critic_loss(batch, batch["obs"]).backward()
            nn.utils.clip_grad_value_(self.critics.parameters(), 0.1)
            self.critic_optimizer.step()
            with torch.no_grad():
                first(self.policy).weight.mul_(0.9)

    agent, said = compare(of_class(Plain, "sac"))
    assert is_compiled(agent, said) and any(
        name.endswith("Plain.take_gradient_step") for name in agent._compiler._graphs
    )


def test_accumulating_over_steps_runs_eagerly():
    class Accumulating(SAC):
        def take_gradient_step(self, batch):
            self.critic_loss(batch, batch["obs"]).backward()
            if self.updates % 2 == 0:
                self.critic_optimizer.step()
                self.critic_optimizer.zero_grad()

    _, (warning,) = compare(of_class(Accumulating, "sac"))
    assert ".grad from before the step" in warning


def test_a_number_that_becomes_none():
    class Optional(PPO):
        def loss(self, batch, evaluation):
            return super().loss(batch, evaluation) * (2 if self.beta is not None and self.beta > 0 else 1)

    between = lambda agent, update: setattr(agent, "beta", None if update > 2 else 0.5)  # noqa: E731
    assert is_compiled(
        *compare(of_class(Optional, "ppo", clip_range=lambda steps: 1 if steps < 40 else 0.01), 5, between)
    )


def test_masking_gradients_through_data_and_zeroing_last():
    class Masked(SAC):
        def take_gradient_step(self, batch):
            self.critic_loss(batch, batch["obs"]).backward()
            for parameter in self.critics.parameters():
                parameter.grad.data = parameter.grad.data * (parameter > 0)
            self.critic_optimizer.step()
            self.critic_optimizer.zero_grad()

    assert is_compiled(*compare(of_class(Masked, "sac")))


def test_a_background_actor_keeps_its_own_writes():
    class Counting(SAC):
        def build(self, architecture):
            super().build(architecture)
            self.acted = 0

        def explore(self, features):
            self.acted += 1
            return super().explore(features)

        def actor_loss(self, batch, features):
            return super().actor_loss(batch, features) * (1 + 1 / (1 + self.acted))

    agent = of_class(Counting, "sac")(True)
    with BackgroundLearner(agent) as learner:
        while agent._compiler.compiled_calls < 5:
            learner.collect()
    assert agent.acted == (agent.steps - 10) / 2


def test_a_copy_of_a_compiled_agent_learns_on_its_own_weights():
    agent = make_agent("sac", "Pendulum-v1", compile=True)
    learn(agent, 20)
    twin = copy.deepcopy(agent)
    assert learn(twin, 30) == learn(agent, 30) and same_weights(twin, agent)
