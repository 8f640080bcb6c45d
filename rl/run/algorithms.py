"""The algorithms by name, and their tuned settings."""

import dataclasses
import fnmatch
import functools
import tomllib
from importlib import resources
from typing import Any

from rl.agent.agent import Agent, AgentConfig
from rl.agent.agent import AnyAgent as AnyAgent
from rl.algos.a2c import A2C
from rl.algos.bc import BC
from rl.algos.crossq import CrossQ
from rl.algos.ddpg import DDPG
from rl.algos.discrete_sac import DiscreteSAC
from rl.algos.dqn import DQN
from rl.algos.flashsac import FlashSAC
from rl.algos.iql import IQL
from rl.algos.ppo import PPO
from rl.algos.sac import SAC
from rl.algos.td3 import TD3
from rl.algos.tqc import TQC
from rl.common.settings import checked
from rl.common.validation import require, suggest
from rl.envs.recipe import import_user_module

ALGORITHMS: dict[str, type[AnyAgent]] = {
    algo.name: algo for algo in (PPO, A2C, DDPG, TD3, SAC, TQC, CrossQ, FlashSAC, DiscreteSAC, DQN)
}
BUILT_IN: dict[str, type[AnyAgent]] = ALGORITHMS | {"bc": BC, "iql": IQL}  # these two need demonstrations
DEFAULT_STEPS = 100_000


def algorithm(algo: type[AnyAgent] | str) -> type[AnyAgent]:
    """The class for one of our names, or for `module:Class`."""
    if not isinstance(algo, type) and ":" not in str(algo):
        key = str(algo).lower().replace("_", "-")
        require(key != "auto", "auto has no class and no preset, since it looks at the environment: use rl.auto")
        hint = suggest(key, [*BUILT_IN, "auto"])
        require(key in BUILT_IN, f"unknown algorithm {algo!r}: {hint}" + ", or module:Class" * (hint[-1] != "?"))
        return BUILT_IN[key]
    found: Any = _import_class(algo) if isinstance(algo, str) else algo
    require(
        isinstance(found, type) and issubclass(found, Agent),
        f"{algo} is not an algorithm: name a subclass of one of ours, or of rl.algos.Agent",
    )
    for name in "name", "config_class", "action_spaces":
        require(any(name in vars(parent) for parent in found.__mro__), f"{algo} has no {name}: set it in the class")
    own: type[AnyAgent] = found
    return own


def preset(algo: type[AnyAgent] | str, env_id: str, **changes: Any) -> Any:
    """The config that `rl train ALGO ENV` uses, with any `changes`. The defaults, where nothing is tuned.

    "sac" gives discrete SAC's config for the environments that only it has a preset for. Your own class, or its
    `module:Class`, gets its parent's preset, except where its config has a default of its own.
    """
    algo, env_id = algorithm(algo), checked("env_id", env_id, str)
    if algo is SAC and not _tuned(SAC.name, env_id) and _tuned(DiscreteSAC.name, env_id):
        algo = DiscreteSAC
    values, defaults = {}, _defaults(algo.config_class)
    if parent := _built_in_parent(algo):
        inherited = {name for name, value in _defaults(parent.config_class).items() if defaults.get(name, ...) == value}
        values = {name: value for name, value in _tuned(parent.name, env_id).items() if name in inherited}
    for field in dataclasses.fields(algo.config_class):
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        require(has_default or field.name in changes, f"{field.name} has no default: give it a value")
    config = algo.config_class.from_dict(values | changes)
    return config.with_open(vars(config).keys() - changes)  # a preset is tuned for few lanes


def preset_steps(algo: type[AnyAgent] | str, env_id: str) -> int:
    parent = _built_in_parent(algorithm(algo))
    return int((_tuned(parent.name, env_id) if parent else {}).get("steps", DEFAULT_STEPS))


@functools.cache
def all_presets() -> dict[str, dict[str, dict[str, Any]]]:
    return tomllib.loads(resources.files("rl.run").joinpath("presets.toml").read_text(encoding="utf-8"))


def _import_class(path: str) -> object:
    module, _, name = path.rpartition(":")
    require(module and name, f"{path!r} is not an algorithm: write module:Class")
    found = import_user_module(module)
    for part in name.split("."):
        members = vars(found)
        classes = [key for key, value in members.items() if isinstance(value, type) and issubclass(value, Agent)]
        require(part in members, f"{module} has no {name}: {suggest(part, classes) if classes else 'define it there'}")
        found = members[part]
    return found


def _built_in_parent(algo: type[AnyAgent]) -> type[AnyAgent] | None:
    """By name, so that a copy of one of our files counts too."""
    names = (vars(parent).get("name", "") for parent in algo.__mro__)
    return next((ALGORITHMS[name] for name in names if name in ALGORITHMS), None)


def _defaults(config: type[AgentConfig]) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(config)}


def _tuned(algo: str, env_id: str) -> dict[str, Any]:
    name = env_id.rpartition(":")[2]
    for patterns, values in all_presets().get(algo, {}).items():
        if any(
            fnmatch.filter([name, f"{name}-v0"], pattern) for pattern in patterns.split()
        ):  # the version is optional
            return values
    return {}
