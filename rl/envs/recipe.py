"""Makes an environment from its name and its preprocessing settings."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rl.common.limits import require_sizes
from rl.common.machine import require_memory
from rl.common.preprocessing import Preprocessing
from rl.common.settings import Count, Settings
from rl.common.spaces import nbytes
from rl.common.validation import accepts, require, suggest
from rl.envs.multi_agent.parallel_game import ParallelGame, is_multi_agent, render_mode_of
from rl.envs.registry import find_game, find_spec
from rl.envs.registry import import_user_module as import_user_module
from rl.envs.vector.adapters.table import is_vector
from rl.envs.wrappers.actions import RescaledActions
from rl.envs.wrappers.encodable import encodable_space, only_encodable
from rl.envs.wrappers.episodes import AtariLives, EpisodeInfo, UndecoratedUntilSeen
from rl.envs.wrappers.legacy import as_gymnasium
from rl.envs.wrappers.pictures import Pictures
from rl.errors import UsageError

NEWER_MUJOCO = (
    "Gymnasium-Robotics failed a check of its own, as 1.4 does with MuJoCo 4: run `pip install mujoco==3.3.7`"
)
STACK_COPIES = 6  # the wrapper's own, its space's bounds, and the observations in flight


@dataclass(frozen=True, kw_only=True)
class EnvRecipe(Settings):
    """A factory for one environment that can be stored with a run. Wrappers apply in the order below."""

    id: str = field(kw_only=False)
    """An id of Gymnasium's or PettingZoo's, `module:Id` or `module:factory`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the environment."""
    atari: bool | None = None
    """Use the standard Atari recipe. None uses it for the ids of ALE games that show pixels."""
    time_limit: Count | None = None
    """Truncate episodes after this many steps."""
    rescale_actions: bool = False
    """Take each Box action from -1 to 1."""
    clip_rewards: bool = False
    """Clip rewards to [-1, 1] for learning. Logs and evaluation keep the raw return."""
    resize: tuple[Count, Count] | None = None
    """The height and width to scale pictures to, also inside a Dict or Tuple."""
    grayscale: bool = False
    """Turn RGB frames grey."""
    frame_stack: Count | None = None
    """Observe this many of the latest observations."""

    def __call__(self) -> gym.Env[Any, Any]:
        require_sizes(vars(self))
        env, atari = self._make_bare()
        fields = [item for item in dataclasses.fields(EnvRecipe) if item.name not in ("id", "args")]
        given = [item.name for item in fields if vars(self)[item.name]]
        if is_vector(env) and given:
            env.close()
            raise UsageError(f"{given[0]} is for single environments, and {self.id} makes many: do it in a factory")
        if is_vector(env) or (is_multi_agent(env) and not given):
            return cast(gym.Env[Any, Any], env)
        if is_multi_agent(env):  # the time limit is the game's, and the rest is for each agent
            each = dataclasses.replace(self, time_limit=None)
            noted: dict[str, Any] = {}

            def wrap(seat: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
                noted.update(each._note(seat, atari=False))
                return each._preprocess(seat, atari=False)

            game = ParallelGame(env, wrap, self.time_limit)
            game.metadata.update(noted)
            return game
        return self._preprocess(env, atari)

    def _bound(self) -> Callable[[], gym.Env[Any, Any]]:
        """A factory that also works in a spawned process, which has lost the ids registered in this one."""
        spec = None if ":" in self.id or find_game(self.id) else find_spec(self.id)

        def make() -> gym.Env[Any, Any]:
            if spec is not None:
                gym.registry.setdefault(spec.id, spec)
            return self()

        return make

    def _make_bare(self) -> tuple[Any, bool]:
        """The environment, and whether it is to get the Atari recipe."""
        module_name, _, name = self.id.rpartition(":")
        factory: Any = getattr(import_user_module(module_name), name, None) if module_name else None
        if inspect.ismodule(factory):  # each of PettingZoo's environments is one
            factory = vars(factory).get("parallel_env") or vars(factory).get("env")
        if not callable(factory) or (name in gym.registry and inspect.isclass(factory)):
            factory = find_game(name)
        if factory is not None:
            made = self._call(factory)
            if is_vector(made):
                if name == "AtariVectorEnv":  # it forgets its arguments, and its adapter needs them
                    made.spec = EnvSpec(name, kwargs=dict(self.args))
                return made, False
            env = made if is_multi_agent(made) else as_gymnasium(made)
            # A factory does its own preprocessing.
            return env, bool(self.atari) and self._is_atari(getattr(env, "spec", None))
        spec = find_spec(name)
        atari = self._is_atari(spec)
        try:
            creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
            assert creator is not None
            arguments = self._arguments_for(creator, spec.kwargs)
            if atari:
                arguments = {"frameskip": 1, **arguments}
            if self.time_limit:
                spec = dataclasses.replace(spec, max_episode_steps=None)
            make = functools.partial(gym.make, spec, disable_env_checker=True)
            env = make(**arguments)
            if "box2d.lunar_lander" in str(spec.entry_point) and env.render_mode == "rgb_array":
                env = UndecoratedUntilSeen(env)
            hides_its_modes = _declared_modes(creator) is None and accepts(creator, "render_mode")
            return _with_frames(env, make, arguments) if hides_its_modes else env, atari
        except (gym.error.Error, ModuleNotFoundError) as error:
            raise UsageError(f"can't make {self.id}: {error}") from error
        except AssertionError as error:
            if "gymnasium_robotics" in str(spec.entry_point) and not str(error):
                raise UsageError(f"can't make {self.id}: {NEWER_MUJOCO}") from error
            raise

    def _call(self, factory: Callable[..., Any]) -> Any:
        arguments = self._arguments_for(factory, {})
        try:
            made = factory(**arguments)
        except TypeError as error:
            if unknown := [name for name in self.args if f"unexpected keyword argument {name!r}" in str(error)]:
                raise UsageError(f"{self.id} takes no argument {unknown[0]!r}: leave it out") from error
            raise
        return (
            _with_frames(made, factory, arguments) if is_multi_agent(made) and accepts(factory, "render_mode") else made
        )

    def _arguments_for(self, creator: Callable[..., Any], defaults: dict[str, Any]) -> dict[str, Any]:
        signature = inspect.signature(creator)
        for name in self.args:
            hint = suggest(name, signature.parameters) if signature.parameters else "it takes none"
            require(accepts(creator, name), f"{self.id} takes no argument {name!r}: {hint}")
        try:
            signature.bind(**{**defaults, **self.args})
        except TypeError as error:
            raise UsageError(f"{self.id} is {error}: give it with --env-arg NAME=VALUE") from None
        # Asking for frames seldom costs anything until one is drawn, and lets any run be recorded.
        modes = _declared_modes(creator)
        renders = "render_mode" in signature.parameters if modes is None else "rgb_array" in modes
        if renders and accepts(creator, "render_mode") and not defaults.get("render_mode"):
            return {"render_mode": "rgb_array", **self.args}
        return self.args

    def _is_atari(self, spec: EnvSpec | None) -> bool:
        is_ale = spec is not None and "ale_py" in str(spec.entry_point)
        require(is_ale or not self.atari, f"atari is set, but {self.id} is not an ALE game")
        return is_ale and self.args.get("obs_type") != "ram" if self.atari is None else self.atari

    def _preprocess(self, env: gym.Env[Any, Any], atari: bool) -> gym.Env[Any, Any]:
        try:
            wrapped = self._wrap(env, atari)
        except (AssertionError, TypeError, ValueError) as error:
            env.close()
            raise UsageError(f"the preprocessing settings don't fit {self.id}: {error}") from error
        if note := self._note(env, atari):
            wrapped.metadata = wrapped.metadata | note
        return wrapped

    def _note(self, bare: gym.Env[Any, Any], atari: bool) -> dict[str, Preprocessing]:
        """For the metadata, where an agent finds it and gives it to its policy, for export."""
        stack = self.frame_stack or 1
        if not (atari or self.rescale_actions or self.resize or self.grayscale or stack > 1):
            return {}
        spaces = encodable_space(bare.observation_space), bare.action_space
        return {
            "preprocessing": Preprocessing(*spaces, atari, self.rescale_actions, self.resize, self.grayscale, stack)
        }

    def _wrap(self, env: gym.Env[Any, Any], atari: bool) -> gym.Env[Any, Any]:
        if atari:
            require(not self.grayscale, "the Atari recipe already makes frames grey: leave out grayscale")
            height, width = self.resize or (84, 84)
            env = wrappers.AtariPreprocessing(env, screen_size=(width, height))
        if self.time_limit:
            env = wrappers.TimeLimit(env, self.time_limit)
        if self.rescale_actions:
            env = RescaledActions(env)
        if atari:
            env = AtariLives(EpisodeInfo(env))
        if atari or self.clip_rewards:
            env = wrappers.ClipReward(env if atari else EpisodeInfo(env), -1.0, 1.0)
        if (self.resize or self.grayscale) and not atari:
            env = Pictures(env, self.resize, self.grayscale)
        if (stack_size := self.frame_stack or (4 if atari else 1)) > 1:
            has_new_arrays = env.observation_space.shape and (atari or self.resize or self.grayscale)
            if not has_new_arrays:  # the stack keeps arrays that the environment may reuse
                env = wrappers.TransformObservation(only_encodable(env), copy.deepcopy, None)
            needed = STACK_COPIES * stack_size * nbytes(env.observation_space)
            require_memory(needed, "a stack of frames", "lower frame_stack")
            env = wrappers.FrameStackObservation(env, stack_size)
        return env


def _declared_modes(creator: Callable[..., Any]) -> Any:
    """None for a function, and for a wrapper's class, whose `metadata` is a property."""
    metadata = getattr(creator, "metadata", None)
    return metadata.get("render_modes") if isinstance(metadata, Mapping) else None


def _with_frames(env: Any, make: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """For a function that takes any keywords, where only the `env` that it made shows whether it can render."""
    modes = getattr(env, "metadata", {}).get("render_modes", ())
    if "render_mode" in arguments or render_mode_of(env) or "rgb_array" not in modes:
        return env
    env.close()
    try:
        return make(**arguments, render_mode="rgb_array")
    except TypeError:  # it passes its keywords on to something else
        return make(**arguments)
