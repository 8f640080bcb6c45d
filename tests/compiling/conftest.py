import pytest

from rl.compiling import backend


@pytest.fixture
def quick_backend(request, monkeypatch):
    """Replays each graph op by op, which tests all but the compiler in milliseconds. --broad compiles them."""
    if not request.config.getoption("broad"):
        monkeypatch.setattr(backend, "obstacle", lambda device: None)
        monkeypatch.setattr(backend, "load", lambda graph, _: lambda inputs: [out.clone() for out in graph.run(inputs)])
