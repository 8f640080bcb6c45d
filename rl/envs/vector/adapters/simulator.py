"""What the adapters of simulators that give tensors have in common."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl.common.spaces import Space
from rl.common.tree import Array, Tree, leaves, tree_map
from rl.envs.vector.base import EnvProperties, Info, quiet_display_probe
from rl.envs.vector.batched import BatchedVecEnv, BatchInfos, Outcomes, Starts, on_host

SEEDS = 2**31  # as many as every simulator takes
NO_LIMIT_FROM = 10**6  # steps: a task that is set up for viewing has a limit of billions
FINAL_KEYS = "final_obs", "final_observation", "final_info"


class SimulatorVecEnv(BatchedVecEnv):
    """It resets in the same step. An adapter gives `_reset`, and a `step_all` that ends in `_outcomes`."""

    is_simulator = True

    def __init__(self, env: Any, num_envs: int, properties: EnvProperties, time_limit: Any, *, owned: bool) -> None:
        self.time_limit = known_limit(time_limit)
        properties = dataclasses.replace(properties, has_time_limit=self.time_limit is not None)
        super().__init__(env, num_envs, properties, owned=owned)

    def reset_all(self, seed: int | None) -> Starts:
        obs, info = self._reset(None if seed is None else seed % SEEDS)
        self.metrics.skip_log(info)
        return Starts(self._encodable(obs), _masks_in(info))

    def get_images(self) -> list[Array | None]:
        """One picture stands for all lanes."""
        with quiet_display_probe():
            frame: Any = self._frame() if self.render_mode else None
        return [on_host(frame[0] if getattr(frame, "ndim", 0) == 4 else frame)] * self.num_envs

    def _reset(self, seed: int | None) -> tuple[Tree, Info]:
        raise NotImplementedError

    def _frame(self) -> Any:
        return self.env.render()

    def _outcomes(self, outcome: Sequence[Any], final_obs: Tree, info_keys: Sequence[str]) -> Outcomes:
        """`outcome` has the five values of a Gymnasium step, after any reset."""
        obs, reward, terminated, truncated, info = outcome
        self.metrics.add_log(info, terminated, truncated)
        infos = BatchInfos(last_infos(info, terminated, truncated, info_keys))
        return Outcomes(
            self._encodable(obs), reward, terminated, truncated, infos, _masks_in(info), self._encodable(final_obs)
        )


def last_infos(batched: Any, terminated: Any, truncated: Any, keys: Sequence[str]) -> Info:
    """Copies of a simulator's numbers for each lane, and of `keys`. Where a lane ended, they are its `final_info`'s."""
    count, finals = len(terminated), batched.get("final_info")

    def copied(now: Any, last: Any, wanted: Sequence[str]) -> Info:
        found: Info = {}
        now, last = (part if isinstance(part, Mapping) else {} for part in (now, last))
        for key, value in {**last, **now}.items():
            if key in FINAL_KEYS:
                continue
            if isinstance(value, Tensor) and (value.shape == (count,) or key in wanted):
                found[key] = value.detach().clone()
                if isinstance(last.get(key), Tensor) and key in now:
                    ended = torch.logical_or(terminated, truncated).reshape(count, *[1] * (value.ndim - 1))
                    found[key] = torch.where(ended, last[key], value)
            elif nested := copied(now.get(key), last.get(key), ()):
                found[key] = nested
        return {key: value for key, value in found.items() if not str(key).startswith("_")}

    infos = copied(batched, finals, keys)
    return {"is_success": infos["success"], **infos} if isinstance(infos.get("success"), Tensor) else infos


def known_limit(steps: Any) -> int | None:
    """A simulator's time limit, which may be one for each lane."""
    longest = NO_LIMIT_FROM if steps is None else float(steps.max() if isinstance(steps, Tensor) else steps)
    return int(longest) if 0 < longest < NO_LIMIT_FROM else None


def stagger_counters(simulator: Any, shares: Tensor) -> bool:
    """For a simulator that counts steps as Isaac Lab does."""
    counters, limit = getattr(simulator, "episode_length_buf", None), getattr(simulator, "max_episode_length", None)
    if not isinstance(counters, Tensor) or limit is None or known_limit(limit) is None:
        return False
    counters.copy_((shares.to(counters.device) * limit).long())
    return True


def space_of(obs: Tree, declared: Any = None) -> Space:
    """The space of one row of `obs`. Each part of `declared` is kept that is true of it."""
    if isinstance(obs, dict):
        parts = getattr(declared, "spaces", {})
        return spaces.Dict({key: space_of(part, parts.get(key)) for key, part in obs.items()})
    shape = tuple(obs.shape[1:]) if isinstance(obs, Tensor) else None
    if isinstance(obs, Tensor) and obs.dtype == torch.uint8:  # Isaac Lab declares its cameras as floats
        return spaces.Box(0, 255, shape, np.uint8)
    is_true = isinstance(declared, spaces.Space) and declared.shape == shape
    return declared if is_true else spaces.Box(-np.inf, np.inf, shape, np.float32)


def plain_tree(obs: Any) -> Tree:
    """With dicts in place of TensorDicts."""
    return {key: plain_tree(part) for key, part in obs.items()} if hasattr(obs, "items") else obs


def device_of(obs: Tree) -> torch.device:
    device: torch.device = leaves(obs)[0].device
    return device


def cloned(tree: Tree) -> Tree:
    return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)


@contextlib.contextmanager
def set_for_now(owner: Any, name: str, value: Any) -> Iterator[None]:
    """So that the user finds their simulator set up as they left it."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _masks_in(info: Mapping[str, Any]) -> BatchInfos:
    return BatchInfos({"action_mask": info["action_mask"]} if "action_mask" in info else {})
