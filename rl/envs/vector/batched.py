"""Vector environments and simulators that step all their lanes together, and reset on their own terms."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from rl.common.tree import Array, Tree, leaves, put, take, to_numpy, to_tensors
from rl.common.validation import require
from rl.envs.vector.base import EnvProperties, Info, Outcome, Ownership, Start, VecEnv
from rl.envs.vector.local import find_attribute
from rl.envs.wrappers.encodable import encodable_space, encodable_values, unencodable_parts
from rl.envs.wrappers.layers import require_no_remote_statistics, require_no_statistics


class BatchInfos:
    """A step's infos, in Gymnasium's batched form or as a list, split only for the lanes that are asked for.

    `own` has the whole infos of lanes that are not to be taken from `batched`.
    """

    def __init__(self, batched: Info | Sequence[Info], own: Mapping[int, Info] | None = None) -> None:
        self._batched, self._own = batched, own or {}
        self._on_host: Info | None = None

    def __getitem__(self, lane: int) -> Info:
        if lane in self._own:
            return self._own[lane]
        if not isinstance(self._batched, Mapping):
            return dict(self._batched[lane])
        self._on_host = self._on_host or on_host(self._batched)
        return lane_info(self._on_host or {}, lane)

    def __bool__(self) -> bool:
        return bool(self._batched or self._own)

    def as_given(self) -> Any:
        """What makes this again: a dict, where that is all it holds."""
        return self._batched if type(self._batched) is dict and not self._own else self

    def __contains__(self, key: str) -> bool:
        """Whether any lane has it."""
        if type(self._batched) is dict and not self._own:
            return key in self._batched
        infos = [self._batched] if isinstance(self._batched, Mapping) else self._batched
        return any(key in info for info in (*infos, *self._own.values()))

    def column(self, key: str) -> Tree:
        """Every lane's value as one batch, if it is there in that form."""
        if self._own or not isinstance(self._batched, Mapping) or not np.all(self._batched.get(f"_{key}", True)):
            return None
        values = self._batched.get(key)
        if isinstance(values, np.ndarray):
            return values if values.dtype.kind in "biuf" else None
        return values if all(isinstance(leaf, torch.Tensor) for leaf in leaves(values)) else None


class Starts(NamedTuple):
    obs: Tree
    infos: BatchInfos


class Outcomes(NamedTuple):
    """`obs` and `infos_now` are from after any reset in the same step, and `final_obs` and `infos` from before it."""

    obs: Tree
    reward: Any
    terminated: Any
    truncated: Any
    infos: BatchInfos
    infos_now: BatchInfos
    final_obs: Tree = None  # only the rows that ended are read; None where the simulator can't give it
    log: Any = None  # metrics for the caller to add, since a compiled step can't do that itself


