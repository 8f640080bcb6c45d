"""Tiny tasks, each of which needs one feature."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rl
from rl.run.algorithms import ALGORITHMS

CONTINUOUS = ["ppo", "a2c", "ddpg", "td3", "sac", "tqc", "crossq", "flashsac"]
DISCRETE = ["ppo", "a2c", "dqn", "discrete-sac"]
ON_POLICY = "ppo", "a2c"


def make_agent(algo, env, *, seed=0, networks=None, device="cpu", **changes):
    """A small agent that updates early."""
    has_own_heads = networks and networks.actor and (networks.critic or algo == "dqn")
    settings = {"num_envs": 2} | ({} if has_own_heads else {"hidden": (16,)})
    if algo in ON_POLICY:
        settings |= {"rollout_length": 8} | ({"batch_size": 8, "epochs": 2} if algo == "ppo" else {})
    else:
        settings |= {"learning_starts": 10, "batch_size": 8, "buffer_size": 5000, "gradient_steps": 1}
    kind = ALGORITHMS[algo]
    return kind(env, kind.config_class(**settings | changes), seed=seed, networks=networks, device=device)


def learn(agent, steps):
    while agent.steps < steps:
        agent.collect()
        metrics = agent.update()
    return metrics


def score(env, agent, episodes=50):
    return rl.rl_evaluate(env, agent.policy, episodes, seed=123)["mean_reward"]


class AnySpace(gym.Env):
    """Random observations. Insists on legal actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action) > 0), False, self.steps == 7, {}


class Echo(gym.Env):
    """One step: answer the cue of 0 or 1 with the first or the last action."""

    def __init__(self, action_space, offset=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.action_space, self.offset = action_space, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return np.float32([self.offset + self.cue]), {}

    def step(self, action):
        space = self.action_space
        if isinstance(space, spaces.Box):
            wanted = space.low + (0.2 + 0.6 * self.cue) * (space.high - space.low)
            reward = 1 - 2 * np.mean(np.abs(action - wanted) / (space.high - space.low))
        else:
            last = 1 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", getattr(space, "n", 0)) - 1
            reward = np.mean(action == getattr(space, "start", 0) + self.cue * last)
        return np.float32([self.offset]), float(reward), True, False, {}


class RememberTheCue(gym.Env):
    """The cue shows on the first step only, and is asked for on the fourth. Action 2 is masked, and fatal."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, masked=False):
        self.action_space = spaces.Discrete(3 if masked else 2)
        self.info = {"action_mask": np.array([1, 1, 0], np.int8)} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), self.info

    def step(self, action):
        assert action != 2
        self.steps += 1
        done = self.steps == 4
        return np.float32([0, self.steps == 3]), float(done and action == self.cue), done, False, self.info


class PickALegalOne(gym.Env):
    """Two of 20 actions are legal, and the observation doesn't say which. The higher pays."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(20)

    def action_masks(self):
        return np.isin(np.arange(20), self.legal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.legal = self.np_random.choice(20, 2, replace=False)
        return 0, {}

    def step(self, action):
        assert action in self.legal
        return 0, float(action == self.legal.max()), True, False, {}


class FindTheDot(gym.Env):
    """Say which half of a 12x12 picture the dot is in. With `nested`, repeat a flag beside it too."""

    action_space = spaces.Discrete(4)

    def __init__(self, nested=False):
        self.nested = nested
        picture = spaces.Box(0, 255, (12, 12, 3), np.uint8)
        parts = {"picture": picture, "rules": spaces.Tuple([spaces.Discrete(2)])}
        self.observation_space = spaces.Dict(parts) if nested else picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        row, column, flag = self.np_random.integers([6, 6, 1 + self.nested])
        picture = np.zeros((12, 12, 3), np.uint8)
        picture[2 * row : 2 * row + 2, 2 * column : 2 * column + 2] = 255
        self.answer = int(column >= 3) + 2 * flag
        self.obs = {"picture": picture, "rules": (flag,)} if self.nested else picture
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.answer), True, False, {}


class BitFlipping(gym.Env):
    def __init__(self, bits=10):
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(bits) for key in ("achieved_goal", "desired_goal")}
        )

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.state, self.goal), self.steps = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8), 0
        return {"achieved_goal": self.state, "desired_goal": self.goal}, {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.state, self.goal, {})
        obs = {"achieved_goal": self.state, "desired_goal": self.goal}
        return obs, reward, reward == 0, self.steps == self.bits, {"is_success": reward == 0}


class LateReward(gym.Env):
    """The first action decides the reward, which comes five steps later."""

    observation_space = spaces.Discrete(12)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.choice = action if self.steps == 0 else self.choice
        self.steps += 1
        # The wrong choice pays a little at once.
        reward = 0.3 * (self.steps == 1 and not self.choice) + (self.steps == 5 and self.choice)
        return self.steps + 6 * self.choice, float(reward), self.steps == 5, False, {}
