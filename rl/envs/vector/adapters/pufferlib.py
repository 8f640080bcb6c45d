"""PufferLib: a native environment, or what `pufferlib.vector.make` gives for native or wrapped ones."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from rl.common.spaces import space_from_json, space_to_json
from rl.common.tree import Array, Tree
from rl.common.validation import require
from rl.envs.vector.adapters.simulator import set_for_now
from rl.envs.vector.base import EnvProperties, Info, quiet_display_probe
from rl.envs.vector.batched import BatchedVecEnv, BatchInfos, Outcomes, Starts, require_all_lanes

LOG_PERIODS = "report_interval", "log_interval"  # a native environment has either name


class PufferLibVecEnv(BatchedVecEnv):
    is_simulator = True

    def __init__(self, env: Any, *, owned: bool) -> None:
        count = getattr(env, "num_envs" if hasattr(env, "agents_per_batch") else "num_agents", None) or env.num_envs
        require_all_lanes(count, getattr(env, "num_agents", count))
        self._driver = driver = getattr(env, "driver_env", env)
        is_wrapped = bool(getattr(env, "emulated", False))
        require(
            not (is_wrapped and driver is env and hasattr(env, "done")),
            f"{type(env).__name__} never resets by itself: pass the environment inside it, or pufferlib.vector.make's",
        )
        self.resets = AutoresetMode.NEXT_STEP if is_wrapped else AutoresetMode.SAME_STEP
        # It packs a Dict's parts into one array, as bytes if their types differ, which no network could learn from.
        self._layout, space = None, env.single_observation_space
        if getattr(driver, "is_obs_emulated", False):
            self._layout = driver.obs_dtype
            space = getattr(driver, "env_single_observation_space", None) or driver.env.observation_space
        is_stepped_here = not hasattr(env, "processes")
        can_render = is_stepped_here and getattr(driver, "render_mode", None) == "rgb_array"
        properties = EnvProperties(
            space_from_json(space_to_json(space)),
            space_from_json(space_to_json(env.single_action_space)),
            render_mode="rgb_array" if can_render else None,
        )
        super().__init__(env, count, properties, owned=owned)
        self._rng, self._ages = np.random.default_rng(), np.zeros(count, int)
        self._was_ended, self._reports_each_step, self._unreported_ends = np.zeros(count, bool), True, 0
        natives = getattr(env, "envs", [driver]) if is_stepped_here and not is_wrapped else []
        self._log_periods = [(each, name) for each in natives for name in LOG_PERIODS if hasattr(each, name)]
        self._never_withholds = bool(self._log_periods) or any(getattr(driver, name, 0) == 1 for name in LOG_PERIODS)

    def reset_all(self, seed: int | None) -> Starts:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        obs, _ = self.env.reset(seed=int(self._rng.integers(2**30)))  # it has a fixed seed, or fails, without one
        self._ages[:], self._was_ended[:], self._reports_each_step = 0, False, False
        return Starts(self._unpacked(obs), BatchInfos({}))

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        with contextlib.ExitStack() as stack:
            for native, name in self._log_periods:
                stack.enter_context(set_for_now(native, name, 1))
            obs, reward, terminated, truncated, infos = self.env.step(actions)
        terminated, truncated = terminated != 0, truncated != 0
        infos = [infos] if isinstance(infos, Mapping) else list(infos)
        for info in infos:
            self.metrics.add(info)
        if self.resets is AutoresetMode.SAME_STEP:
            truncated |= self._unflagged_time_outs(infos, terminated | truncated)
        by_lane = BatchInfos(self._by_lane(infos, terminated | truncated))
        self._was_ended = terminated | truncated
        return Outcomes(self._unpacked(obs), reward, terminated, truncated, by_lane, by_lane)

    def get_images(self) -> list[Array | None]:
        with quiet_display_probe():
            return [self._driver.render() if self.render_mode else None] * self.num_envs

    def _unpacked(self, obs: Array) -> Tree:
        def parts(space: Any, packed: Array) -> Tree:
            if isinstance(space, spaces.Dict):
                return {key: parts(part, packed[key]) for key, part in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(parts(part, packed[f"f{index}"]) for index, part in enumerate(space.spaces))
            return packed.reshape(self.num_envs, *space.shape)

        if self._layout is None:
            return obs
        return parts(self.single_observation_space, np.frombuffer(obs.tobytes(), self._layout))

    def _by_lane(self, infos: list[Info], ended: Array) -> Sequence[Info]:
        """A wrapped environment's infos come in the lanes' order, but the empty ones are left out."""
        by_lane: list[Info] = [{}] * self.num_envs
        if self.resets is AutoresetMode.NEXT_STEP and (infos := [info for info in infos if info]):
            ended_or_began = ended | self._was_ended
            for lanes in np.ones_like(ended), ~self._was_ended, ended, ended_or_began:
                if lanes.sum() == len(infos):
                    for lane, info in zip(lanes.nonzero()[0], infos, strict=True):
                        by_lane[lane] = {"is_success": info["success"], **info} if "success" in info else dict(info)
                    break
        return by_lane

    def _unflagged_time_outs(self, infos: list[Info], ended: Array) -> Array:
        """Some native environments reset at their time limit and set no flag. Their logs count every end, as "n".

        If a log comes with each step, the ends that it has too many are those of the oldest episodes.
        """
        self._ages = (self._ages + 1) * ~ended
        self._unreported_ends += int(ended.sum())
        found, is_of_one_step = np.zeros_like(ended), self._reports_each_step or self._never_withholds
        self._reports_each_step = bool(infos)
        if not infos:
            return found
        extra = round(sum(float(info.get("n", 0)) for info in infos)) - self._unreported_ends
        self._unreported_ends = 0
        if extra > 0 and is_of_one_step and (oldest := (self._ages == self._ages.max()) & ~ended).sum() == extra:
            self._ages[oldest], found = 0, oldest
        elif extra > 0:
            warnings.warn(
                "this PufferLib environment's log counts more episodes than its flags end, so some resets are learned "
                "from as steps: set its report_interval to 1, or make it set terminals or truncations",
                stacklevel=1,
            )
        return found
