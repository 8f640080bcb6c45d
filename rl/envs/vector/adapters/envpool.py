"""EnvPool, which takes a seed only when a pool is made. So a seeded reset makes a pool like the one that was given."""

from typing import Any

from rl.common.tree import Array
from rl.envs.vector.adapters.ale import clipped_for_learning
from rl.envs.vector.adapters.gymnasium_vector import GymnasiumVecEnv
from rl.envs.vector.batched import Starts, require_all_lanes


class EnvPoolVecEnv(GymnasiumVecEnv):
    def __init__(self, env: Any, *, owned: bool) -> None:
        config = env.unwrapped.config
        require_all_lanes(config["batch_size"] or config["num_envs"], config["num_envs"])
        super().__init__(env, owned=owned)
        self._given = env
        self.time_limit = config.get("max_episode_steps")

    def reset_all(self, seed: int | None) -> Starts:
        given = self._given
        if given is not given.unwrapped:  # wrappers hold on to their pool, which warns that it ignores the seed
            return super().reset_all(seed)
        clips = given.config.get("reward_clip")
        if seed is not None or (clips and self.env is given):
            changes: dict[str, Any] = {"reward_clip": False} if clips else {}
            changes |= {} if seed is None else {"seed": seed % (2**31 - self.num_envs), "env_seed": []}
            pool = type(given)(type(given.spec)(given.spec.config._replace(**changes)))
            vars(pool).update({name: value for name, value in vars(given).items() if name.startswith("_render_")})
            self.env = clipped_for_learning(pool) if clips else pool
        return super().reset_all(None)

    def first_image(self) -> Array | None:
        return self._frames([0])[0]

    def get_images(self) -> list[Array | None]:
        return self._frames(list(range(self.num_envs)))

    def _frames(self, lanes: list[int]) -> list[Array | None]:
        return list(self.env.unwrapped.render(lanes)) if self.render_mode == "rgb_array" else [None] * len(lanes)
