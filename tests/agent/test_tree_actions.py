"""Dict and Tuple actions."""

import math
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl
from rl.common.spaces import flat_mask
from rl.common.tree import leaves, named_leaves, to_numpy
from rl.errors import UsageError
from rl.eval import export_policy
from rl.nn.actions import JointActions, TreeActions
from tests.algos.test_contract import same_weights
from tests.algos.toys import CONTINUOUS, DISCRETE, ON_POLICY, Echo, learn, make_agent, score
from tests.compiling.conftest import quick_backend  # noqa: F401
from tests.compiling.test_agreement import compare, is_compiled

MIXED = spaces.Dict(
    [  # as pairs, which keep their order
        ("turn", spaces.Box(10, 20, (2,))),
        ("arm", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-4, 0, (), np.float64)])),
        ("keys", spaces.MultiBinary(2)),
    ]
)
BOXES = spaces.Dict(z=spaces.Box(10, 20, (1, 2)), a=spaces.Tuple([spaces.Box(-4, 0, (), np.float64)]))
CHOICES = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict(fire=spaces.Discrete(2))])


def space_for(algo):
    return MIXED if algo in ON_POLICY else BOXES if algo in CONTINUOUS else CHOICES


class EchoEachPart(Echo):
    """`Echo` in every part of the action. With `mask`, insists that it is obeyed."""

    def __init__(self, action_space, mask=None):
        super().__init__(action_space)
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.info or (action["arm"] if isinstance(action, dict) else action)[0] == 0
        return np.float32([0]), float(np.mean(self.rewards(self.action_space, action))), True, False, {}

    def rewards(self, space, action):
        if isinstance(space, spaces.Dict | spaces.Tuple):
            keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
            return [reward for key in keys for reward in self.rewards(space[key], action[key])]
        return [Echo.step(SimpleNamespace(action_space=space, cue=self.cue, offset=0), action)[1]]


def test_a_mixed_actions_log_probability_and_entropy_are_the_sums_of_its_parts():
    actions = TreeActions(MIXED, log_std=math.log(2))
    logits = torch.tensor([0.2, 0.3, 0.5, 0.1, 0.9, 0.5, 0.5]).log()
    distribution = actions(torch.cat([logits, torch.tensor([0.5, -1.0, 1.0])])[None])
    mode = actions.to_env(distribution.mode())
    assert [leaf.tolist() for leaf in leaves(mode)] == [[1], [-1.0], [[1, 0]], [[10.0, 20.0]]]
    action = {"turn": torch.tensor([[20.0, 20.0]]), "keys": torch.tensor([[0, 1]]), "arm": mode["arm"]}
    gaussian = -3 * math.log(2 * math.sqrt(2 * math.pi)) - 0.5
    assert distribution.log_prob(actions.from_env(action)).item() == pytest.approx(math.log(0.025) + gaussian)
    entropy = -(logits.exp() * logits).sum().item() + 3 * math.log(2 * math.sqrt(2 * math.pi * math.e))
    assert distribution.entropy().item() == pytest.approx(entropy)


def test_each_combination_of_choices_has_an_index_and_is_legal_if_all_its_parts_are():
    actions = JointActions(CHOICES)
    first, second = action = actions.to_env(torch.arange(6))
    assert (first.tolist(), second["fire"].tolist()) == ([-1, -1, 0, 0, 1, 1], [0, 1, 0, 1, 0, 1])
    assert actions.from_env(action).tolist() == list(range(6))
    assert actions.allowed(torch.tensor([[1, 0, 1, 0, 1]])).nonzero()[:, 1].tolist() == [1, 5]


def test_a_mask_is_nested_like_the_actions_or_flat_where_the_order_is_plain():
    assert flat_mask(MIXED, {"keys": [1, 0, 1, 1], "turn": None}).tolist() == [1, 1, 1, 1, 0, 1, 1]
    assert flat_mask(CHOICES, (np.int8([0, 1, 1]), None)).tolist() == [0, 1, 1, 1, 1]
    assert flat_mask(CHOICES, [0, 1, 1, 1, 0]).tolist() == [0, 1, 1, 1, 0]
    unsorted = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(2))])
    for space, mask, message in [
        (unsorted, np.ones(4), "give it as a dict"),
        (MIXED, {"leg": [1]}, "the key 'leg'"),
        (MIXED, {"arm": ([1, 1], None)}, "2 values, where Discrete.* needs 3"),
        (BOXES, np.ones(3), "need discrete actions"),
    ]:
        with pytest.raises(UsageError, match=message):
            flat_mask(space, mask)


