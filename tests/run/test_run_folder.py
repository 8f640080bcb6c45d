"""A run keeps what it was told, and touches only what it wrote."""

import enum
import errno
import json
import math
import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rl
from rl.envs import EnvRecipe
from rl.errors import UsageError
from rl.run import Checkpointer
from rl.run.checkpoint.env_arguments import from_json, to_json
from tests.run.support import TINY_PPO, Hooked, Walk, checkpoint_steps, same_weights, tiny, train


class Killed(BaseException):
    pass


def kill(*_, **__):
    raise Killed


def run_file(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())


@pytest.mark.parametrize("killed_in", ["rl.cli.resuming.restore", "rl.algos.ppo.PPO.update"])
def test_what_a_resume_was_told_outlives_a_kill_before_the_next_checkpoint(command, monkeypatch, killed_in):
    command("train", "ppo", "CartPole-v1", *TINY_PPO, "--steps", 16, "--out", "run")
    shutil.copytree("run", "unbroken")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(killed_in, kill)
        command("resume", "run", "--lr", 5e-6, "--steps", 48)
    assert checkpoint_steps("run")[-1] == 16 and rl.load("run").config.lr == 5e-6
    command("resume", "run")
    command("resume", "unbroken", "--lr", 5e-6, "--steps", 48)
    assert same_weights("run", "unbroken") and rl.load("run/checkpoints/0000000048").config.lr == 5e-6


def test_seeds_that_wait_for_a_core_are_told_too_and_a_mistake_is_not_stored(command, mistake, monkeypatch):
    monkeypatch.setattr("rl.cli.seeds.run_seeds", lambda *_: 0)
    command("train", "ppo", "CartPole-v1", *TINY_PPO, "--steps", 16, "--seeds", 0, 1, "--out", "run")
    command("resume", "run", "--lr", 5e-6, "--steps", 32)
    mistake("resume", "run/seed1", "--device", "tpu", "--lr", 1)
    command("resume", "run/seed1")
    agent = rl.load("run/seed1")
    assert (agent.steps, agent.config.lr) == (32, 5e-6)


def test_a_new_config_or_environment_in_python_outlives_a_kill(monkeypatch):
    train(tiny(), 8, "run")
    agent = rl.load("run", config=tiny(gamma=0.5).config)
    monkeypatch.setattr(type(agent), "collect", kill)
    for change in lambda: None, lambda: agent.set_env(EnvRecipe("CartPole-v1", time_limit=3)):
        change()
        with pytest.raises(Killed):
            train(agent, 16, "run")
        loaded = rl.load("run")
        assert (loaded.config.gamma, loaded.env.source) == (0.5, agent.env.source)
    assert loaded.set_env_count == 1


def test_a_resumed_run_of_format_1_is_of_todays_format_throughout(command):
    old = next(path for path in (Path(__file__).parents[1] / "fixtures").glob("format-1*") if "ppo" in path.name)
    shutil.copytree(old, "run")
    command("resume", "run", "--steps", 128, "--env", run_file()["env"]["id"])
    run, manifest = run_file(), json.loads(Path("run/checkpoints/0000000128/checkpoint.json").read_text())
    shared = run.keys() & manifest.keys() - {"format"}
    assert run["version"] == 3 and {"config", "set_env_count"} <= shared
    assert all(run[key] == manifest[key] for key in shared)


@pytest.mark.parametrize("made_in_python", [False, True])
def test_the_best_of_an_earlier_environment_is_set_aside(made_in_python):
    def walk(length):
        return (
            (lambda: Walk(length)) if made_in_python else EnvRecipe("tests.run.support:Walk", args={"length": length})
        )

    agent = tiny(env=walk(50))
    train(agent, 8, "run", eval_period=8)
    agent.set_env(walk(1))
    rl.save(agent, "saved")
    agent = rl.load("saved", walk(1))
    train(agent, 16, "run", eval_period=8)
    Checkpointer(agent, "run").save_if_best(-1)
    old, new = (json.loads(Path("run", name, "checkpoint.json").read_text()) for name in ("best-env1", "best"))
    assert (old["steps"], new["steps"]) == (8, 16) and old["score"] > 1 >= new["score"] >= 0


def assert_identical(first, second):
    assert type(first) is type(second) and repr(first) == repr(second)


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.just("__type__")


@given(
    st.recursive(
        ATOMS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner), max_leaves=6
    )
)
@settings(max_examples=25)
def test_any_nested_argument_comes_back(value):
    assert_identical(from_json(json.loads(json.dumps(to_json(value), allow_nan=False))), value)


