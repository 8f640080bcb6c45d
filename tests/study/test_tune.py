import json
import signal
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import pytest

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.envs import EnvRecipe
from rl.errors import EnvError, UsageError
from rl.run.algorithms import BUILT_IN
from rl.run.config_file import read_config, write_config
from rl.run.run_folder import read_run
from rl.study.jobs import Ending
from rl.study.space import Range, default_space
from rl.study.trials import Trials
from tests.run.support import WALK, Walk, same_weights
from tests.study.support import TINY, InProcess, write_runs

SMALL = TINY | {"rollout_length": 8, "batch_size": 16, "trial_seeds": 1, "final_seeds": 1, "parallel": 1}


@dataclass(frozen=True, kw_only=True)
class MineConfig(PPOConfig):
    bonus: float = 0.0


class Mine(PPO):
    config_class = MineConfig


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("rl.study.tuning.write_report", lambda *_, **__: None)


def test_the_command_tunes_a_class_of_the_users_and_its_file_trains_the_winner(command, monkeypatch):
    monkeypatch.setattr("rl.cli.seeds.executor_of", lambda *_: InProcess())
    Path("my.toml").write_text('hidden = [8]\nbonus = 9\n[search]\ngamma = [0.5, 0.6]\nepochs = "1..3"')
    flags = ["--steps", 16, "--rollout-length", 8, "--batch-size", 8, "--epochs", 1, "--env-arg", "label=null"]
    flags += ["--search", "bonus=1..2", "--config", "my.toml", "--metric", "sum:age", "--minimize", "--out", "study"]
    out = command("tune", f"{__name__}:Mine", WALK, *flags, "--trials", 2, "--final-seeds", 1).out
    settings = json.loads(Path("study/study.json").read_text())["trials"][1]["settings"]
    assert 1 <= settings["bonus"] <= 2 and settings["gamma"] in (0.5, 0.6) and "lr" in settings
    assert "epochs" not in settings and "sum:age, lower is better" in out and "too few seeds" in out
    assert len({read_run(path.parent)["seed"] for path in Path("study").glob("*/*/*/run.json")}) == 5
    assert Path("study/best.toml").read_text().splitlines()[0].endswith("give them too: --env-arg label=null")
    command(*out.splitlines()[-2].partition(": rl ")[2].split(), "--out", "again")
    assert same_weights("again", "study/final/trial1/seed0")


def test_a_stopped_search_goes_on_and_a_killed_or_failed_trial_does_not_end_it():
    def trouble(words):
        if "trials/2" in (out := Path(words[-2]).as_posix()) and not stopped:
            stopped.append(words)
            signal.raise_signal(signal.SIGTERM)
        return Ending(-9) if "trials/1" in out else Ending(75) if words in stopped and not resumed else None

    stopped, resumed, executor = [], False, InProcess(trouble)
    with pytest.raises(KeyboardInterrupt):
        rl.tune("ppo", Walk, "study", trials=3, executor=executor, **SMALL)
    resumed, before = True, len(executor.commands)
    tuned = rl.tune("ppo", Walk, "study", trials=3, executor=executor, **SMALL)
    assert [trial["state"] for trial in tuned.trials] == ["finished", "failed", "finished"]
    assert before == 4 and executor.commands[before] == stopped[0] and len(executor.commands) == before + 3
    assert rl.tune("ppo", Walk, "study", minutes=1e-9, executor=executor, **SMALL).settings == tuned.settings
    assert len(executor.commands) == before + 3
    with pytest.raises(UsageError, match="steps was 16, and is now 32"):
        rl.tune("ppo", Walk, "study", executor=executor, **SMALL | {"steps": 32})


@pytest.mark.parametrize("minimize", [False, True])
def test_the_search_moves_towards_better_scores(minimize):
    trials, space = Trials(Path(), {}), {"x": Range(0.0, 1.0)}
    trials.add({}, {})
    for _ in range(24):
        trial = trials.add(trials.draw(space, minimize), {})
        trial.update(state="finished", score=trial["drawn"]["x"])
    assert all((trial["score"] < 0.5) == minimize for trial in trials.ranked(minimize)[:16])


@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_default_space_holds_only_valid_settings(algo):
    config = rl.preset(algo, "CartPole-v1").to_dict()
    space = default_space(config, 10_000)
    assert "lr" in space
    for name, part in space.items():
        for drawn in (part.low, part.high) if isinstance(part, Range) else range(len(part.values)):
            rl.preset(algo, "CartPole-v1", **{name: part.value(drawn, config[name])})


