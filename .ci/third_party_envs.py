"""The factories that `third_party.py` trains on, as users of these packages write them."""

import gymnasium as gym


def _spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(render_mode="rgb_array")


def padded_tag():
    import supersuit
    from mpe2 import simple_tag_v4

    return supersuit.pad_observations_v0(simple_tag_v4.parallel_env(render_mode="rgb_array"))


def supersuit_agents():
    import supersuit

    return supersuit.pettingzoo_env_to_vec_env_v1(_spread())


def supersuit_copies(num_cpus=0, base_class="gymnasium"):
    import supersuit

    return supersuit.concat_vec_envs_v1(supersuit_agents(), 2, num_cpus=num_cpus, base_class=base_class)


def supersuit_monitored():
    from stable_baselines3.common.vec_env import VecMonitor

    return VecMonitor(supersuit_copies(base_class="stable_baselines3"))


def sb3_vector():
    from stable_baselines3.common.env_util import make_vec_env

    return make_vec_env("CartPole-v1", 2)


def gymnasium_vector(mode):
    return gym.make_vec("CartPole-v1", 2, vectorization_mode=mode, render_mode="rgb_array")


def gymnasium_jax():
    return gym.make_vec("phys2d/CartPole-v1", 2)


def weighted_treasure():
    import mo_gymnasium
    import numpy as np

    env = mo_gymnasium.make("deep-sea-treasure-v0", render_mode="rgb_array")
    return mo_gymnasium.wrappers.LinearReward(env, weight=np.array([0.8, 0.2]))


def vmas_navigation(wrapper=None):
    import vmas

    return vmas.make_env("navigation", 2, max_steps=8, wrapper=wrapper, terminated_truncated=wrapper is not None)


def mjlab_cartpole():
    import mjlab.tasks  # noqa: F401  (registers them)
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg("Mjlab-Cartpole-Balance")
    cfg.scene.num_envs, cfg.episode_length_s = 2, 0.4
    return ManagerBasedRlEnv(cfg, device="cpu", render_mode="rgb_array")


def mjlab_for_rsl_rl():
    from mjlab.rl import RslRlVecEnvWrapper

    return RslRlVecEnvWrapper(mjlab_cartpole())


class _NoMaterial:
    def __init__(self, **_):
        pass


def maniskill_cube():
    import mani_skill.envs  # noqa: F401  (registers them)
    import sapien
    from sapien.wrapper import urdf_loader

    # Even with no rendering, a material needs a Vulkan device.
    for module in sapien.render, sapien.pysapien.render, urdf_loader:
        module.RenderMaterial = _NoMaterial
    return gym.make("PickCube-v1", num_envs=1, max_episode_steps=8, render_backend="none")


def maniskill_vector():
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    return ManiSkillVectorEnv(maniskill_cube(), record_metrics=True)


def brax_pendulum():
    from brax import envs
    from brax.envs.wrappers.gym import VectorGymWrapper
    from brax.envs.wrappers.torch import TorchWrapper

    env = envs.create("inverted_pendulum", batch_size=2, episode_length=8, backend="positional")
    return TorchWrapper(VectorGymWrapper(env), device="cpu")


def playground_cartpole():
    from mujoco_playground import registry, wrapper_torch

    task = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    return wrapper_torch.RSLRLBraxWrapper(task, 2, 0, 8, 1)


def pufferlib_vector(backend="Serial"):
    import pufferlib.emulation
    import pufferlib.vector

    def make(buf=None, seed=0):
        return pufferlib.emulation.GymnasiumPufferEnv(gym.make("CartPole-v1", render_mode="rgb_array"), buf=buf)

    return pufferlib.vector.make(make, num_envs=2, backend=backend)


def envpool_vector(batch_size=0):
    import envpool

    return envpool.make("CartPole-v1", "gymnasium", num_envs=2, batch_size=batch_size, render_mode="rgb_array")