@pytest.mark.parametrize("algo", ["ppo", "a2c", "sac", "dqn", "discrete-sac"])
def test_every_part_is_learned(algo):
    env = partial(EchoEachPart, space_for(algo))
    steps, changes = {
        "ppo": (1500, {"batch_size": 64, "epochs": 4, "log_std": -1.0}),
        "a2c": (2500, {"log_std": -1.0, "rollout_length": 4}),
        "sac": (2400, {"batch_size": 32, "temperature": 0.03, "lr": 0.005, "learning_starts": 400, "hidden": (32, 32)}),
        "dqn": (800, {"batch_size": 32, "epsilon": 0.5}),
        "discrete-sac": (800, {"batch_size": 32}),
    }[algo]
    agent = make_agent(algo, env, num_envs=8, **{"lr": 0.02} | changes)
    assert score(env, agent, 20) < 0.75
    learn(agent, steps)
    assert score(env, agent, 20) > 0.9


@pytest.mark.parametrize("algo", sorted({*CONTINUOUS, *DISCRETE}))
def test_resume_and_predict(algo, tmp_path):
    env = partial(EchoEachPart, space_for(algo))
    agent = make_agent(algo, env, **({"memory": "gru", "sequence_length": 4} if algo == "ppo" else {}))
    learn(agent, 16)
    rl.save(agent, tmp_path)
    action, _ = rl.load_policy(tmp_path).predict(np.float32([1]))
    assert env().action_space.contains(action)
    np.testing.assert_equal(action, agent.policy.predict(np.float32([1]))[0])
    resumed = rl.load(tmp_path, env)
    assert learn(resumed, 40) == learn(agent, 40) and same_weights(resumed, agent)


def masked_env(algo):
    mask = np.int8([0, 1, 0]), None
    return partial(EchoEachPart, space_for(algo), {"arm": mask} if algo in ON_POLICY else mask)


@pytest.mark.parametrize(("algo", "suffix"), [("ppo", ".onnx"), ("dqn", ".pt2")])
def test_masks_hold_in_training_evaluation_and_export(algo, suffix, tmp_path):
    agent, path = make_agent(algo, masked_env(algo)), tmp_path / f"policy{suffix}"
    learn(agent, 32)
    score(masked_env(algo), agent, 2)
    obs, mask = torch.rand(3, 1), torch.ones(3, agent.policy.actions.mask_size, dtype=torch.bool)
    mask[:, :3] = torch.eye(3, dtype=torch.bool)
    expected = agent.policy(obs, action_mask=mask).action
    assert leaves(expected)[0].tolist() == [-1, 0, 1]
    if suffix == ".onnx":
        onnxruntime, expected = pytest.importorskip("onnxruntime"), named_leaves(expected, "action")
        export_policy(agent.policy, path)
        outputs = onnxruntime.InferenceSession(path).run(list(expected), to_numpy({"obs": obs, "action_mask": mask}))
        assert list(expected) == ["action.arm.0", "action.arm.1", "action.keys", "action.turn"]
        torch.testing.assert_close(list(map(torch.from_numpy, outputs)), list(expected.values()), atol=1e-4, rtol=0)
    else:
        export_policy(agent.policy, path)
        torch.testing.assert_close(torch.export.load(path).module()(obs, mask), expected)


@pytest.mark.usefixtures("quick_backend")
@pytest.mark.parametrize("algo", ["ppo", "sac", "dqn", "discrete-sac"])
def test_compiled_and_eager_agree(algo):
    env = partial(EchoEachPart, BOXES) if algo == "sac" else masked_env(algo)
    assert is_compiled(*compare(lambda compile: make_agent(algo, env, compile=compile), updates=3))


@pytest.mark.parametrize(
    ("algo", "space", "message"),
    [
        ("sac", MIXED, "needs Box actions.*use ppo or a2c$"),
        ("td3", CHOICES, "or discrete-sac or dqn"),
        ("dqn", BOXES, "or sac, td3"),
        ("dqn", spaces.Tuple([spaces.Discrete(10)] * 30), "combinations, too many"),
        ("ppo", spaces.Dict(say=spaces.Text(3)), "actions of type Text"),
        ("ppo", spaces.Dict(a=spaces.Dict()), "actions of type Dict"),
    ],
)
def test_what_an_algorithm_cannot_take_is_refused_with_the_cure(algo, space, message):
    with pytest.raises(UsageError, match=message):
        make_agent(algo, partial(Echo, space))


def test_an_action_that_goes_on_over_steps_is_replayed_at_a_resume(tmp_path):
    def env():
        cart = gym.make("CartPole-v1")
        return gym.wrappers.TransformAction(cart, lambda action: int(action["keys"][0]), MIXED)

    agent = make_agent("ppo", env)
    learn(agent, 16)
    rl.save(agent, tmp_path)
    resumed = rl.load(tmp_path, env)
    assert learn(resumed, 48) == learn(agent, 48)
