"""What `check_env` can tell from an environment's spaces and wrappers, before it plays."""

from collections.abc import Callable
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl.common.machine import memory_limit
from rl.common.spaces import ARRAY_SPACES, nbytes, require_action_space
from rl.envs.check.values import Broken, leaf_spaces
from rl.envs.vector.local import find_attribute
from rl.envs.wrappers.encodable import left_out_message
from rl.envs.wrappers.layers import require_no_statistics
from rl.envs.wrappers.legacy import LegacyEnv
from rl.errors import UsageError

Level = Literal["error", "warning", "note"]


def check_setup(env: gym.Env[Any, Any], buffer_size: int, report: Callable[[Level, str], None]) -> None:
    if isinstance(env.unwrapped, LegacyEnv):
        report(
            "note",
            "the environment is adapted as one of the old Gym API: if step() returns four values, set "
            'info["TimeLimit.truncated"] when time runs out, or that is learned as a real end',
        )
    try:
        require_no_statistics(env)
    except UsageError as error:
        report("error", str(error))
    if left_out := find_attribute(env, "left_out_parts"):
        report("warning", left_out_message(left_out))
    observations: Any = getattr(env, "observation_space", None)
    actions: Any = getattr(env, "action_space", None)
    for name, space in leaf_spaces(observations, "observation"):
        if not isinstance(space, ARRAY_SPACES):
            raise Broken(
                f"the space of {name} is {space!r}: use Gymnasium's Box, Discrete, MultiDiscrete or "
                "MultiBinary, or a Dict or Tuple of them"
            )
    try:
        require_action_space(actions)
        size = buffer_size * (nbytes(observations) / (find_attribute(env, "stack_size") or 1) + nbytes(actions) + 30)
    except UsageError as error:
        raise Broken(str(error)) from None
    unbounded: Level = "note" if hasattr(env, "lanes") else "warning"  # most simulators' actions are
    for name, box in leaf_spaces(actions, "action"):
        if isinstance(box, spaces.Box) and np.abs([box.low, box.high], dtype=float).max() >= 1e30:
            cure = "give its Box finite limits, or set action_range for a replay algorithm"
            report(unbounded, f"{name} is unbounded, so a policy takes its useful values to be near -1 to 1: {cure}")
    amount = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
    need = f"a replay buffer of {buffer_size:,} steps needs about {amount}"
    if size > 0.8 * memory_limit():
        report("warning", f"{need}, too much for this machine: lower it with --buffer-size N")
    else:
        report("note", f"{need}; --buffer-size N changes that")
