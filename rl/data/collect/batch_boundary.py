"""Checks and converts what crosses between a batched environment and the learner, a whole batch at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl.common.machine import widest_float
from rl.common.spaces import action_bounds, flat_mask, zeros
from rl.common.tree import CPU, Array, Batch, Tree, leaves, to_numpy, to_tensors, tree_map
from rl.data.collect.boundary import (
    NAN_ACTION,
    NAN_OBS,
    NO_LEGAL_ACTION,
    BadOutput,
    Boundary,
    bad_step,
    read_info_value,
    require_action_parts,
    require_action_shape,
)
from rl.data.step import Step
from rl.envs.vector.batched import BatchedVecEnv, BatchInfos, Outcomes
from rl.errors import DivergenceError, UsageError
from rl.nn.masks import joined_masks

NOT_FINITE = (
    f"an observation {NAN_OBS}",
    NAN_ACTION,
    "a NaN or an infinity as its reward: rewards must be finite",
    f"an observation {NAN_OBS}",
    "a NaN or an infinity in its info: what step_info_keys names must be finite",
)


class Unchecked(NamedTuple):
    """A step, with all else that is needed to check it and to list its episodes."""

    step: Step
    reward: Tensor
    ended: Tensor  # in lanes that sit out too
    took_part: Tensor | None
    mask_now: Tensor | None


def joined(rows: Sequence[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(list(rows))


class BatchBoundary:
    """Shapes and types are checked at once. Values are left to `check`, since reading one waits for the device."""

    def __init__(self, boundary: Boundary, env: BatchedVecEnv, device: torch.device) -> None:
        self._choices, self._env, self._device, self._count = boundary.choices, env, device, env.num_envs
        self._takes_tensors = env.properties.device is not None
        self._example_obs = to_tensors(zeros(env.single_observation_space, self._count), device)
        self._host_actions = zeros(env.single_action_space, self._count)
        self._example_action = to_tensors(self._host_actions, device)
        self._bounds = to_tensors(to_numpy(action_bounds(env.single_action_space)), device)
        if boundary.is_discrete:
            self._choice_range = tuple(map(int, action_bounds(env.single_action_space)))

    def legal_actions(self, actions: Tree) -> Tree:
        """Clipped, and in the environment's type. A NaN is kept from it here, and reported by `check`."""
        if not (isinstance(self._example_action, Tensor) and isinstance(actions, Tensor)):
            require_action_parts(actions, self._env.single_action_space)
        legal = tree_map(_legal, self._example_action, actions, *self._bounds)
        return legal if self._takes_tensors else self._as_arrays(legal)

    def _as_arrays(self, legal: Tree) -> Tree:
        return tree_map(lambda like, leaf: leaf.numpy().astype(like.dtype, copy=False), self._host_actions, legal)

    def read_outcome(self, outcome: Outcomes) -> tuple[Tree, Tensor, Tensor, Tensor]:
        flags = [
            self._column(outcome[index], name, torch.bool) for index, name in ((2, "terminated"), (3, "truncated"))
        ]
        is_double = "64" in str(getattr(outcome.reward, "dtype", "64"))  # returns are summed from these
        reward = self._column(outcome.reward, "reward", widest_float(self._device) if is_double else torch.float32)
        return self.read_obs(outcome.obs), reward, flags[0], flags[1]

    def read_obs(self, obs: Tree) -> Tree:
        """Copies, so that the environment may reuse its own."""

        def read(example: Tensor, given: Any) -> Tensor:
            leaf: Tensor = to_tensors(given, self._device).detach()
            copied = leaf.to(example.dtype, copy=True)
            is_exact = leaf.dtype == example.dtype or example.is_floating_point()
            is_exact |= example.dtype == torch.int64 and not leaf.is_floating_point()
            if leaf.shape != example.shape or not (is_exact or (self._device == CPU and (copied == leaf).all())):
                raise ValueError
            return copied

        try:
            return tree_map(read, self._example_obs, obs)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            given = tree_map(
                lambda leaf: f"{leaf.dtype} {tuple(leaf.shape)}" if hasattr(leaf, "shape") else type(leaf), obs
            )
            space = self._env.single_observation_space
            raise BadOutput(f"the observations {given}, but they need {self._count} rows of {space}") from None

    def read_masks(self, given: BatchInfos | Tree) -> Tensor:
        """From the infos, or from that part of the observations. A lane that has no mask may take any action."""
        assert self._choices is not None
        space, shape = self._env.single_action_space, (self._count, int(self._choices.sum()))
        masks = given.column("action_mask") if isinstance(given, BatchInfos) else given
        try:
            if masks is None:
                own = (given[lane].get("action_mask") for lane in range(self._count))
                masks = np.stack([np.ones(shape[1], bool) if mask is None else flat_mask(space, mask) for mask in own])
            flat = (
                joined_masks(space, masks, self._device) if masks is given or isinstance(masks, dict | tuple) else masks
            )
        except UsageError as error:
            raise BadOutput(str(error)) from None
        flags: Tensor = to_tensors(flat, self._device).flatten(1) != 0
        if flags.shape != shape:
            raise BadOutput(f"action masks of shape {tuple(flags.shape)}, where {space} needs {shape}")
        return flags

    def has_legal_action(self, masks: Tensor) -> Tensor:
        assert self._choices is not None
        return torch.stack([part.any(-1) for part in masks.split(self._choices.tolist(), dim=-1)]).all(0)

    def read_infos(self, infos: BatchInfos, keys: Sequence[str], lanes: Sequence[int]) -> Batch:
        columns: Batch = {}
        for key in keys:
            if isinstance(column := infos.column(key), Tensor | np.ndarray):
                columns[key] = to_tensors(column, self._device).detach().to(torch.float32, copy=True)
            for lane in () if key in columns else lanes:
                read_info_value(columns, key, infos[lane], lane, self._count)
        converted: Batch = to_tensors(columns, self._device)
        return converted

    def count_choices(self, unchecked: Sequence[Unchecked]) -> dict[int, int]:
        taken = to_numpy(joined([each.step.outputs["action"] for each in unchecked])).ravel()
        if unchecked[0].took_part is not None:  # then it is the only one
            taken = taken[list(unchecked[0].step.lanes)]
        lowest, highest = self._choice_range
        counts = np.bincount((taken.round().clip(lowest, highest) - lowest).astype(np.int64)).tolist()
        return {lowest + offset: count for offset, count in enumerate(counts) if count}

    def check(self, unchecked: Sequence[Unchecked], steps: int, ages: Array) -> None:
        """Raise an error for the earliest fault. `steps` is the count after these, and `ages` are from before them."""
        # A sum is the cheapest way to see that all its terms are finite.
        trees = zip(*[_numbers(each.step) for each in unchecked], strict=True)
        columns = [column for tree in trees for column in _columns(tree) if column[0].is_floating_point()]
        sums = [joined(column).sum().to(self._device) for column in columns]
        if unchecked[0].mask_now is not None:
            masks: Any = [mask for each in unchecked for mask in (each.step.outputs["action_mask"], each.mask_now)]
            sums.append(self.has_legal_action(torch.cat(masks)).all().float().log())
        if math.isfinite(sum(torch.stack(sums).tolist())):
            return
        steps -= sum(len(each.step.lanes) * each.step.times for each in unchecked)
        for each in unchecked:
            took_part = True if each.took_part is None else to_numpy(each.took_part)
            faults = [(problem, to_numpy(rows).reshape(-1, self._count)) for problem, rows in self._faults(each)]
            for time, ended in enumerate(to_numpy(each.ended).reshape(-1, self._count)):
                for problem, is_bad in faults:
                    for lane in np.flatnonzero(is_bad[time] & took_part)[:1].tolist():
                        if problem == NAN_ACTION:
                            raise DivergenceError(NAN_ACTION)
                        raise bad_step(lane, int(ages[lane]) + 1, steps, problem)
                steps, ages = steps + len(each.step.lanes), (ages + 1) * ~ended

    def _faults(self, each: Unchecked) -> Iterator[tuple[str, Tensor]]:
        if each.mask_now is not None:
            yield NO_LEGAL_ACTION, ~self.has_legal_action(each.step.outputs["action_mask"])
        for problem, tree in zip(NOT_FINITE, _numbers(each.step), strict=True):
            for leaf in leaves(tree):
                yield problem, ~leaf.isfinite().reshape(len(leaf), -1).all(1)
        if each.mask_now is not None:
            yield NO_LEGAL_ACTION, ~self.has_legal_action(each.mask_now) & ~each.ended

    def _column(self, values: Any, name: str, dtype: torch.dtype) -> Tensor:
        try:
            column: Tensor = to_tensors(values, self._device).detach().reshape(self._count).to(dtype, copy=True)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            raise BadOutput(
                f"a {name} that is not one number for each of {self._count}: make it so with a wrapper"
            ) from None
        return column


def _numbers(step: Step) -> tuple[Tree, ...]:
    """What must be finite, in the order in which it came about."""
    return step.obs, step.outputs["action"], step.reward, step.next_obs, step.outputs.get("info", {})


def _columns(trees: Sequence[Tree]) -> Iterable[Sequence[Tensor]]:
    return [trees] if type(trees[0]) is Tensor else zip(*map(leaves, trees), strict=True)


def _legal(example: Tensor, actions: Tensor, low: Tensor, high: Tensor) -> Tensor:
    require_action_shape(tuple(actions.shape), tuple(example.shape))
    actions = actions.reshape(example.shape).to(example.device)
    if actions.is_floating_point():
        actions = actions.nan_to_num(0.0, 0.0, 0.0)
        actions = actions if example.is_floating_point() else actions.round()
    return torch.minimum(torch.maximum(actions, low), high).to(example.dtype)