def test_no_rollout_wins_by_taking_more_steps():
    assert default_space({"rollout_length": 64}, 250)["rollout_length"].values == [8, 16, 32, 64, 128, 256]
    assert default_space({"rollout_length": 64}, 10)["rollout_length"].values == [8, 16, 32, 64]


def test_a_narrow_range_is_not_rounded_to_its_ends():
    assert Range(0.999, 0.9999).value(0.99945678, None) == 0.999457


def test_a_fault_in_the_environment_ends_the_search_early_and_costs_no_trials():
    class Faulty(InProcess):
        def submit(self, command):
            super().submit(command)
            (future := Future()).set_result(Ending(1, error="KeyError: 'price'"))
            return future

    with pytest.raises(EnvError, match=r"trial 0 because KeyError: 'price': see .*log.txt"):
        rl.tune("ppo", Walk, "study", executor=(faulty := Faulty()), **SMALL)
    assert len(faulty.commands) == 4
    tuned = rl.tune("ppo", Walk, "study", trials=4, executor=InProcess(), **SMALL)
    assert [trial["state"] for trial in tuned.trials] == ["finished"] * 4
    assert {run.seed for run in rl.compare(".").scores} == {0}  # and not the trials


def test_a_schedule_keeps_its_shape():
    assert Range(1e-4, 1e-1).value(0.020004, "0.002:0.0:100:0.0002") == "0.02:0.0:100:0.002"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--search lr=1e-2..1e-4", "write LOW..HIGH"),
        ("--search lr=0,001..0,01", "with decimal points"),
        ("--search gamma=0.9,2", "gamma must be"),
        ("--search learning_rate=1,2", "did you mean 'lr'"),
        ("--search lr=1,2 --lr 1", "both given and searched"),
        ("--seeds 1 2", "--trial-seeds"),
        ("--no-default-search", "nothing to search"),
        ("--metric profit", "'profit' never appeared"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_search(command, monkeypatch, words, message):
    monkeypatch.setattr("rl.cli.seeds.executor_of", lambda *_: InProcess())
    assert message in command("tune", "ppo", WALK, "--out", "study", *words.split(), status=2).err
    assert not [*Path().glob("study/[!.]*")]


def test_a_tie_is_no_gain(command, monkeypatch):
    write_runs("a", [500] * 5)
    write_runs("b", [500] * 5)
    tuned = rl.study.Tuned({}, Path(), [], rl.compare({"tuned": "a", "defaults": "b"}), [])
    monkeypatch.setattr("rl.study.tuning.tune", lambda *_, **__: tuned)
    assert "no better than the defaults" in command("tune", "ppo", WALK).out


def test_a_written_config_reads_back():
    args = {"a b": 'é😀"\\\n\x7f', "c": [1, {"d": True}]}
    write_config("my.toml", {"eval_period": None, "args": args, "steps": 5, "hidden": [3, 4], "lr": 1e-5}, "a\nb")
    expected = {"steps": 5}, {"hidden": [3, 4], "lr": 1e-5}, {"args": args}, {"eval_period": "none"}
    assert read_config("my.toml", PPOConfig) == expected


def test_seeds_train_on_any_executor_and_code_that_cant_be_sent_is_refused():
    env, settings = EnvRecipe(WALK, args={"length": 3}, frame_stack=2), TINY | {"rollout_length": 8}
    comparison = rl.train_seeds(
        PPO, env, [4, 5], "run", executor=InProcess(), lr=rl.LinearSchedule(1, 0, 99), **settings
    )
    assert [(run.seed, run.settings["frame_stack"], run.settings["lr"]) for run in comparison.scores] == [
        (seed, 2, "1.0:0.0:99") for seed in (4, 5)
    ]
    with pytest.raises(UsageError, match="top level of a .py file"):
        rl.train_seeds(PPO, lambda: Walk(), [0], "other")
    with pytest.raises(UsageError, match="lr can't be sent"):
        rl.train_seeds(PPO, Walk, [0], "other", lr=lambda steps: 0.1)


def test_a_game_with_groups_is_tuned_by_one_groups_return():
    settings = SMALL | {"trials": 2, "search": {"gamma": [0.5, 0.9]}, "default_search": False, "executor": InProcess()}
    tuned = rl.tune("ppo", "tests.agent.test_groups:Duel", "duel", metric="cat/eval_reward", **settings)
    assert tuned.comparison.metric == "cat/eval_reward" and all(0 <= own["score"] <= 4 for own in tuned.trials)
