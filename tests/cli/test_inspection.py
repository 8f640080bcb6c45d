import json
import math
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
import torch

import rl
from rl.cli.inspection import summary
from rl.envs import EnvRecipe
from rl.eval.measures import info_results
from tests.run.support import WALK, Walk, tiny, train


@pytest.fixture
def agent():
    agent = tiny("sac", EnvRecipe(id="Pendulum-v1", time_limit=5, frame_stack=2), norm_obs=True)
    train(agent, 20, "run", eval_period=20, eval_episodes=1)
    return agent


def test_eval_plays_the_stored_policy_with_its_preprocessing(command, agent):
    expected = rl.rl_evaluate(agent.env.source, agent.policy, 3, seed=4)
    words = "--episodes", 3, "--seed", 4
    for folder in "run", "run/best", "run/checkpoints/0000000020":
        assert json.loads(command("eval", folder, *words, "--json").out) == expected
    assert command("eval", "run", *words).out.startswith(f"mean return {expected['mean_reward']:.2f} +/- ")
    assert json.loads(command("eval", "run", *words, "--json", "--no-deterministic").out) != expected


def test_eval_on_an_environment_that_does_not_fit(mistake, agent):
    assert "the policy has the spaces" in mistake("eval", "run", "--env", "CartPole-v1")


def test_record(command, mistake):
    train(tiny(env=Walk), 8, "run")
    assert "--env MODULE:FACTORY" in mistake("record", "run", "clip.mp4")
    assert "success rate" in command("record", "run", "clip.mp4", "--episodes", 2, "--env", WALK).out
    assert len(list(imageio.imiter("clip.mp4", plugin="FFMPEG"))) == 16
    assert imageio.immeta("clip.mp4", plugin="FFMPEG")["fps"] == 10
    assert ".mp4" in mistake("record", "run", "clip.txt", "--env", WALK)


def test_export_gives_the_stored_policys_actions(command, mistake, agent):
    assert command("export", "run", "policy.pt2", "--no-preprocess").out == "policy.pt2\n"
    obs = torch.linspace(-1, 1, 18).reshape(3, 2, 3)
    torch.testing.assert_close(torch.export.load("policy.pt2").module()(obs), rl.load_policy("run")(obs).action)
    assert ".onnx" in mistake("export", "run", "policy.zip")


def test_plot(command, mistake, agent):
    command("plot", "run", "--out", "curve.svg", "--x", "time", "--title", "Swing")
    assert "Swing" in Path("curve.svg").read_text()
    assert "kills" in mistake("plot", "run", "--out", "curve.png", "--metric", "kills")


class Broken(Walk):
    def draw(self):
        return super().draw() * np.float32(math.nan)


def test_check_ends_with_status_1_only_for_an_error(command):
    assert "error" not in command("check", WALK, "--steps", 30, "--env-arg", "length=3").out
    assert "error: " in command("check", f"{__name__}:Broken", "--steps", 30, status=1).out


def test_check_takes_the_preprocessing_flags_that_it_recommends(command, mistake):
    words = "check", WALK, "--env-arg", "length=5000", "--steps", 30, "--seed", 1
    assert "--time-limit N" in command(*words).out
    assert "--time-limit N" not in command("check", "--time-limit", 5, *words[1:]).out
    Path("my.toml").write_text("[env]\ngrayscale = true")
    assert "uint8 frames" in mistake(*words, "--config", "my.toml")
    command(*words, "--config", "my.toml", "--no-grayscale")
    assert "resize must be" in mistake(*words, "--resize", 8)


def test_the_summary_averages_numpy_values_too():
    infos = [[{"kills": np.int64(1), "won": np.True_, "map": "a"}], [{"kills": np.float32(2), "won": False}]]
    result = {"episode_rewards": [0.0012, 0.0014], "mean_reward": 0.0013, "mean_length": 1}
    line = summary(result | info_results([last for (last,) in infos], ["kills", "won", "map"]))
    assert line.startswith("mean return 0.0013 +/- 0.0001 ") and line.endswith("kills 1.5, won 0.5")
