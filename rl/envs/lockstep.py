"""Other libraries' vector environments, which step all their lanes together and reset on their own terms."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from rl.common.spaces import space_from_json, space_to_json, zeros
from rl.common.tree import Array, take
from rl.common.validation import require
from rl.envs.local import find_attribute
from rl.envs.vector import Info, Origin, Outcome, Ownership, Start, Traits, VecEnv, quiet_display_probe


class LockstepVecEnv(VecEnv):
    """A lane that the caller leaves out is stepped with a filler action, and its outcome is thrown away."""

    def __init__(self, env: Any, traits: Traits, *, owned: bool) -> None:
        parts = getattr(getattr(env, "unwrapped", env), "envs", [])
        super().__init__(env.num_envs, traits, [Ownership.of(part) for part in (env, *parts)])
        self.env = env
        self._owned = owned
        self._running: set[int] = set()
        self._fresh: dict[int, Start] = {}  # lanes that have been reset and not stepped since

    def claim(self, token: int) -> None:
        super().claim(token)
        self._running, self._fresh = set(), {}

    def begin(self, origins: Mapping[int, Origin]) -> list[tuple[int, Start]]:
        seeds = [origin - lane for lane, origin in origins.items() if isinstance(origin, int)]
        missing = [lane for lane in origins if lane not in self._fresh]
        if seeds or (missing and not self._running):
            self._reset_all(seeds[0] if seeds else None)
        elif missing:
            self._reset_some(missing)
        starts = [(lane, self._fresh.pop(lane)) for lane in origins if lane in self._fresh]
        self._running.update(lane for lane, _ in starts)
        return starts

    def advance(self, lanes: Sequence[int], actions: Any) -> list[Outcome]:
        batch = zeros(self.single_action_space, self.num_envs)
        for lane in lanes:
            batch[lane] = actions[lane]
        self._fresh = {}
        outcomes = self._step_all(batch)
        self._running = {lane for lane in lanes if not (outcomes[lane][2] or outcomes[lane][3])}
        return [outcomes[lane] for lane in lanes]

    def close_extras(self, **kwargs: Any) -> None:
        if self._owned:
            self.env.close()

    def _offer(self, lane: int, batched_obs: Any, info: Info) -> None:
        self._fresh[lane] = Start(copy.deepcopy(take(batched_obs, lane)), info, None)

    def _reset_all(self, seed: int | None) -> None:
        raise NotImplementedError

    def _reset_some(self, lanes: list[int]) -> None:
        """Reset these lanes alone, if that can be done."""

    def _step_all(self, actions: Array) -> list[Outcome]:
        raise NotImplementedError


class GymnasiumVecEnv(LockstepVecEnv):
    def __init__(self, env: VectorEnv[Any, Any, Any], *, owned: bool) -> None:
        self._can_call = hasattr(env.unwrapped, "call")
        self._has_masks = self._has(env, "action_masks")
        stack_size = getattr(env.unwrapped, "call")("stack_size")[0] if self._has(env, "stack_size") else None  # noqa: B009
        # Some vector environments share one metadata dict, so the attribute is trusted first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        is_next_step = self._mode is AutoresetMode.NEXT_STEP
        require(
            not is_next_step or getattr(env.unwrapped, "shared_memory", True),
            "with shared_memory=False, AsyncVectorEnv resets an ended environment again after reset(), which "
            "looks like a real step: make it with shared_memory=True, or with autoreset_mode='SameStep'",
        )
        traits = Traits(
            env.single_observation_space,
            env.single_action_space,
            dict(env.metadata),
            env.render_mode,
            stack_size,
            self._has(env, "compute_reward"),
            # Only in next-step mode can a lane sit out a step.
            AutoresetMode.NEXT_STEP if is_next_step else AutoresetMode.SAME_STEP,
            has_time_limit=self._has(env, "_max_episode_steps"),
        )
        super().__init__(env, traits, owned=owned)
        # Native environments ignore a reset mask, and vector wrappers may refuse one.
        self._takes_mask = self._mode is AutoresetMode.DISABLED or isinstance(env, AsyncVectorEnv)
        self._finished: set[int] = set()
        self._awaits_answer = False

    def call_first(self, method: str, *args: Any) -> Any:
        if self._can_call:
            return self.env.unwrapped.call(method, *args)[0]
        return getattr(self.env.unwrapped, method)(*args)

    def get_images(self) -> list[Array | None]:
        with quiet_display_probe():
            return list(self.env.render()) if self.render_mode else [None] * self.num_envs

    def close_extras(self, **kwargs: Any) -> None:
        inner = self.env.unwrapped
        is_async = isinstance(inner, AsyncVectorEnv)
        if self._owned and is_async and (self._awaits_answer or not all(p.is_alive() for p in inner.processes)):
            inner.close(terminate=True)  # a plain close would wait for the dead or hung worker
        super().close_extras()

    def _has(self, env: Any, name: str) -> bool:
        if self._can_call:
            return bool(env.unwrapped.call("has_wrapper_attr", name)[0])
        return name == "compute_reward" and hasattr(env.unwrapped, name)

    def _reset_all(self, seed: int | None) -> None:
        # Native Atari takes 32-bit seeds only.
        self._reset(range(self.num_envs), seed=None if seed is None else seed % (2**31 - self.num_envs))

    def _reset_some(self, lanes: list[int]) -> None:
        if self._takes_mask:
            self._reset(lanes, options={"reset_mask": np.isin(np.arange(self.num_envs), lanes)})

    def _reset(self, lanes: Sequence[int], **arguments: Any) -> None:
        self._awaits_answer = True
        obs, batched_infos = self.env.reset(**arguments)
        self._awaits_answer = False
        infos = self._split(batched_infos)
        self._finished -= set(lanes)
        for lane in lanes:
            self._offer(lane, obs, infos[lane])

    def _step_all(self, actions: Array) -> list[Outcome]:
        if self._finished and self._mode is AutoresetMode.DISABLED:
            self._reset_some(sorted(self._finished))
            self._fresh = {}
        self._awaits_answer = True
        obs, rewards, terminated, truncated, batched_infos = self.env.step(actions)
        self._awaits_answer = False
        ended = set(np.flatnonzero(np.logical_or(terminated, truncated)).tolist())
        outcomes = []
        for lane, info in enumerate(self._split(batched_infos)):
            lane_obs = take(obs, lane)
            if lane in self._finished:
                self._offer(lane, obs, info)
            elif lane in ended and self._mode is AutoresetMode.SAME_STEP:
                lane_obs, final_info = info.pop("final_obs"), info.pop("final_info", None)
                self._offer(lane, obs, info)
                info = info if final_info is None else final_info
            outcomes.append((lane_obs, rewards[lane], terminated[lane], truncated[lane], info))
        self._finished = set() if self._mode is AutoresetMode.SAME_STEP else ended
        return outcomes

    def _split(self, batched: Info | list[Info]) -> list[Info]:
        infos = batched if isinstance(batched, list) else [_lane_info(batched, lane) for lane in range(self.num_envs)]
        return _with_masks(infos, self.env.unwrapped.call("action_masks")) if self._has_masks else infos


def _with_masks(infos: Sequence[Info], masks: Sequence[Any]) -> list[Info]:
    return [{**info, "action_mask": mask} for info, mask in zip(infos, masks, strict=True)]


def _lane_info(batched: Info, lane: int) -> Info:
    """One lane's part of Gymnasium's infos, where `_key` says which lanes have `key`."""
    info = {}
    for key, values in batched.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in batched
        if not is_mask and (f"_{key}" not in batched or batched[f"_{key}"][lane]):
            if isinstance(values, dict):
                info[key] = _lane_info(values, lane)
            else:
                info[key] = values[lane] if isinstance(values, np.ndarray | list | tuple) else values
    return info


class SB3StyleVecEnv(LockstepVecEnv):
    """Resets in the same step, and reports `terminal_observation` in a list of infos."""

    def __init__(self, env: Any, *, owned: bool) -> None:
        self.env = env
        spaces = [space_from_json(space_to_json(space)) for space in (env.observation_space, env.action_space)]
        render_mode = getattr(env, "render_mode", "rgb_array" if hasattr(env, "get_images") else None)
        metadata = dict(getattr(env, "metadata", {}))
        traits = Traits(
            spaces[0],
            spaces[1],
            metadata,
            render_mode,
            None,
            self._has("compute_reward"),
            AutoresetMode.SAME_STEP,
            has_time_limit=self._has("_max_episode_steps"),
        )
        super().__init__(env, traits, owned=owned)
        self._has_masks = self._has("action_masks")
        self._original_rewards = getattr(env, "get_original_reward", None)  # VecNormalize keeps them
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)

    def call_first(self, method: str, *args: Any) -> Any:
        return self.env.env_method(method, *args, indices=[0])[0]

    def get_images(self) -> list[Array | None]:
        with quiet_display_probe():
            return list(self.env.get_images()) if self.render_mode else [None] * self.num_envs

    def _has(self, name: str) -> bool:
        if hasattr(self.env, "has_attr"):
            return bool(self.env.has_attr(name))
        first = getattr(self.env, "envs", [None])[0]
        return hasattr(first, "has_wrapper_attr") and find_attribute(first, name) is not None

    def _completed(self, infos: Sequence[Info] | None) -> list[Info]:
        infos = infos or [{}] * self.num_envs
        return _with_masks(infos, self.env.env_method("action_masks")) if self._has_masks else list(infos)

    def _reset_infos(self) -> list[Info]:
        return self._completed(getattr(getattr(self.env, "unwrapped", self.env), "reset_infos", None))

    def _reset_all(self, seed: int | None) -> None:
        if seed is not None and hasattr(self.env, "seed"):
            self.env.seed(seed)
        obs = self.env.reset()
        self._returns[:] = self._lengths[:] = 0
        for lane, info in enumerate(self._reset_infos()):
            self._offer(lane, obs, info)

    def _step_all(self, actions: Array) -> list[Outcome]:
        obs, rewards, ended, infos = self.env.step(actions)
        reset_infos = self._reset_infos() if np.any(ended) else []
        if self._original_rewards:
            self._returns += self._original_rewards()
            self._lengths += 1
        outcomes = []
        for lane, info in enumerate(self._completed(infos)):
            lane_obs, truncated = take(obs, lane), bool(ended[lane] and info.get("TimeLimit.truncated"))
            if ended[lane]:
                self._offer(lane, obs, reset_infos[lane])
                if self._original_rewards:
                    info = {"episode": {"r": float(self._returns[lane]), "l": int(self._lengths[lane])}, **info}
                    self._returns[lane] = self._lengths[lane] = 0
                lane_obs = info["terminal_observation"] if truncated else info.get("terminal_observation", lane_obs)
            outcomes.append((lane_obs, rewards[lane], ended[lane] and not truncated, truncated, info))
        return outcomes
