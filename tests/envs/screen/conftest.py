import pytest

from examples.boss_fight.stage import virtual_desktop
from tests.envs.waiting import PATIENT


@pytest.fixture(autouse=True)
def private_token(tmp_path, monkeypatch):
    monkeypatch.delenv("RL_HOST_TOKEN", raising=False)
    monkeypatch.setenv("RL_HOST_TOKEN_FILE", str(tmp_path / "config" / "token"))


@pytest.fixture(autouse=True)
def patient_with_a_busy_machine(monkeypatch):
    for limit in "client._TIMEOUT", "readings._OCR_TIMEOUT":
        monkeypatch.setattr(f"rl.envs.screen.{limit}", PATIENT)


@pytest.fixture
def desktop(private_token):
    with virtual_desktop() as server:
        yield server
