import zipfile
from itertools import permutations
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.errors import UsageError
from rl.eval import export_policy

PACKAGE_PATH = str(Path(rl.__file__).parent).encode()


class Sensors(gymnasium.Env):
    observation_space = spaces.Dict(
        speed=spaces.Box(-1, 1, (2,)), place=spaces.Box(-1, 1, (2,)), depth=spaces.Box(0, 3, (3,), np.uint16)
    )
    action_space = spaces.Box(-1, 1, (2,))


@pytest.fixture(scope="module")
def agent():
    return PPO(Sensors, PPOConfig(num_envs=1), seed=0)


@pytest.fixture
def obs():
    space = gymnasium.vector.utils.batch_space(Sensors.observation_space, 3)
    space.seed(0)
    return space.sample()


def test_a_pt2_takes_raw_values_in_any_key_order_and_names_no_local_path(agent, obs, tmp_path):
    export_policy(agent.policy, tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    for keys in permutations(obs):
        action = exported({key: torch.from_numpy(obs[key]) for key in keys})
        torch.testing.assert_close(action, agent.policy(obs).action)
    with zipfile.ZipFile(tmp_path / "policy.pt2") as archive:
        assert not [name for name in archive.namelist() if PACKAGE_PATH in archive.read(name)]


def test_onnx_takes_raw_values_on_a_named_batch_axis_and_names_no_local_path(agent, obs, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    export_policy(agent.policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert {value.shape[0] for value in session.get_inputs() + session.get_outputs()} == {"batch"}
    (action,) = session.run(["action"], {f"obs.{key}": value for key, value in obs.items()})
    np.testing.assert_allclose(action, agent.policy(obs).action.detach(), atol=1e-6)
    assert PACKAGE_PATH not in (tmp_path / "policy.onnx").read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["policy.onnx"]


def test_an_agent_is_not_a_policy(agent, tmp_path):
    with pytest.raises(UsageError, match="such as agent.policy, not PPO"):
        export_policy(agent, tmp_path / "policy.pt2")
