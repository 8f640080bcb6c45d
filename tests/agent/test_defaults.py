"""Settings that nobody chose follow the environment, and all others stay."""

import copy
import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl
from rl.agent.defaults import privileged_keys
from rl.algos.dqn import DQN, DQNConfig
from rl.algos.ppo import PPO, PPOConfig
from rl.algos.sac import SAC, SACConfig
from rl.envs import TorchCartPole, TorchPendulum
from rl.nn.encoders import ImageEncoder
from rl.run.train_config import options_for
from tests.envs.vector.stand_ins import ONE, Mjlab
from tests.run.conftest import command, own_folder_and_one_thread
from tests.toys import Shifts

__all__ = ["command", "own_folder_and_one_thread"]
OLD_RUN = Path(__file__).parents[1] / "fixtures/simulators/format-2-many-lanes"


def has(config, **values):
    return {name: getattr(config, name) for name in values} == values


def test_ppo_on_many_lanes_takes_short_rollouts_at_a_rate_that_follows_the_kl():
    agent = PPO(TorchCartPole(1024))
    assert has(agent.config, rollout_length=24, batch_size=6144, epochs=5, desired_kl=0.01, stagger_episodes=True)
    assert agent.collect() == 24 * 1024


def test_sac_on_many_lanes_takes_four_large_gradient_steps_for_each_step():
    config = SAC(TorchPendulum(1024)).config
    assert has(config, update_period=1, gradient_steps=4)
    assert has(config, batch_size=1024, learning_starts=32 * 1024, buffer_size=1_024_000)


def test_a_schedule_lasts_as_many_steps_of_each_lane():
    assert DQN(TorchCartPole(64)).config.epsilon.steps == 2 * DQNConfig().epsilon.steps


def test_few_lanes_change_nothing():
    assert PPO(TorchCartPole(32)).config == PPOConfig() and SAC(TorchPendulum(32)).config == SACConfig()


@pytest.mark.parametrize(
    "config",
    [
        PPOConfig(epochs=10, lr=3e-4),
        PPOConfig.from_dict({"epochs": 10, "lr": 3e-4}),
        dataclasses.replace(PPOConfig(epochs=10), lr=3e-4),
        getattr(copy, "replace", dataclasses.replace)(PPOConfig(lr=3e-4), epochs=10),  # from Python 3.13 on
        pickle.loads(pickle.dumps(PPOConfig(epochs=10, lr=3e-4))),
        copy.deepcopy(PPOConfig(epochs=10, lr=3e-4)),
        rl.preset("ppo", "CartPole-v1", epochs=10, lr=3e-4, num_envs=None),
    ],
)
def test_a_value_that_was_given_stays_even_if_it_is_the_usual_default(config):
    assert has(PPO(TorchCartPole(256), config).config, epochs=10, lr=3e-4, desired_kl=None, rollout_length=24)


def test_a_preset_that_chose_the_copies_of_a_game_keeps_its_sizes():
    def game():
        return Shifts({name: [(0, 2, "truncated")] for name in "abcd"})

    config = rl.preset("ppo", "simple_spread_v4")
    agent = PPO(game, config)
    assert agent.env.num_envs == 40 and has(agent.config, rollout_length=125, batch_size=750)
    assert has(PPO(game, dataclasses.replace(config, num_envs=16)).config, rollout_length=64, batch_size=1024)


def test_a_subclass_keeps_its_own_default():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Patient(PPOConfig):
        rollout_length: int = 100
        lr: float = 1e-5

    assert has(PPO(TorchCartPole(64), Patient()).config, rollout_length=100, batch_size=1600, lr=1e-5, desired_kl=None)


def test_a_checkpoint_keeps_what_was_fitted(tmp_path):
    rl.save(agent := PPO(TorchCartPole(64)), tmp_path / "saved")
    assert rl.load(tmp_path / "saved", TorchCartPole(64)).config == agent.config != PPOConfig()


def test_logs_and_evaluations_follow_the_lanes():
    agent = PPO(Mjlab(320))
    assert has(options_for(agent, {}), log_period=10_000, eval_period=250_000, eval_episodes=100)
    assert has(options_for(agent, {"log_period": 1000, "eval_episodes": 5}), log_period=1000, eval_episodes=5)


@pytest.mark.parametrize(
    ("keys", "hidden"),
    [
        ("policy critic", ("critic",)),
        ("state privileged_state teacher", ("privileged_state", "teacher")),
        ("obs privilegedObs CRITIC_OBS", ("CRITIC_OBS", "privilegedObs")),
        ("state criticality", ()),
        ("critic", ()),
    ],
)
def test_which_groups_are_privileged(keys, hidden):
    assert privileged_keys(spaces.Dict(dict.fromkeys(keys.split(), ONE))) == hidden


class DepthAndCritic(gym.Env):
    observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (8, 8, 1)), critic=ONE)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        obs = {"policy": np.ones((8, 8, 1), np.float32), "critic": np.ones(1, np.float32)}
        return obs, 1.0, True, False, {}


def test_a_run_of_the_last_release_keeps_its_settings_and_its_networks(command):
    """It was trained on 40 lanes, and its actor saw both groups, flattened."""
    stored = json.loads((shutil.copytree(OLD_RUN, Path("run")) / "run.json").read_text())
    command("resume", "run", "--steps", 160, "--env", f"{__name__}:DepthAndCritic")
    now, agent = json.loads(Path("run/run.json").read_text()), rl.load("run", DepthAndCritic)
    assert stored["config"].items() <= now["config"].items() and stored["train"].items() <= now["train"].items()
    assert agent.steps == 160 and has(agent.config, desired_kl=None, stagger_episodes=False, critic_only=())
    for policy in agent.policy, rl.load_policy(OLD_RUN):
        assert "critic" in policy.actor_space.spaces and ImageEncoder not in map(type, policy.modules())
    assert ImageEncoder in map(type, PPO(DepthAndCritic).policy.modules())
