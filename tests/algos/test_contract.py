"""What every algorithm promises: any space, seeds, resume, export."""

import copy
import dataclasses
import math
import random
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl
from rl.common.settings import field_docs
from rl.common.spaces import space_tree
from rl.common.tree import leaves, to_numpy, to_tensors, tree_map
from rl.errors import DivergenceError, UsageError
from rl.eval import export_policy
from rl.nn import Networks
from rl.nn.encoders import has_image
from rl.run.algorithms import ALGORITHMS
from tests.algos import toys
from tests.algos.toys import CONTINUOUS, DISCRETE, ON_POLICY, AnySpace, learn, make_agent

VECTOR = spaces.Box(-1, 1, (3,))
NESTED = spaces.Dict(
    [  # as pairs, which keep their order
        ("z", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(990, 1010, (2,), np.float64)])),
        ("a", spaces.Box(0, 255, (6, 7, 3), np.uint8)),
    ]
)
OBSERVATIONS = [
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Box(-1, 1, (2, 3), np.float16),
    spaces.Box(0, 60_000, (2,), np.uint16),
    spaces.Box(0, 1, (3,), bool),
    spaces.Discrete(5, start=100),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 7]]),
    spaces.MultiBinary([2, 2]),
    spaces.Box(0, 255, (9, 5), np.uint8),
    spaces.Box(0, 255, (3, 40, 37), np.uint8),
    spaces.Box(0, 255, (2, 11, 12, 3), np.uint8),
    spaces.Box(0, 1, (8, 8, 1)),
    NESTED,
]
SMALL_TYPE = {"dtype": np.int8} if gymnasium.__version__ >= "1.3" else {}
BOUNDED = [
    spaces.Box(-2, 5, ()),
    spaces.Box(0.1, 0.3, (2, 2), np.float64),
    spaces.Box(np.float32([0, 4]), np.float32([1, 4])),
    spaces.Box(-3, 7, (2,), np.int8),
    spaces.Box(0, 255, (1,), np.uint8),
    spaces.Box(-1, 1, (1,), np.float16),
]
SINGLE_CHOICES = [spaces.Discrete(1), spaces.Discrete(4, start=-9), spaces.Discrete(3, start=2, **SMALL_TYPE)]
UNBOUNDED = [spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(5, np.inf, (1,))]
ON_POLICY_ONLY = [
    spaces.MultiDiscrete([[2, 3], [1, 5]], start=[[1, 0], [-2, 7]], dtype=np.int32),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 1]),
]
LINEAR_HEADS = Networks(actor=nn.Linear, critic=nn.Linear)
every_algorithm = pytest.mark.parametrize("algo", ALGORITHMS)


def env_for(algo, observation_space=VECTOR, action_space=None):
    action_space = action_space or (spaces.Box(-2, 3, (2,)) if algo in CONTINUOUS else spaces.Discrete(3))
    return lambda: AnySpace(copy.deepcopy(observation_space), action_space)


def weights(agent):
    def tensors(part):
        if isinstance(part, dict | list | tuple):
            return [found for item in (part.values() if isinstance(part, dict) else part) for found in tensors(item)]
        return [part] if isinstance(part, torch.Tensor) else []

    state = agent.state_dict()
    return [tensor for name in sorted(state.keys() - {"data"}) for tensor in tensors(state[name])]


def same_weights(one, other):
    return all(torch.equal(*pair) for pair in zip(weights(one), weights(other), strict=True))


def observations(space, count=5):
    space = copy.deepcopy(space)
    space.seed(0)
    return tree_map(lambda *parts: np.stack(parts), *[space.sample() for _ in range(count)])


