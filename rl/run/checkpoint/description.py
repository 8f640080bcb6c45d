"""Describes an agent as JSON, and finds its parts again without running code that the JSON names."""

import contextlib
import dataclasses
import functools
import inspect
import platform
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from rl import __version__
from rl.agent.demos import demos_of
from rl.agent.warm_start import describe_warm_start
from rl.common.preprocessing import Preprocessing
from rl.common.settings import CUSTOM_FUNCTION
from rl.common.spaces import space_to_json
from rl.common.validation import require
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.envs.recipe import EnvRecipe
from rl.errors import UsageError
from rl.nn.architecture import Networks
from rl.run.algorithms import BUILT_IN, AnyAgent, algorithm
from rl.run.checkpoint.env_arguments import from_json, is_unsaved, to_json
from rl.run.checkpoint.groups import describe_groups
from rl.run.checkpoint.methods import algorithm_of, describe_method, with_stored_method

# Their arguments name programs to start and hosts to send keys to.
REACH_OUTSIDE = "Torcs", "ScreenGame"


class EnvNeeded(UsageError):
    """The environment is not made unless the user gives its `env_id` and these `env_args` (as stored) again."""

    def __init__(self, message: str, env_id: str, env_args: Mapping[str, Any]) -> None:
        super().__init__(message)
        self.env_id, self.env_args = env_id, env_args


class ClassNeeded(UsageError):
    """The agent is of the user's own class, which was at `class_path`."""

    def __init__(self, message: str, class_path: str) -> None:
        super().__init__(message)
        self.class_path = class_path


def describe(agent: AnyAgent) -> dict[str, Any]:
    algo, demos = algorithm_of(agent), demos_of(agent)
    is_built_in = algo in BUILT_IN.values()
    return {
        "algo": agent.name,
        "custom_class": None if is_built_in else algo.__qualname__,
        "class_path": None if is_built_in else _path_of(algo),
        **describe_method(agent),
        **describe_groups(agent, describe),
        "custom_policy": _policy_maker(type(agent)) is not _policy_maker(BUILT_IN.get(agent.name)),
        "custom_networks": [name for name, part in vars(agent.networks).items() if part is not None],
        "env": _describe_env(agent.env.source),
        "preprocessing": (preprocessing := agent.env.metadata.get("preprocessing")) and preprocessing.to_json(),
        "set_env_count": agent.set_env_count,
        "num_envs": agent.env.num_envs,
        "observation_space": space_to_json(agent.policy.observation_space),
        "action_space": space_to_json(agent.policy.action_space),
        "config": agent.config.to_dict(),
        "demos": None if demos is None else demos.describe(),
        "init": describe_warm_start(agent),
        "seed": agent.seed,
        "device": str(agent.device),
        "threads": torch.get_num_threads(),
        "world_size": agent.peers.size,
        "versions": {
            "plain-rl": __version__,
            "python": platform.python_version(),
            **{module.__name__: str(module.__version__) for module in (torch, np, gymnasium)},
        },
    }


def stored_env(description: Mapping[str, Any], env: EnvLike = None, args: Mapping[str, Any] | None = None) -> EnvLike:
    """The environment to use with a stored agent. An id gets the preprocessing that the agent trained with."""
    if env is not None and not isinstance(env, str):
        return env
    if description["env"] is None:
        if env is None:
            message = "this agent's environment was made in Python, so it must be given again, as env="
            raise EnvNeeded(message, "MODULE:FACTORY", {})
        return EnvRecipe(id=env, args=dict(args or {}))
    recipe = EnvRecipe.from_dict(description["env"])
    if env not in (None, recipe.id):
        return dataclasses.replace(recipe, id=env, args=dict(args or {}))
    missing = {name: value for name, value in recipe.args.items() if name not in (args or {})}
    is_trusted = ":" not in recipe.id and not any(name in recipe.id for name in REACH_OUTSIDE)
    if unsaved := [name for name, value in missing.items() if is_unsaved(value)]:
        message = f"{' and '.join(unsaved)} of {recipe.id} could not be stored: give the environment again, as env="
        raise EnvNeeded(message, recipe.id, {name: missing[name] for name in unsaved} if is_trusted else missing)
    values = {name: from_json(missing[name]) if name in missing else None for name in recipe.args} | dict(args or {})
    recipe = dataclasses.replace(recipe, args=values)
    if not is_trusted and (env is None or missing):
        given = f"EnvRecipe(**{recipe.to_dict()!r})" if recipe.args else repr(recipe.id)
        message = f"loading runs no code that a file names: if you trust {recipe.id!r}, pass env={given}"
        raise EnvNeeded(message, recipe.id, missing)
    return recipe


