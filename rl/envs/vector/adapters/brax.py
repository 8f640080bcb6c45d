"""Brax under its `VectorGymWrapper`, with or without `TorchWrapper` on top."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from rl.common.tree import Tree
from rl.common.validation import require
from rl.envs.vector.adapters.simulator import SimulatorVecEnv, set_for_now, space_of
from rl.envs.vector.base import EnvProperties, Info, Ownership
from rl.envs.vector.batched import Outcomes


class BraxVecEnv(SimulatorVecEnv):
    def __init__(self, env: Any, *, owned: bool) -> None:
        self.base = base = getattr(env, "unwrapped", env)
        Ownership.of(env).pass_to(None)
        first = env.reset()
        self._takes_tensors, obs = isinstance(first, Tensor), _as_tensors(first)
        state: Any = getattr(base, "_state", None)
        require(
            not hasattr(state, "pipeline_state") or "first_obs" in state.info,
            "this Brax environment never resets a lane: leave auto_reset on in brax.envs.create",
        )
        metadata = getattr(base, "metadata", {})
        properties = EnvProperties(
            space_of(obs),
            spaces.Box(env.action_space.low[0].astype(np.float32), env.action_space.high[0].astype(np.float32)),
            {"render_fps": float(metadata.get("video.frames_per_second", 30))},
            "rgb_array" if "rgb_array" in metadata.get("render.modes", ()) else None,
            device=obs.device,
        )
        time_limit = getattr(getattr(base, "_env", None), "episode_length", None)
        super().__init__(env, env.num_envs, properties, time_limit, owned=owned)

    def stagger(self, shares: Tensor) -> bool:
        return stagger_state(getattr(self.base, "_state", None), shares, self.time_limit)

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        outcome = self.env.step(actions.contiguous() if self._takes_tensors else actions.numpy(force=True))
        obs, reward, done, info = map(_as_tensors, outcome)
        ended = done != 0
        truncated = ended & (info["truncation"] != 0) if "truncation" in info else ended & False
        # Brax never adds to its entry for the reward, which is in "sum_reward".
        self.metrics.add({key: own for key, own in info.get("episode_metrics", {}).items() if key != "reward"}, ended)
        return self._outcomes((obs, reward, ended & ~truncated, truncated, info), None, info_keys)

    def _close(self) -> None:
        """There is nothing to close, and the wrapper's own `close` fails."""

    def _reset(self, seed: int | None) -> tuple[Tree, Info]:
        if seed is not None and hasattr(self.base, "seed"):
            self.base.seed(seed)
        return _as_tensors(self.env.reset()), {}

    def _frame(self) -> Any:
        with set_for_now(self.base, "num_envs", 1):  # or it would draw every lane
            return self.base.render(mode="rgb_array")


def stagger_state(state: Any, shares: Tensor, time_limit: int | None) -> bool:
    """Brax's `EpisodeWrapper` counts steps in the info of its state."""
    info = getattr(state, "info", {})
    if time_limit is None or "steps" not in info:
        return False
    info["steps"] = info["steps"] * 0 + (shares * time_limit).floor().float().numpy(force=True)
    return True


def _as_tensors(value: Any) -> Any:
    """JAX's arrays are shared, not copied."""
    if isinstance(value, Mapping):
        return {key: _as_tensors(part) for key, part in value.items()}
    return from_dlpack(value) if hasattr(value, "__dlpack__") and not isinstance(value, Tensor) else value
