"""A method against forgetting of your own, in a loop of your own.

After each task, some of its observations are kept with the policy's answers to them, and later tasks pay for
moving away from those answers (policy distillation, as in CLEAR by Rolnick et al., 2019).
"""

import functools
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.continual import Method, MethodConfig


class Sorting(gym.Env):
    """Say whether a number is positive. The second task shows its own label and wants the opposite answer."""

    observation_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, task: int):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.array([self.np_random.uniform(-1, 1), 2 * self.task - 1], np.float32)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == (self.obs[0] > 0) ^ self.task), True, False, {}


@dataclass(frozen=True, kw_only=True)
class DistillationConfig(MethodConfig):
    penalty_weight: float = 1.0
    """The weight of the KL divergence from the old answers."""


class Distillation(Method):
    method_config = DistillationConfig
    memories: tuple = ()  # tensors in tuples and dicts, so they are saved with the agent

    def end_task(self) -> None:
        super().end_task()
        (states,) = self.sample_states(1, 128)
        self.memories += ((states, self.distribution(states).log_probs.detach()),)

    def penalty(self, batch: dict[str, torch.Tensor]) -> torch.Tensor | None:
        divergences = []
        for (states, then), head in zip(self.memories, self.heads, strict=True):
            now = self.distribution(states, head).log_probs
            divergences.append((then.exp() * (then - now)).sum(1).mean())
        return self.config.penalty_weight * sum(divergences) if divergences else None


def main(steps: int = 6000, penalty_weight: float = 1.0) -> list[float]:
    """Returns the final accuracy on each task. Both have one head, so the second overwrites the first if it may."""
    tasks = [functools.partial(Sorting, task) for task in (0, 1)]
    config = PPOConfig(
        num_envs=16, rollout_length=16, batch_size=128, epochs=4, lr=3e-3, entropy_coef=0.3, activation="relu"
    )
    agent = Distillation.on(PPO)(tasks[0], config, seed=0, head_per_task=False, penalty_weight=penalty_weight)
    for task in tasks:
        agent.begin_task(task, steps)
        while agent.steps < agent.task_end:
            agent.collect()
            agent.update()
        agent.end_task()
    return [rl.rl_evaluate(env, agent.policy_of(task), 200, seed=0)["mean_reward"] for task, env in enumerate(tasks)]


if __name__ == "__main__":
    print(f"accuracy on each task: {main()} with the penalty, {main(penalty_weight=0)} without")
