"""Small environments whose every transition can be worked out by hand."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Counter(gym.Env):
    """Observes the number of steps since its reset. `length` may be a list, with one for each episode in turn."""

    metadata = {"render_modes": ["rgb_array"]}
    observation_space = spaces.Box(0, 1e6, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0, ending="truncated", render_mode=None):
        self.lengths, self.rewards = np.atleast_1d(length).tolist(), np.atleast_1d(reward).tolist()
        self.ending, self.render_mode = ending, render_mode
        self.count = self.resets = self.closes = 0
        self.actions = []

    def observe(self):
        return np.array([self.count], np.float32)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        self.resets += 1
        return self.observe(), self.info()

    def step(self, action):
        self.count += 1
        self.actions.append(np.array(action).tolist())
        length, reward = (values[(self.resets - 1) % len(values)] for values in (self.lengths, self.rewards))
        ended = self.count >= length
        terminated, truncated = ended and self.ending != "truncated", ended and self.ending != "terminated"
        return self.observe(), reward, terminated, truncated, self.info()

    def render(self):
        return np.full((16, 16, 3), 40 * self.count % 256, np.uint8)

    def close(self):
        self.closes += 1


def counter(*args, **changes):
    """A `Counter` with some attributes replaced. Functions become methods."""
    return type("Toy", (Counter,), changes)(*args)


class ReusingCounter(Counter):
    """Returns one array and one info every time, and scribbles on the action that it is given."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._obs, self._info = np.zeros(1, np.float32), {"count": np.zeros(1)}

    def observe(self):
        self._obs[:] = self.count
        return self._obs

    def info(self):
        self._info["count"][:] = self.count
        return self._info

    def step(self, action):
        outcome = super().step(action)
        action[:] = -99
        return outcome


class NestedCounter(Counter):
    observation_space = spaces.Dict(
        {
            "image": spaces.Box(0, 255, (6, 6, 3), np.uint8),
            "parts": spaces.Tuple([spaces.Discrete(100, start=-1), spaces.Box(0, 100, (2,), np.float64)]),
        }
    )

    def observe(self):
        return {"parts": (self.count, np.full(2, self.count / 2)), "image": np.full((6, 6, 3), self.count, np.uint8)}


class MaskedCounter(Counter):
    """Only the action `count % 3` is legal."""

    action_space = spaces.Discrete(3)

    def legal(self):
        return np.arange(3) == self.count % 3

    def info(self):
        return {"action_mask": self.legal()}


class GoalCounter(Counter):
    """Achieves `(tag, episode, count)`, and is asked for a goal that it never reaches."""

    observation_space = spaces.Dict(
        {name: spaces.Box(-1, 1e6, (3,)) for name in ("observation", "achieved_goal", "desired_goal")}
    )

    def __init__(self, length=3, tag=0):
        super().__init__(length, reward=-1.0)
        self.tag = tag

    def observe(self):
        here = np.array([self.tag, self.resets, self.count], np.float32)
        return {"observation": here, "achieved_goal": here, "desired_goal": np.full(3, -1, np.float32)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class OldCounter:
    """The old API, with no base class."""

    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, *args, **kwargs):
        self.inner, self.seeds = Counter(*args, **kwargs), []

    def seed(self, seed):
        self.seeds.append(seed)

    def reset(self):
        return self.inner.reset()[0]

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.inner.step(action)
        return obs, reward, terminated or truncated, {"TimeLimit.truncated": truncated and not terminated}

    def render(self, mode="human"):
        return self.inner.render() if mode == "rgb_array" else None


