"""VMAS. Each agent in each world has a lane, and a world's lanes are side by side."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rl.common.spaces import Space, space_from_json, space_to_json
from rl.common.tree import Tree, tree_map
from rl.common.validation import require
from rl.envs.multi_agent.unlike_agents import PARTS, find_parts, own_part
from rl.envs.vector.adapters import vmas_state
from rl.envs.vector.adapters.simulator import SimulatorVecEnv, set_for_now
from rl.envs.vector.base import EnvProperties, Info
from rl.envs.vector.batched import Outcomes
from rl.errors import UsageError

DEFAULT_TIME_LIMIT = 200


class VmasVecEnv(SimulatorVecEnv):
    def __init__(self, env: Any, *, owned: bool) -> None:
        require(
            "scenario" in vars(vars(env).get("_env", env)),
            f"{type(env).__name__} would be bypassed, since VMAS's worlds are reset one by one below it: "
            "pass what vmas.make_env gave, and make the change in the scenario",
        )
        env = vars(env).get("_env", env)  # its own wrappers only convert, and can't reset a single world
        self._names, self._worlds = tuple(agent.name for agent in env.agents), env.num_envs
        if env.max_steps is None:
            message = f"this VMAS environment has no max_steps, so its episodes are cut off after {DEFAULT_TIME_LIMIT}"
            warnings.warn(f"{message} steps: give vmas.make_env a max_steps that suits the scenario", stacklevel=1)
        own = list(zip(self._spaces(env.observation_space), self._spaces(env.action_space), strict=True))
        parts = self._parts = find_parts(self._names, own)
        properties = EnvProperties(
            spaces.Dict({part.key: part.observation_space for part in parts}) if parts else own[0][0],
            spaces.Dict({part.key: part.action_space for part in parts}) if parts else own[0][1],
            {"render_fps": 1 / env.world.dt} | ({PARTS: parts} if parts else {}),
            "rgb_array",
            device=torch.device(env.device),
            agents=self._names,
        )
        self._random_state = list(env.vmas_random_state)
        super().__init__(env, env.num_envs * env.n_agents, properties, env.max_steps or DEFAULT_TIME_LIMIT, owned=owned)

    def stagger(self, shares: Tensor) -> bool:
        assert self.time_limit is not None
        self.env.steps.copy_((shares[:: len(self._names)] * self.time_limit).floor())
        return True

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        env, width = self.env, len(self._names)
        moves = [own_part(actions, self._parts, at).reshape(self._worlds, width, -1)[:, at] for at in range(width)]
        with self._in_our_terms():
            obs, reward, terminated, truncated, infos = env.step(moves)
            final_obs = obs = self._observations(obs)
            ended = terminated | truncated
            if worlds := ended.nonzero()[:, 0].tolist():
                obs = tree_map(lambda new, old: _where(ended, new, old), self._restart(worlds), final_obs)
        info = self._lane_infos(infos)
        self.metrics.add(info)
        flags = [each.repeat_interleave(width) for each in (terminated, truncated)]
        return self._outcomes((obs, self._as_lanes(reward), *flags, info), final_obs, info_keys)

    def save_state(self) -> Any:
        return {"worlds": vmas_state.saved(self.env), "random": list(self._random_state)}

    def restore_state(self, state: Any) -> bool:
        generator, *others = state["random"]
        self._random_state = [generator.cpu(), *others]
        return vmas_state.restore(self.env, state["worlds"])

    def _close(self) -> None:
        if self.env.viewer is not None:
            self.env.viewer.close()

    def _reset(self, seed: int | None) -> tuple[Tree, Info]:
        with self._in_our_terms():
            return self._observations(self.env.reset(seed=seed)), {}

    def _restart(self, worlds: list[int]) -> Tree:
        """Returns the observations of all lanes."""
        if len(worlds) == self._worlds:
            return self._observations(self.env.reset())
        for world in worlds[:-1]:
            self.env.reset_at(world, return_observations=False)
        return self._observations(self.env.reset_at(worlds[-1]))

    def _frame(self) -> Any:
        try:
            return self.env.render(mode="rgb_array")
        except Exception as error:  # pyglet has many kinds
            raise UsageError(f"VMAS can't draw ({error}): it needs GLU, and a display such as xvfb-run's") from error

    @contextlib.contextmanager
    def _in_our_terms(self) -> Iterator[None]:
        """With lists by agent, both flags, a time limit, and random generators that no other VMAS draws from."""
        env, shared = self.env, self.env.vmas_random_state
        others, shared[:] = list(shared), self._random_state
        try:
            with (
                set_for_now(env, "dict_spaces", False),
                set_for_now(env, "terminated_truncated", True),
                set_for_now(env, "max_steps", self.time_limit),
            ):
                yield
        finally:
            self._random_state, shared[:] = list(shared), others

    def _observations(self, by_agent: Sequence[Tree]) -> Tree:
        if self._parts:
            named = [{part.key: own} for part, own in zip(self._parts, by_agent, strict=True)]
            blank = tree_map(torch.zeros_like, {key: own for each in named for key, own in each.items()})
            by_agent = [blank | each for each in named]
        return self._as_lanes(by_agent)

    def _as_lanes(self, by_agent: Sequence[Tree]) -> Tree:
        return tree_map(lambda *parts: torch.stack(parts, dim=1).flatten(0, 1).detach(), *by_agent)

    def _lane_infos(self, infos: Sequence[Info]) -> Info:
        """Those that every agent has, in one shape."""
        columns: dict[str, list[Any]] = {key: [info.get(key) for info in infos] for key in infos[0]}
        return {
            key: self._as_lanes(parts).squeeze(-1) if parts[0].ndim == 2 else self._as_lanes(parts)
            for key, parts in columns.items()
            if all(isinstance(part, Tensor) and part.shape == parts[0].shape for part in parts)
            and parts[0].shape[:1] == (self._worlds,)
        }

    def _spaces(self, by_agent: Any) -> list[Space]:
        parts = by_agent.spaces
        own = [parts[name] for name in self._names] if isinstance(parts, dict) else parts
        return [space_from_json(space_to_json(space)) for space in own]


def _where(worlds: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return new.reshape(len(worlds), -1).where(worlds[:, None], old.reshape(len(worlds), -1)).reshape(new.shape)
