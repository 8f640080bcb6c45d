"""Nothing that an agent holds is lost in silence."""

import copy
import dataclasses
import enum
import random
import types
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rl
from rl.agent.state.module_changes import ModuleChanges
from rl.agent.state.packing import Packer
from rl.algos.ppo import PPO
from rl.errors import UsageError
from rl.eval import export_policy
from rl.nn import Adam, Networks
from rl.run.algorithms import ALGORITHMS
from rl.run.checkpoint.tensor_file import read_state, write_state
from tests.algos import toys
from tests.algos.test_contract import VECTOR, env_for, every_algorithm, observations, same_weights
from tests.algos.toys import learn, make_agent

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    scores: deque


class Phase(enum.Enum):
    PRUNING = "pruning"


DATA = [
    OrderedDict(b=torch.ones(2), a=torch.zeros(1, dtype=torch.bfloat16)),
    defaultdict(list, {("a", 1): [1.5]}),
    Counter("aab"),
    deque([1, "two", None], maxlen=3),
    "text",
    None,
    {"nested": [deque([{1, 2}]), frozenset("a"), b"\0\1", bytearray(b"x"), 1j, range(1, 9, 2), 2**80]},
    Pair(np.float32(0.1), np.array(["é", "b"])),
    [Task("first", deque([float("inf")])), Phase.PRUNING, types.SimpleNamespace(a=Path("b"))],
    {Phase.PRUNING: torch.Size([2]), Pair(1, 2): torch.float16},
    nn.Parameter(torch.ones(2)),
    torch.tensor([1j]),
    [defaultdict(), PurePosixPath("a"), np.array([1j]), np.dtype("u2"), {b"key": np.int8(1), "__type__": "set"}],
]


def test_every_kind_of_data_comes_back_equal_and_of_its_type(tmp_path):
    agent = make_agent("ppo", "CartPole-v1")
    vars(agent).update({f"item{index}": item for index, item in enumerate(DATA)})
    with warnings.catch_warnings(action="error"):
        rl.save(agent, tmp_path)
        loaded = rl.load(tmp_path)
    assert [repr(vars(loaded)[f"item{index}"]) for index in range(len(DATA))] == list(map(repr, DATA))


KEYS = st.one_of(
    st.integers(), st.text("ab/.'", max_size=3), st.none(), st.tuples(st.booleans()), st.binary(max_size=2)
)
NESTED_DATA = st.recursive(
    KEYS | st.floats() | st.integers(0, 3).map(np.arange) | st.integers(0, 3).map(torch.arange),
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, deque)),
        *(st.dictionaries(KEYS, inner, max_size=3).map(kind) for kind in (dict, OrderedDict)),
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(NESTED_DATA)
def test_any_nesting_survives_a_file(tmp_path_factory, value):
    packer, path = Packer({}, {}, ModuleChanges({}), torch.device("cpu")), tmp_path_factory.mktemp("state") / "file"
    write_state(packer.pack(value, "x"), path)
    assert repr(Packer({}, {}, ModuleChanges({}), torch.device("cpu")).unpack(*read_state(path), None, "x")) == repr(
        value
    )


class Consolidating(PPO):
    """EWC as people write it: all of it appears at the end of the first task."""

    def end_task(self):
        self.anchor = copy.deepcopy(self.policy.state_dict())
        self.fisher = {parameter: parameter.grad.square() for parameter in self.policy.parameters()}
        self.teacher = copy.deepcopy(self.policy).eval().requires_grad_(False)
        self.dice = random.Random(0), np.random.RandomState(0), np.random.default_rng(0), torch.Generator()

    def loss(self, batch, evaluation):
        loss = super().loss(batch, evaluation)
        if hasattr(self, "anchor"):
            weight = sum(die.random() for die in self.dice[:3]) + torch.rand((), generator=self.dice[3])
            for name, parameter in self.policy.named_parameters():
                loss = loss + 1e6 * weight * (self.fisher[parameter] * (parameter - self.anchor[name]).square()).sum()
            loss = loss + (self.teacher.evaluate(batch).value - evaluation.value).square().mean()
        return loss


