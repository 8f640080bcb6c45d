"""Data of another environment is refused, and that of the same one is not."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import rl
from rl.algos.dqn import DQN, DQNConfig
from rl.data.demos.buffer import DemoBuffer
from rl.envs import EnvRecipe, ensure_vec_env
from rl.errors import UsageError
from tests.demos.support import Counter, at_random, idle, needs_minari, offline_agent, read

pytestmark = needs_minari


class Level(Counter):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, wind=0.0, size=(2, 3), level=None, render_mode=None, source=0):
        pass


class Live(Level):
    metadata = {"render_modes": [], "live": True}


def make_level(wind=0.0):
    return Level(wind)


@pytest.fixture(autouse=True)
def ids(monkeypatch):
    for name, kind in ("Level-v0", Level), ("Level-v1", Level), ("Live-v0", Live):
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, f"{__name__}:{kind.__name__}"))


def level(name="Level-v1", **args):
    return EnvRecipe(name, args=args)


def made(**args):
    return lambda: gym.make("Level-v1", disable_env_checker=True, **args)


@pytest.mark.parametrize(
    ("recorded", "used", "cause"),
    [
        (level(wind=1), level(), "recorded with wind=1, and this environment has wind=0.0"),
        (level(), made(wind=1), "recorded with wind=0.0, and this environment has wind=1"),
        (made(size=(2, 4)), level(), "size"),
        (level(source=1), level(source=2), "source"),
        (level(f"{__name__}:make_level", wind=np.inf), level(f"{__name__}:make_level"), "wind"),
        (EnvRecipe("Level-v1", args={"wind": 1}, frame_stack=2), EnvRecipe("Level-v1", frame_stack=2), "wind"),
        (level("Level-v0"), level("Level"), "the id Level-v0, and this environment has the id Level-v1"),
        (level(f"{__name__}:make_level"), level(f"{__name__}:Live"), "the id"),
        (EnvRecipe("Level-v1", clip_rewards=True), Counter, "recorded with clip_rewards=True"),
        (lambda: gym.wrappers.ClipReward(Counter(), 0, 1), EnvRecipe("Level-v1", clip_rewards=True), "0 to 1"),
    ],
)
def test_another_environment_is_refused_unless_it_is_meant(recorded, used, cause):
    rl.collect_demos(recorded, idle, "demos", 1)
    with pytest.raises(UsageError, match=f"{cause}.*demos_from_other_env"):
        offline_agent("bc", used, "demos")
    with pytest.raises(UsageError, match=cause):
        rl.collect_demos(used, idle, "demos", 1)
    rl.collect_demos(used, idle, "demos", 1, demos_from_other_env=True)
    with pytest.raises(UsageError, match="episode 0, was recorded"):
        read("demos", used)
    assert len(offline_agent("bc", used, "demos", demos_from_other_env=True).demos) == 6


@pytest.mark.parametrize(
    ("recorded", "used"),
    [
        (level(wind=0, size=[2, 3]), level("Level")),
        (made(size=np.array([2, 3])), EnvRecipe(f"{__name__}:Level-v1", time_limit=9)),
        (level(render_mode="rgb_array"), made(max_episode_steps=9)),
        (level(f"{__name__}:make_level", wind=0), level(f"{__name__}:make_level")),
        (level("Live-v0", source=1), level("Live-v0", source=2)),
    ],
)
def test_the_same_environment_in_other_words_is_accepted(recorded, used):
    for env in recorded, used:
        rl.collect_demos(env, idle, "demos", 1)
    assert len(read("demos", used)) == len(read("demos", recorded)) == 6


def test_a_file_counts_by_its_content_and_not_its_place():
    for name, text in ("here/map.txt", "maze"), ("there/moved.txt", "maze"), ("there/map.txt", "field"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    rl.collect_demos(level(level="here/map.txt"), idle, "demos", 1)
    shutil.rmtree("here")
    assert len(read("demos", level(level=Path("there/moved.txt")))) == 3
    with pytest.raises(UsageError, match="level='here/map.txt'"):
        read("demos", level(level="there/map.txt"))


def test_an_episode_that_was_copied_from_another_environment_is_named():
    rl.collect_demos(level(), idle, "demos", 1), rl.collect_demos(level(wind=2), idle, "others", 1)
    shutil.copytree("others/data/0", "demos/data/7")
    with pytest.raises(UsageError, match="episode 7, was recorded with wind=2"):
        read("demos", level())


def test_environments_in_other_processes_are_compared_too():
    rl.collect_demos(EnvRecipe("Pendulum-v1", args={"g": 1}, time_limit=2), idle, "demos", 1)
    for make in (
        lambda: ensure_vec_env(EnvRecipe("Pendulum-v1"), workers=1),
        lambda: ensure_vec_env(lambda: gym.make_vec("Pendulum-v1", 1, "async")),
    ):
        with pytest.raises(UsageError, match="g=1, and"):
            DemoBuffer("demos", env := make(), 0)
        env.close()


def test_the_flag_is_stored_with_the_run(command, mistake):
    rl.collect_demos(level(wind=1), idle, "demos", 1)
    words = "train", "bc", "Level-v1", "--demos", "demos", "--hidden", 4, "--steps", 10, "--no-progress", "--out", "run"
    assert "--demos-from-other-env" in mistake(*words) and not Path("run").exists()
    command(*words, "--demos-from-other-env")
    command("resume", "run", "--steps", 20)


@pytest.mark.parametrize(
    ("env", "highest"),
    [
        (lambda: gym.wrappers.vector.ClipReward(gym.vector.SyncVectorEnv([Counter]), -2, 2), 2),
        (EnvRecipe("Level-v1", clip_rewards=True), 1),
        (lambda: gym.wrappers.ClipReward(Counter(), None, 2), 2),
    ],
)
def test_raw_rewards_are_clipped_as_the_environments_are(env, highest):
    rl.collect_demos(Counter, idle, "demos", 2)
    for demos in "demos", at_random(Counter(), 2):
        buffer = read(demos, env)
        assert buffer.transitions(np.arange(3), 2, 1.0)["reward"].tolist() == [1 + highest, 2 * highest, highest]
        assert buffer.returns().tolist() == [6, 10] and buffer.digest == read(demos).digest
    with pytest.raises(UsageError, match="recorded with clip_rewards=False"):
        rl.collect_demos(env, idle, "demos", 1)


def test_the_atari_recipe_counts_as_clipping():
    pytest.importorskip("ale_py")
    atari = EnvRecipe("PongNoFrameskip-v4", time_limit=2)
    (episode,) = at_random(atari(), 1)
    assert read([episode | {"rewards": [50]}], atari).rewards.tolist() == [1]
    rl.collect_demos(atari, lambda obs: np.zeros(1, int), "demos", 1)
    with pytest.raises(UsageError, match="atari=True and clip_rewards=True"):
        read("demos", EnvRecipe(atari.id, atari=False, resize=(84, 84), grayscale=True, frame_stack=4))


class Windy(Counter):
    def __init__(self, wind=0.0):
        self.wind = wind


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (lambda: Windy(2.0), "wind=1.0, and this environment has wind=2.0"),
        (Level, "the class Windy"),
        (lambda: gym.wrappers.TransformReward(Windy(1.0), np.sign), "no reward wrapper"),
    ],
)
def test_an_environment_with_no_id_is_known_by_its_class_arguments_and_reward_wrappers(env, words):
    rl.collect_demos(lambda: Windy(1.0), idle, "demos", 2)
    assert len(read("demos", lambda: Windy(1.0)))
    with pytest.raises(UsageError, match=words):
        read("demos", env)


def test_infos_in_replay_batches_are_refused_at_once():
    rl.collect_demos("CartPole-v1", lambda obs: {"action": torch.zeros(1, dtype=torch.long)}, "demos", 1)
    with pytest.raises(UsageError, match="demos have no infos"):
        DQN("CartPole-v1", DQNConfig(step_info_keys=("cost",)), demos="demos")
