"""Which adapter a vector environment gets, by what it declares. The first row that fits is taken."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rl.envs.vector.adapters.ale import AleVecEnv
from rl.envs.vector.adapters.brax import BraxVecEnv
from rl.envs.vector.adapters.envpool import EnvPoolVecEnv
from rl.envs.vector.adapters.gymnasium_jax import GymnasiumJaxVecEnv
from rl.envs.vector.adapters.gymnasium_vector import GymnasiumVecEnv
from rl.envs.vector.adapters.isaac_lab import IsaacLabVecEnv
from rl.envs.vector.adapters.maniskill import ManiSkillVecEnv
from rl.envs.vector.adapters.mjlab import MjlabVecEnv
from rl.envs.vector.adapters.playground import PlaygroundVecEnv
from rl.envs.vector.adapters.pufferlib import PufferLibVecEnv
from rl.envs.vector.adapters.rsl_rl import RslRlVecEnv, without_wrapper
from rl.envs.vector.adapters.sb3_style import SB3StyleVecEnv
from rl.envs.vector.adapters.vmas import VmasVecEnv
from rl.envs.vector.batched import BatchedVecEnv
from rl.errors import UsageError


class Kind(NamedTuple):
    library: str
    adapter: Callable[..., BatchedVecEnv]
    attributes: str
    """It or its `unwrapped` has each of these. A bar separates alternatives, and "no:" marks one that it lacks."""
    base: type = object
    has_batched_spaces: bool = False


BATCH = "num_envs single_observation_space single_action_space"
KINDS = (
    Kind("VMAS", VmasVecEnv, "n_agents scenario reset_at"),
    Kind("ManiSkillVectorEnv", ManiSkillVecEnv, f"{BATCH} base_env auto_reset ignore_terminations"),
    Kind("EnvPool", EnvPoolVecEnv, f"{BATCH} all_env_ids config"),
    Kind("ale-py", AleVecEnv, "ale batch_size", VectorEnv),
    Kind("Gymnasium on JAX", GymnasiumJaxVecEnv, "func_env prev_done", VectorEnv),
    Kind("Gymnasium", GymnasiumVecEnv, "", VectorEnv),
    Kind("MuJoCo Playground", PlaygroundVecEnv, "num_envs num_actions get_observations env_state"),
    Kind("rsl_rl", RslRlVecEnv, "num_envs num_actions get_observations"),
    Kind("mjlab", MjlabVecEnv, f"{BATCH} device cfg.auto_reset"),
    Kind("ManiSkill", ManiSkillVecEnv, f"{BATCH} device obs_mode|elapsed_steps no:cfg", gym.Env),
    Kind("PufferLib", PufferLibVecEnv, "single_observation_space emulated|driver_env|agents_per_batch"),
    Kind("Isaac Lab", IsaacLabVecEnv, f"{BATCH} device cfg", gym.Env),
    Kind("a simulator in Isaac Lab's style", GymnasiumVecEnv, "num_envs single_observation_space", gym.Env),
    Kind("an older mjlab", MjlabVecEnv, f"{BATCH} device cfg"),
    Kind("a native PufferEnv", PufferLibVecEnv, "num_agents single_observation_space single_action_space"),
    Kind("Brax", BraxVecEnv, "num_envs no:single_observation_space no:env_method", has_batched_spaces=True),
    Kind("Stable-Baselines3", SB3StyleVecEnv, "num_envs env_method|step_wait|get_images no:single_observation_space"),
)


def is_vector(env: Any) -> bool:
    """Whether `env` steps a batch of environments, be it of a kind that we know or not."""
    if not isinstance(env, gym.Env):
        return hasattr(env, "num_envs") or _kind_of(env) is not None
    base = env.unwrapped
    if not isinstance(env, VectorEnv) and env is not base and getattr(base, "num_envs", None) == 1:
        # ManiSkill's CPUGymWrapper makes a single environment of one lane.
        return env.observation_space is not getattr(base, "single_observation_space", env.observation_space)
    return _kind_of(env) is not None or _declares(env, "num_envs possible_agents")


def adapt(env: Any, *, owned: bool) -> BatchedVecEnv:
    env = without_wrapper(env)
    if (kind := _kind_of(env)) is not None:
        return kind.adapter(env, owned=owned)
    hint = "make it a gymnasium.vector.VectorEnv, as docs/simulators.md shows"
    if _declares(env, "possible_agents"):
        hint = "Isaac Lab's multi-agent tasks need its multi_agent_to_single_agent"
    raise UsageError(
        f"{type(env).__name__} has num_envs, but is no vector environment that we know: {hint}. "
        f"We looked for {'; '.join(map(_in_words, KINDS))}"
    )


def _kind_of(env: Any) -> Kind | None:
    fitting = (kind for kind in KINDS if isinstance(env, kind.base) and _declares(env, kind.attributes))
    return next((kind for kind in fitting if not kind.has_batched_spaces or _has_batched_spaces(env)), None)


def _declares(env: Any, attributes: str) -> bool:
    # VMAS's wrapper for RLlib has no `unwrapped`.
    owners = env, getattr(env, "unwrapped", None), getattr(env, "__dict__", {}).get("_env")

    def has(path: str) -> bool:
        ends = (functools.reduce(lambda part, name: getattr(part, name, ...), path.split("."), own) for own in owners)
        return any(end is not ... for end in ends)

    return all(
        not has(word.removeprefix("no:")) if word.startswith("no:") else any(map(has, word.split("|")))
        for word in attributes.split()
    )


def _has_batched_spaces(env: Any) -> bool:
    shapes: list[Any] = [
        getattr(getattr(env, name, None), "shape", None) or () for name in ("observation_space", "action_space")
    ]
    return all(len(shape) > 1 and shape[0] == env.num_envs for shape in shapes)


def _in_words(kind: Kind) -> str:
    parts = [f"the base class {kind.base.__name__}"] * (kind.base is not object)
    parts += [word.replace("|", " or ") for word in kind.attributes.split() if not word.startswith("no:")]
    parts += ["spaces with a row for each lane"] * kind.has_batched_spaces
    return f"{kind.library} ({', '.join(parts)})"
