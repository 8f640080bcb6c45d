"""Environments that only the benchmarks use."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space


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


class Drifters(gym.vector.VectorEnv):
    """A linear system with a legged robot's 48 observations and 12 actions. It takes almost no time."""

    OBSERVATIONS, ACTIONS, TIME_LIMIT = 48, 12, 200
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, lanes, device):
        self.num_envs, self.device = lanes, torch.device(device)
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (self.OBSERVATIONS,))
        self.single_action_space = gym.spaces.Box(-1, 1, (self.ACTIONS,))
        self.observation_space = batch_space(self.single_observation_space, lanes)
        self.action_space = batch_space(self.single_action_space, lanes)
        self.state = torch.zeros(lanes, self.OBSERVATIONS, device=device)
        self.steps_left = torch.arange(lanes, device=device) % self.TIME_LIMIT + 1

    def reset(self, *, seed=None, options=None):
        self.state = torch.randn_like(self.state)
        return self.state, {}

    def step(self, actions):
        """Each action pushes four of the coordinates, and all should be near 0."""
        last = torch.lerp(self.state, 5 * actions.repeat(1, 4), 0.02)
        error = last.abs().mean(1)
        has_strayed, is_late = error > 2, self.steps_left == 1
        goes_on = ~(has_strayed | is_late)
        self.state = torch.where(goes_on[:, None], last, torch.randn_like(last))
        self.steps_left = torch.where(goes_on, self.steps_left - 1, self.TIME_LIMIT)
        return self.state, -error, has_strayed, is_late, {"final_obs": last}
