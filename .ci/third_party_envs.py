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


def weighted_treasure():
    import mo_gymnasium
    import numpy as np

    env = mo_gymnasium.make("deep-sea-treasure-v0", render_mode="rgb_array")
    return mo_gymnasium.wrappers.LinearReward(env, weight=np.array([0.8, 0.2]))
