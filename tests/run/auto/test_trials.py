"""`auto`'s trials: who wins them, what they cost, and that the run after them is an ordinary one."""

import json
import shlex
from pathlib import Path

import pytest

import rl
from rl.errors import DivergenceError
from rl.run.auto.choice import choose
from rl.run.auto.trials import Trial, Trials
from tests.run.auto.test_evidence import Corridor
from tests.run.auto.test_rules import Crashing
from tests.run.support import WALK, Hooked, Walk, same_weights

SMALL = {"hidden": (8,), "batch_size": 16}
STEPS = 3000


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr("rl.run.auto.survey.FEWEST_STEPS", 50)
    monkeypatch.setattr("rl.run.auto.survey.MOST_STEPS", 100)
    monkeypatch.setattr("rl.run.auto.trials.FEWEST_STEPS", 1100)
    monkeypatch.setattr("rl.run.auto.trials.LARGEST_SHARE", 0.4)
    monkeypatch.setattr("rl.run.auto.history.GRADIENT_STEPS", 150)
    monkeypatch.setattr("rl.run.auto.task.COSTLY_STEP_SECONDS", 600)
    monkeypatch.setattr("rl.run.auto.replay_rules.UPDATES", dict.fromkeys(["dqn", "memory"], (0, 0)))
    monkeypatch.setattr("rl.run.auto.replay_rules.UPDATES_OF_A_TRIAL", 0)


def trial(*returns, played="some"):
    return Trial(None, 100, list(returns), played)


def test_a_change_must_beat_the_noise_and_a_share_of_what_was_learned():
    assert trial(116, 116).beats(trial(100, 100), random_return=0)
    assert not trial(114, 114).beats(trial(100, 100), random_return=0)
    assert trial(114, 114).beats(trial(100, 100), random_return=50)
    assert not trial(110, 150).beats(trial(100, 100), random_return=50)  # 30 is 1.5 standard errors
    assert trial(0).beats(trial(played=None), 0) and not trial(played=None).beats(trial(0), 0)
    assert not trial(5).beats(trial(), 0)  # its episodes may have lasted because it was good


def scripted(monkeypatch, score):
    """Each trial's return is a function of its plan."""
    real = Trials._run

    def run(self, approach):
        done = real(self, approach)
        self.done[-1] = Trial(done.plan, done.steps, [score(done.plan)] * 4, done.played)
        return self.done[-1]

    monkeypatch.setattr(Trials, "_run", run)


@pytest.mark.parametrize("better", ["dqn", "ppo"])
def test_the_better_family_is_taken(better, monkeypatch):
    scripted(monkeypatch, lambda plan: 7.0 if plan.algo.name == better else 5.0)
    assert rl.auto(Walk, STEPS, seed=0, **SMALL).name == better


def test_a_learner_that_starts_slowly_on_purpose_is_not_judged_by_its_start(monkeypatch):
    scripted(monkeypatch, lambda plan: 50.0 if plan.algo.name == "ppo" else 5.0)
    assert rl.auto(lambda: Crashing(continuous=False), STEPS, seed=0, **SMALL).name == "dqn"


def test_a_cue_that_the_survey_missed_is_found_in_the_first_trial():
    first = choose(lambda: Corridor(4), STEPS, SMALL)
    assert first.plan["memory"] is None
    assert first.after_trials(0, "cpu", print).plan["memory"]


def test_a_trial_that_diverges_loses(monkeypatch):
    def diverge(agent):
        raise DivergenceError("the loss is NaN")

    monkeypatch.setattr("rl.algos.dqn.DQN.update", diverge)
    assert rl.auto(Walk, STEPS, seed=0, **SMALL).name == "ppo"


@pytest.mark.parametrize("given", [{"epochs": 2, "gamma": 0.9, "memory": None}, {"learning_starts": 5000}])
def test_nothing_is_tried_that_the_user_has_settled_or_left_no_room_for(given):
    assert not choose(Walk, STEPS, given).after_trials(0, "cpu", print).trials


def test_trials_count_against_the_steps_in_python(tmp_path):
    taken = []
    agent = rl.auto(lambda: Hooked(taken.append), STEPS, seed=0, **SMALL)
    rl.train(agent, STEPS, tmp_path, eval_period=None, progress=False)
    evidence = json.loads((tmp_path / "run.json").read_text())["auto"]
    assert [trial["algo"] for trial in evidence["trials"]] == ["dqn", "ppo"]
    assert STEPS <= len(taken) - evidence["survey"]["steps"] < STEPS + 256
    loaded = rl.load(tmp_path, Walk)
    with pytest.warns(UserWarning, match="already taken"):
        rl.train(loaded, STEPS, tmp_path, eval_period=None, progress=False)


def test_a_factorys_only_environment_outlasts_the_trials():
    game, closed = Walk(), []
    game.close = lambda: closed.append(True)
    assert rl.auto(lambda: game, STEPS, seed=0, **SMALL).collect() and game.steps > 2200 and not closed


def test_the_printed_flags_repeat_the_run_and_the_same_command_resumes_it(command):
    own = "--hidden", 8, "--batch-size", 16, "--eval-period", "none"
    start = "train", "auto", WALK, *own, "--steps", STEPS, "--out", "auto", "--resume"
    said, run = command(*start).err, json.loads(Path("auto/run.json").read_text())
    assert run["steps"] == STEPS - sum(trial["steps"] for trial in run["auto"]["trials"]) < STEPS
    assert "dqn with gamma 0.99 was tried" in said
    (flags,) = (line.partition(": ")[2] for line in said.splitlines() if line.startswith("as flags"))
    command("train", run["algo"], WALK, *shlex.split(flags), *own, "--out", "plain")
    assert "tried" not in command(*start).err
    command("resume", "auto", "--env", WALK, "--steps", STEPS)
    assert same_weights(*(rl.load_policy(folder) for folder in ("auto", "plain")))


@pytest.mark.parametrize("wrong", [("--device", "abacus"), ("--metric", "sum:nothing")])
def test_a_mistake_is_found_before_any_trial(wrong, mistake, monkeypatch):
    monkeypatch.setattr(Trials, "_run", lambda *_: pytest.fail("a trial was run"))
    assert wrong[1].removeprefix("sum:") in mistake("train", "auto", WALK, "--steps", STEPS, *wrong)
