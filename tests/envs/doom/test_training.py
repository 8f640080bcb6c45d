import csv
from contextlib import closing

import pytest

import rl
from rl.run.algorithms import ALGORITHMS

pytest.importorskip("vizdoom", reason="needs the doom extra")


@pytest.mark.parametrize(
    ("algo", "changes", "logged"),
    [
        ("discrete-sac", {"learning_starts": 100, "buffer_size": 500}, {"action_5", "target_entropy", "temperature"}),
        ("ppo", {"rollout_length": 40}, {"action_5"}),
    ],
)
def test_the_presets_train_on_a_bundled_scenario(algo, changes, logged, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = rl.preset(algo, "Doom/basic-v0", num_envs=2, batch_size=16, bfloat16=False, **changes)
    agent = ALGORITHMS[algo]("Doom/basic-v0", config, seed=0)
    with closing(agent.env):
        rl.train(agent, 160, out="run", progress=False)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    last = list(csv.DictReader((tmp_path / "run/metrics.csv").read_text().splitlines()))[-1]
    results = {f"info_{key}" for key in ("score", "success", "kills", "health", "ammo")}
    assert {name for name, value in last.items() if value} >= {"entropy", *logged, *results}
