"""Which environment some episodes were played in, and whether another one is the same."""

import copy
import dataclasses
import hashlib
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from rl.data.collect.acting import parameters_of
from rl.envs.multi_agent.parallel_game import ParallelGame
from rl.envs.recipe import EnvRecipe
from rl.envs.vector.base import VecEnv

# A recipe's settings that change what a step holds. A time limit only changes where an episode is cut.
PREPROCESSING = "rescale_actions", "clip_rewards", "resize", "grayscale", "frame_stack"
# Arguments that change no transition, as patterns: in any environment, in a live one, and in MuJoCo's.
NEUTRAL = (
    "render_.*|max_episode_steps|max_cycles|max_num_frames_per_episode|num_envs|vector.*_(mode|kwargs)|device|seed"
)
NEUTRAL_IF_LIVE = "host|port|command|source|timeout|connect_timeout|time_limit"
NEUTRAL_IN_MUJOCO = "width|height|camera_id|camera_name|default_camera_config|max_geom|visual_options"
PROBED_REWARDS = -50.0, -0.5, 0.0, 0.5, 50.0
RAW = -math.inf, math.inf


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """It is stored as JSON, under these names. None is what isn't known."""

    env_id: str | None = None
    """A recipe's."""
    env_args: dict[str, Any] | None = None
    """A recipe's, unless its id is Gymnasium's, where `spec_args` has them all."""
    spec_id: str | None = None
    spec_args: dict[str, Any] | None = None
    env_class: str | None = None
    class_args: dict[str, Any] | None = None
    """With no id: the constructor's arguments that the environment keeps under their own names."""
    reward_wrappers: list[Any] | None = None
    """For each but `ClipReward`, what it makes of `PROBED_REWARDS`, or else its name."""
    files: dict[str, str] = field(default_factory=dict)
    """A digest for each argument that names a file."""
    preprocessing: dict[str, Any] | None = None
    atari: bool | None = None
    reward_bounds: tuple[float, float] = RAW
    action_names: tuple[str, ...] = ()
    """A screen game's, in the order of their numbers."""

    @classmethod
    def read(cls, notes: Mapping[str, Any], spec: Mapping[str, Any]) -> "Provenance":
        """From our notes and Minari's `env_spec`. Either may be empty, and format 2's notes have only some keys."""
        values = _from_spec(spec) | {
            each.name: notes[each.name] for each in dataclasses.fields(cls) if each.name in notes
        }
        for name in "env_args", "spec_args", "files", "preprocessing":
            if values.get(name) is not None:
                values[name] = _plain(dict(values[name]))
        is_clipped = (values.get("preprocessing") or {}).get("clip_rewards")
        low, high = map(float, values.get("reward_bounds", (-1, 1) if is_clipped else RAW))
        values.update(reward_bounds=(low, high), action_names=tuple(map(str, values.get("action_names", ()))))
        return cls(**values)

    def notes(self) -> dict[str, Any]:
        return {each.name: _plain(getattr(self, each.name)) for each in dataclasses.fields(Provenance)}


