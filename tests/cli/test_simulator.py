from pathlib import Path


def test_the_command_trains_resumes_and_evaluates_a_factory(command, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    env = "examples.torch_simulator:PointMasses", "--env-arg", "num_envs=8"
    command("train", "ppo", *env, "--rollout-length", 64, "--batch-size", 512, "--steps", 512, "--out", "run")
    assert "1,024 steps" in command("resume", "run", "--steps", 1024, "--env", *env).out
    assert "over 2 episodes" in command("eval", "run", "--episodes", 2, "--env", *env).out