def check_trains_saves_and_acts(algo, env, folder):
    space = env().observation_space
    has_numbers = any(isinstance(leaf, spaces.Box) and not has_image(leaf) for leaf in leaves(space_tree(space)))
    agent = make_agent(algo, env, norm_obs=has_numbers, **({"image_features": 4} if has_image(space) else {}))
    metrics = learn(agent, 16)
    assert metrics and all(type(value) is float and math.isfinite(value) for value in metrics.values())
    rl.save(agent, folder, overwrite=True)
    policy, single = rl.load_policy(folder), env()
    action, _ = policy.predict(obs := single.reset(seed=0)[0])
    assert single.action_space.contains(action)
    assert np.array_equal(action, agent.policy.predict(obs)[0])
    assert rl.rl_evaluate(env, policy, 1, deterministic=False)["mean_length"] == 7


@every_algorithm
def test_every_observation_space(algo, tmp_path):
    for space in OBSERVATIONS:
        check_trains_saves_and_acts(algo, env_for(algo, space), tmp_path)


@every_algorithm
@pytest.mark.filterwarnings("ignore:.*length of a multi-dimensional")
def test_every_action_space_works_or_is_refused_by_name(algo, tmp_path):
    fitting = (
        (BOUNDED + UNBOUNDED) * (algo in CONTINUOUS)
        + SINGLE_CHOICES * (algo in DISCRETE)
        + ON_POLICY_ONLY * (algo in ON_POLICY)
    )
    for space in [*BOUNDED, *UNBOUNDED, *SINGLE_CHOICES, *ON_POLICY_ONLY, spaces.Box(0, 1, (1,), bool), spaces.Text(2)]:
        if any(space is other for other in fitting):
            check_trains_saves_and_acts(algo, env_for(algo, action_space=space), tmp_path)
        else:
            with pytest.raises(UsageError, match=type(space).__name__):
                make_agent(algo, env_for(algo, action_space=space))


@pytest.mark.parametrize("space", [spaces.Text(3), spaces.Dict({"a": spaces.Sequence(VECTOR)}), spaces.Dict()])
def test_other_observations_are_refused_by_name(space):
    with pytest.raises(UsageError, match="observations of type (Text|Sequence|Dict)"):
        make_agent("ppo", env_for("ppo", space))


@every_algorithm
def test_a_seed_fixes_everything_and_agents_leave_each_other_and_the_global_generators_alone(algo):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    alone = make_agent(algo, env_for(algo))
    learn(alone, 48)
    twin, other = make_agent(algo, env_for(algo)), make_agent(algo, env_for(algo), seed=1)
    while twin.steps < 48:
        for agent in other, twin:
            agent.collect()
            agent.update()
            rl.rl_evaluate(env_for(algo), agent.policy, 1, deterministic=False)
    assert same_weights(alone, twin)
    assert not torch.equal(next(alone.policy.parameters()), next(other.policy.parameters()))
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1]) and before[2] == random.getstate()


OPTIONS = {
    "ppo": {"memory": "lstm", "sequence_length": 4, "norm_rewards": True, "target_kl": 0.01, "value_clip_range": 0.2},
    "a2c": {"memory": "gru", "rollout_length": 5},
    "ddpg": {"noise": "ou", "n_step": 3, "gradient_steps": None},
    "td3": {"priority_alpha": 0.6, "buffer_size": 20, "reward_scale": "auto"},
    "sac": {"share_encoder": False, "update_period": 3},
    "tqc": {"quantiles": 5, "noise_color": 1.0, "priority_alpha": 0.6},
    "crossq": {"share_encoder": False, "noise_color": 2.0, "reward_scale": 0.1},
    "flashsac": {"priority_alpha": 0.6, "n_step": 3, "update_period": 3, "anneal_steps": 18, "lr": 1e-3},
    "dqn": {"target_period": 4, "priority_alpha": 0.5, "n_step": 2},
    "discrete-sac": {"update_period": None, "layer_norm": True},
}


@every_algorithm
@pytest.mark.filterwarnings("error")
def test_resume_is_exact_with_every_kind_of_state(algo, tmp_path):
    env = env_for(algo, NESTED)
    settings = {"norm_obs": True, "image_features": 4, "lr": rl.LinearSchedule(1e-2, 0, 100), **OPTIONS[algo]}
    unbroken = make_agent(algo, env, **settings)
    learn(unbroken, 32)
    rl.save(unbroken, tmp_path)
    resumed = rl.load(tmp_path, env)
    assert learn(resumed, 80) == learn(unbroken, 80)
    assert same_weights(resumed, unbroken)