@dataclass(frozen=True, kw_only=True)
class EnvProvenance(Provenance):
    """Of an environment at hand, of which more is known."""

    defaults: dict[str, Any] = field(default_factory=dict)
    neutral: str = NEUTRAL

    @classmethod
    def of(cls, env: VecEnv) -> "EnvProvenance":
        values = {"defaults": {}, "neutral": NEUTRAL} | env.run_beside_first(_look_inside)
        layer = getattr(env, "env", None)  # another library's vector environment
        if "spec_id" not in values:
            values |= _from_spec(_as_dict(getattr(layer, "spec", None)))
        while isinstance(layer, gym.vector.VectorWrapper):
            if isinstance(layer, wrappers.vector.ClipReward):
                values["reward_bounds"] = _clipped(values.get("reward_bounds", RAW), layer.wrapper)
            layer = layer.env
        if type(layer).__name__ == "AtariVectorEnv" and values.get("spec_args", {}).get("reward_clipping", True):
            values["reward_bounds"] = -1.0, 1.0
        if env.metadata.get("live"):
            values["neutral"] += f"|{NEUTRAL_IF_LIVE}"
        if isinstance(recipe := env.source, EnvRecipe):
            values |= {
                "env_id": recipe.id,
                "preprocessing": {name: _plain(vars(recipe)[name]) for name in PREPROCESSING},
            }
            if not _is_same_id(recipe.id, values.get("spec_id") or ""):
                module, _, name = recipe.id.rpartition(":")
                values["env_args"] = _plain(recipe.args)
                values["defaults"] |= _defaults(getattr(sys.modules.get(module), name, None))
        args = (values.get("spec_args") or {}) | (values.get("env_args") or {})
        files = {name: _digest(path) for name, path in args.items() if isinstance(path, str) and os.path.isfile(path)}
        return cls(**values, files=files, action_names=tuple(map(str, env.metadata.get("action_names", ()))))

    def differences(self, recorded: Provenance) -> Iterator[tuple[str, str]]:
        """How the environment of `recorded` differs from this one, in a few words for each."""
        for theirs, ours in (recorded.env_id, self.env_id), (recorded.spec_id, self.spec_id):
            if theirs and ours and not _is_same_id(str(theirs), ours):
                yield f"the id {theirs}", f"the id {ours}"
                return
        if None not in (recorded.atari, self.atari) and recorded.atari != self.atari:
            yield f"atari={recorded.atari}", f"atari={self.atari}"
        if None not in (recorded.env_class, self.env_class) and recorded.env_class != self.env_class:
            yield f"the class {recorded.env_class}", f"the class {self.env_class}"
            return
        if None not in (changes := (recorded.reward_wrappers, self.reward_wrappers)) and changes[0] != changes[1]:
            yield _reward_change(changes[0]), _reward_change(changes[1])
        pairs = [(recorded.env_args, self.env_args), (recorded.spec_args, self.spec_args)]
        if None in pairs[0]:
            pairs.append((recorded.class_args, self.class_args))
        for their_args, our_args in pairs:
            if their_args is None or our_args is None:
                continue
            for name in sorted(their_args.keys() | our_args.keys()):
                pair = [(self.defaults | args).get(name, ...) for args in (their_args, our_args)]
                if not (
                    pair[0] == pair[1]
                    or re.fullmatch(self.neutral, name)
                    or self._has_moved(name, *pair, recorded=recorded)
                ):
                    one, other = (f"no {name}" if value is ... else f"{name}={value!r:.80}" for value in pair)
                    yield one, other

    def _has_moved(self, name: str, *values: Any, recorded: Provenance) -> bool:
        """Whether an argument names the same file or folder in another place. With no digests, its name must do."""
        if name in recorded.files and name in self.files:
            return recorded.files[name] == self.files[name]
        if not all(isinstance(value, str) for value in values) or not os.path.exists(values[1]):
            return False
        return PureWindowsPath(values[0]).name == PureWindowsPath(values[1]).name  # it splits at either slash


