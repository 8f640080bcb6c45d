import json

import gymnasium as gym
import pytest

from rl.cli import main
from tests.eval.test_record import read
from tests.toys import Counter


def make(wrapped, render_mode=None):
    env = gym.vector.SyncVectorEnv([lambda: Counter(render_mode=render_mode)] * 2)
    return gym.vector.VectorWrapper(env) if wrapped else env


@pytest.mark.parametrize("wrapped", ["false", "true"])
def test_the_commands_take_a_factory_of_a_vector_environment(wrapped, tmp_path, capfd):
    name, run, argument = f"{__name__}:make", str(tmp_path / "run"), f"--env-arg=wrapped={wrapped}"
    assert main(["train", "a2c", name, argument, "--steps", "8", "--rollout-length", "4", "--out", run]) == 0
    assert main(["resume", run, "--steps", "16", "--env", name, argument]) == 0
    assert "16 steps" in capfd.readouterr().out
    assert main(["eval", run, "--episodes", "3", "--json", "--env", name, argument]) == 0
    assert json.loads(capfd.readouterr().out)["episode_rewards"] == [3, 3, 3]
    assert main(["record", run, str(tmp_path / "video.mp4"), "--env", name, argument]) == 0
    assert read(tmp_path / "video.mp4")[1].mean((1, 2, 3)) == pytest.approx([0, 40, 80, 120], abs=3)
