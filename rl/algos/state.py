"""Saves and restores an agent's attributes, whatever a subclass has added."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.common.tree import to_tensors


def is_state(part: Any) -> bool:
    if type(part) in (list, tuple, dict):
        return all(map(is_state, part.values() if type(part) is dict else part))
    if isinstance(
        part, Tensor | np.ndarray | np.number | np.bool_ | int | float | torch.Generator | np.random.Generator
    ):
        return True
    return hasattr(part, "state_dict") and not isinstance(part, type)


def state_of(part: Any) -> Any:
    if type(part) is dict:
        return {key: state_of(item) for key, item in part.items()}
    if type(part) in (list, tuple):
        return type(part)(map(state_of, part))
    if isinstance(part, torch.Generator):
        return part.get_state()
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    return part.state_dict() if hasattr(part, "state_dict") else part


def restored(part: Any, saved: Any, device: torch.device) -> Any:
    """`part` with the `saved` values: in place where it fits, because optimisers and the like refer to it."""
    if hasattr(part, "load_state_dict"):
        part.load_state_dict(saved)
        return part
    if isinstance(part, torch.Generator):
        return part.set_state(saved)
    if isinstance(part, np.random.Generator):
        part.bit_generator.state = saved
        return part
    if isinstance(saved, dict):
        known = part if isinstance(part, dict) else {}
        return {key: restored(known.get(key), item, device) for key, item in saved.items()}
    if isinstance(saved, list | tuple):
        known = dict(enumerate(part)) if isinstance(part, list | tuple) else {}
        return type(saved)(restored(known.get(index), item, device) for index, item in enumerate(saved))
    if not isinstance(saved, Tensor):
        return saved
    if isinstance(part, Tensor) and part.requires_grad:
        part.data.copy_(saved)
        return part
    return to_tensors(saved.detach().clone(), part.device if isinstance(part, Tensor) else device)