def _look_inside(find: Callable[[str], Any]) -> dict[str, Any]:
    """Runs where the environment is."""
    env = getattr(find("step"), "__self__", None)
    if not isinstance(env, gym.Env):  # another library's workers hold it
        return _from_spec(_as_dict(spec())) if callable(spec := find("spec")) else {}
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | ParallelGame):
        layers.append(layers[-1].views[0] if isinstance(layers[-1], ParallelGame) else layers[-1].env)
    bare, bounds, neutral = layers[-1], RAW, NEUTRAL
    for layer in reversed(layers):
        if isinstance(layer, wrappers.ClipReward):
            bounds = _clipped(bounds, layer)
    if hasattr(bare, "mujoco_renderer") and not any(isinstance(each, wrappers.AddRenderObservation) for each in layers):
        neutral += f"|{NEUTRAL_IN_MUJOCO}"
    if bare.spec and bare.spec.id.startswith("COOM/"):  # where the maps lie, which a variable may say instead
        neutral += "|scenarios"
    defaults = [_defaults(vars(kind).get("__init__")) for kind in type(bare).__mro__[::-1]]
    wrapped = [each for each in layers if isinstance(each, gym.RewardWrapper) and type(each) is not wrappers.ClipReward]
    return (_from_spec(_as_dict(bare.spec)) or _from_class(bare)) | {
        "reward_wrappers": list(map(_probed, reversed(wrapped))),
        "atari": any(isinstance(layer, wrappers.AtariPreprocessing) for layer in layers),
        "reward_bounds": bounds,
        "defaults": {name: value for each in defaults for name, value in each.items()},
        "neutral": neutral,
    }


def _from_class(env: Any) -> dict[str, Any]:
    kept = {name.lstrip("_"): value for name, value in vars(env).items() if isinstance(value, int | float | str)}
    args = {name: _plain(kept[name]) for name in parameters_of(type(env).__init__) if name in kept}
    return {"env_class": type(env).__name__, "class_args": args}


def _probed(wrapper: Any) -> Any:
    try:
        detached = copy.deepcopy(wrapper, {id(wrapper.env): None})  # so that nothing real is touched
        outputs = [[float(f"{detached.reward(each):.6g}") for each in PROBED_REWARDS] for _ in range(2)]
    except Exception:  # it needs its environment
        return type(wrapper).__name__
    return _plain(outputs[0]) if outputs[0] == outputs[1] else type(wrapper).__name__


def _reward_change(probed: Any) -> str:
    if not probed:
        return "no reward wrapper"
    return " and ".join(
        each if isinstance(each, str) else f"a wrapper that turns the rewards {list(PROBED_REWARDS)} into {each}"
        for each in probed
    )


def _clipped(bounds: tuple[float, float], wrapper: Any) -> tuple[float, float]:
    return float(wrapper.reward(bounds[0])), float(wrapper.reward(bounds[1]))


def _as_dict(spec: Any) -> dict[str, Any]:
    return vars(spec) | {"additional_wrappers": list(map(vars, spec.additional_wrappers))} if spec else {}


def _from_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    if not spec:
        return {}
    layers = {layer["name"]: layer["kwargs"] or {} for layer in spec.get("additional_wrappers", ())}
    values = {"spec_id": spec["id"], "spec_args": _plain(spec.get("kwargs")), "atari": "AtariPreprocessing" in layers}
    if all(hasattr(wrappers, name) and (name == "ClipReward" or "Reward" not in name) for name in layers):
        values["reward_wrappers"] = []
    if "ClipReward" in layers:
        low, high = map(layers["ClipReward"].get, ("min_reward", "max_reward"))
        values["reward_bounds"] = RAW[0] if low is None else low, RAW[1] if high is None else high
    return values


def _is_same_id(one: str, other: str) -> bool:
    """The module and the version count only where both ids have one."""
    parts = [re.fullmatch(r"(?:(.*):)?(.*?)(?:[-_]v(\d+))?", each, re.DOTALL) for each in (one, other)]
    assert parts[0] and parts[1]
    return all(None in pair or pair[0] == pair[1] for pair in zip(parts[0].groups(), parts[1].groups(), strict=True))


def _defaults(function: Any) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # it is None, or written in C
        return {}
    return {each.name: _plain(each.default) for each in parameters if each.default is not each.empty}


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _plain(value: Any) -> Any:
    """As JSON that is equal for equal arguments, such as a tuple and a list. It is only ever compared."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in (value if isinstance(value, list | tuple) else sorted(value, key=repr))]
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return os.fspath(value) if isinstance(value, os.PathLike) else re.sub(r" at 0x\w+", "", repr(value))
