"""ale-py's native vector environment, which clips rewards by default and gives the raw ones nowhere."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import ClipReward, RecordEpisodeStatistics

from rl.common.tree import Tree
from rl.common.validation import require
from rl.envs.vector.adapters.gymnasium_vector import GymnasiumVecEnv
from rl.envs.vector.batched import Outcomes, require_all_lanes

CLIPPED_BELOW_WRAPPERS = (
    "this AtariVectorEnv clips its rewards below its wrappers, so the game's returns can't be logged: pass it with no "
    "wrapper, or make it with reward_clipping=False and put ClipReward over RecordEpisodeStatistics"
)
MAY_BE_CLIPPED = (
    "no reward so far is beyond 1, and this AtariVectorEnv doesn't tell whether it clips them. If so, the logs and "
    "evaluations have clipped returns: make it with gymnasium.make_vec and no wrapper, or with reward_clipping=False"
)


class AleVecEnv(GymnasiumVecEnv):
    """Where the arguments are known, it plays a twin that doesn't clip, and clips above the count of the returns."""

    def __init__(self, env: Any, *, owned: bool) -> None:
        base = env.unwrapped
        require_all_lanes(base.batch_size, base.num_envs)
        arguments = dict(getattr(base.spec, "kwargs", {}))
        self._may_clip, self._has_paid = arguments.get("reward_clipping", True), False
        if self._may_clip and "game" in arguments:
            require(env is base, CLIPPED_BELOW_WRAPPERS)
            arguments.pop("vectorization_mode", None)
            env = clipped_for_learning(type(base)(**arguments | {"num_envs": base.num_envs, "reward_clipping": False}))
            self._may_clip, owned = False, True
        super().__init__(env, owned=owned)

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        outcome = super().step_all(actions, info_keys)
        if self._may_clip:
            largest = np.abs(outcome.reward).max()
            self._may_clip, self._has_paid = largest <= 1, self._has_paid or largest > 0
            if self._may_clip and self._has_paid and (outcome.terminated | outcome.truncated).any():
                self._may_clip = False
                warnings.warn(MAY_BE_CLIPPED, stacklevel=1)
        return outcome


def clipped_for_learning(env: VectorEnv[Any, Any, Any]) -> VectorEnv[Any, Any, Any]:
    return ClipReward(RecordEpisodeStatistics(env), -1.0, 1.0)
