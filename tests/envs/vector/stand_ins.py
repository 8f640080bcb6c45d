"""Counters behind the interfaces of other people's simulators, each with the defaults of the version that it names.

A lane observes the steps since its reset, and earns 1 for each. Of every three lanes, the first times out after 5
steps, the second terminates after 3, and the third after 2.
"""

import collections
import math
import types
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

LIMIT, LENGTHS = 5, [5, 3, 2]
ONE = spaces.Box(-np.inf, np.inf, (1,))


class Counters:
    """Writes its rewards, flags and clock in place."""

    def __init__(self, num_envs):
        self.count, self.clock = torch.zeros(num_envs, 1), torch.zeros(num_envs, dtype=torch.long)
        self.reward, (self.fell, self.timed_out) = torch.zeros(num_envs), torch.zeros(2, num_envs, dtype=torch.bool)
        self.falls_at, self.actions = torch.tensor([math.inf, 3, 2]).repeat(num_envs)[:num_envs], []

    def advance(self, actions):
        """Returns the lanes that ended."""
        self.actions.append(torch.as_tensor(actions).clone())
        self.count, _, _ = self.count + 1, self.clock.add_(1), self.reward.fill_(1)
        self.fell.copy_(self.count[:, 0] >= self.falls_at)
        return (self.fell | self.timed_out.copy_(self.clock >= LIMIT)).nonzero()[:, 0]

    def restart(self, lanes=slice(None)):
        self.count = self.count.clone()
        self.count[lanes] = self.clock[lanes] = 0

    def frame(self):
        return np.full((16, 16, 3), 40 * int(self.count[0]), np.uint8)


class IsaacLab2(gym.Env):
    """2.3.2's ManagerBasedRLEnv. Its log stays in the one dict of extras until the next reset."""

    metadata, render_mode = {"render_modes": [None, "human", "rgb_array"], "render_fps": 50}, "rgb_array"
    device, max_episode_length, actor_group = "cpu", LIMIT, "policy"

    def __init__(self, num_envs=3):
        self.num_envs, self.lanes, self.extras, self.closes = num_envs, Counters(num_envs), {}, 0
        self.cfg, self.episode_length_buf = SimpleNamespace(is_finite_horizon=False), self.lanes.clock
        self.single_observation_space = spaces.Dict(dict.fromkeys(self.observe(), ONE))
        self.single_action_space = ONE

    def observe(self):
        return {self.actor_group: self.lanes.count, "critic": self.lanes.count + 100}

    def restart(self, lanes):
        self.extras["log"] = {"Episode_Reward/alive": self.lanes.count[lanes].mean()}
        self.lanes.restart(lanes)

    def reset(self, seed=None, env_ids=None, options=None):
        self.restart(slice(None) if env_ids is None else env_ids)
        return self.observe(), self.extras

    def step(self, actions):
        if len(ended := self.lanes.advance(actions)):
            if getattr(self.cfg, "compute_final_obs", False):
                self.extras["final_obs"] = self.observe()
            self.restart(ended)
        return self.observe(), self.lanes.reward, self.lanes.fell, self.lanes.timed_out, self.extras

    def render(self):
        return self.lanes.frame()

    def close(self):
        self.closes += 1


class IsaacLab3(IsaacLab2):
    """3.0.0's, which gives the final observation if it is asked to."""

    def __init__(self, num_envs=3):
        super().__init__(num_envs)
        self.cfg.compute_final_obs = False


class Mjlab:
    """1.6.1's ManagerBasedRlEnv, which is no Gymnasium environment and has spaces of its own."""

    metadata, render_mode = IsaacLab2.metadata, "rgb_array"
    device, max_episode_length, actor_group = "cpu", LIMIT, "actor"
    observe, restart, render, close = IsaacLab2.observe, IsaacLab2.restart, IsaacLab2.render, IsaacLab2.close

    def __init__(self, num_envs=3):
        self.num_envs, self.lanes, self.extras, self.closes = num_envs, Counters(num_envs), {}, 0
        self.cfg, self.episode_length_buf = SimpleNamespace(auto_reset=True, is_finite_horizon=False), self.lanes.clock
        self.single_action_space = box = SimpleNamespace(shape=(1,), dtype="float32", low=-math.inf, high=math.inf)
        self.single_observation_space = SimpleNamespace(shape=(), spaces={"actor": box, "critic": box})
        self.unwrapped = self

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.restart(slice(None) if env_ids is None else env_ids)
        return self.observe(), self.extras

    def step(self, actions):
        self.extras["log"] = {}
        if len(ended := self.lanes.advance(actions)) and self.cfg.auto_reset:
            self.restart(ended)
        return self.observe(), self.lanes.reward, self.lanes.fell, self.lanes.timed_out, self.extras


