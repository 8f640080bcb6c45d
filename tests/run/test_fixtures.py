"""Run folders that an earlier version wrote. They must load for good: never write them again."""

import shutil
from pathlib import Path

import pytest

import rl
from rl.run import Evaluator
from tests.run.support import episode_log, metric_rows, same_weights

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["format-1-ppo", "format-1-sac"])
def test_an_old_run_acts_as_it_did_and_trains_on(command, name):
    shutil.copytree(FIXTURES / name, "run")
    agent, episodes, last_row = rl.load("run"), episode_log("run"), metric_rows("run")[-1]
    assert agent.steps == 64 and same_weights("run", agent.policy)
    if agent.name == "sac":
        assert len(agent.data.buffer) == 64
    score = Evaluator(agent, agent.env.source).evaluate()["eval_reward"]
    assert score == pytest.approx(float(last_row["eval_reward"]), rel=1e-4)

    assert "128 steps" in command("resume", "run", "--steps", 128).out
    assert not same_weights("run", agent.policy)
    assert episode_log("run")[: len(episodes)] == episodes != episode_log("run")
