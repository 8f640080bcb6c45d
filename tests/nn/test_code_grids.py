import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl
from rl.common.grids import CodeGrid, find_code_grids
from rl.errors import UsageError
from rl.eval import export_policy
from rl.nn import Networks
from rl.nn.encoders import CodeGridEncoder, ImageEncoder
from tests.algos.test_contract import env_for, observations
from tests.algos.toys import learn, make_agent, score
from tests.compiling.conftest import quick_backend  # noqa: F401
from tests.compiling.test_agreement import compare, is_compiled

GRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)
BOTH = spaces.Dict(camera=GRID, map=spaces.Tuple([spaces.Box(-1, 9, (3, 4), np.int64)]))


def filled(space, value):
    return np.full(space.shape, value, space.dtype)


@pytest.mark.parametrize(
    ("space", "values", "expected"),
    [
        (GRID, [0, 10], True),
        (GRID, [10, 200], False),
        (GRID, [0], False),
        (spaces.Box(-1, 5, (4, 4), np.int8), [-1], True),
        (spaces.Box(0, 1, (10, 10, 4), np.uint8), [1], False),
        (spaces.Box(0, 255, (84, 84), np.uint8), [3], False),
        (spaces.Box(0, 255, (7, 7, 3)), [3], False),
        (spaces.Box(0, 255, (49,), np.uint8), [3], False),
    ],
)
def test_small_whole_numbers_in_a_small_grid_are_noticed(space, values, expected):
    assert find_code_grids(space, [filled(space, value) for value in values]) is expected


def test_a_grid_beside_a_picture_is_named_and_encoded_alone():
    found = find_code_grids(BOTH, [{"camera": filled(GRID, 90), "map": (filled(BOTH["map"][0], 2),)}])
    policy = make_agent("ppo", env_for("ppo", BOTH), code_grids=found, image_features=4).policy
    assert found == ("map.0",) and list(map(type, policy.encoder.parts)) == [ImageEncoder, CodeGridEncoder]


def test_other_environments_are_not_reset_to_find_out():
    assert not find_code_grids(spaces.Box(0, 255, (84, 84), np.uint8), map(pytest.fail, ["it was read"]))


@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 255, np.uint8), (-3, 13, np.int8), (-900, 4000, np.int64)])
def test_every_code_has_its_own_input_and_the_first_ones_are_equally_far_apart(low, high, dtype):
    encoder = CodeGridEncoder(CodeGrid(low, high, (1, 1), dtype))
    inputs = encoder.one_hot(torch.from_numpy(np.arange(low, high + 1).astype(dtype)).reshape(-1, 1, 1)).flatten(1)
    assert len(inputs.unique(dim=0)) == high - low + 1
    assert len(torch.pdist(inputs[-low:][:14]).unique()) == 1


class OddOrEven(gym.Env):
    """Say whether the code in the middle is odd. No weight on its size can."""

    observation_space, action_space = spaces.Box(0, 255, (5, 5, 2), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.grid = np.ones((5, 5, 2), np.uint8)
        self.grid[2, 2, 0] = self.np_random.integers(11)
        return self.grid, {}

    def step(self, action):
        return self.grid, float(action == self.grid[2, 2, 0] % 2), True, False, {}


@pytest.mark.parametrize("as_codes", [True, False])
def test_codes_are_learned_as_codes_and_not_as_pixels(as_codes):
    settings = {"code_grids": True} if as_codes else {"image_features": 16}
    agent = make_agent("ppo", OddOrEven, lr=0.003, num_envs=8, batch_size=32, epochs=4, **settings)
    learn(agent, 1500)
    assert score(OddOrEven, agent) > 0.95 if as_codes else score(OddOrEven, agent) < 0.75


def test_saving_and_export(tmp_path):
    onnxruntime, space = pytest.importorskip("onnxruntime"), BOTH["map"][0]
    agent = make_agent("sac", env_for("sac", space), code_grids=True)
    learn(agent, 16)
    rl.save(agent, tmp_path / "agent")
    export_policy(rl.load_policy(tmp_path / "agent"), tmp_path / "policy.onnx")
    (action,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": observations(space)})
    np.testing.assert_allclose(action, agent.policy(observations(space)).action.detach(), atol=1e-4)


@pytest.mark.usefixtures("quick_backend")
def test_compiled_and_eager_agree():
    assert is_compiled(*compare(lambda compile: make_agent("a2c", OddOrEven, code_grids=True, compile=compile), 3))


@pytest.mark.parametrize(
    ("space", "changes", "message"),
    [
        (spaces.Box(0, 1, (4, 4)), {"code_grids": True}, "needs an observation with a Box of whole numbers"),
        (BOTH, {"code_grids": ("map",)}, "did you mean 'map.0'"),
        (GRID, {"code_grids": True, "networks": Networks(encoder=nn.Flatten())}, "built-in encoder"),
        (GRID, {"code_grids": True, "norm_obs": True}, "norm_obs needs"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(space, changes, message):
    with pytest.raises(UsageError, match=message):
        make_agent("ppo", env_for("ppo", space), **changes)