class RslRlWrapper:
    """Isaac Lab's and mjlab's RslRlVecEnvWrapper."""

    def __init__(self, env):
        self.env, self.num_envs, self.num_actions, self.clip_actions = env, env.num_envs, 1, None

    def get_observations(self):
        return self.env.observe()

    def step(self, actions):
        obs, reward, terminated, truncated, extras = self.env.step(actions)
        return obs, reward, (terminated | truncated).long(), extras | {"time_outs": truncated}


class ManiSkill(gym.Env):
    """3.0.1's, from gym.make. It never resets by itself, and a success terminates."""

    device, obs_mode, render_mode, control_freq = torch.device("cpu"), "state", "rgb_array", 20
    single_observation_space, single_action_space, _max_episode_steps = ONE, spaces.Box(-1, 1, (1,)), LIMIT

    def __init__(self, num_envs=3):
        self.num_envs, self.lanes = num_envs, Counters(num_envs)
        self.elapsed_steps = self.lanes.clock

    def info(self):
        return {"elapsed_steps": self.elapsed_steps.clone(), "success": self.lanes.count[:, 0] >= self.lanes.falls_at}

    def reset(self, seed=None, options=None):
        self.lanes.restart((options or {}).get("env_idx", slice(None)))
        return self.lanes.count, self.info()

    def step(self, actions):
        self.lanes.advance(actions)
        return self.lanes.count, torch.ones(self.num_envs), self.info()["success"], self.elapsed_steps >= 5, self.info()

    def render(self):
        return torch.as_tensor(self.lanes.frame()).expand(self.num_envs, -1, -1, -1)


class ManiSkillVectorEnv(VectorEnv):
    """With record_metrics."""

    metadata, auto_reset, ignore_terminations = {"autoreset_mode": AutoresetMode.SAME_STEP}, True, False
    single_observation_space, single_action_space = ONE, ManiSkill.single_action_space
    unwrapped = base_env = property(lambda self: self._env)

    def __init__(self, num_envs=3):
        self._env, self.num_envs = ManiSkill(num_envs), num_envs
        self.lanes, self.reset, self.render = self._env.lanes, self._env.reset, self._env.render

    def step(self, actions):
        obs, reward, terminated, truncated, info = self._env.step(actions)
        info["episode"] = {"success_once": info["success"], "return": obs[:, 0], "episode_len": info["elapsed_steps"]}
        if (ended := terminated | truncated).any():
            finals = {"final_observation": obs, "final_info": info, "_final_observation": ended, "_final_info": ended}
            obs, info = self.reset(options={"env_idx": ended.nonzero()[:, 0]})
            info |= finals
        return obs, reward, terminated, truncated, info


class BraxState:
    """What Brax's EpisodeWrapper and AutoResetWrapper keep. NumPy stands in for JAX."""

    pipeline_state = None

    def __init__(self, lanes):
        self.lanes, self.info = lanes, {"first_obs": 0, "steps": np.zeros(len(lanes.clock), np.float32)}
        lanes.restart()

    def step(self, actions):
        lanes = self.lanes
        lanes.clock.copy_(torch.as_tensor(self.info["steps"]))
        ended = lanes.advance(actions)
        info = {"truncation": (lanes.timed_out & ~lanes.fell).float(), "episode_metrics": {"length": lanes.count[:, 0]}}
        lanes.restart(ended)
        self.info["steps"] = lanes.clock.float().numpy()
        return lanes.count, lanes.reward.clone(), (lanes.fell | lanes.timed_out).float(), info


class Brax:
    """0.14.2's TorchWrapper over VectorGymWrapper, which are of the old Gym API and have only batched spaces."""

    metadata = {"render.modes": ["human", "rgb_array"], "video.frames_per_second": 25.0}

    def __init__(self, num_envs=3):
        self.num_envs, self.lanes, self._env = num_envs, Counters(num_envs), SimpleNamespace(episode_length=LIMIT)
        self.observation_space, self.action_space = batch_space(ONE, num_envs), spaces.Box(-3, 3, (num_envs, 1))

    def reset(self):
        self._state = BraxState(self.lanes)
        return self.lanes.count

    def step(self, actions):
        return self._state.step(actions)

    def render(self, mode="human"):
        return self.lanes.frame()