@pytest.mark.filterwarnings("error")
def test_what_appears_in_mid_run_is_resumed(tmp_path):
    agent = Consolidating("CartPole-v1", make_agent("ppo", "CartPole-v1").config, seed=0)
    learn(agent, 16)
    agent.end_task()
    learn(agent, 32)
    rl.save(agent, tmp_path)
    resumed = rl.load(tmp_path, algo=Consolidating)
    assert learn(resumed, 64) == learn(agent, 64) and same_weights(resumed, agent)
    assert not resumed.teacher.training and not any(p.requires_grad for p in resumed.teacher.parameters())


@every_algorithm
def test_our_classes_list_every_attribute(algo):
    agent = make_agent(algo, env_for(algo))
    learn(agent, 16)
    agent.set_env(env_for(algo))
    saved, unsaved = (
        {name for parent in type(agent).__mro__ for name in vars(parent).get(listing, ())}
        for listing in ("saved_attributes", "unsaved_attributes")
    )
    saved -= {"target_critics"} if algo == "crossq" else set()
    assert agent.state_dict().keys() - {"_notes"} == saved == vars(agent).keys() - unsaved


@every_algorithm
def test_dropout_follows_the_seed_and_resumes(algo, tmp_path):
    networks = Networks(encoder=nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5)))
    agent, twin = [make_agent(algo, env_for(algo), networks=networks) for _ in range(2)]
    outside = torch.get_rng_state()
    learn(agent, 32)
    assert torch.equal(outside, torch.get_rng_state())
    rl.save(agent, tmp_path)
    torch.rand(5)
    resumed = rl.load(tmp_path, env_for(algo), networks=networks)
    assert learn(resumed, 64) == learn(agent, 64) == learn(twin, 64) and same_weights(resumed, agent)


@pytest.mark.parametrize(
    ("options", "is_random"),
    [
        ({}, False),
        ({"keep_buffer": False}, True),
        ({"warm_up": True}, True),
        ({"keep_buffer": False, "warm_up": False}, False),
    ],
)
def test_the_warm_up_in_another_environment(options, is_random):
    env = partial(toys.Echo, spaces.Box(-1, 1, (1,)))
    agent = make_agent("ddpg", env, noise_std=0.0, learning_starts=40, gradient_steps=None)
    learn(agent, 42)
    agent.set_env(partial(env, offset=50.0), **options)
    for _ in range(1 if is_random or not options.get("keep_buffer", True) else 20):
        agent.collect()
    batch = agent.data.sample(500)
    assert (len(batch["action"][batch["obs"] >= 50].unique()) > 2) == is_random  # the policy has one for each cue
    with pytest.raises(UsageError, match="no random warm-up"):
        make_agent("ppo", env).set_env(env, warm_up=True)


PRIVILEGED = spaces.Dict({"seen": VECTOR, "secret": spaces.Box(5, 9, (2,))})


@pytest.mark.parametrize(
    ("algo", "options"), [(algo, {}) for algo in ALGORITHMS if algo != "dqn"] + [("a2c", {"memory": "gru"})]
)
def test_only_the_critic_sees_its_keys(algo, options, tmp_path):
    env = env_for(algo, PRIVILEGED)
    agent = make_agent(algo, env, critic_only=("secret",), norm_obs=True, **options)
    learn(agent, 32)
    obs = {key: torch.from_numpy(value).requires_grad_() for key, value in observations(PRIVILEGED).items()}
    features = agent.policy.features(obs)
    if algo in toys.ON_POLICY:
        value = agent.policy.value(obs)
    else:
        value = agent.critics(features, torch.zeros(5, 2) if algo in toys.CONTINUOUS else None)
    assert torch.autograd.grad(value.sum(), obs["secret"])[0].any()
    rl.save(agent, tmp_path / "saved")
    policy, seen = rl.load_policy(tmp_path / "saved"), {"seen": obs["seen"].detach()}
    assert torch.equal(policy(seen).action, agent.policy(obs).action)
    assert env().action_space.contains(policy.predict({"seen": VECTOR.sample()})[0])
    if algo in ("a2c", "sac"):
        export_policy(policy, tmp_path / "policy.pt2")
        state = [torch.zeros(5, *policy.state_shape)] if options else []
        output = torch.export.load(tmp_path / "policy.pt2").module()(seen, *state)
        torch.testing.assert_close(output[0] if options else output, policy(seen).action)