class SB3Style:
    """A vector environment with the shape of SB3's."""

    def __init__(self, factories):
        self.envs = [factory() for factory in factories]
        self.num_envs = len(self.envs)
        self.observation_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space

    def reset(self):
        return np.stack([env.reset()[0] for env in self.envs])

    def step(self, actions):
        rows = []
        for env, action in zip(self.envs, actions, strict=True):
            obs, reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                info = {**info, "terminal_observation": obs, "TimeLimit.truncated": truncated and not terminated}
                obs, _ = env.reset()
            rows.append((obs, reward, terminated or truncated, info))
        obs, rewards, ended, infos = zip(*rows, strict=True)
        return np.stack(obs), np.array(rewards), np.array(ended), list(infos)

    def get_images(self):
        return [env.render() for env in self.envs]

    def close(self):
        pass


class Shifts:
    """A PettingZoo parallel environment, where `shifts` has each agent's (first step, steps, how it ends).

    An agent observes its number and its steps so far, and its reward is its number, from 1.
    """

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, shifts=None, render_mode=None):
        self.shifts = shifts or {
            "late": [(2, 3, "truncated")],
            "early": [(0, 2, "terminated")],
            "twice": [(0, 1, "truncated"), (3, 1, "terminated")],
            "never": [],
        }
        self.possible_agents, self.render_mode, self.closes = list(self.shifts), render_mode, 0

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.array([self.possible_agents.index(agent) + 1, self.ages[agent]], np.float32)

    def arrivals(self):
        for agent, shifts in self.shifts.items():
            for first, length, ending in shifts:
                if first == self.time:
                    self.agents.append(agent)
                    self.ages[agent], self.ends[agent] = 0, (length, ending)
                    yield agent

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.ages, self.ends = 0, [], {}, {}
        return {agent: self.observe(agent) for agent in self.arrivals()}, {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        for agent in actions:
            self.ages[agent] += 1
        ended = {agent: self.ends[agent][1] for agent in actions if self.ages[agent] == self.ends[agent][0]}
        self.agents = [agent for agent in self.agents if agent not in ended]
        present = [*actions, *self.arrivals()]
        return (
            {agent: self.observe(agent) for agent in present},
            {agent: (self.possible_agents.index(agent) + 1) * (agent in actions) for agent in present},
            {agent: ended.get(agent) == "terminated" for agent in present},
            {agent: ended.get(agent) == "truncated" for agent in present},
            {agent: {"time": self.time} for agent in present},
        )

    def render(self):
        return np.full((16, 16, 3), 40 * self.time, np.uint8)

    def close(self):
        self.closes += 1


class Echoes:
    """Three agents must each repeat a cue of their own, and a wrong one is out. The third joins after two steps.

    Perfect play earns 6, 6 and 4. The mask in the observation rules out one wrong action.
    """

    metadata, possible_agents = {}, ["a", "b", "c"]

    def observation_space(self, agent):
        return spaces.Dict(cue=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agents):
        self.cues = {agent: int(self.rng.integers(3)) for agent in agents}
        masks = {agent: (np.arange(3) != (cue + 1) % 3).astype(np.int8) for agent, cue in self.cues.items()}
        return {agent: {"cue": cue, "action_mask": masks[agent]} for agent, cue in self.cues.items()}

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.time, self.agents = 0, ["a", "b"]
        return self.observe(self.agents), {}

    def step(self, actions):
        assert all(action != (self.cues[agent] + 1) % 3 for agent, action in actions.items())
        self.time += 1
        rewards = {agent: float(action == self.cues[agent]) for agent, action in actions.items()}
        joining = ["c"] * (self.time == 2)
        self.agents = [agent for agent in actions if rewards[agent] and self.time < 6] + joining
        terminated = {agent: not reward for agent, reward in rewards.items()}
        return self.observe([*actions, *joining]), rewards, terminated, dict.fromkeys(actions, self.time == 6), {}


def zero_actor(obs):
    while not isinstance(obs, torch.Tensor):
        obs = next(iter(obs.values() if isinstance(obs, dict) else obs))
    return torch.zeros(len(obs), dtype=torch.int64)


def zero_act_fn(obs):
    action = zero_actor(obs)
    return {"action": action, "value": action.float()}