@every_algorithm
def test_the_exported_policy_gives_the_same_actions(algo, tmp_path):
    agent = make_agent(algo, env_for(algo, NESTED), norm_obs=True, image_features=4, lr=0.05)
    learn(agent, 32)
    export_policy(agent.policy, tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    for count in 1, 5:
        obs = to_tensors(dict(sorted(observations(NESTED, count).items())))
        torch.testing.assert_close(exported(obs), agent.policy(obs).action.detach())


@pytest.mark.parametrize("algo", ["sac", "dqn"])
def test_onnx_gives_the_same_actions(algo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    agent = make_agent(algo, env_for(algo, NESTED), norm_obs=True, image_features=4, lr=0.05)
    learn(agent, 32)
    export_policy(agent.policy, tmp_path / "policy.onnx")
    obs = observations(NESTED, 9)
    inputs = {"obs.a": obs["a"], "obs.z.0": obs["z"][0], "obs.z.1": obs["z"][1]}
    (action,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], inputs)
    np.testing.assert_allclose(action, to_numpy(agent.policy(obs).action), atol=1e-4)


def test_a_recurrent_masked_policy_exports_with_its_state_and_mask(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    agent = make_agent("ppo", partial(toys.RememberTheCue, masked=True), memory="lstm", sequence_length=4)
    learn(agent, 16)
    export_policy(agent.policy, tmp_path / "policy.onnx")
    obs, state, mask = torch.rand(3, 2), torch.rand(3, *agent.policy.state_shape), torch.eye(3, dtype=torch.bool)
    inputs = to_numpy({"obs": obs, "state": state, "action_mask": mask})
    action, next_state = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action", "next_state"], inputs)
    assert action.tolist() == [0, 1, 2]
    np.testing.assert_allclose(next_state, to_numpy(agent.policy(obs, state).state), atol=1e-5)


@pytest.mark.parametrize(
    ("algo", "share_encoder"), [(algo, share) for algo in ALGORITHMS for share in {True, algo == "dqn"}]
)
def test_own_networks_are_trained_and_asked_for_again(algo, share_encoder, tmp_path):
    class Encoder(nn.Linear):
        def forward(self, obs):
            assert obs["a"].dtype == torch.float32 and obs["a"].max() <= 1
            return super().forward(torch.cat([obs["a"].flatten(1), obs["z"][0]], dim=1))

    networks = Networks(encoder=lambda space: Encoder(6 * 7 * 3 + 3, 5), actor=nn.Linear)
    agent = make_agent(algo, env_for(algo, NESTED), networks=networks, share_encoder=share_encoder)
    parts = nn.ModuleList(part for part in vars(agent).values() if isinstance(part, nn.Module))
    encoders = [module for module in parts.modules() if isinstance(module, Encoder)]
    assert len(encoders) == (1 if share_encoder else 2 if algo in (*ON_POLICY, "ddpg") else 3)
    before = [parameter.clone() for parameter in parts.parameters()]
    learn(agent, 32)
    assert not any(torch.equal(*pair) for pair in zip(before, parts.parameters(), strict=True))
    rl.save(agent, tmp_path)
    with pytest.raises(UsageError, match="your own encoder and actor"):
        rl.load_policy(tmp_path)
    obs = observations(NESTED)
    assert torch.equal(rl.load_policy(tmp_path, networks=networks)(obs).action, agent.policy(obs).action)


@every_algorithm
def test_a_diverged_loss_is_an_error(algo):
    agent = make_agent(algo, env_for(algo))
    agent.collect()
    next(agent.policy.parameters()).data.fill_(math.nan)
    with pytest.raises(DivergenceError, match="lower lr"):
        for _ in range(2):  # TD3 uses its actor every other time
            agent.update()


@every_algorithm
def test_configs_are_frozen_documented_and_checked(algo):
    kind = ALGORITHMS[algo].config_class
    assert {field.name for field in dataclasses.fields(kind)} == field_docs(kind).keys()
    with pytest.raises(dataclasses.FrozenInstanceError):
        kind().gamma = 0.5
    for name, value in {"gamma": 1.5, "lr": -1, "num_envs": 0, "hidden": (0,), "norm_obs": "yes"}.items():
        with pytest.raises(UsageError, match=f"{name} must be"):
            kind(**{name: value})


@pytest.mark.parametrize(
    ("algo", "env", "changes", "message"),
    [
        ("sac", "Pendulum-v1", {"hindsight": "future"}, "achieved_goal"),
        ("sac", "Pendulum-v1", {"buffer_size": 10**13}, "lower buffer_size"),
        ("ppo", "CartPole-v1", {"bfloat16": True}, "image encoder"),
        ("ppo", "CartPole-v1", {"memory": "gru", "batch_size": 20}, "multiple of sequence_length"),
        ("ppo", "CartPole-v1", {"episodes_per_update": 2}, "rollout_length=None"),
        ("ppo", toys.FindTheDot, {"norm_obs": True}, "norm_obs needs"),
        ("ppo", "CartPole-v1", {"image_features": 64}, "image_features needs"),
        ("ppo", "CartPole-v1", {"memory_size": 8}, "memory_size needs"),
        ("a2c", "CartPole-v1", {"sequence_length": 8}, "sequence_length needs"),
        ("ppo", "CartPole-v1", {"log_std": -1}, "log_std needs"),
        ("a2c", "CartPole-v1", {"networks": LINEAR_HEADS, "hidden": (8,)}, "hidden needs"),
        ("sac", "Pendulum-v1", {"networks": LINEAR_HEADS, "layer_norm": True}, "layer_norm needs"),
        ("dqn", "CartPole-v1", {"networks": Networks(actor=nn.Linear), "activation": "elu"}, "activation needs"),
        ("dqn", "CartPole-v1", {"share_encoder": False}, "one encoder"),
        ("dqn", "CartPole-v1", {"priority_beta": 1.0}, "priority_beta needs"),
        ("sac", "Pendulum-v1", {"hindsight_share": 0.5}, "hindsight_share needs"),
        ("td3", "Pendulum-v1", {"noise_theta": 0.5}, "noise_theta needs"),
        ("sac", "Pendulum-v1", {"learn_temperature": False, "target_entropy": 0}, "target_entropy needs"),
        ("discrete-sac", "CartPole-v1", {"learn_temperature": False, "target_entropy_share": 0.1}, "share needs"),
    ],
)
def test_an_option_that_does_not_fit_is_never_ignored(algo, env, changes, message):
    with pytest.raises(UsageError, match=message):
        make_agent(algo, env, **changes).collect()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_device_that_is_not_there_is_an_error():
    assert ALGORITHMS["ppo"]("CartPole-v1", device="auto").device.type in ("cpu", "mps")
    with pytest.raises(UsageError, match="'cuda' is not available"):
        ALGORITHMS["ppo"]("CartPole-v1", device="cuda")


@every_algorithm
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_training_on_a_gpu_and_loading_on_the_cpu(algo, tmp_path):
    env = env_for(algo, NESTED)
    agent = ALGORITHMS[algo](env, make_agent(algo, env, norm_obs=True, **OPTIONS[algo]).config, device="cuda")
    learn(agent, 32)
    rl.save(agent, tmp_path)
    assert learn(rl.load(tmp_path, env), 64).keys() == learn(agent, 64).keys()


def test_importing_an_algorithm_is_light_and_changes_nothing():
    program = """
import os, sys, warnings, gymnasium, numpy, torch
def state():
    of_torch = torch.get_num_threads(), torch.initial_seed()
    return dict(os.environ), list(warnings.filters), set(gymnasium.registry), of_torch
before = state()
import rl.algos.ppo
assert not {"cv2", "pytesseract", "requests", "imageio", "matplotlib", "rl.run"} & set(sys.modules)
import rl.cli
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
