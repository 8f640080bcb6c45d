import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rl.common.spaces import space_from_json, space_to_json, space_tree, zeros
from rl.common.tree import take
from rl.errors import UsageError

SPACES = [
    spaces.Box(np.array([-np.inf, 0.1]), np.array([-1, np.inf]), dtype=np.float64),
    spaces.Box(-np.inf, np.inf, (2, 3)),
    spaces.Box(0.1, 0.7, (1,), np.float16),
    spaces.Box(3, 2**62 + 1, (2,), np.int64),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Discrete(3, start=2, **({"dtype": np.int8} if gymnasium.__version__ >= "1.3" else {})),
    spaces.MultiDiscrete([[2, 3]], start=[[1, -5]]),
    spaces.MultiBinary(3),
    spaces.MultiBinary([3]),
    spaces.MultiBinary([2, 3]),
    spaces.Dict(z=spaces.Discrete(2), a=spaces.Tuple([spaces.Box(0, 255, (4, 4), np.uint8)])),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_spaces_survive_strict_json_and_hold_their_zeros(space):
    restored = space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False)))
    assert restored == space and space_to_json(restored) == space_to_json(space)
    assert take(zeros(space, 2), 1) in space


def test_dict_keys_are_sorted():
    assert list(space_tree(SPACES[-1])) == ["a", "z"]


@pytest.mark.parametrize("space", [spaces.Dict(), spaces.Box(0, 1, (0,)), spaces.Tuple([spaces.Text(2)])])
def test_spaces_with_nothing_to_store_are_refused(space):
    with pytest.raises(UsageError, match="are not supported"):
        space_tree(space)
