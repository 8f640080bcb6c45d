"""Looks through an environment's wrappers for those that keep running statistics.

No checkpoint holds such statistics, and evaluation's environments would start them from nothing.
"""

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rl.common.spaces import space_tree, zeros
from rl.common.tree import Array, leaves, tree_map
from rl.errors import UsageError

KEEPS_STATISTICS = (
    "{} keeps running statistics, which would start from nothing in evaluation and after loading: leave it out and set "
    "norm_obs, or for rewards norm_rewards (PPO, A2C) or reward_scale. To use statistics that are fixed, set them "
    "wherever the environment is made, with update_running_mean = False (training = False for VecNormalize)"
)
GYMNASIUM_STATISTICS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
MOMENTS = {"mean", "mu"}, {"var", "variance", "std", "m2", "sigma"}, {"count", "n", "alpha", "momentum", "decay"}
STATISTIC = re.compile(r"mean|avg|average|sum|var|std|sigma|scale|running|(?<![a-z])(mu|min|max|ema)(?![a-z])")
REMEMBERED_INPUTS = 16  # more than a filter or a stack remembers


def layers(env: Any) -> Iterator[Any]:
    """`env`, and all the wrappers and environments below it in this process, of any library."""
    seen, waiting = set(), [env]
    while waiting:
        if id(layer := waiting.pop()) not in seen and hasattr(layer, "__dict__"):
            seen.add(id(layer))
            yield layer
            parts = vars(layer).get("envs")
            waiting += [_inner(layer), *(parts if isinstance(parts, list) else ())]


def rescaling_layers(env: Any) -> list[str]:
    """The names of the wrappers that change rewards out of `compute_reward`'s reach."""
    return [
        type(layer).__name__
        for layer in layers(env)
        if isinstance(layer, gym.vector.VectorRewardWrapper)
        or "return_rms" in vars(layer)
        or _normalizes_vectors(layer)
    ]


def sb3_stack_size(env: Any) -> int | None:
    """That of a `VecFrameStack`, which lays its frames side by side."""
    sizes = (getattr(vars(layer).get("stacked_obs"), "n_stack", None) for layer in layers(env))
    return next(filter(None, sizes), None)


def require_no_statistics(env: Any) -> None:
    for layer in layers(env):
        is_frozen = _declares_freezing(layer) and not layer.update_running_mean
        if _inner(layer) is not None and not is_frozen and _keeps_statistics(layer):
            raise UsageError(KEEPS_STATISTICS.format(type(layer).__name__))


def require_no_remote_statistics(has: Callable[[str], bool], values_of: Callable[[str], Any]) -> None:
    """For environments in another library's processes, of which only the outermost attribute of a name can be read."""
    found = [kind for name, kind in GYMNASIUM_STATISTICS.items() if has(name)]
    if found and (len(found) > 1 or not has("update_running_mean") or any(values_of("update_running_mean"))):
        hint = ". Whether both are fixed can't be seen in this vector environment: use workers" * (len(found) > 1)
        raise UsageError(KEEPS_STATISTICS.format(found[0]) + hint)


def _inner(layer: Any) -> Any:
    inner = vars(layer).get("venv", vars(layer).get("env"))
    return inner if hasattr(inner, "__dict__") else None


def _declares_freezing(layer: Any) -> bool:
    """Some libraries' wrappers pass on the attributes of the layers below."""
    return "update_running_mean" in vars(layer) or hasattr(type(layer), "update_running_mean")


def _normalizes_vectors(layer: Any) -> bool:
    """Whether it is SB3's VecNormalize, with anything to do."""
    return "ret_rms" in vars(layer) and bool(vars(layer).get("norm_obs") or vars(layer).get("norm_reward"))


def _keeps_statistics(wrapper: Any) -> bool:
    own = vars(wrapper)
    if not own.get("training", True):
        return False
    if {"norm_obs", "norm_reward", "ret_rms"} <= own.keys():
        return _normalizes_vectors(wrapper)
    parts = [part for value in own.values() for part in (value.values() if type(value) is dict else [value])]
    words = set("_".join(own).lower().split("_"))
    return any(map(_is_running_mean, parts)) or all(words & each for each in MOMENTS) or _remembers_inputs(wrapper)


def _is_running_mean(value: Any) -> bool:
    if not hasattr(type(value), "update") or hasattr(type(value), "step"):
        return False
    return not callable(getattr(value, "mean", print)) and any(hasattr(value, name) for name in ("count", "n"))


def _remembers_inputs(wrapper: Any) -> bool:
    """Whether the observations or rewards of a user's wrapper depend on those of long ago, in another episode."""
    kind = type(wrapper)
    bases: Any = gym.RewardWrapper, gym.ObservationWrapper
    only_transforms = any(
        (kind.reset, kind.step) == (base.reset, base.step) for base in bases if issubclass(kind, base)
    )
    # A `step` of the user's own may write files, so it is tried only where its attributes sound like statistics.
    if not isinstance(wrapper, gym.Wrapper) or not (only_transforms or STATISTIC.search(" ".join(vars(wrapper)))):
        return False
    has_state = vars(wrapper).keys() - vars(gym.Wrapper(wrapper.env)).keys()
    has_defaults = any(not (name.startswith("__") or callable(value)) for name, value in vars(kind).items())
    if not (has_state or has_defaults) or kind.__module__.startswith(("gymnasium.", "rl.")):
        return False

    def last_outputs(obs_shift: float, reward_shift: float) -> tuple[Array, Array]:
        inputs = _MadeUpEnv(wrapper.env)
        detached = copy.deepcopy(wrapper, {id(wrapper.env): inputs})  # so that the environment is never touched
        for inputs.shifts in (obs_shift, reward_shift), (0, 0):
            detached.reset(seed=0)
            for _ in range(REMEMBERED_INPUTS):
                obs, reward, *_ = detached.step(tree_map(lambda leaf: leaf[0], zeros(wrapper.action_space, 1)))
        return np.concatenate([np.ravel(leaf) for leaf in leaves(obs)]), np.array(reward)

    try:
        if not isinstance(wrapper, gym.RewardWrapper) and _has_pictures(wrapper.env.observation_space):
            return False  # they are costly, and have fixed bounds
        usual, again, others = last_outputs(0, 0), last_outputs(0, 0), (last_outputs(9, 0)[0], last_outputs(0, 9)[1])
        return any(
            np.array_equal(one, same) and not np.allclose(one, other, 1e-3, 1e-3, equal_nan=True)
            for one, same, other in zip(usual, again, others, strict=True)
        )
    except Exception:  # it needs its real environment, or takes no such inputs
        return False


def _has_pictures(space: Any) -> bool:
    return any(len(leaf.shape) > 1 for leaf in leaves(space_tree(space)))


class _MadeUpEnv(gym.Env[Any, Any]):
    def __init__(self, like: Any) -> None:
        self.observation_space, self.action_space = like.observation_space, like.action_space
        self.shifts, self._rng = (0.0, 0.0), np.random.default_rng(0)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        return tree_map(partial(_made_up_input, self._rng, self.shifts[0]), space_tree(self.observation_space)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.reset()[0], 1 + self._rng.random() + self.shifts[1], False, False, {}


def _made_up_input(rng: np.random.Generator, shift: float, space: Any) -> Any:
    return np.asarray((1 + rng.random(space.shape) + shift) * isinstance(space, gym.spaces.Box), space.dtype)[()]
