"""Whether a replay algorithm, which may be a user's own, does all that action masks need."""

import functools
import inspect

from rl.common.validation import accepts, require
from rl.compiling.program import outside_the_graph

LEARNING_METHODS = "update", "take_gradient_step", "loss", "critic_loss", "actor_loss"


@outside_the_graph
def require_mask_support(algo: type) -> None:
    _require_support(algo)


@functools.cache
def _require_support(algo: type) -> None:
    """Refuses an algorithm that doesn't declare it, by an `explore` that takes the mask or by `obeys_action_masks`."""
    otherwise = "or set use_action_masks to false"
    for method in "explore", "random_actions":
        require(
            accepts(inspect.getattr_static(algo, method), "action_mask"),
            f"{algo.__name__} can't obey action masks, because its {method} takes no action_mask: "
            f"add that, or use ppo, dqn or discrete-sac, {otherwise}",
        )
    for parent in algo.__mro__:
        own = vars(parent)
        if "explore" in own or own.get("obeys_action_masks"):
            break
        changed = [] if parent.__module__.startswith("rl.") else [name for name in LEARNING_METHODS if name in own]
        require(
            not changed,
            f"{parent.__name__} has its own {' and '.join(changed)}, which may learn from illegal actions: "
            'once it uses batch["action_mask"] and batch["next_action_mask"], or leaves that to super(), '
            f"give the class obeys_action_masks = True, {otherwise}",
        )