@pytest.fixture
def labels(monkeypatch):
    seen = []
    spec = gym.envs.registration.EnvSpec("Labelled-v0", lambda label: seen.append(label) or Walk())
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return seen


def test_an_environment_gets_its_arguments_back_with_their_types(labels):
    label = [(1, 2), {1: 2}, {3}, Path("a"), math.inf, np.float32(0.1), np.ones((2, 0), np.int8), range(3), 1j]
    rl.save(tiny(env=EnvRecipe("Labelled-v0", args={"label": label})), "saved")
    rl.load("saved")
    assert len(labels) == 2
    assert_identical(*labels)


@pytest.mark.parametrize("label", [enum.IntEnum("Level", "EASY").EASY, [print], torch.zeros(1)])
def test_an_argument_that_cannot_be_stored_is_asked_for_again(labels, command, mistake, label):
    rl.save(tiny(env=EnvRecipe("Labelled-v0", args={"label": label}, time_limit=2)), "saved")
    for env in None, "Labelled-v0":
        with pytest.raises(UsageError, match="label of Labelled-v0 could not be stored"):
            rl.load("saved", env)
    assert "--env-arg label=VALUE" in mistake("eval", "saved")
    assert "mean length 2.0" in command("eval", "saved", "--env-arg", "label=1").out


@pytest.mark.parametrize(
    "options", [{"log_period": 8}, {"checkpoint_period": 8}, {"eval_period": 8, "video": True}, {}]
)
def test_a_folder_that_is_moved_during_training_is_an_error_and_stays_whole(options):
    def make():
        return Hooked(lambda env: agent.steps == 12 and os.path.exists("run") and move(), render_mode="rgb_array")

    def move():
        if os.name == "nt":
            pytest.skip("Windows refuses to move it")
        os.rename("run", "moved")

    agent = tiny(env=make)
    with pytest.raises(OSError, match="was moved"):
        train(agent, 32, "run", **options)
    assert os.listdir() == ["moved"]
    train(rl.load("moved", Walk), 32, "moved")
    train(tiny(env=Walk), 32, "unbroken")
    assert same_weights("moved", "unbroken")


def test_pruning_deletes_only_what_we_wrote():
    agent = tiny()
    train(agent, 8, "run", keep_checkpoints=1)
    shutil.copytree("run/checkpoints/0000000008", "run/checkpoints/8")
    mine = [Path("run/checkpoints", name) for name in ("0000000008/note.txt", "0000000001/a/b", ".my.partial/c")]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    train(agent, 24, "run", checkpoint_period=8)
    assert all(file.exists() for file in mine) and os.listdir(mine[0].parent) == ["note.txt"]
    assert rl.load("run/checkpoints/8").steps == 8 and not Path("run/checkpoints/0000000016").exists()


def test_a_file_that_a_reader_holds_is_pruned_later(monkeypatch):
    agent, unlink = tiny(), Path.unlink

    def refuse_held(path, **options):
        if path.parent.name == "0000000000" and path.name.startswith("state"):
            raise PermissionError
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse_held)
        train(agent, 16, "run", checkpoint_period=8, keep_checkpoints=1)
    assert checkpoint_steps("run") == [0, 16]
    Path("run/checkpoints/0000000008").mkdir()  # as a kill leaves it between the last file and the folder
    train(agent, 24, "run")
    assert checkpoint_steps("run") == [24]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_mount_without_locks_gets_a_warning(monkeypatch, number):
    def refuse(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("rl.files.locks._lock", refuse)
    with pytest.warns(UserWarning, match="can't be locked"):
        train(tiny(), 8, "run")
    assert checkpoint_steps("run") == [0, 8]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("game", "limit"), [("ALE/Pong-v5", 20), ("ALE/Breakout-v5", 70)])
def test_atari_resumes_exactly_after_its_first_episode_and_after_a_lost_life(game, limit):
    def play(agent):
        agent.collect()
        return agent.data.storage.batch["obs"], [(episode.reward, episode.length) for episode in agent.episodes]

    agent = tiny(env=EnvRecipe(game, time_limit=limit), rollout_length=50, image_features=4)
    agent.collect()
    assert isinstance(agent.data.collector.state_dict()["trails"][0]["origin"], dict)
    rl.save(agent, "saved")
    (frames, episodes), (expected_frames, expected_episodes) = play(rl.load("saved")), play(agent)
    assert torch.equal(frames, expected_frames) and episodes == expected_episodes != []
