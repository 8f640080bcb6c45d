"""One interface to plain-rl, SB3, SBX and RLtools, built from one of our configs, so that all do the same work."""

import functools
import importlib

import gymnasium as gym
import numpy as np


def env_factory(name):
    from benchmarks.environments import FindTheDot

    return FindTheDot if name == "dot" else functools.partial(gym.make, name)


def make_contender(library, algo, env, settings, seed=0, threads=1, device="cpu", native=None):
    """`library` is "eager", "compiled", "stable_baselines3" or "sbx"."""
    if library in ("compiled", "eager"):
        return Ours(algo, env_factory(env), settings | {"compile": library == "compiled"}, seed, threads, device)
    return Peer(library, algo, env_factory(env), settings, seed, threads, native, device)


def wait_for(device):
    if str(device) != "cpu":
        import torch

        torch.cuda.synchronize()


class Ours:
    def __init__(self, algo, make_env, settings, seed, threads, device="cpu"):
        from rl.run import tune_process
        from rl.run.algorithms import ALGORITHMS

        kind = ALGORITHMS[algo]
        tune_process(threads)  # as `rl train` does
        self.agent = kind(make_env, kind.config_class.from_dict(settings), seed=seed, device=device)

    @property
    def steps(self):
        return self.agent.steps

    def train_until(self, steps):
        while self.agent.steps < steps:
            self.agent.collect()
            self.agent.update()
        wait_for(self.agent.device)

    @property
    def gradient_steps(self):
        optimizer = vars(self.agent).get("critic_optimizer") or self.agent.optimizer
        return int(next(iter(optimizer.state.values()))["step"])

    def weight_shapes(self):
        import torch

        networks = torch.nn.ModuleList(part for part in vars(self.agent).values() if isinstance(part, torch.nn.Module))
        return [tuple(parameter.shape) for parameter in networks.parameters()]

    def act(self, obs):
        return self.agent.policy(obs).action.detach().numpy()


class Peer:
    """`library` is "stable_baselines3" or "sbx". `native` are arguments that our configs have no name for."""

    def __init__(self, library, algo, make_env, settings, seed, threads, native=None, device="cpu"):
        import torch
        from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

        from rl.run import tune_process
        from rl.run.algorithms import ALGORITHMS

        tune_process(threads)  # the same threads, allocator and garbage collector as ours
        self.is_jax = library == "sbx"
        config = ALGORITHMS[algo].config_class.from_dict(settings)
        env = DummyVecEnv([make_env] * (config.num_envs or 1))
        norm_rewards = getattr(config, "norm_rewards", False)
        if config.norm_obs or norm_rewards:
            env = VecNormalize(env, norm_obs=config.norm_obs, norm_reward=norm_rewards, gamma=config.gamma)
        self.env, self.entropy_coef = env, vars(config).get("entropy_coef")
        has_image = len(env.observation_space.shape) == 3
        arguments = {
            "learning_rate": (lambda _: config.lr(self.steps)) if callable(config.lr) else config.lr,
            "device": device,  # its default is a GPU where there is one
            "gamma": config.gamma,
            "batch_size": config.batch_size,
            "policy_kwargs": {"net_arch": list(config.hidden)},
        }
        if library == "stable_baselines3":  # SBX is only run with its defaults, which are ours
            arguments["policy_kwargs"]["activation_fn"] = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[
                config.activation
            ]
        if algo == "ppo":
            arguments |= {"n_steps": config.rollout_length, "n_epochs": config.epochs, "gae_lambda": config.lambda_}
            arguments |= {"clip_range": config.clip_range, "ent_coef": 0.0}
            arguments["policy_kwargs"]["log_std_init"] = config.log_std
        else:
            arguments |= {"buffer_size": config.buffer_size, "learning_starts": config.learning_starts}
            arguments |= {"tau": config.tau, "gradient_steps": config.gradient_steps or 1, "n_steps": config.n_step}
        if algo == "sac":
            arguments["ent_coef"] = f"auto_{config.temperature}"
        if algo == "ddpg":
            from stable_baselines3.common.noise import NormalActionNoise

            arguments["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, config.noise_std))
        kind = getattr(importlib.import_module(library), algo.upper())
        self.model = None
        self.model = kind("CnnPolicy" if has_image else "MlpPolicy", env, seed=seed, **arguments | (native or {}))

    @property
    def steps(self):
        return self.model.num_timesteps if self.model else 0

    def train_until(self, steps):
        if (coef := self.entropy_coef) is not None:  # SB3 takes no schedule for it
            self.model.ent_coef = coef(self.steps) if callable(coef) else coef
        self.model.learn(steps - self.steps, reset_num_timesteps=False)
        if self.is_jax:
            import jax

            jax.block_until_ready(self.model.policy.actor_state.params)
        else:
            wait_for(self.model.device)

    @property
    def gradient_steps(self):
        policy = self.model.policy
        if self.is_jax:
            return int(policy.actor_state.step)
        optimizer = policy.critic.optimizer if hasattr(policy, "critic") else policy.optimizer
        return int(next(iter(optimizer.state.values()))["step"])

    def weight_shapes(self):
        policy = self.model.policy
        if not self.is_jax:
            return [tuple(weight.shape) for name, weight in policy.named_parameters() if "_target" not in name]
        import jax

        shapes = [leaf.shape for leaf in jax.tree.leaves(policy.actor_state.params)]
        if hasattr(policy, "vf_state"):
            return shapes + [leaf.shape for leaf in jax.tree.leaves(policy.vf_state.params)]
        # Its critics are stacked along a first axis.
        return shapes + [leaf.shape[1:] for leaf in jax.tree.leaves(policy.qf_state.params) for _ in range(len(leaf))]

    def act(self, obs):
        obs = self.env.normalize_obs(obs) if hasattr(self.env, "normalize_obs") else obs
        return self.model.predict(obs, deterministic=True)[0]


class RLtools:
    """Its C++ SAC, with two hidden layers of 64, which takes one gradient step of each network for each step."""

    steps = gradient_steps = 0  # it shows neither its gradient steps nor its weights

    def __init__(self, env, settings):
        from rltools import SAC

        self.state = SAC(
            lambda: gym.wrappers.RescaleAction(gym.make(env), -1, 1),
            enable_evaluation=False,
            interface_name="plain_rl_benchmark",
            STEP_LIMIT=1_000_000,
            N_WARMUP_STEPS=settings["learning_starts"],
            **dict.fromkeys(["ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"], settings["batch_size"]),
        ).State(0)

    def train_until(self, steps):
        for _ in range(steps - self.steps):
            self.state.step()
        self.steps = steps

    def weight_shapes(self):
        return []


def mean_return(contender, make_env, episodes=20):
    """The same evaluation for everyone: the first episode of each of `episodes` seeded environments."""
    envs = gym.vector.SyncVectorEnv([make_env] * episodes)
    obs, _ = envs.reset(seed=10_000)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        obs, rewards, terminated, truncated, _ = envs.step(contender.act(obs))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())
