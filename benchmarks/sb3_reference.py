"""SB3's SAC on HalfCheetah-v4 with the settings of our preset, for `benchmarks.learning`."""

from pathlib import Path

import gymnasium as gym
from stable_baselines3 import SAC
from stable_baselines3.common.monitor import Monitor

STEPS = 100_000


def trained_actor(seed: int, folder: Path):
    """Trains, unless `folder` already has the model, and returns an actor for `rl_evaluate`."""
    if not (folder / "model.zip").exists():
        folder.mkdir(parents=True, exist_ok=True)
        env = Monitor(gym.make("HalfCheetah-v4"), str(folder))
        model = SAC("MlpPolicy", env, learning_rate=1e-3, batch_size=128, learning_starts=5_000, seed=seed)
        model.learn(STEPS).save(folder / "model.zip")
    model = SAC.load(folder / "model.zip")
    return lambda obs: model.predict(obs.numpy(), deterministic=True)[0]
