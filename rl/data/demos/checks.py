"""Refuses demonstrations that don't fit an environment, by episode and cause."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl.common.spaces import ARRAY_SPACES, Space, action_bounds, choice_counts, space_tree
from rl.common.tree import Array, Tree, leaves, to_numpy, tree_map
from rl.common.validation import require
from rl.data.demos.source import DemoSource, action_names_of, preprocessing_of
from rl.envs.recipe import EnvRecipe
from rl.envs.vector import VecEnv
from rl.errors import UsageError

ROUNDING = 1e-6  # a bound may have been rounded to another type of float


class CheckedEpisode(NamedTuple):
    """In the environment's types. `obs` and `masks` have a row more than there are steps."""

    obs: Tree
    actions: Tree
    rewards: Array
    terminated: bool
    masks: Array | None


def require_made_for(source: DemoSource, env: VecEnv) -> None:
    """Compare what the data states about itself with `env`."""
    recorded, wanted = source.preprocessing, preprocessing_of(env.source)
    if recorded is not None and wanted is not None:
        for name, value in wanted.items():
            theirs = recorded.get(name)
            is_same = (
                theirs == value or (name == "frame_stack" and {theirs, value} == {None, 1}) or not (theirs or value)
            )
            require(
                is_same,
                f"{source.name} was recorded with {name}={theirs}, and this environment has {name}={value}: "
                "use the same preprocessing",
            )
    pairs = ("observation", source.observation_space, env.single_observation_space)
    for kind, theirs, ours in pairs, ("action", source.action_space, env.single_action_space):
        require(
            theirs is None or _is_same_space(theirs, ours),
            f"{source.name} has the {kind} space {theirs}, and this environment has {ours}: use the environment "
            f"and the preprocessing that it was recorded with{f' ({source.env_id})' if source.env_id else ''}",
        )
    names = action_names_of(env)
    require(
        all(names.index(name) == number for number, name in enumerate(source.action_names) if name in names),
        f"{source.name} was recorded with the actions {', '.join(source.action_names)}, and this environment has "
        f"{', '.join(names)}: put them back in that order",
    )
    if source.env_id and isinstance(env.source, EnvRecipe) and ":" not in env.source.id:
        recorded_id = str(source.env_id).rpartition(":")[2]
        if env.source.id not in (recorded_id, recorded_id.rpartition("-v")[0]):
            warnings.warn(f"{source.name} was recorded in {source.env_id}, not in {env.source.id}", stacklevel=2)


def checked_episode(episode: Mapping[str, Any], observation_space: Space, action_space: Space) -> CheckedEpisode:
    for name in "observations", "actions", "rewards", "terminations":
        require(episode.get(name) is not None, f"it has no {name}")
    rewards = _numbers(episode["rewards"], "rewards")
    require(rewards.ndim == 1, f"its rewards have the shape {rewards.shape}: give one number for each step")
    steps = len(rewards)
    require(steps, "it has no steps")
    rewards = _rows(spaces.Box(-np.inf, np.inf, ()), rewards, steps, "rewards")
    obs = _tree_of_rows(space_tree(observation_space), episode["observations"], steps + 1, "observations")
    actions = _tree_of_rows(space_tree(action_space), episode["actions"], steps, "actions")
    tree_map(_require_in_bounds, space_tree(action_space), actions)
    terminated, _ = [_last_flag(episode, name, steps) for name in ("terminations", "truncations")]
    return CheckedEpisode(obs, actions, rewards, terminated, _masks(episode, obs, actions, action_space, steps))


def _is_same_space(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, spaces.Dict) and isinstance(ours, spaces.Dict):
        # Parts that no network can take, such as text, are left out of our environments.
        usable = {key for key, part in theirs.items() if isinstance(part, (*ARRAY_SPACES, spaces.Dict, spaces.Tuple))}
        return usable == set(ours.keys()) and all(_is_same_space(theirs[key], ours[key]) for key in usable)
    if isinstance(theirs, spaces.Tuple) and isinstance(ours, spaces.Tuple):
        return len(theirs) == len(ours) and all(map(_is_same_space, theirs, ours))
    if not any(isinstance(theirs, kind) and isinstance(ours, kind) for kind in ARRAY_SPACES):
        return False
    if theirs.shape != ours.shape or (theirs.dtype.kind == "f") != (ours.dtype.kind == "f"):
        return False
    bounds = zip(action_bounds(theirs), action_bounds(ours), strict=True)
    return all(np.allclose(one, other, ROUNDING, 0) for one, other in bounds)


