"""A curiosity bonus by random network distillation (Burda et al., 2019), in a corridor with one far reward."""

import gymnasium as gym
import torch
from torch import nn

from rl.algos.ppo import PPO, PPOConfig

LENGTH = 40


class Corridor(gym.Env):
    """Action 1 goes a cell on and action 0 goes back to the start. Only the last cell pays."""

    observation_space = gym.spaces.Discrete(LENGTH + 1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.steps = 0, 0
        return self.cell, {}

    def step(self, action):
        self.cell, self.steps = (self.cell + 1) * action, self.steps + 1
        return self.cell, float(self.cell == LENGTH), self.cell == LENGTH, self.steps == 2 * LENGTH, {}


def main(steps: int = 30_000, bonus_weight: float = 0.1, seed: int = 0) -> int:
    """Returns how many episodes found the reward."""
    torch.manual_seed(seed)
    agent = PPO(
        Corridor, PPOConfig(num_envs=16, rollout_length=48, batch_size=256, epochs=4, lr=3e-3, gamma=0.9), seed=seed
    )
    target, predictor = nn.Embedding(LENGTH + 1, 8), nn.Embedding(LENGTH + 1, 8)
    optimizer = torch.optim.SGD(predictor.parameters(), lr=0.5)
    found = 0
    while agent.steps < steps:
        agent.collect()
        found += sum(episode.reward > 0 for episode in agent.episodes)

        rollout = agent.data.storage.batch
        for _ in range(10):
            surprise = (predictor(rollout["obs"]) - target(rollout["obs"]).detach()).square().mean(1)
            optimizer.zero_grad()
            surprise.mean().backward()
            optimizer.step()
        rollout["reward"] += bonus_weight * surprise.detach()
        agent.data.compute_advantages()

        agent.update()
    return found


if __name__ == "__main__":
    print(f"rewards found: {main()} with curiosity, {main(bonus_weight=0)} without")