def stored_preprocessing(description: Mapping[str, Any]) -> Preprocessing | Callable[[], Preprocessing | None] | None:
    """Formats 1 and 2 lack the environment's own spaces, so an export has to make it and look."""
    if "preprocessing" in description:
        return description["preprocessing"] and Preprocessing.from_json(description["preprocessing"])
    recipe, space = description["env"] or {}, description["observation_space"]
    may_be_atari = recipe and ":" not in recipe["id"] and space.get("dtype") == "uint8" and len(space["shape"]) > 1
    if may_be_atari or any(map(recipe.get, ["atari", "rescale_actions", "resize", "grayscale", "frame_stack"])):
        return functools.partial(preprocessing_in, description)
    return None


def preprocessing_in(description: Mapping[str, Any], env: EnvLike = None) -> Preprocessing | None:
    with contextlib.closing(ensure_vec_env(stored_env(description, env))) as made:
        found: Preprocessing | None = made.metadata.get("preprocessing")
    return found


def stored_algorithm(
    description: Mapping[str, Any], algo: type[AnyAgent] | str | None, *, to_train: bool
) -> type[AnyAgent]:
    if algo is not None:
        algo = algorithm(algo)
        require(algo.name == description["algo"], f"this agent is a {description['algo']}, not a {algo.name}")
        return with_stored_method(description, algo) if to_train else algo
    if description["algo"] not in BUILT_IN or description["custom_class" if to_train else "custom_policy"]:
        name = description["custom_class"]
        message = f"this agent is of your own class {name}, and code is not stored: give that class as algo="
        raise ClassNeeded(message, description.get("class_path") or f"MODULE:{str(name).rpartition('.')[2]}")
    algo = BUILT_IN[description["algo"]]
    return with_stored_method(description, algo) if to_train else algo


def stored_config(description: Mapping[str, Any], algo: type[AnyAgent], *, to_train: bool) -> Any:
    values = dict(description["config"])
    functions = [name for name, value in values.items() if value == CUSTOM_FUNCTION]
    require(
        not (to_train and functions),
        f"{' and '.join(functions)} was your own function or object, and isn't stored: load it in Python, with config=",
    )
    known = {field.name for field in dataclasses.fields(algo.config_class)}
    values = {name: value for name, value in values.items() if name not in functions and (to_train or name in known)}
    return algo.config_class.from_dict(values).with_open(())  # a setting that is newer than the file stays off


def stored_networks(description: Mapping[str, Any], networks: Networks | None) -> Networks:
    networks = networks or Networks()
    missing = [name for name in description["custom_networks"] if vars(networks).get(name) is None]
    require(
        not missing,
        f"this agent has your own {' and '.join(missing)}, and code is not stored: load it in Python, with networks=",
    )
    return networks


def stored_demos(description: Mapping[str, Any]) -> str | None:
    """Where the agent's demonstrations are. A checkpoint holds only a digest of them."""
    stored = description.get("demos")
    require(
        not stored or stored["location"], "this agent's demos were arrays: load it in Python, and give them as demos="
    )
    return stored["location"] if stored else None


def check_demos(description: Mapping[str, Any], agent: AnyAgent, *, were_given: bool) -> None:
    """Other data is accepted only if the user has named it."""
    stored, demos = description.get("demos"), demos_of(agent)
    if stored and demos is not None and stored["digest"] != demos.digest:
        now = demos.describe()
        sizes = " and ".join(
            f"{each['episodes']:,} episodes of {each['steps']:,} steps {when}"
            for each, when in ((stored, "then"), (now, "now"))
        )
        change = f"the demos have changed since the agent was saved ({sizes})"
        require(were_given, f"{change}: restore {now['location']}, or accept it by naming it with --demos, or demos=")
        warnings.warn(f"{change}, so the resume is not exact", stacklevel=4)


def _policy_maker(algo: type[AnyAgent] | None) -> object:
    return inspect.getattr_static(algo, "make_policy", None)


def _path_of(algo: type[AnyAgent]) -> str | None:
    """`module:Class`, for the command that an error prints."""
    module = algo.__module__
    if module == "__main__":
        script = vars(sys.modules[module])
        module = script["__spec__"].name if script.get("__spec__") else Path(script.get("__file__", "")).stem
    return f"{module}:{algo.__qualname__}" if module and "<locals>" not in algo.__qualname__ else None


def _describe_env(source: Any) -> dict[str, Any] | None:
    if type(source) is not EnvRecipe:  # a subclass is the user's own code
        return None
    return source.to_dict() | {"args": {name: to_json(value) for name, value in source.args.items()}}