@pytest.mark.parametrize(
    ("algo", "space", "keys", "message"),
    [
        ("ppo", VECTOR, ("a",), "keys of a Dict"),
        ("ppo", PRIVILEGED, ("secrt",), "did you mean 'secret'"),
        ("sac", PRIVILEGED, ("secret", "seen"), "nothing to see"),
        ("dqn", PRIVILEGED, ("secret",), "critic_only needs an algorithm with a critic"),
    ],
)
def test_critic_only_is_refused_where_it_cannot_work(algo, space, keys, message):
    with pytest.raises(UsageError, match=message):
        make_agent(algo, env_for(algo, space), critic_only=keys)


OTHER_VALUES = {
    **{"hidden": (8,), "activation": "elu", "layer_norm": True, "share_encoder": False, "image_features": 3},
    **{"bfloat16": True, "norm_obs": True, "critic_only": ("a",), "num_envs": 3, "lr": 0.05, "critic_lr": 0.05},
    **{"betas": (0.1, 0.2), "weight_decay": 0.5, "gamma": 0.1, "max_grad_norm": 1e-7, "rollout_length": 16},
    **{"lambda_": 0.1, "value_coef": 9.0, "entropy_coef": 9.0, "norm_rewards": True, "log_std": -2.0, "memory": "gru"},
    **{"batch_size": 4, "epochs": 1, "clip_range": 1e-6, "value_clip_range": 1e-6, "target_kl": 1e-12, "tau": 0.5},
    **{"buffer_size": 10, "learning_starts": 40, "update_period": 3, "gradient_steps": 2, "n_step": 3},
    **{"priority_alpha": 0.9, "noise": "ou", "noise_std": 0.9, "policy_delay": 1, "target_noise_std": 0.9},
    **{"target_noise_clip": 0.01, "temperature": 0.02, "target_entropy": 9.0, "target_entropy_share": 1.0},
    **{"epsilon": 0.0, "target_period": 1, "memory_size": 3, "sequence_length": 2, "priority_beta": 0.0},
    **{"noise_theta": 0.9, "episodes_per_update": 2, "hindsight": "final", "hindsight_share": 0.1},
    **{"noise_color": 2.0, "code_grids": True, "reward_scale": 9.0, "demo_share": 0.1},
    **{"quantiles": 7, "dropped_quantiles": 0, "cloning_coef": 9.0, "desired_kl": 1e-6, "anneal_steps": 20},
    **{"memory_window": 3, "memory_layers": 1, "burn_in": 0, "action_range": 2.0, "huber_delta": 0.01},
    **{"groups": ("team=agent",), "frozen_groups": ("team",)},
}
# What a setting needs beside it to matter, and those that don't change what is learned in this environment.
NEEDS = {
    **{
        name: {"memory": "lstm", "sequence_length": 4}
        for name in ("memory", "memory_size", "sequence_length", "burn_in")
    },
    **{"priority_beta": {"priority_alpha": 0.9}, "noise_theta": {"noise": "ou"}, "tau": {"target_period": 1}},
    **{"episodes_per_update": {"rollout_length": None, "update_period": None}},
    **{"temperature": {"learn_temperature": False}, "hindsight_share": {"hindsight": "future"}},
}
NO_EFFECT_HERE = {"workers", "compile", "use_action_masks", "keep_next_obs", "step_info_keys", "demos_from_other_env"}