def _numbers(values: Any, name: str) -> Array:
    try:
        array: Array = (
            values
            if isinstance(values, np.ndarray)
            else to_numpy(list(values) if isinstance(values, tuple) else values)
        )
    except ValueError:
        raise UsageError(f"its {name} are not all of one shape") from None
    require(isinstance(array, np.ndarray) and array.dtype.kind in "biuf", f"its {name} are not an array of numbers")
    return array


def _tree_of_rows(structure: Tree, values: Any, count: int, name: str) -> Tree:
    if not isinstance(structure, dict | tuple):
        return _rows(structure, _numbers(values, name), count, name)
    keys = list(structure) if isinstance(structure, dict) else list(range(len(structure)))
    try:  # a list has one dict or tuple for each step
        parts = [[row[key] for row in values] if isinstance(values, list) else values[key] for key in keys]
    except (KeyError, IndexError, TypeError):
        raise UsageError(f"its {name} lack one of the parts {keys}, which the environment's have") from None
    rows = {
        key: _tree_of_rows(structure[key], part, count, f"{name}[{key!r}]")
        for key, part in zip(keys, parts, strict=True)
    }
    return rows if isinstance(structure, dict) else tuple(rows.values())


def _rows(space: Any, array: Array, count: int, name: str) -> Array:
    if array.shape != (wanted := (count, *space.shape)):
        lacks_last = name.startswith("observations") and array.shape == (count - 1, *space.shape)
        fix = "add the observation after the last step" if lacks_last else "check the environment and its preprocessing"
        raise UsageError(f"its {name} have the shape {array.shape}, where {wanted} is needed: {fix}")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(space.dtype, copy=False)
    for floats in (each for each in (array, converted) if each.dtype.kind == "f"):
        _require_every_step(np.isfinite(floats), f"its {name} have a NaN or an infinity")
    if converted.dtype.kind != "f" and converted is not array:
        _require_every_step(converted == array, f"its {name} have a value that {space.dtype} can't hold")
    if not isinstance(space, spaces.Box):
        low, high = action_bounds(space)
        _require_every_step((converted >= low) & (converted <= high), f"its {name} are out of the bounds of {space}")
    return converted


def _require_in_bounds(space: Any, actions: Array) -> None:
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(float), space.high.astype(float)
        is_inside = (actions >= low - ROUNDING * np.abs(low)) & (actions <= high + ROUNDING * np.abs(high))
        _require_every_step(is_inside, f"its actions are out of the bounds of {space}")


def _require_every_step(is_right: Array, problem: str) -> None:
    if not is_right.all():
        step = is_right.reshape(len(is_right), -1).all(1).argmin()
        raise UsageError(f"{problem}, first at step {step}: correct that, or leave the episode out")


def _last_flag(episode: Mapping[str, Any], name: str, steps: int) -> bool:
    if episode.get(name) is None:
        return False
    flags = _rows(spaces.Box(0, 1, (), bool), _numbers(episode[name], name), steps, name)
    if flags[:-1].any():
        raise UsageError(f"its {name} end it at step {flags.argmax()}, but it has {steps} steps: split it there")
    return bool(flags[-1])


def _masks(episode: Mapping[str, Any], obs: Tree, actions: Tree, action_space: Space, steps: int) -> Array | None:
    parts = zip(leaves(space_tree(action_space)), leaves(actions), strict=True)
    choices = [(space, rows) for space, rows in parts if not isinstance(space, spaces.Box)]
    infos = episode.get("infos")
    given = infos.get("action_mask") if isinstance(infos, Mapping) else None
    if given is None and isinstance(obs, dict):
        given = obs.get("action_mask")
    if given is None or not choices:
        return None
    counts = np.concatenate([choice_counts(space) for space, _ in choices])
    columns = [_numbers(part, "action masks") for part in leaves(given)]
    require(
        all(part.shape[:1] == (steps + 1,) for part in columns)
        and sum(part[0].size for part in columns) == counts.sum(),
        f"its action masks need {counts.sum()} values for each of its {steps + 1} observations",
    )
    masks = np.hstack([part.reshape(steps + 1, -1) for part in columns]).astype(bool)
    starts = counts.cumsum() - counts
    taken = np.hstack([(rows - action_bounds(space)[0]).reshape(steps, -1) for space, rows in choices]) + starts
    _require_every_step(np.take_along_axis(masks[:-1], taken, 1), "it takes an action that its mask forbids")
    if not np.logical_or.reduceat(masks[-1], starts).all():  # a finished game may allow nothing
        masks[-1] = True
    return masks