class BatchedVecEnv(VecEnv):
    """An adapter gives `resets`, `reset_all` and `step_all`. With `properties.device` they take and give tensors."""

    resets = AutoresetMode.SAME_STEP
    """What the environment itself does at the end of an episode."""
    is_known_to_reset_at_once = True
    """False where that is only assumed, so that an end with no final observation may mean that it is not so."""
    may_be_plain_torch = False
    """Whether it is worth trying to compile `step_all`."""
    is_kept_open = False
    """While this is set, `close` leaves the environment as it is."""

    def __init__(self, env: Any, num_envs: int, properties: EnvProperties, *, owned: bool) -> None:
        require_no_statistics(env)
        inner = getattr(env, "unwrapped", env)
        self._ours = inner if isinstance(inner, VecEnv) else None  # under the wrappers; it claims its parts itself
        parts = getattr(inner, "envs", []) if self._ours is None else []
        self._first = parts[0] if parts and isinstance(parts[0], gym.Env) else None  # if it is in this process
        self.env, self._owned = env, owned
        if self._first is None and self._ours is None:
            require_no_remote_statistics(self._has, self._values_of)
        self._whole_space = space = properties.observation_space
        if left_out := unencodable_parts(space):
            properties = dataclasses.replace(properties, observation_space=encodable_space(space), left_out=left_out)
        # For those who step this themselves. Only in next-step mode can a lane sit out a step.
        mode = AutoresetMode.NEXT_STEP if self.resets is AutoresetMode.NEXT_STEP else AutoresetMode.SAME_STEP
        properties = dataclasses.replace(properties, autoreset_mode=mode)
        super().__init__(num_envs, properties, [Ownership.of(part) for part in (env, *parts)])

    def reset_all(self, seed: int | None) -> Starts:
        raise NotImplementedError

    def reset_some(self, lanes: Array) -> Starts | None:
        """Reset the flagged lanes alone. None if that can't be done."""
        return None

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        """The infos must outlast later steps, with at least their `info_keys` and their numbers for each lane."""
        raise NotImplementedError

    def stagger(self, shares: torch.Tensor) -> bool:
        """Set each lane's step counter to that share of the time limit. False if that can't be done."""
        return False

    def save_state(self) -> Any:
        """A copy of all that the coming steps depend on, or None if that can't be had."""
        return None

    def restore_state(self, state: Any) -> bool:
        return False

    def sample_starts(self, seed: int | None) -> Iterable[Start]:
        self.claim(Ownership.new_token())
        obs, infos = self.reset_all(seed)
        obs = on_host(obs)
        return (Start(take(obs, lane), infos[lane], None) for lane in range(self.num_envs))

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        starts = self.sample_starts(self._prepare_reset(seed, options)[0])
        self.claim(self._token)
        obs, _, _, _, infos = self._batch([(start.obs, 0.0, False, False, start.info) for start in starts])
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        self._require_own_reset()
        outcome = self.step_all(
            actions if self.properties.device is None else to_tensors(actions, self.properties.device)
        )
        obs, reward, terminated, truncated = on_host(outcome[:4])
        ended = np.logical_or(terminated, truncated) & (self.resets is not AutoresetMode.NEXT_STEP)
        final, infos_now = on_host(outcome.final_obs), outcome.infos_now
        if self.resets is AutoresetMode.DISABLED and ended.any():
            final = to_numpy(obs)
            if starts := self.reset_some(ended):
                obs, infos_now = to_numpy(obs), starts.infos
                put(obs, ended, take(to_numpy(starts.obs), ended))
        rows: list[Outcome] = []
        for lane in range(self.num_envs):
            info = outcome.infos[lane]
            if ended[lane]:
                info = infos_now[lane] | {"final_obs": None if final is None else take(final, lane), "final_info": info}
            rows.append((take(on_host(obs), lane), reward[lane], terminated[lane], truncated[lane], info))
        return self._batch(rows)

    def is_held_by(self, token: int) -> bool:
        return super().is_held_by(token) and (self._ours is None or self._ours.is_held_by(self._ours._token))

    def run_beside_first(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._first is not None:
            return function(functools.partial(find_attribute, self._first), *args)
        return function(lambda name: functools.partial(self.call_first, name) if self._has(name) else None, *args)

    def close_extras(self, **kwargs: Any) -> None:
        if self._owned and not self.is_kept_open:
            self._close()

    def _close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _encodable(self, obs: Tree) -> Tree:
        return encodable_values(self._whole_space, obs) if self.properties.left_out else obs

    def _has(self, name: str) -> bool:
        """Whether the first environment has this attribute, as far as can be told."""
        return False

    def _values_of(self, name: str) -> Sequence[Any]:
        """Each environment's value of an attribute that it has."""
        raise NotImplementedError


def require_all_lanes(batch_size: int, num_envs: int) -> None:
    require(
        batch_size == num_envs,
        f"each step of this vector environment gives {batch_size} of its {num_envs} lanes, whichever are ready "
        "first, and we step all lanes together: leave out its batch_size",
    )


def on_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: on_host(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(on_host, value))
    return to_numpy(value) if isinstance(value, torch.Tensor) else value


def lane_info(batched: Info, lane: int) -> Info:
    """One lane's part of Gymnasium's infos, where `_key` says which lanes have `key`."""
    info = {}
    for key, values in batched.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in batched
        if not is_mask and (f"_{key}" not in batched or batched[f"_{key}"][lane]):
            if key in ("final_obs", "final_observation"):
                info[key] = take(values, lane)
            elif isinstance(values, dict):
                info[key] = lane_info(values, lane)
            else:
                has_rows = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.ndim)
                info[key] = values[lane] if has_rows else values
    return info
