import pytest
import torch

from rl.common.machine import resolve_device
from rl.errors import UsageError


@pytest.fixture(autouse=True)
def no_accelerator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


def test_auto_takes_the_best_there_is(monkeypatch):
    assert resolve_device("auto") == torch.device("cpu")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve_device("auto") == torch.device("mps", 0)


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "mps", "meta", "gpu", None])
def test_a_device_that_is_not_there_is_an_error(device):
    with pytest.raises(UsageError, match="use cpu"):
        resolve_device(device)
