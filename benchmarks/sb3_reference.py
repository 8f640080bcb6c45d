"""Trains SB3's SAC on HalfCheetah-v4 with the settings of our preset, for `benchmarks.learning`."""

import sys
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.monitor import Monitor


def train(seed: int, folder: Path) -> None:
    torch.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    env = Monitor(gym.make("HalfCheetah-v4"), str(folder))
    model = SAC("MlpPolicy", env, learning_rate=1e-3, batch_size=128, learning_starts=5_000, seed=seed)
    model.learn(100_000).save(folder / "model.zip")


if __name__ == "__main__":
    train(int(sys.argv[1]), Path(sys.argv[2]))
