"""Isaac Lab's manager-based and direct environments."""

import re
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from torch import Tensor

from rl.common.spaces import Space
from rl.common.tree import Tree, leaves
from rl.envs.vector.adapters.simulator import SimulatorVecEnv, device_of, set_for_now, space_of, stagger_counters
from rl.envs.vector.base import EnvProperties, Info, Ownership
from rl.envs.vector.batched import Outcomes


class IsaacLabVecEnv(SimulatorVecEnv):
    def __init__(self, env: Any, *, owned: bool) -> None:
        self.env, self.base = env, getattr(env, "unwrapped", env)
        base = self.base
        Ownership.of(env).pass_to(None)
        obs, _ = env.reset()  # a direct task's declared space is often out of date, since rsl_rl never reads it
        properties = EnvProperties(
            space_of(obs, base.single_observation_space),
            self._action_space(),
            {"render_fps": getattr(base, "metadata", {}).get("render_fps")},
            "rgb_array" if self._visualizers() else getattr(base, "render_mode", None),
            device=device_of(obs),
        )
        super().__init__(env, base.num_envs, properties, getattr(base, "max_episode_length", None), owned=owned)
        # A task that has its own way to reset raises an error if it is asked for the final observation.
        has_own_reset = sum("_reset_envs_from_buffer" in vars(kind) for kind in type(base).__mro__) > 1
        self._can_ask_for_final_obs = hasattr(base.cfg, "compute_final_obs") and not has_own_reset
        self._observes_the_past = _observes_the_past(base)

    def stagger(self, shares: Tensor) -> bool:
        return stagger_counters(self.base, shares)

    def step_all(self, actions: Tree, info_keys: Sequence[str] = ()) -> Outcomes:
        is_discrete = isinstance(self.single_action_space, spaces.Discrete)
        (obs, reward, terminated, truncated, info), final_obs = self._step(actions[:, None] if is_discrete else actions)
        if getattr(self.base.cfg, "is_finite_horizon", False):  # the task says that nothing follows its time limit
            terminated, truncated = terminated | truncated, truncated & False
        if "success" in getattr(getattr(self.base, "termination_manager", None), "active_terms", ()):
            info = {"is_success": self.base.termination_manager.get_term("success"), **info}
        return self._outcomes((obs, reward, terminated, truncated, info), final_obs, info_keys)

    def _step(self, actions: Tree) -> tuple[Sequence[Any], Tree]:
        """The five values, and any final observation."""
        if self._observes_the_past:
            return self.env.step(actions), None
        if self._can_ask_for_final_obs and not self.base.cfg.compute_final_obs:
            with set_for_now(self.base.cfg, "compute_final_obs", True):
                outcome = self.env.step(actions)
            final_obs = outcome[4].pop("final_obs", None)  # it would stay in the simulator's own dict
        else:
            outcome = self.env.step(actions)
            final_obs = outcome[4].get("final_obs")
        # A direct task may write each observation into one buffer, and then the reset's has replaced the final one.
        if final_obs is not None and not _memory_of(final_obs).isdisjoint(_memory_of(outcome[0])):
            final_obs = None
        return outcome, final_obs

    def _reset(self, seed: int | None) -> tuple[Tree, Info]:
        obs, info = self.env.reset(seed=seed)
        return obs, info

    def _action_space(self) -> Space:
        space: Space = self.base.single_action_space
        return space

    def _visualizers(self) -> list[Any]:
        """From version 3 on, `render()` gives nothing."""
        visualizers = getattr(getattr(self.base, "sim", None), "visualizers", ())
        return [each for each in visualizers if hasattr(each, "render_rgb_array")]

    def _frame(self) -> Any:
        if not (visualizers := self._visualizers()):
            return self.env.render()
        self.base.sim.forward()
        return visualizers[0].render_rgb_array()


def _observes_the_past(base: Any) -> bool:
    """Isaac Lab makes the final observation by observing all lanes a second time.

    That would push each lane's frame into its stack twice, and it reads a term's history as it was a step before.
    """
    groups = getattr(getattr(base, "observation_manager", None), "_group_obs_term_cfgs", {})
    terms = [term for group in groups.values() for term in group]
    for term in terms:
        has_filter = any(hasattr(modifier.func, "reset") for modifier in term.modifiers or ())
        if term.history_length or getattr(term, "delay_max_lag", 0) or has_filter:
            return True
    # A direct task keeps what it likes, so only the names tell.
    return any(
        re.search("hist|stack", name) and value is not None and (not isinstance(value, int) or value > 1)
        for owner in (vars(base), vars(base.cfg), *(term.params for term in terms))
        for name, value in owner.items()
    )


def _memory_of(obs: Tree) -> set[int]:
    return {leaf.data_ptr() for leaf in leaves(obs)} - {0}
