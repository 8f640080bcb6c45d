"""Contenders on batched simulators: plain-rl, Rejax and rsl_rl. Their settings have our configs' names."""

import torch

from benchmarks.contenders import Ours, wait_for
from benchmarks.environments import Drifters


def set_precision(mode):
    torch.backends.cuda.matmul.allow_tf32 = "tf32" in mode or "bf16" in mode


def ours(mode, algo, env, lanes, settings, threads=1, device="cpu"):
    """`mode` has "eager", "compiled" or "captured", which replays the recorded operations with no compiler."""
    from rl.envs import TorchCartPole

    return Ours(
        algo,
        {"cartpole": TorchCartPole, "drifters": Drifters}[env](lanes, device),
        _in(mode, settings),
        0,
        threads,
        device,
    )


def ours_on_gymnasium(mode, algo, env, settings, threads, device):
    from benchmarks.contenders import env_factory

    return Ours(algo, env_factory(env), _in(mode, settings), 0, threads, device)


def _in(mode, settings):
    from rl.compiling import backend
    from rl.compiling.cuda_graph import CudaGraph

    set_precision(mode)
    torch.backends.cudnn.deterministic = True  # as `rl train` has it
    if "captured" in mode:
        backend.load = lambda graph, _: CudaGraph(graph.run, graph, torch.device("cuda", 0))
    return settings | {"compile": "eager" not in mode}


class Rejax:
    """PPO on gymnax's CartPole, all in JAX."""

    def __init__(self, lanes, settings):
        import jax
        import rejax

        self.jax, self.rollout, self.steps = jax, lanes * settings["rollout_length"], 0
        algo = rejax.PPO.create(
            env="CartPole-v1",
            num_envs=lanes,
            num_steps=settings["rollout_length"],
            num_epochs=settings["epochs"],
            num_minibatches=self.rollout // settings["batch_size"],
            ent_coef=0.0,
            agent_kwargs={"activation": "tanh"},
        )
        self.state, self.iterate = algo.init_state(jax.random.PRNGKey(0)), jax.jit(algo.train_iteration)

    def train_until(self, steps):
        while self.steps < steps:
            self.state, self.steps = self.iterate(self.state), self.steps + self.rollout
        self.jax.block_until_ready(self.state)

    @property
    def gradient_steps(self):
        return int(self.state.actor_ts.step)

    def weight_shapes(self):
        return [leaf.shape for leaf in self.jax.tree.leaves([self.state.actor_ts.params, self.state.critic_ts.params])]


class RslRl:
    """Its PPO on `Drifters`. This object is also the environment, in the form that rsl_rl takes."""

    def __init__(self, mode, lanes, settings, threads=1, device="cpu"):
        from rsl_rl.runners import OnPolicyRunner

        from rl.run import tune_process

        tune_process(threads)
        set_precision(mode)
        self.env, self.num_envs, self.device, self.cfg, self.steps = Drifters(lanes, device), lanes, device, {}, 0
        self.num_actions, self.max_episode_length = Drifters.ACTIONS, Drifters.TIME_LIMIT
        self.env.reset()
        algorithm = {
            "class_name": "PPO",
            "schedule": "fixed",
            "num_learning_epochs": settings["epochs"],
            "num_mini_batches": lanes * settings["rollout_length"] // settings["batch_size"],
            "use_mixed_precision": "bf16" in mode,
        }
        network = {"class_name": "MLPModel", "hidden_dims": settings["hidden"], "activation": settings["activation"]}
        config = {
            "algorithm": algorithm,
            "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
            "critic": network.copy(),
            "obs_groups": {"actor": ["all"], "critic": ["all"]},
            "num_steps_per_env": settings["rollout_length"],
            "torch_compile_mode": "default" if "compiled" in mode else None,
        }
        self.runner = OnPolicyRunner(self, config, None, device)

    def get_observations(self):
        from tensordict import TensorDict

        return TensorDict({"all": self.env.state}, [self.num_envs])

    def step(self, actions):
        _, reward, terminated, truncated, _ = self.env.step(actions.clamp(-1, 1))
        self.steps += self.num_envs
        return self.get_observations(), reward, terminated | truncated, {"time_outs": truncated}

    def train_until(self, steps):
        while self.steps < steps:
            self.runner.learn(1)
        wait_for(self.device)

    @property
    def gradient_steps(self):
        return int(next(iter(self.runner.alg.optimizer.state.values()))["step"])

    def weight_shapes(self):
        return [each.shape for group in self.runner.alg.optimizer.param_groups for each in group["params"]]
