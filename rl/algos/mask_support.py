"""Whether a replay algorithm, which may be a user's own, does all that action masks need."""

import functools
import inspect
import warnings

from rl.algos.checks import users_classes
from rl.common.validation import accepts
from rl.errors import UsageError


@functools.cache
def obeys_masks(algo: type, is_in_observation: bool) -> bool:
    """Refuses an algorithm that can't, unless it at least sees the masks in its observations. Warns once."""
    for method in "explore", "random_actions":
        if not accepts(inspect.getattr_static(algo, method), "action_mask"):
            message = (
                f"{algo.__name__} can't obey action masks, because its {method} takes no action_mask: "
                "add that, or use ppo, dqn or discrete-sac, or set use_action_masks to false"
            )
            if not is_in_observation:
                raise UsageError(message)
            warnings.warn(message, stacklevel=2)
            return False
    members = [member for parent in users_classes(algo) for member in vars(parent).values()]
    codes = [inspect.unwrap(member).__code__ for member in members if inspect.isfunction(member)]
    keys = {constant for code in codes for constant in code.co_consts if isinstance(constant, str)}
    if "next_obs" in keys and "next_action_mask" not in keys:
        warnings.warn(
            f'{algo.__name__} reads batch["next_obs"] but not batch["next_action_mask"]: '
            "if it computes targets from them, leave out the illegal actions",
            stacklevel=2,
        )
    return True
