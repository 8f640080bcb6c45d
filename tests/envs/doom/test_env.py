import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rl.envs.doom import DoomEnv
from rl.envs.doom.scenarios import SCENARIOS
from rl.errors import EnvError, UsageError

NOOP, FORWARD = 0, 2


def trace(env, actions):
    """Checksums and rewards of an episode that starts from the generator's present state."""
    steps = [zlib.crc32(env.reset()[0])]
    for action in actions:
        obs, reward, terminated, truncated, _ = env.step(action)
        steps.append([zlib.crc32(obs), reward])
        if terminated or truncated:
            break
    return steps


def finish(env, action):
    for length in range(1, 1000):
        obs, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            return length, obs, terminated, truncated, info
    raise AssertionError("the episode never ended")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_scenario_slides_its_frames(make, scenario):
    env = make(f"{scenario}-v0")
    before, _ = env.reset(seed=0)
    assert (before.shape, before.dtype) == ((4, 84, 84, 3), np.uint8)
    assert env.get_wrapper_attr("stack_size") == 4
    assert (before == before[0]).all()
    for _ in range(5):
        obs, reward, *_ = env.step(4 if scenario.startswith("COOM") else env.action_space.n - 2)
        assert np.array_equal(obs[:-1], before[1:])
        assert np.isfinite(reward)
        before = obs
    assert not np.array_equal(obs[0], obs[-1])


def test_passes_gymnasiums_checker(make):
    check_env(make("Doom/basic-v0").unwrapped)


def test_a_time_out_is_truncated_with_a_real_frame(make):
    env = make("Doom/basic-v0", render_mode="rgb_array")
    env.reset(seed=0)
    length, obs, terminated, truncated, info = finish(env, NOOP)
    assert (length, terminated, truncated) == (75, False, True)
    assert obs[-1].mean() == pytest.approx(env.render().mean(), rel=0.05)
    assert env.render().shape == (120, 160, 3) and env.render().mean() > 20
    assert info == {"score": 0, "success": 0, "kills": 0, "health": 100, "ammo": 50}
    assert tuple(info) == env.metadata["info_keys"]
    assert {type(value) for value in info.values()} == {float}
    with pytest.raises(UsageError, match="call reset"):
        env.step(NOOP)


def test_death_is_terminated(make):
    env = make("Doom/health_gathering-v0")
    env.reset(seed=0)
    length, obs, terminated, truncated, info = finish(env, NOOP)
    assert (terminated, truncated) == (True, False)
    assert (info["health"], info["score"]) == (0, 4 * length)
    assert obs[-1].any()


def test_bundled_scenarios_pay_the_maps_reward(make):
    env = make("Doom/basic-v0")
    env.reset(seed=0)
    assert env.step(NOOP)[1] == -4


def test_run_and_gun_is_cooms_task(make):
    env = make("COOM/run_and_gun-v0")
    meanings = env.unwrapped.get_action_meanings()
    assert len(meanings) == 12
    assert [meanings[i] for i in (1, 2, 4, 8)] == ["ATTACK", "MOVE_FORWARD", "TURN_RIGHT", "TURN_LEFT"]
    env.reset(seed=0)
    length, _, _, truncated, info = finish(env, 5)
    assert (length, truncated) == (313, True)
    assert info["score"] == info["kills"] > 0


def test_a_variant_is_another_map(make):
    default, red = (make("COOM/run_and_gun-v0", variant=name) for name in ("default", "red"))
    assert not np.array_equal(default.reset(seed=0)[0], red.reset(seed=0)[0])


@pytest.mark.parametrize("env_id", ["Doom/deadly_corridor-v0", "COOM/run_and_gun-v0", "COOM/pitfall-v0"])
def test_the_generators_state_fixes_an_episode_in_a_new_process_too(make, env_id):
    env = make(env_id)
    env.reset(seed=1)
    trace(env, [FORWARD] * 15)  # leaves the weapon swaying, which a new engine's is not
    state = env.np_random.bit_generator.state
    actions = [FORWARD] * 5 + np.random.default_rng(0).integers(12, size=40).tolist()
    expected = trace(env, actions)
    assert trace(env, actions) != expected

    script = f"""
import json, gymnasium as gym
from tests.envs.doom.test_env import trace
env = gym.make({env_id!r})
env.np_random.bit_generator.state = {state!r}
print(json.dumps(trace(env, {actions!r})))
"""
    root = Path(__file__).parents[3]
    replay = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, check=True)
    assert json.loads(replay.stdout) == expected


@pytest.fixture
def folder(tmp_path):
    """A scenario folder in COOM's layout, made of ViZDoom's own files."""
    bundled = Path(pytest.importorskip("vizdoom").scenarios_path)
    (tmp_path / "chainsaw").mkdir()
    shutil.copy(bundled / "basic.cfg", tmp_path / "chainsaw/conf.cfg")
    for variant in ("default", "hard"):
        shutil.copy(bundled / "basic.wad", tmp_path / f"chainsaw/{variant}.wad")
    return tmp_path


def test_the_folder_may_be_relative(make, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert make("COOM/chainsaw-v0", scenarios=".").reset()[0].any()


def test_a_missing_or_wrong_folder_says_where_to_get_the_maps(folder, monkeypatch):
    monkeypatch.delenv("COOM_SCENARIOS", raising=False)
    for scenarios in (None, folder / "nowhere", folder):
        with pytest.raises(UsageError, match="github.com/TTomilin/COOM"):
            gym.make("COOM/pitfall-v0", scenarios=scenarios)


def test_unknown_names_list_the_known_ones(folder):
    with pytest.raises(UsageError, match="choose from default, hard"):
        gym.make("COOM/chainsaw-v0", scenarios=folder, variant="easy")
    with pytest.raises(UsageError, match="COOM/run_and_gun, .*Doom/basic"):
        DoomEnv("COOM/parkour")
    with pytest.raises(UsageError, match="only one is default"):
        gym.make("Doom/basic-v0", variant="hard")


def test_empty_settings_are_refused(folder):
    (folder / "chainsaw/conf.cfg").write_text("")
    with pytest.raises(UsageError, match="not a ViZDoom settings file"):
        gym.make("COOM/chainsaw-v0", scenarios=folder)


@pytest.mark.parametrize(
    "damage",
    [lambda wad: b"<html>", lambda wad: wad[:-1], lambda wad: wad.replace(b"MAP", b"ART")],
    ids=["foreign", "cut off", "no level"],
)
def test_a_file_that_is_no_map_is_refused(folder, damage):
    path = folder / "chainsaw/default.wad"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match="not a Doom map"):
        gym.make("COOM/chainsaw-v0", scenarios=folder)


@pytest.mark.skipif(os.name != "posix", reason="the engine is tried out on POSIX only")
def test_an_engine_that_cannot_start_is_an_error_and_no_segfault(make, folder):
    path = folder / "chainsaw/default.wad"
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"SCRIPTS\0", b"DECORATE"))
    env = make("COOM/chainsaw-v0", scenarios=folder)
    with pytest.raises(EnvError, match="last printed .*script"):
        env.reset()
    path.write_bytes(whole)
    assert env.reset()[0].any()


def test_a_variant_must_be_a_name(folder):
    with pytest.raises(UsageError, match="variant must be text"):
        gym.make("COOM/chainsaw-v0", scenarios=folder, variant=["hard"])


def test_an_action_out_of_range_is_refused(make):
    env = make("Doom/basic-v0").unwrapped
    env.reset()
    for action in (-1, 6, 1.5, None, np.array([0, 1])):
        with pytest.raises(UsageError, match="0 to 5"):
            env.step(action)
