import pytest

from rl.algos import OffPolicyAgent
from rl.compiling import backend


@pytest.fixture
def quick_backend(request, monkeypatch):
    """Replays each graph op by op, which tests all but the compiler in milliseconds. --broad compiles them."""
    if not request.config.getoption("broad"):
        monkeypatch.setattr(backend, "obstacle", lambda device: None)
        monkeypatch.setattr(backend, "load", lambda graph, _: lambda inputs: [out.clone() for out in graph.run(inputs)])


def leave_data_steps_eager(assign=setattr):
    for name in "_act_in_rollout", "_prepared":
        assign(OffPolicyAgent, name, getattr(OffPolicyAgent, name).__wrapped__)


@pytest.fixture
def gradient_step_alone(monkeypatch):
    """A replay algorithm then has one graph, which a test can count or spoil."""
    leave_data_steps_eager(monkeypatch.setattr)
