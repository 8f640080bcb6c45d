"""Training through a sequence of tasks, with a penalty against forgetting.

After each task, some of its observations are kept with the policy's answers to them, and later tasks pay for
moving away from those answers (policy distillation, as in CLEAR by Rolnick et al., 2019).
"""

import functools

import gymnasium as gym
import numpy as np
import torch

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.nn import Evaluation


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


class RememberingPPO(PPO):
    penalty_weight = 1.0
    memories: tuple = ()  # tensors in tuples and dicts, so they are saved with the agent

    def remember_task(self) -> None:
        sample = next(self.data.sampler())
        self.memories += ((sample, self.policy.evaluate(sample).distribution.log_probs.detach()),)

    def loss(self, batch: dict[str, torch.Tensor], evaluation: Evaluation) -> torch.Tensor:
        loss = super().loss(batch, evaluation)
        for sample, then in self.memories:
            now = self.policy.evaluate(sample).distribution.log_probs
            loss = loss + self.penalty_weight * (then.exp() * (then - now)).sum(1).mean()
        return loss


def main(steps: int = 6000, penalty_weight: float = 1.0) -> list[float]:
    """Returns the final accuracy on each task."""
    tasks = [functools.partial(Sorting, task) for task in (0, 1)]
    config = PPOConfig(
        num_envs=16, rollout_length=16, batch_size=128, epochs=4, lr=3e-3, entropy_coef=0.3, activation="relu"
    )
    agent = RememberingPPO(tasks[0], config, seed=0)
    agent.penalty_weight = penalty_weight
    for task in tasks:
        agent.set_env(task, keep_optimizers=False)
        rl.train(agent, agent.steps + steps, progress=False)
        agent.remember_task()
    return [rl.rl_evaluate(task, agent.policy, 200, seed=0)["mean_reward"] for task in tasks]


if __name__ == "__main__":
    print(f"accuracy on each task: {main()} with the penalty, {main(penalty_weight=0)} without")
