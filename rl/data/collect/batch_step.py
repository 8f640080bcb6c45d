"""One step of all lanes. It reads no value from a device and holds no counter, so that it can be one compiled graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rl.common.tree import CPU, Batch, Tree, to_tensors, tree_map
from rl.compiling.program import after_the_graph
from rl.data.collect.acting import ActFn, call_act_fn, needs_state
from rl.data.collect.batch_boundary import BatchBoundary
from rl.data.collect.boundary import LATE_MASK, BadOutput, Boundary, require_rows
from rl.data.table import where_rows
from rl.envs.vector.batched import BatchedVecEnv, BatchInfos


class Played(NamedTuple):
    """One step, or several with their rows end to end. The flags are the environment's, also for lanes that sit out."""

    obs: Tree
    outputs: Batch
    reward: Tensor  # in double precision, if it came so
    terminated: Tensor
    truncated: Tensor
    ended: Tensor
    next_obs: Tree
    next_state: Tree
    next_mask: Tensor | None
    mask_now: Tensor | None  # after any reset
    infos: Any
    has_final_obs: bool
    following: tuple[Tree, Tree, Tensor | None]  # the observations, state and mask that the next step starts from


class BatchStepper:
    def __init__(
        self,
        env: BatchedVecEnv,
        act_fn: ActFn,
        device: torch.device,
        boundary: Boundary,
        wants_masks: bool,
        info_keys: Sequence[str],
    ) -> None:
        self.env, self.act_fn, self.device, self.home = env, act_fn, device, env.properties.device or CPU
        self.boundary = BatchBoundary(boundary, env, self.home)
        self.resets_at_once = env.resets is AutoresetMode.SAME_STEP
        self.mask_is_observed = False
        self._observes_masks, self._wants_masks, self._info_keys = boundary.observes_masks, wants_masks, info_keys
        self._needs_state = needs_state(act_fn)

    def steps(self, count: int, *position: Any) -> tuple[Played, Tensor]:
        """`count` steps, and the lanes that ended in the last."""
        steps: list[Played] = []
        for _ in range(count):
            played = self.advance(position[0], position[1], position[2], self.ask(*position), None)
            steps.append(played._replace(infos=played.infos.as_given()))
            position = played.following
        if count == 1:
            return steps[0], played.ended
        columns = tree_map(lambda *rows: None if rows[0] is None else torch.cat(rows), *[each[:-2] for each in steps])
        return Played._make([*columns, all(each.has_final_obs for each in steps), position]), played.ended

    def copies_of(self, tree: Tree) -> Tree:
        return tree_map(lambda leaf: leaf.detach().clone(), to_tensors(tree, self.device))

    def ask(self, obs: Tree, state: Tree, mask: Tree) -> Batch:
        obs, state, mask = (None if tree is None else self.copies_of(tree) for tree in (obs, state, mask))
        outputs = call_act_fn(self.act_fn, obs, state, mask, self._needs_state)
        return {key: self.copies_of(value) for key, value in outputs.items() if value is not None}

    def advance(
        self, obs: Tree, state: Tree, mask: Tensor | None, outputs: Batch, lanes: Sequence[int] | None
    ) -> Played:
        """`lanes` are those whose infos are read, if not all."""
        read = self.boundary
        require_rows(outputs, self.env.num_envs)
        outcome = self.env.step_all(read.legal_actions(outputs["action"]), self._info_keys)
        if isinstance(outcome.log, Mapping):
            self._add_metrics(dict(outcome.log))
        obs_now, reward, terminated, truncated = read.read_outcome(outcome)
        ended, has_final_obs = terminated | truncated, outcome.final_obs is not None or not self.resets_at_once
        next_obs, next_state, next_mask = obs_now, None, None
        if self.resets_at_once:  # where the last observation is lost, the one before stands in, and never the reset's
            next_obs = where_rows(ended, read.read_obs(outcome.final_obs) if has_final_obs else obs, obs_now)
        if "state" in outputs:
            next_state = to_tensors(outputs["state"], self.home)
            zeros = tree_map(torch.zeros_like, next_state)
            outputs["state"], state = zeros if state is None else state, where_rows(ended, zeros, next_state)
            next_state = next_state if has_final_obs else where_rows(ended, outputs["state"], next_state)
        if self._info_keys:
            outputs["info"] = read.read_infos(outcome.infos, self._info_keys, lanes or range(self.env.num_envs))
        if (mask_now := self.read_mask(outcome.infos_now, obs_now, mask)) is not None:
            if mask is None:  # the steps stored so far have no place for one
                raise BadOutput(LATE_MASK)
            last = self._last_mask(outcome.infos, next_obs, ended, mask_now) if self.resets_at_once else mask_now
            outputs["action_mask"], next_mask = mask, last | ~read.has_legal_action(last)[:, None]
        results = reward, terminated, truncated, ended, next_obs, next_state, next_mask, mask_now, outcome.infos
        return Played(obs, outputs, *results, has_final_obs, (obs_now, state, mask_now))

    def read_mask(self, infos: BatchInfos, obs: Tree, earlier: Tensor | None) -> Tensor | None:
        if not self._wants_masks:
            return None
        is_observed = "action_mask" not in infos
        if is_observed and not self._observes_masks:
            return None if earlier is None else torch.ones_like(earlier)
        self.mask_is_observed = is_observed
        return self.boundary.read_masks(obs["action_mask"] if is_observed else infos)

    @after_the_graph
    def _add_metrics(self, log: Mapping[str, Any]) -> None:
        self.env.metrics.add(log)

    def _last_mask(self, infos: BatchInfos, next_obs: Tree, ended: Tensor, mask: Tensor) -> Tensor:
        """Where a lane has been reset, `mask` is the new episode's."""
        if self.mask_is_observed or "action_mask" in infos:
            given = next_obs["action_mask"] if self.mask_is_observed else infos
            last: Tensor = where_rows(ended, self.boundary.read_masks(given), mask)
            return last
        return mask | ended[:, None]