class Goals(toys.AnySpace):
    def __init__(self, action_space):
        parts = {"a": spaces.Box(0, 255, (6, 6, 1), np.uint8), "achieved_goal": VECTOR, "desired_goal": VECTOR}
        super().__init__(copy.deepcopy(spaces.Dict(parts)), action_space)

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)


@every_algorithm
def test_each_changed_setting_takes_effect_or_is_refused_by_name(algo):
    env = partial(Goals, spaces.Box(-1, 1, (1,)) if algo in toys.CONTINUOUS else spaces.Discrete(3))
    kind, baselines = ALGORITHMS[algo], {}

    def resumed(saved, state, config):
        agent = kind(env, config, seed=0)
        agent.apply_changed_settings(saved.config.to_dict())
        agent.load_state_dict(state)
        learn(agent, saved.steps + 17)
        return torch.nn.utils.parameters_to_vector(agent.policy.parameters())

    fields = {field.name for field in dataclasses.fields(kind.config_class)}
    for name in sorted(fields - NO_EFFECT_HERE):
        needs = {key: value for key, value in NEEDS.get(name, {}).items() if key in fields}
        if repr(needs) not in baselines:
            saved = make_agent(algo, env, image_features=4, lr=0.01, **needs)
            learn(saved, 16)
            baselines[repr(needs)] = saved, saved.state_dict(), resumed(saved, saved.state_dict(), saved.config)
        saved, state, unchanged = baselines[repr(needs)]
        value = OTHER_VALUES[name] if name in OTHER_VALUES else {True: False, False: True}[vars(saved.config)[name]]
        try:
            changed = resumed(saved, state, dataclasses.replace(saved.config, **{name: value}))
        except UsageError as error:
            assert name in str(error) and ": " in str(error)
        else:
            assert not torch.equal(changed, unchanged), name


def test_a_changed_temperature_or_rate_holds_or_is_refused(tmp_path):
    agent = make_agent("sac", "Pendulum-v1", learn_temperature=False, temperature=0.2)
    learn(agent, 16)
    rl.save(agent, tmp_path)
    loaded = rl.load(tmp_path, config=dataclasses.replace(agent.config, temperature=0.01))
    assert learn(loaded, 18)["temperature"] == pytest.approx(0.01)
    with pytest.raises(UsageError, match="temperature is only where a learned one starts"):
        rl.load(tmp_path, config=dataclasses.replace(agent.config, temperature=0.01, learn_temperature=True))
    agent.actor_optimizer.param_groups[0]["lr"] = agent.critic_optimizer.param_groups[0]["lr"] = 0.5
    rl.save(agent, tmp_path)
    with pytest.raises(UsageError, match="lr can't take effect"):
        rl.load(tmp_path, config=dataclasses.replace(agent.config, lr=0.1))


