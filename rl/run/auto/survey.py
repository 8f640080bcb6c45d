"""Plays a few random episodes, to see what kind of task an environment is."""

import contextlib
import time
from dataclasses import dataclass

import numpy as np

from rl.algos.ppo import PPO, PPOConfig
from rl.common.tree import Array, to_numpy
from rl.envs.vector import VecEnv
from rl.nn.encoders import has_image

EPISODES, FEWEST_STEPS, MOST_STEPS, MOST_SECONDS = 5, 1000, 5000, 20.0
STEPS_AT_A_TIME = 25


@dataclass(frozen=True, kw_only=True)
class Survey:
    steps: int
    lengths: list[int]
    returns: list[float]
    largest_reward: float
    """In size, as is `typical_reward`, the root mean square."""
    typical_reward: float
    informative_share: float
    """The share of steps whose reward is not the commonest one."""
    has_masks: bool
    step_seconds: float
    """What one transition costs the environment."""

    @property
    def length(self) -> int:
        """The median episode's. Where none ended, a lower bound."""
        return int(np.median(self.lengths)) if self.lengths else self.steps


def survey(env: VecEnv, *, may_time: bool) -> Survey:
    """A new PPO agent acts at random, and knows every kind of action, mask and vector environment."""
    settings = {"image_features": 1} if has_image(env.single_observation_space) else {}
    config = PPOConfig.from_dict({"rollout_length": STEPS_AT_A_TIME, "hidden": (), **settings})
    rewards: list[Array] = []
    costs, episodes, began = [], [], time.monotonic()
    with contextlib.closing(PPO(env, config, seed=0, device=env.traits.device or "cpu")) as agent:
        seconds = agent.data.collector.stopwatch.seconds
        while not (may_time and rewards and time.monotonic() - began > MOST_SECONDS):
            before, count = seconds["environment"], agent.collect()
            costs.append((seconds["environment"] - before) / count)
            rewards.append(to_numpy(agent.data.storage.batch["reward"]).ravel())
            episodes += agent.episodes
            each_lane = STEPS_AT_A_TIME * len(rewards)
            if each_lane >= MOST_STEPS or (len(episodes) >= EPISODES * env.copies and agent.steps >= FEWEST_STEPS):
                break
        has_masks = agent.data.collector.mask is not None
    reward = np.concatenate(rewards).astype(float)
    return Survey(
        steps=each_lane,
        lengths=[episode.length for episode in episodes],
        returns=[episode.reward for episode in episodes],
        largest_reward=float(np.abs(reward).max()),
        typical_reward=float(np.sqrt(np.square(reward).mean())),
        informative_share=1 - np.unique(reward, return_counts=True)[1].max() / len(reward),
        has_masks=has_masks,
        step_seconds=min(costs) * may_time,  # other work on the machine has disturbed the least one least
    )
