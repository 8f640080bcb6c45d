import os

import gymnasium as gym
import pytest

import rl.envs.doom  # noqa: F401


@pytest.fixture
def make():
    """gym.make, with the environments closed afterwards."""
    pytest.importorskip("vizdoom", reason="needs the doom extra")
    made = []

    def make_env(env_id, **kwargs):
        if env_id.startswith("COOM/") and "scenarios" not in kwargs and not os.environ.get("COOM_SCENARIOS"):
            pytest.skip("set COOM_SCENARIOS to the COOM/env/scenarios folder of a COOM checkout")
        made.append(gym.make(env_id, **kwargs))
        return made[-1]

    yield make_env
    for env in made:
        env.close()
