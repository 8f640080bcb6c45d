"""Refuses sizes that can't work, before the memory or the time is spent."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from rl.common.machine import memory_in_use, require_memory
from rl.common.spaces import nbytes
from rl.common.validation import require

__all__ = ["memory_in_use", "nbytes", "require_memory"]  # for a continual method that stores data

LIMITS = {
    "num_envs": 65_536,
    "workers": 512,
    "threads": 1024,
    "hidden": 65_536,
    "image_features": 65_536,
    "memory_size": 65_536,
    "memory_window": 65_536,
    "memory_layers": 256,
    "sequence_length": 65_536,
    "burn_in": 65_536,
    "n_step": 65_536,
    "frame_stack": 1024,
    "resize": 4096,
    "episodes": 1_000_000,
    "eval_episodes": 1_000_000,
    "final_episodes": 1_000_000,
    "episodes_per_update": 1_000_000,
    "epochs": 1_000_000,
    "gradient_steps": 100_000_000,
    "update_period": 100_000_000,
}
"""The largest value of each size. The others, such as `buffer_size`, are limited by memory alone."""

MOST_LAYERS = 256
COPIES_OF_A_WEIGHT = 4  # itself, its gradient and Adam's two moments
SAMPLE_OF_ENVS = 16

Item = TypeVar("Item")


def require_sizes(settings: Mapping[str, Any]) -> None:
    if isinstance(hidden := settings.get("hidden"), list | tuple):
        require(len(hidden) <= MOST_LAYERS, f"hidden can have at most {MOST_LAYERS} layers, not {len(hidden):,}")
    for name, limit in LIMITS.items():
        value = settings.get(name)
        for size in value if isinstance(value, list | tuple) else [value]:
            if isinstance(size, int):
                require(size <= limit, f"{name} can be at most {limit:,}, not {size:,}: lower it")


@contextlib.contextmanager
def networks_within_memory() -> Iterator[None]:
    """Counts the weights of the modules that are made meanwhile, each before its memory is first written."""
    total, thread = 0, threading.current_thread()

    def count(module: nn.Module, name: str, weight: Tensor | None) -> None:
        nonlocal total
        if weight is not None and not nn.parameter.is_lazy(weight) and threading.current_thread() is thread:
            total += COPIES_OF_A_WEIGHT * weight.nbytes
            require_memory(total, "training these networks", "lower hidden, image_features or memory_size")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def within_memory(factories: Sequence[Item]) -> Iterator[Item]:
    """For a loop that makes an environment from each. It ends early if the first few show that all won't fit."""
    before = 0
    for index, factory in enumerate(factories):
        if index == 1:  # the first one also pays for imports
            before = memory_in_use()
        elif index == 1 + SAMPLE_OF_ENVS:
            each = (memory_in_use() - before) // SAMPLE_OF_ENVS
            require_memory(each * len(factories), f"making {len(factories):,} environments", "lower num_envs")
        yield factory
