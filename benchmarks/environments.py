"""Environments that only the benchmarks use."""

import gymnasium as gym
import numpy as np


def cartpole_without_velocities() -> gym.Env:
    """Position and angle alone, so that a policy must remember to know how they are changing."""
    env = gym.make("CartPole-v1")
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


class FindTheDot(gym.Env):
    """4x84x84 frames with a bright square in one of four quarters; naming the quarter earns 1.

    A step costs almost nothing, so that a comparison of speed is one of the libraries and not of an emulator.
    """

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, length=16):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.quarter)
        self.steps += 1
        return self.observe(), reward, self.steps == self.length, False, {}

    def observe(self):
        self.quarter, down, right = self.np_random.integers([4, 22, 22])
        top, left = 42 * (self.quarter // 2) + down, 42 * (self.quarter % 2) + right
        frames = np.zeros((4, 84, 84), np.uint8)
        frames[:, top : top + 20, left : left + 20] = 255
        return frames
