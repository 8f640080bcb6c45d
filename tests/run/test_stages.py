"""A run that is extended, refused or moved loses nothing, and harms no other run."""

import csv
from pathlib import Path

import pytest

import rl
from rl.cli import main
from tests.algos.toys import make_agent


def test_each_finished_stage_keeps_its_evaluation():
    agent = make_agent("ppo", "CartPole-v1")
    scores = []
    for steps in 32, 64, 96:
        scores.append(rl.train(agent, steps, "run", progress=False)["eval_reward"])
        agent = rl.load("run")
    rows = list(csv.DictReader(Path("run/finished.csv").read_text().splitlines()))
    assert [row["steps"] for row in rows] == ["32", "64"]
    assert [float(row["eval_reward"]) for row in rows] == pytest.approx(scores[:2])


def test_a_refused_resume_tells_the_run_nothing():
    rl.train(make_agent("ppo", "CartPole-v1"), 32, "run", progress=False)
    before = Path("run/run.json").read_text()
    assert main(["resume", "run", "--lr", "0.5", "--steps", "999", "--env", "Acrobot-v1"]) == 2
    assert Path("run/run.json").read_text() == before


def test_a_moved_run_writes_nothing_into_the_one_that_took_its_name():
    files = {}

    def replace_the_folder(row):
        if not files:
            Path("run").rename("moved")
            rl.train(make_agent("dqn", "CartPole-v1"), 16, "run", progress=False, eval_period=None)
            files.update({path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()})

    with pytest.raises(FileNotFoundError, match="was moved"):
        rl.train(
            make_agent("ppo", "CartPole-v1"), 99, "run", log_period=16, eval_period=32, on_metrics=replace_the_folder
        )
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
