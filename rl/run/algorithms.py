"""The algorithms by name, and their tuned settings."""

import fnmatch
import functools
import tomllib
from importlib import resources
from typing import Any, TypeAlias

from rl.algos.a2c import A2C
from rl.algos.agent import Agent
from rl.algos.ddpg import DDPG
from rl.algos.discrete_sac import DiscreteSAC
from rl.algos.dqn import DQN
from rl.algos.ppo import PPO
from rl.algos.sac import SAC
from rl.algos.td3 import TD3
from rl.common.settings import checked
from rl.common.validation import require, suggest

AnyAgent: TypeAlias = Agent[Any, Any]

ALGORITHMS: dict[str, type[AnyAgent]] = {algo.name: algo for algo in (PPO, A2C, DDPG, TD3, SAC, DiscreteSAC, DQN)}
DEFAULT_STEPS = 100_000


def algorithm(name: str) -> type[AnyAgent]:
    key = str(name).lower().replace("_", "-")
    require(key in ALGORITHMS, f"unknown algorithm {name!r}: {suggest(key, ALGORITHMS)}")
    return ALGORITHMS[key]


def preset(algo: str, env_id: str, **changes: Any) -> Any:
    """The config that `rl train ALGO ENV` uses, with any `changes`. The defaults, where nothing is tuned.

    "sac" gives discrete SAC's config for the environments that only it has a preset for.
    """
    name, env_id = algorithm(algo).name, checked("env_id", env_id, str)
    if name == SAC.name and not _tuned(name, env_id) and _tuned(DiscreteSAC.name, env_id):
        name = DiscreteSAC.name
    values = {key: value for key, value in _tuned(name, env_id).items() if key != "steps"}
    return ALGORITHMS[name].config_class.from_dict(values | changes)


def preset_steps(algo: str, env_id: str) -> int:
    return int(_tuned(algo, env_id).get("steps", DEFAULT_STEPS))


@functools.cache
def all_presets() -> dict[str, dict[str, dict[str, Any]]]:
    return tomllib.loads(resources.files("rl.run").joinpath("presets.toml").read_text(encoding="utf-8"))


def _tuned(algo: str, env_id: str) -> dict[str, Any]:
    name = env_id.rpartition(":")[2]
    for patterns, values in all_presets().get(algo, {}).items():
        if any(
            fnmatch.filter([name, f"{name}-v0"], pattern) for pattern in patterns.split()
        ):  # the version is optional
            return values
    return {}