class Playground:
    """0.2.0's RSLRLBraxWrapper. It has no spaces, and asking for its observations resets it."""

    num_actions, max_episode_length, seed, env_state = 1, LIMIT, 0, None

    def __init__(self, num_envs=3):
        self.num_envs, self.lanes = num_envs, Counters(num_envs)

    def observe(self):
        return types.MappingProxyType({"state": self.lanes.count, "privileged_state": self.lanes.count + 100})

    def reset(self):
        self.env_state = BraxState(self.lanes)
        return self.observe()

    get_observations = reset

    def step(self, actions):
        _, reward, done, info = self.env_state.step(actions.clip(-1, 1))
        extras = {"time_outs": info["truncation"], "observations": {"critic": self.lanes.count + 100}}
        return self.observe(), reward, done, extras | {"log": {"reward/upright": 0.25}}


class PufferLib:
    """What pufferlib.vector.make gives for native environments: arrays that it writes in place, and a list of logs."""

    single_observation_space, single_action_space, emulated = ONE, spaces.Box(-1, 1, (1,)), False
    render_mode = None

    def __init__(self, num_envs=3, flags_time_outs=True):
        self.num_envs = self.num_agents = self.agents_per_batch = num_envs
        self.lanes, self.observations = Counters(num_envs), np.zeros((num_envs, 1), np.float32)
        self.driver_env, self.flags_time_outs = self, flags_time_outs
        self.tick, self.log_interval, self.lengths = 0, 4, []

    def reset(self, seed=42):
        self.lanes.restart()
        self.observations[:] = 0
        return self.observations, []

    def step(self, actions):
        lanes, ended = self.lanes, self.lanes.advance(actions)
        self.tick, self.lengths, logs = self.tick + 1, self.lengths + lanes.count[ended, 0].tolist(), []
        if self.tick % self.log_interval == 0 and self.lengths:
            logs, self.lengths = [{"n": len(self.lengths), "episode_length": np.mean(self.lengths)}], []
        lanes.restart(ended)
        self.observations[:] = lanes.count.numpy()
        truncated = lanes.timed_out.numpy() & self.flags_time_outs
        return self.observations, lanes.reward.numpy(), lanes.fell.numpy(), truncated, logs


class WrappedPufferLib(PufferLib):
    """What it gives for Gymnasium environments, which it resets in the next step."""

    emulated = True

    def reset(self, seed=42):
        self.ended = []
        return super().reset(seed)

    def step(self, actions):
        lanes = self.lanes
        lanes.advance(actions)
        lanes.restart(self.ended)
        lanes.reward[self.ended] = lanes.fell[self.ended] = lanes.timed_out[self.ended] = 0
        self.ended, self.observations[:] = (lanes.fell | lanes.timed_out).nonzero()[:, 0], lanes.count.numpy()
        return self.observations, lanes.reward.numpy(), lanes.fell.numpy(), lanes.timed_out.numpy(), []


class EnvPoolSpec:
    Config = collections.namedtuple("Config", "num_envs batch_size seed env_seed max_episode_steps reward_clip")

    def __init__(self, config):
        self.config = config


class EnvPool(VectorEnv, gym.Env):
    """1.2.5's. It takes its seed only from its spec, and pays that seed, clipped if the spec says so."""

    metadata, render_mode, all_env_ids = {"autoreset_mode": AutoresetMode.NEXT_STEP}, "rgb_array", None
    single_observation_space, single_action_space = ONE, spaces.Box(-1, 1, (1,))

    def __init__(self, spec):
        self.spec, self.config, self.num_envs = spec, spec.config._asdict(), spec.config.num_envs
        self.inner = WrappedPufferLib(self.num_envs)
        self.lanes = self.inner.lanes

    def reset(self, *, seed=None, options=None):
        return self.inner.reset()[0].copy(), {}

    def step(self, actions):
        obs, reward, terminated, truncated, _ = self.inner.step(actions)
        pay = 1 if self.config["reward_clip"] else self.config["seed"]
        return obs.copy(), reward * pay, terminated.copy(), truncated.copy(), {}

    def render(self, env_ids=(0,)):
        return np.stack([self.lanes.frame() for _ in env_ids])


def envpool(batch_size=0, reward_clip=False):
    return EnvPool(EnvPoolSpec(EnvPoolSpec.Config(3, batch_size, 42, [], LIMIT, reward_clip)))
