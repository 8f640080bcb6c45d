"""Makes an environment from its name and its preprocessing settings."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator, parse_env_id

from rl.common.limits import require_sizes
from rl.common.machine import require_memory
from rl.common.settings import Count, Settings
from rl.common.validation import accepts, import_extra, require, suggest
from rl.envs.legacy import as_gymnasium, is_vector
from rl.envs.wrappers import AtariLives, EpisodeInfo
from rl.errors import UsageError

# Ids that exist once a module is imported: part of the id, the module, and the extra that installs it.
PROVIDERS = (
    ("ALE/", "ale_py", "atari"),
    ("NoFrameskip-", "ale_py", "atari"),
    ("PointMaze_", "gymnasium_robotics", "mujoco"),
    ("AntMaze_", "gymnasium_robotics", "mujoco"),
    ("COOM/", "rl.envs.doom", "doom"),
    ("Doom/", "rl.envs.doom", "doom"),
    ("ScreenGame", "rl.envs.screen", "screen"),
    ("Torcs", "rl.envs.torcs", ""),
)
STACK_COPIES = 6  # the wrapper's own, its space's bounds, and the observations in flight


@dataclass(frozen=True, kw_only=True)
class EnvRecipe(Settings):
    """A factory for one environment that can be stored with a run. Wrappers apply in the order below."""

    id: str = field(kw_only=False)
    """A Gymnasium id, `module:Id` or `module:factory`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the environment."""
    atari: bool | None = None
    """Use the standard Atari recipe. None uses it for the ids of ALE games that show pixels."""
    time_limit: Count | None = None
    """Truncate episodes after this many steps."""
    rescale_actions: bool = False
    """Take actions from -1 to 1."""
    clip_rewards: bool = False
    """Clip rewards to [-1, 1] for learning. Logs and evaluation keep the raw return."""
    resize: tuple[Count, Count] | None = None
    """The height and width to scale frames to."""
    grayscale: bool = False
    """Turn RGB frames grey."""
    frame_stack: Count | None = None
    """Observe this many of the latest observations."""

    def __call__(self) -> gym.Env[Any, Any]:
        require_sizes(vars(self))
        env, atari = self._make_bare()
        if is_vector(env):
            fields = [item for item in dataclasses.fields(EnvRecipe) if item.name not in ("id", "args")]
            if given := [item.name for item in fields if vars(self)[item.name]]:
                env.close()
                raise UsageError(f"{given[0]} is for single environments, and {self.id} makes many: do it in a factory")
            return env
        try:
            return self._wrap(env, atari)
        except (AssertionError, TypeError, ValueError) as error:
            env.close()
            raise UsageError(f"the preprocessing settings don't fit {self.id}: {error}") from error

    def _bound(self) -> Callable[[], gym.Env[Any, Any]]:
        """A factory that also works in a spawned process, which has lost the ids registered in this one."""
        spec = None if ":" in self.id else _find_spec(self.id)

        def make() -> gym.Env[Any, Any]:
            if spec is not None:
                gym.registry.setdefault(spec.id, spec)
            return self()

        return make

    def _make_bare(self) -> tuple[gym.Env[Any, Any], bool]:
        """The environment, and whether it is to get the Atari recipe."""
        module_name, _, name = self.id.rpartition(":")
        factory = getattr(import_user_module(module_name), name, None) if module_name else None
        if callable(factory) and (name not in gym.registry or not inspect.isclass(factory)):
            made = factory(**self._arguments_for(factory, {}))
            if is_vector(made):
                return made, False
            env = as_gymnasium(made)
            return env, bool(self.atari) and self._is_atari(env.spec)  # a factory does its own preprocessing
        spec = _find_spec(name)
        atari = self._is_atari(spec)
        try:
            creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
            assert creator is not None
            arguments = self._arguments_for(creator, spec.kwargs)
            if atari:
                arguments = {"frameskip": 1, **arguments}
            if self.time_limit:
                spec = dataclasses.replace(spec, max_episode_steps=None)
            return gym.make(spec, disable_env_checker=True, **arguments), atari
        except (gym.error.Error, ModuleNotFoundError) as error:
            raise UsageError(f"can't make {self.id}: {error}") from error

    def _arguments_for(self, creator: Callable[..., Any], defaults: dict[str, Any]) -> dict[str, Any]:
        signature = inspect.signature(creator)
        for name in self.args:
            hint = suggest(name, signature.parameters) if signature.parameters else "it takes none"
            require(accepts(creator, name), f"{self.id} takes no argument {name!r}: {hint}")
        try:
            signature.bind(**{**defaults, **self.args})
        except TypeError as error:
            raise UsageError(f"{self.id} is {error}: give it with --env-arg NAME=VALUE") from None
        # Asking for frames costs nothing until one is drawn, and lets any run be recorded.
        modes = getattr(creator, "metadata", {}).get("render_modes")
        renders = "render_mode" in signature.parameters if modes is None else "rgb_array" in modes
        if renders and accepts(creator, "render_mode") and not defaults.get("render_mode"):
            return {"render_mode": "rgb_array", **self.args}
        return self.args

    def _is_atari(self, spec: EnvSpec | None) -> bool:
        is_ale = spec is not None and "ale_py" in str(spec.entry_point)
        require(is_ale or not self.atari, f"atari is set, but {self.id} is not an ALE game")
        return is_ale and self.args.get("obs_type") != "ram" if self.atari is None else self.atari

    def _wrap(self, env: gym.Env[Any, Any], atari: bool) -> gym.Env[Any, Any]:
        if atari:
            require(not (self.resize or self.grayscale), "the Atari recipe already makes frames 84x84 and grey")
            env = wrappers.AtariPreprocessing(env)
        if self.time_limit:
            env = wrappers.TimeLimit(env, self.time_limit)
        if self.rescale_actions:
            space = env.action_space
            require(isinstance(space, gym.spaces.Box) and space.is_bounded(), "rescale_actions needs a bounded Box")
            limit = np.ones(space.shape or (), space.dtype)
            env = wrappers.RescaleAction(env, -limit, limit)
        if atari:
            env = AtariLives(EpisodeInfo(env))
        if atari or self.clip_rewards:
            env = wrappers.ClipReward(env if atari else EpisodeInfo(env), -1.0, 1.0)
        if self.resize or self.grayscale:
            env = self._wrap_frames(env)
        if (stack_size := self.frame_stack or (4 if atari else 1)) > 1:
            require_memory(STACK_COPIES * stack_size * _frame_bytes(env), "a stack of frames", "lower frame_stack")
            env = wrappers.FrameStackObservation(env, stack_size)
        return env

    def _wrap_frames(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        space = env.observation_space
        shape = space.shape or ()
        is_frame = space.dtype == np.uint8 and (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4))
        require(is_frame, f"resize and grayscale need single uint8 frames with the channels last, not {space}")
        if self.resize:
            env = wrappers.ResizeObservation(env, self.resize)
            if shape[2:] == (1,):  # OpenCV drops the channel axis
                env = wrappers.ReshapeObservation(env, (*self.resize, 1))
        require(not self.grayscale or shape[2:] == (3,), f"grayscale needs RGB frames, not {space}")
        return wrappers.GrayscaleObservation(env) if self.grayscale else env


def _frame_bytes(env: gym.Env[Any, Any]) -> int:
    space = env.observation_space
    return space.low.nbytes if isinstance(space, gym.spaces.Box) else 0


def import_user_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ModuleNotFoundError, TypeError) as error:
        fix = "leave out .py" if name.endswith(".py") else "install it, or run from its folder"
        raise UsageError(f"can't import {name!r} ({error}): {fix}") from error


def _find_spec(env_id: str) -> EnvSpec:
    for marker, module, extra in PROVIDERS:
        if marker in env_id and env_id not in gym.registry:
            import_extra(module, extra)
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error:
        namespace, name, version = None, env_id, None
    if version is None and (newest := find_highest_version(namespace, name)) is not None:
        env_id = f"{env_id}-v{newest}"
    if env_id in gym.registry:
        return gym.registry[env_id]
    siblings = [known for known, spec in gym.registry.items() if spec.namespace == namespace]
    if namespace and 0 < len(siblings) <= 20:
        hint = f"choose from {', '.join(siblings)}"
    elif not (hint := suggest(env_id, gym.registry)).endswith("?"):
        hint = "use a Gymnasium id, module:Id or module:factory"
    raise UsageError(f"unknown environment {env_id!r}: {hint}")
