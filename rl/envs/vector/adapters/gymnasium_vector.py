"""Gymnasium's vector environments: native ones, wrapped ones, and simulators written in torch."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from rl.common.tree import Array, Tree, leaves, put, to_numpy
from rl.common.validation import require
from rl.envs.vector.adapters.simulator import known_limit, last_infos, stagger_counters
from rl.envs.vector.base import EnvProperties, Info, Ownership, quiet_display_probe
from rl.envs.vector.batched import BatchedVecEnv, BatchInfos, Outcomes, Starts, on_host
from rl.envs.vector.local import find_attribute
from rl.envs.wrappers.layers import layers
from rl.errors import EnvError

RECORDED = "episode_returns", "episode_lengths", "episode_start_times", "prev_dones"


class GymnasiumVecEnv(BatchedVecEnv):
    def __init__(self, env: VectorEnv[Any, Any, Any], *, owned: bool, resets: AutoresetMode | None = None) -> None:
        self.env: Any = env
        self._can_call = hasattr(env.unwrapped, "call")
        self._has_masks = self._has("action_masks")
        stack_size = self._values_of("stack_size")[0] if self._has("stack_size") else None
        # Some vector environments share one metadata dict, so the attribute is trusted first.
        mode = resets or getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        device = _tensor_device(env, mode)
        self.resets = AutoresetMode(mode or (AutoresetMode.SAME_STEP if device else AutoresetMode.NEXT_STEP))
        self.is_simulator = not isinstance(env, VectorEnv)  # it is in Isaac Lab's style
        self.is_known_to_reset_at_once = mode is not None or self.is_simulator
        self.may_be_plain_torch = device is not None
        is_next_step = self.resets is AutoresetMode.NEXT_STEP
        require(
            not is_next_step or getattr(env.unwrapped, "shared_memory", True),
            "with shared_memory=False, AsyncVectorEnv resets an ended environment again after reset(), which "
            "looks like a real step: make it with shared_memory=True, or with autoreset_mode='SameStep'",
        )
        self.time_limit = known_limit(getattr(env.unwrapped, "max_episode_length", None))
        properties = EnvProperties(
            _attribute(env, "single_observation_space"),
            _attribute(env, "single_action_space"),
            dict(env.metadata),
            env.render_mode,
            stack_size,
            self._has("compute_reward"),
            has_time_limit=self.time_limit is not None or self._has("_max_episode_steps"),
            device=device,
        )
        super().__init__(env, _attribute(env, "num_envs"), properties, owned=owned)
        # Native environments ignore a reset mask, and vector wrappers may refuse one.
        self._takes_mask = self.resets is AutoresetMode.DISABLED or isinstance(env, AsyncVectorEnv)
        self._awaits_answer = False
        self._recorders = [layer for layer in layers(env) if isinstance(layer, RecordEpisodeStatistics)]

    def call_first(self, method: str, *args: Any) -> Any:
        if self._can_call:
            return self.env.unwrapped.call(method, *args)[0]
        return getattr(self.env.unwrapped, method)(*args)

    def get_images(self) -> list[Array | None]:
        if not self.render_mode:
            return [None] * self.num_envs
        with quiet_display_probe():
            rendered = self.env.render()
        is_one_picture = getattr(rendered, "ndim", None) == 3 and rendered.shape[-1] in (3, 4)
        is_for_all = rendered is None or is_one_picture
        return [on_host(rendered)] * self.num_envs if is_for_all else list(map(on_host, rendered))

    def stagger(self, shares: torch.Tensor) -> bool:
        return stagger_counters(self.env.unwrapped, shares)

    def _close(self) -> None:
        inner = self.env.unwrapped
        is_async = isinstance(inner, AsyncVectorEnv)
        if is_async and (self._awaits_answer or not all(p.is_alive() for p in inner.processes)):
            inner.close(terminate=True)  # a plain close would wait for the dead or hung worker
        super()._close()

    def _has(self, name: str) -> bool:
        if self._can_call:
            return bool(self.env.unwrapped.call("has_wrapper_attr", name)[0])
        return name.startswith("compute_") and hasattr(self.env.unwrapped, name)

    def _values_of(self, name: str) -> Sequence[Any]:
        return list(self.env.unwrapped.call(name))

    def save_state(self) -> Any:
        return copy.deepcopy(self.env.state_dict()) if hasattr(self.env, "state_dict") else None

    def restore_state(self, state: Any) -> bool:
        if can_load := hasattr(self.env, "load_state_dict"):
            self.env.reset()
            self.env.load_state_dict(state)
        return can_load

    def reset_all(self, seed: int | None) -> Starts:
        # Native Atari takes 32-bit seeds only.
        return self._reset(seed=None if seed is None else seed % (2**31 - self.num_envs))

    def reset_some(self, lanes: Array) -> Starts | None:
        if not self._takes_mask:
            return None
        # The mask is gone from the options by the time that these look for it, so they would clear every lane.
        counts = [(own, name, getattr(own, name).copy()) for own in self._recorders for name in RECORDED]
        starts = self._reset(options={"reset_mask": lanes.copy()})
        for recorder, name, before in counts:
            getattr(recorder, name)[~lanes] = before[~lanes]
        return starts

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        self._awaits_answer = True
        outcome = self.env.step(actions)
        self._awaits_answer = False
        if len(outcome) != 5 or not isinstance(outcome[4], Mapping | list):
            raise EnvError(
                f"{self.env} returned {len(outcome)} values: return (obs, reward, terminated, truncated, info)"
            )
        obs, reward, terminated, truncated, batched = outcome
        obs, now = self._encodable(obs), self._infos(batched)
        if self.resets is not AutoresetMode.SAME_STEP:
            return Outcomes(obs, reward, terminated, truncated, now, now)
        if self.properties.device is not None and isinstance(batched, Mapping):
            final = batched.get("final_obs", batched.get("final_observation"))
            if final is None or all(isinstance(leaf, torch.Tensor) for leaf in leaves(final)):
                log = batched.get("log")
                if self.is_simulator:  # in Isaac Lab's style, where an old log stays
                    self.metrics.add_log(batched, terminated, truncated)
                    log = None
                infos = BatchInfos(last_infos(batched, terminated, truncated, info_keys))
                return Outcomes(obs, reward, terminated, truncated, infos, now, self._encodable(final), log)
        return self._with_finals_by_lane(Outcomes(obs, reward, terminated, truncated, now, now), batched)

    def _with_finals_by_lane(self, outcome: Outcomes, batched: Any) -> Outcomes:
        obs, reward, terminated, truncated, now, *_ = outcome
        ended = np.flatnonzero(np.logical_or(*on_host((terminated, truncated)))).tolist()
        final, finals = to_numpy(obs) if ended else obs, {}
        for lane in ended:
            info = now[lane]
            if (own := info.pop("final_obs", info.pop("final_observation", None))) is None:
                final = None
            elif final is not None:
                put(final, lane, self._encodable(on_host(own)))
            if (final_info := info.pop("final_info", None)) is None:  # any mask is the new episode's
                final_info = {key: value for key, value in info.items() if key != "action_mask"}
            # A vector wrapper reports the episode beside the final info.
            finals[lane] = {"episode": info["episode"], **final_info} if "episode" in info else final_info
        return Outcomes(obs, reward, terminated, truncated, self._infos(batched, finals) if ended else now, now, final)

    def _reset(self, **arguments: Any) -> Starts:
        self._awaits_answer = True
        obs, batched = self.env.reset(**arguments)
        self._awaits_answer = False
        return Starts(self._encodable(obs), self._infos(batched))

    def _infos(self, batched: Any, finals: dict[int, Info] | None = None) -> BatchInfos:
        if self._has_masks:
            plain, masks = BatchInfos(batched), self.env.unwrapped.call("action_masks")
            batched = [plain[lane] | {"action_mask": mask} for lane, mask in enumerate(masks)]
        return BatchInfos(batched, finals)


def _attribute(env: Any, name: str) -> Any:
    """Wrappers of a `gymnasium.Env` don't pass on the attributes of a vector environment."""
    value = find_attribute(env, name) if isinstance(env, Env) else getattr(env, name, None)
    require(value is not None, f"the vector environment {type(env).__name__} has no {name}: set one in its __init__")
    return value


def _tensor_device(env: Any, autoreset_mode: Any) -> torch.device | None:
    """Where the observations are, if they are tensors. No space says so, so finding out takes a reset."""
    is_plain = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) or env.metadata.get("live")
    may_be_simulator = not is_plain and AutoresetMode(autoreset_mode or "SameStep") is AutoresetMode.SAME_STEP
    if not (may_be_simulator or hasattr(env, "device")):
        return None
    Ownership.of(env).pass_to(None)
    first = leaves(env.reset()[0])[0]
    return first.device if isinstance(first, torch.Tensor) else None
