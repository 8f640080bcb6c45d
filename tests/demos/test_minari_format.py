"""Datasets on disk, against Minari itself."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rl.common.spaces import zeros
from rl.common.tree import leaves
from rl.data.demos import minari_format
from rl.data.demos.buffer import DemoBuffer
from rl.envs import EnvRecipe, ensure_vec_env
from rl.errors import UsageError
from rl.run.recording import collect_demos
from tests.algos.test_contract import NESTED, VECTOR
from tests.demos.support import Counter, Noise, at_random, needs_minari, offline_agent

pytestmark = needs_minari
PICTURE = spaces.Box(0, 255, (40, 40, 3), np.uint8)


@pytest.fixture(autouse=True)
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return pytest.importorskip("minari")


def idle(obs):
    return np.zeros((1, 1), np.float32)


def read(name, env=Counter):
    return DemoBuffer(name, ensure_vec_env(env), 0)


def edit_metadata(folder, **changes):
    path = Path(folder, "data", "metadata.json")
    path.write_text(
        json.dumps({key: value for key, value in (json.loads(path.read_text()) | changes).items() if value is not None})
    )


def test_ours_opens_in_minari_and_a_later_call_adds_other_episodes(minari):
    for _ in range(2):
        returns = collect_demos("Pendulum-v1", idle, "minari/mine/swing-v0", 1)
    dataset = minari.load_dataset("mine/swing-v0")
    assert list(minari.list_local_datasets()) == ["mine/swing-v0"] and dataset.total_steps == 400
    first, second = dataset.iterate_episodes()
    assert second.rewards.sum() == pytest.approx(returns[0]) and first.rewards.sum() != pytest.approx(returns[0])
    assert second.truncations[-1] and not second.terminations.any() and second.observations.shape == (201, 3)
    assert dataset.recover_environment().spec.id == "Pendulum-v1"
    assert read("mine/swing-v0", "Pendulum-v1").digest == read(dataset, "Pendulum-v1").digest


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (PICTURE, spaces.Discrete(3, start=-1)),
        (NESTED, spaces.Dict(b=spaces.MultiBinary([2, 2]), a=spaces.Tuple([spaces.Discrete(2), VECTOR]))),
        (spaces.Box(-np.inf, np.inf, ()), spaces.MultiDiscrete([2, 3])),
        (spaces.Box(0, 1, (3,), bool), spaces.Box(0.1, 0.3, (), np.float64)),
    ],
)
def test_every_space_is_stored_without_loss(observation_space, action_space):
    env, seen = Noise(observation_space, action_space), []
    collect_demos(env, lambda obs: seen.append(obs) or {"action": zeros(action_space, 1)}, "demos", 1)
    buffer = read("demos", env)
    for row, obs in enumerate(seen):
        assert all(map(np.array_equal, leaves(buffer.observations(np.array([row]))), leaves(obs)))


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")
@pytest.mark.parametrize(("data_format", "space"), [("hdf5", VECTOR), ("hdf5", PICTURE), ("arrow", VECTOR)])
def test_a_dataset_of_minaris_own_collector_trains(minari, data_format, space):
    pytest.importorskip("jax", reason="Minari's collector needs it")
    collector = minari.DataCollector(Noise(space, spaces.Discrete(2)), data_format=data_format)
    episodes = at_random(collector, 2)
    collector.create_dataset("theirs-v0")
    agent = offline_agent("iql", Noise(space, spaces.Discrete(2)), "theirs-v0", gradient_steps=1, batch_size=2)
    assert agent.demos.actions.tolist() == episodes[0]["actions"] + episodes[1]["actions"]
    assert np.isfinite(agent.update()["critic_loss"])
    with pytest.raises(UsageError, match="another tool"):
        collect_demos(Noise(space, spaces.Discrete(2)), idle, "minari/theirs-v0", 1)
    if data_format == "hdf5":
        file = Path("minari/theirs-v0/data/main_data.hdf5")
        file.write_bytes(file.read_bytes()[:-100])
        with pytest.raises(UsageError, match="cut off or corrupt"):
            read("theirs-v0", Noise(space, spaces.Discrete(2)))


def test_opening_runs_no_code_that_the_dataset_names(minari, tmp_path):
    (tmp_path / "named_by_the_data.py").write_text("raise RuntimeError('it ran')")
    sys.path.append(str(tmp_path))
    collect_demos(Counter, idle, "demos", 2)
    spec = gym.envs.registration.EnvSpec("Named-v0", "named_by_the_data:make").to_json()
    edit_metadata("demos", observation_space=None, action_space=None, env_spec=spec)
    assert read("demos").terminated.tolist() == [True, False]
    with pytest.raises(RuntimeError, match="it ran"):
        minari.MinariDataset("demos/data")


@pytest.mark.parametrize("failing_call", range(1, 6))
def test_a_crash_at_any_point_of_a_write_keeps_the_earlier_episodes(minari, monkeypatch, failing_call):
    collect_demos(Counter, idle, "demos", 1)
    calls = iter(range(1, 100))

    def failing(function):
        return lambda *args: 1 / 0 if next(calls) == failing_call else function(*args)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        for name in "sync", "write_json":
            patch.setattr(minari_format, name, failing(vars(minari_format)[name]))
        collect_demos(Counter, idle, "demos", 1)
    assert len(list(minari.MinariDataset("demos/data"))) == len(read("demos").ends) == 1
    collect_demos(Counter, idle, "demos", 2)
    assert read("demos").ends.tolist() == [3, 6, 10]


def test_damaged_files_are_refused_by_name():
    collect_demos(Counter, idle, "demos", 3)
    edit_metadata("demos", total_steps=11)
    with pytest.raises(UsageError, match="doesn't hold the 11 steps"):
        read("demos")
    (file,) = Path("demos/data/1").glob("*.arrow")
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(UsageError, match="episode 1 is cut off or corrupt"):
        read("demos")
    edit_metadata("demos", total_steps=10**15)
    with pytest.raises(UsageError, match="1,000,000,000,000,000 steps take 32,000,000.0 GB"):
        read("demos")
    Path("demos/data/metadata.json").write_text('{"total_ep')
    with pytest.raises(UsageError, match="metadata.json is cut off or corrupt"):
        read("demos")
    for name, cause in ("demos/data/1/none", "doesn't exist"), (".", "has no episodes"), ("a/b-v0", "minari download"):
        with pytest.raises(UsageError, match=cause):
            read(name)


def test_other_spaces_or_preprocessing_are_refused_for_reading_and_for_adding():
    collect_demos(EnvRecipe("Pendulum-v1", clip_rewards=True, time_limit=2), idle, "demos", 1)
    for use in read, lambda folder, env: collect_demos(env, idle, folder, 1):
        with pytest.raises(UsageError, match="recorded with clip_rewards=True"):
            use("demos", "Pendulum-v1")
        with pytest.raises(UsageError, match=r"has the observation space .*\(Pendulum-v1\)"):
            use("demos", Counter)
    assert len(read("demos", EnvRecipe("Pendulum-v1", clip_rewards=True))) == 2


def test_an_episode_too_long_for_one_table_is_cut_as_a_time_out(monkeypatch):
    monkeypatch.setattr("rl.run.recording.LONGEST_EPISODE", 2)
    collect_demos(Counter, idle, "demos", 2)
    batch = read("demos").transitions(np.arange(3), 1, 1.0)
    assert batch["next_obs"].ravel().tolist() == [1, 2, 3] and batch["discount"].tolist() == [1, 1, 0]


def test_a_selection_from_a_minari_dataset_is_checked_as_its_folder_is(minari):
    collect_demos(EnvRecipe("Pendulum-v1", rescale_actions=True, time_limit=2), idle, "demos", 3)
    selection = minari.MinariDataset("demos/data").filter_episodes(lambda episode: episode.id != 1)
    with pytest.raises(UsageError, match="recorded with rescale_actions=True"):
        read(selection, "Pendulum-v1")
    env = EnvRecipe("Pendulum-v1", rescale_actions=True)
    assert read(selection, env).rewards.tolist() == read("demos", env).rewards[[0, 1, 4, 5]].tolist()


def test_short_episodes_do_not_crowd_out_long_ones():
    env = gym.vector.SyncVectorEnv([lambda steps=steps: gym.wrappers.TimeLimit(Counter(), steps) for steps in (1, 3)])
    collect_demos(env, lambda obs: np.zeros((2, 1), np.float32), "demos", 5)
    assert sorted(np.diff(read("demos").ends, prepend=0)) == [1, 1, 1, 3, 3]


def test_named_actions_that_have_changed_places_are_refused():
    def game(*names):
        env = Noise(VECTOR, spaces.Discrete(3))
        env.metadata = {"action_names": names}
        return env

    collect_demos(game("wait", "left", "right"), lambda obs: np.ones(1, int), "demos", 1)
    assert len(read("demos", game("rest", "left", "right"))) == 7
    with pytest.raises(UsageError, match="recorded with the actions wait, left, right"):
        read("demos", game("wait", "right", "left"))
