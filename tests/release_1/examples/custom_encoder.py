"""An encoder of your own: Fourier features, with the frequencies learned."""

import tempfile

import gymnasium as gym
import torch
from torch import nn

import rl
from rl.algos.ppo import PPO
from rl.nn import Networks


class FourierEncoder(nn.Module):
    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        self.frequencies = nn.Linear(space.shape[0], 32)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        phase = self.frequencies(obs)
        return torch.cat([phase.sin(), phase.cos()], dim=1)


def main(steps: int = 20_000) -> float:
    networks = Networks(encoder=FourierEncoder)
    agent = PPO("CartPole-v1", rl.preset("ppo", "CartPole-v1", share_encoder=False), seed=0, networks=networks)
    with tempfile.TemporaryDirectory() as folder:
        rl.train(agent, steps, out=folder)
        policy = rl.load_policy(folder, networks=networks)  # a checkpoint holds weights, never code
    return rl.rl_evaluate("CartPole-v1", policy, 5, seed=100)["mean_reward"]


if __name__ == "__main__":
    print(f"mean return {main():.0f}")