class Heads(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.heads, self.task = nn.ModuleList(nn.Linear(inputs, outputs) for _ in range(2)), 0

    def forward(self, features):
        return self.heads[self.task](features)


class Surgical(PPO):
    notes = []

    @classmethod
    def make_policy(cls, architecture, config):
        policy = super().make_policy(architecture, config)
        policy.actor.head[-1] = Heads(16, 2)
        policy.critic.head[0].weight.data = policy.critic.head[0].weight.data.t().contiguous().t()
        return policy

    def build(self, architecture):
        self.spare = copy.deepcopy(self.policy.critic.head)
        self.optimizer = self.make_optimizer([*self.policy.parameters(), *self.spare.parameters()])
        self.spares = {"sgd": torch.optim.SGD(self.policy.parameters(), 0.1, momentum=0.9)}
        self.teacher, self.mask = self.policy, torch.ones(16)
        self.policy.actor.head[0].bias.register_hook(self.mask.mul)

    def loss(self, batch, evaluation):
        return (
            super().loss(batch, evaluation)
            + (self.teacher.value(batch["obs"]).detach() - evaluation.value).square().mean()
        )


def replace_layer(agent):
    agent.policy.critic.head[-1] = nn.Linear(16, 1)
    agent.optimizer.add_param_group({"params": agent.policy.critic.head[-1].parameters()})


SURGERY = {
    "task": lambda agent: setattr(agent.policy.actor.head[-1], "task", 1),
    "head": lambda agent: setattr(agent.policy.critic, "head", agent.spare),
    "teacher": lambda agent: setattr(agent, "teacher", copy.deepcopy(agent.policy)),
    "mask": lambda agent: agent.mask.zero_(),
    "activation": lambda agent: agent.policy.actor.head.__setitem__(1, nn.LeakyReLU(0.3)),
    "dropout": lambda agent: agent.policy.actor.head.insert(1, nn.Dropout(0.2)),
    "layer": replace_layer,
    "another optimiser": lambda agent: setattr(agent, "optimizer", agent.spares["sgd"]),
    "own Adam": lambda agent: setattr(agent, "optimizer", Adam(agent.policy.parameters(), 0.02, betas=(0.5, 0.6))),
    "gamma": lambda agent: setattr(agent, "config", dataclasses.replace(agent.config, gamma=0.1, max_grad_norm=1e-6)),
}


@pytest.mark.parametrize("change", SURGERY)
@pytest.mark.filterwarnings("error")
def test_a_change_to_the_networks_in_mid_run_is_resumed(change, tmp_path):
    agent, untouched = [
        Surgical("CartPole-v1", make_agent("ppo", "CartPole-v1", lr=0.02).config, seed=0) for _ in range(2)
    ]
    learn(agent, 16)
    SURGERY[change](agent)
    learn(agent, 32)
    rl.save(agent, tmp_path)
    resumed, obs = rl.load(tmp_path, algo=Surgical), torch.randn(9, 4)
    torch.testing.assert_close(*[[p.grad for p in each.policy.parameters()] for each in (resumed, agent)])
    policies = rl.load_policy(tmp_path, algo=Surgical), copy.deepcopy(agent.policy).eval()
    assert torch.equal(*[policy.actor(obs) for policy in policies])
    assert learn(resumed, 64) == learn(agent, 64) != learn(untouched, 64)


def test_shared_data_stays_shared_and_a_classes_list_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(Surgical, "notes", [])
    agent = Surgical("CartPole-v1", make_agent("ppo", "CartPole-v1").config)
    agent.first = agent.second = [1]
    agent.notes.append("kept")
    rl.save(agent, tmp_path)
    monkeypatch.setattr(Surgical, "notes", [])
    loaded = rl.load(tmp_path, algo=Surgical)
    assert loaded.first is loaded.second and loaded.notes == ["kept"]


def test_a_config_assigned_in_mid_run_takes_effect_or_says_why_not():
    agent = make_agent("sac", "Pendulum-v1", learn_temperature=False, temperature=0.2)
    learn(agent, 16)
    agent.config = dataclasses.replace(agent.config, temperature=0.01, update_period=3, n_step=2)
    assert agent.collect() == 6 and agent.update()["temperature"] == pytest.approx(0.01) and agent.data.n_step == 2
    with pytest.raises(UsageError, match="hidden shapes the saved networks"):
        agent.config = dataclasses.replace(agent.config, hidden=(3,))
    with pytest.raises(UsageError, match="buffer_size can't change in mid-run"):
        agent.config = dataclasses.replace(agent.config, buffer_size=99)
    assert agent.config.buffer_size != 99


def test_a_new_gradient_limit_reaches_an_optimiser_of_torchs():
    agent = make_agent("ppo", "CartPole-v1")
    agent.optimizer = torch.optim.SGD(agent.policy.parameters(), 0.1)
    agent.config = dataclasses.replace(agent.config, max_grad_norm=1e-4)
    learn(agent, 16)
    assert nn.utils.get_total_norm([each.grad for each in agent.policy.parameters()]) <= 1.001e-4
