"""Dropout and the like draw from torch's global generators. While an agent works, those run on a state of its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rl.agent.core import AnyCore


class GlobalRandomState:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._device = device
        self._states = {kind: torch.Generator(kind).manual_seed(seed).get_state() for kind in {"cpu", device.type}}
        self.is_in_use = False

    def swap(self) -> None:
        """Exchange these states for those of the global generators."""
        self.is_in_use = not self.is_in_use
        for kind, state in self._states.items():
            self._states[kind] = self._global_state(kind)
            self._set_global_state(kind, state)

    def state_dict(self) -> dict[str, Any]:
        return {
            kind: self._global_state(kind) if self.is_in_use else self._states[kind] for kind in sorted(self._states)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for kind in self._states.keys() & state.keys():
            if self.is_in_use:
                self._set_global_state(kind, state[kind].cpu())
            else:
                self._states[kind] = state[kind].cpu().clone()

    def _global_state(self, kind: str) -> torch.Tensor:
        return (
            torch.default_generator.get_state()
            if kind == "cpu"
            else torch.get_device_module(kind).get_rng_state(self._device)
        )

    def _set_global_state(self, kind: str, state: torch.Tensor) -> None:
        if kind == "cpu":
            torch.default_generator.set_state(state)
        else:
            torch.get_device_module(kind).set_rng_state(state, self._device)


def with_own_random_state(method: Callable[..., Any]) -> Callable[..., Any]:
    if hasattr(method, "has_own_random_state"):
        return method

    @functools.wraps(method)
    def wrapper(agent: AnyCore, *args: Any, **kwargs: Any) -> Any:
        state = agent._random_state
        # Two threads can't both have the global generators, and background learning doesn't repeat anyway.
        if state.is_in_use or agent.acting_policy is not agent.policy:
            return method(agent, *args, **kwargs)
        state.swap()
        try:
            return method(agent, *args, **kwargs)
        finally:
            state.swap()

    vars(wrapper)["has_own_random_state"] = True
    return wrapper
