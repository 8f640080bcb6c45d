"""Spares compiled steps the check of their networks, where the agent's code between two steps can't change those.

The check takes 15 to 50 microseconds, which shows in small networks. A method is judged by its bytecode, whoever wrote
it: it may name only what is listed here for it. Any other code is right too, and costs that check before each step.
"""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from rl.agent.compiled import compilable
from rl.agent.core import AnyCore
from rl.compiling.bytecode import ITEM, names_in

CALLS = {"collect": ["act"], "update": ["batches", "_moved_too_far", "take_gradient_step"]}
HARMLESS = {
    "collect": {"_collecting", "data", "rollout", "step_until_update", "peers", "size"}
    | {"_compiler", "runs_only_graphs", "_acts_in_a_graph", "contextlib", "nullcontext"},
    "act": {
        *("_colored_noise", "sample", "generator", "_acting", "_acts_in_a_graph", "acting_policy", "act"),
        *("_act_in_rollout", "data", "random_steps_left", "random_actions", "actions", "to_env", "_explored"),
        *("type", "require_mask_support", "recall", "_outputs"),
    },
    "update": {
        *(*CALLS["update"], "config", "current", "record", "report", "finish_update", "setdefault", "append"),
        *("torch", "math", "cat", "exp", "abs", "float", "item", "approximate_kl", "clip_range", "epsilon"),
        *("desired_kl", "keep_rates_on_device", "optimizer"),
        *("log_temperature", "target_entropy", "updates", "target_period", "target", "update", "tau"),
    },
    "batches": {
        *("config", "data", "peers", "device", "range", "epochs", "sampler", "with_demo_rows", "_sample"),
        *("policy", "normalizer", "enabled", "update", "new_observations", "actions", "from_env", "gamma", "updates"),
        *("collector", "mask", "_note_masks", "reward_factor", "_gradient_steps_due", "steps", "isinstance", "Tensor"),
        *("_set_waiting_priorities", "_prepared"),
        *("_config_of_split", "_split", "gradient_steps", "rows_as_batch", "_draw_batch", "_training_rows"),
    },
    "_moved_too_far": {"config", "target_kl", "peers", "mean", "_kl_on_batch", "item"},
}
MAY_BE_ASSIGNED = {"updates", "steps", ITEM}


def checking_once(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """For `collect` and `update`."""
    if not _is_harmless(name, method):
        return method

    @functools.wraps(method)
    def wrapper(agent: AnyCore, /, *args: Any, **kwargs: Any) -> Any:
        compiler = agent._compiler
        if (
            compiler is None
            or compiler.pause_learner is not None
            or not all(_is_harmless(each, getattr(agent, each)) for each in CALLS[name] if hasattr(agent, each))
        ):
            return method(agent, *args, **kwargs)
        with compiler.checking_once():
            return method(agent, *args, **kwargs)

    return wrapper


def _is_harmless(name: str, method: Any) -> bool:
    return hasattr(method, "__code__") and _is_harmless_code(name, method.__code__)


@functools.cache
def _is_harmless_code(name: str, code: CodeType) -> bool:
    if code is compilable(len).__code__:  # and not by its mark, which a decorator would copy
        return True
    names = names_in(code)
    is_listed = names.attributes | names.global_names | names.imports <= HARMLESS.get(name, set())
    return is_listed and names.assigned <= MAY_BE_ASSIGNED and not code.co_freevars
