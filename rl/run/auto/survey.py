"""Plays a few random episodes, to see what kind of task an environment is."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl.algos.ppo import PPO, PPOConfig
from rl.common.tree import Array, to_numpy
from rl.data.replay.buffer import BatchedReplayBuffer, ReplayBuffer
from rl.data.replay.manager import ReplayBufferDataManager
from rl.envs.vector.base import VecEnv
from rl.errors import UsageError
from rl.nn.encoders import has_image
from rl.run.auto.recording import Played, Recording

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
    played: Played = field(repr=False)

    @property
    def length(self) -> int:
        """The median episode's. Where none ended, a lower bound."""
        return int(np.median(self.lengths)) if self.lengths else self.steps

    @property
    def return_error(self) -> float:
        return float(np.std(self.returns) / max(len(self.returns) - 1, 1) ** 0.5)

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if name not in ("played", "lengths", "returns")}
        mean_return = float(np.mean(self.returns)) if self.returns else None
        return figures | {"episodes": len(self.lengths), "length": self.length, "return": mean_return}


def survey(env: VecEnv, budget: int, *, may_time: bool, masks: bool) -> Survey:
    """`budget` is the run's steps. A longer run can afford a closer look."""
    fewest = min(max(budget // 20, FEWEST_STEPS), MOST_STEPS)
    rewards: list[Array] = []
    costs, episodes, began = [], [], time.monotonic()
    with contextlib.closing(_random_agent(env, masks)) as agent:
        seconds, recording = agent.data.collector.stopwatch.seconds, Recording(agent)
        while not (may_time and rewards and time.monotonic() - began > MOST_SECONDS):
            before, count = seconds["environment"], agent.collect()
            costs.append((seconds["environment"] - before) / count)
            rewards.append(to_numpy(agent.data.some_steps(count)["reward"]).ravel())
            episodes += agent.episodes
            each_lane = STEPS_AT_A_TIME * len(rewards)
            if each_lane >= MOST_STEPS or (len(episodes) >= max(EPISODES, env.num_envs) and agent.steps >= fewest):
                break
        has_masks = agent.data.collector.mask is not None
    reward = np.concatenate(rewards).astype(float)
    return Survey(
        steps=each_lane,
        lengths=[episode.length for episode in episodes],
        returns=[episode.reward for episode in episodes],
        largest_reward=float(np.abs(reward).max()),
        typical_reward=float(np.sqrt(np.square(reward).mean())),
        informative_share=float(1 - np.unique(reward, return_counts=True)[1].max() / len(reward)),
        has_masks=has_masks,
        step_seconds=min(costs) * may_time,  # other work on the machine has disturbed the least one least
        played=recording.played(),
    )


def hindsight_obstacle(env: VecEnv, seen: Survey | None, masks: bool) -> str:
    """Why hindsight is not sure to be right, if it isn't, from as much random play again as the survey's."""
    if seen is None:
        return (
            "hindsight is off, since a live game's compute_reward can't be tried first: to try, set --hindsight future"
        )
    length = min(seen.steps, -(-FEWEST_STEPS // env.num_envs))
    buffer = BatchedReplayBuffer(*[ReplayBuffer(length, env.properties.stack_size or 1) for _ in range(env.num_envs)])
    with contextlib.closing(_random_agent(env, masks)) as agent:
        try:
            data = ReplayBufferDataManager(
                buffer, env, agent.act, agent.device, 0, length, seed=0, hindsight="future", use_action_masks=masks
            )
            data.step_until_update()
            data.sample(1)
        except UsageError as error:
            return str(error)
    assert data.hindsight is not None
    if read := data.hindsight.infos_read:
        return (
            f"hindsight is off, since it needs {read[0]} to be the same for every goal: if so, set --hindsight future"
        )
    if data.hindsight.outcomes.ends.rest_on_rewards and seen.informative_share > 0.5:
        return "hindsight is off, since dense rewards don't show where a goal ends an episode: add compute_terminated"
    return ""


def _random_agent(env: VecEnv, masks: bool) -> PPO:
    """A new PPO agent acts at random, and knows every kind of action, mask and vector environment."""
    settings: dict[str, Any] = {"image_features": 1} if has_image(env.single_observation_space) else {}
    settings |= {"rollout_length": STEPS_AT_A_TIME, "hidden": (), "use_action_masks": masks}
    return PPO(env, PPOConfig.from_dict(settings), seed=0, device=env.properties.device or "cpu")
