"""Finds what an id names in Gymnasium's registry or PettingZoo's, importing the package that registers it."""

import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, parse_env_id

from rl.common.validation import import_extra, suggest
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
# The same for packages that are no extra of ours: how their ids begin, the module, and the name to install.
OTHER_PROVIDERS = (
    ("MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    ("(highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn|exit)-", "highway_env", "highway-env"),
    ("Fetch|HandReach|HandManipulate|AdroitHand|FrankaKitchen", "gymnasium_robotics", "gymnasium-robotics"),
    ("MinAtar/", "minatar.gym", "minatar"),
    ("FlappyBird", "flappy_bird_gymnasium", "flappy-bird-gymnasium"),
    ("popgym-", "popgym", "popgym"),
    ("dm_control/", "shimmy", "'shimmy[dm-control]'"),
    ("mpe/", "mpe2", "mpe2"),
)
PETTINGZOO_FAMILIES = "atari", "butterfly", "classic", "sisl"


def import_user_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ModuleNotFoundError, TypeError) as error:
        fix = "leave out .py" if name.endswith(".py") else "install it, or run from its folder"
        raise UsageError(f"can't import {name!r} ({error}): {fix}") from error
    except ImportError as error:  # PettingZoo says in this way where an environment has moved to
        raise UsageError(f"can't import {name!r}: {error}") from error


def find_spec(env_id: str) -> EnvSpec:
    """Gymnasium's entry for the id, whose version may be left out."""
    if spec := _registered(env_id) or _registered_after_import(env_id):
        return spec
    namespace = _parts(env_id)[0]
    known = [*gym.registry, *_games("aec"), *_games("parallel")]
    siblings = list(dict.fromkeys(name for name in known if _parts(name)[0] == namespace))
    if namespace and 0 < len(siblings) <= 20:
        hint = f"choose from {', '.join(siblings)}"
    elif not (hint := suggest(env_id, known)).endswith("?"):
        hint = "use a Gymnasium id, module:Id or module:factory"
    raise UsageError(f"unknown environment {env_id!r}: {hint}")


def find_game(env_id: str, kinds: tuple[str, ...] = ("parallel", "aec")) -> Callable[..., Any] | None:
    """The factory for an id of PettingZoo's, such as `sisl/pursuit_v5`, from the first of `kinds` that has it."""
    if _registered(env_id) or _registered_after_import(env_id):
        return None
    family = _parts(env_id)[0]
    if family in PETTINGZOO_FAMILIES:
        import_extra("pettingzoo", "pettingzoo")
    wanted = re.sub(r"_v(\d+)$", r"-v\1", env_id)
    for kind in kinds:
        if specs := [spec for name, spec in _games(kind).items() if wanted in (name, name.rpartition("-v")[0])]:
            spec = max(specs, key=lambda spec: spec.version or 0)
            break
    else:
        return None

    def make(**arguments: Any) -> Any:
        try:
            return spec.make(**arguments)
        except ImportError as error:
            fix = f"run `pip install 'pettingzoo[{family}]'`" if family in PETTINGZOO_FAMILIES else "install that"
            raise UsageError(f"can't make {env_id} ({error}): {fix}") from error

    return make


def _games(kind: str) -> dict[str, Any]:
    """Older versions of PettingZoo have no registry."""
    return dict(getattr(sys.modules.get("pettingzoo"), f"{kind}_registry", {}))


def _parts(env_id: str) -> tuple[str | None, str, int | None]:
    try:
        return parse_env_id(env_id)
    except gym.error.Error:
        return None, env_id, None


def _registered(env_id: str) -> EnvSpec | None:
    namespace, name, version = _parts(env_id)
    if version is None and (newest := find_highest_version(namespace, name)) is not None:
        env_id = f"{env_id}-v{newest}"
    return gym.registry.get(env_id)


def _registered_after_import(env_id: str) -> EnvSpec | None:
    for marker, module, extra in PROVIDERS:
        if marker in env_id:
            import_extra(module, extra)
    for beginning, module, package in OTHER_PROVIDERS:
        if re.match(beginning, env_id):
            imported = _import_provider(env_id, module, package)
            if package == "minatar" and not any(name.startswith("MinAtar/") for name in gym.registry):
                imported.register_envs()  # it counts on a plugin mechanism that Gymnasium has dropped
    return _registered(env_id)


def _import_provider(env_id: str, module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"unknown environment {env_id!r}, and {error.name} is not installed: run `pip install {package}`, "
            "or give your own as module:Id"
        ) from error
