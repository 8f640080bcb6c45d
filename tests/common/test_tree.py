import numpy as np
import pytest
import torch

from rl.common.tree import leaves, to_numpy, to_tensors, tree_map


def test_dicts_are_matched_by_key_and_not_by_order():
    first, second = {"a": 1, "b": (2, 3)}, {"b": (20, 30), "a": 10}
    assert tree_map(lambda x, y: x + y, first, second) == {"a": 11, "b": (22, 33)}
    assert leaves(second, like=first) == [10, 20, 30]


def test_to_numpy_copies():
    tensor, array = torch.zeros(2, requires_grad=True), np.zeros(2)
    for copy in to_numpy((tensor, array)):
        copy += 1
    assert not tensor.any() and not array.any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("array", [np.arange(3)[::-1], np.broadcast_to(2, 3), np.arange(3, dtype=np.uint16)])
def test_awkward_arrays_become_usable_tensors(array):
    assert (to_tensors({"x": array})["x"] + 1).tolist() == (array + 1).tolist()
