import pytest

from examples.boss_fight.stage import virtual_desktop


@pytest.fixture(autouse=True)
def private_token(tmp_path, monkeypatch):
    monkeypatch.delenv("RL_HOST_TOKEN", raising=False)
    monkeypatch.setenv("RL_HOST_TOKEN_FILE", str(tmp_path / "config" / "token"))


@pytest.fixture
def desktop(private_token):
    with virtual_desktop() as server:
        yield server
