"""A run's settings in a TOML file: the agent's at the top, then the tables [env] and [train]."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rl._settings import Count, Natural, Settings, checked
from rl._support import require, suggest
from rl._text import PathLike, read_toml
from rl.envs.recipe import EnvRecipe
from rl.errors import UsageError
from rl.run.train import TrainConfig

RUN_KEYS = {"steps": Count, "seed": Natural, "device": str}


class ConfigFile(NamedTuple):
    run: dict[str, Any]
    agent: dict[str, Any]
    env: dict[str, Any]
    train: dict[str, Any]


def read_config(path: PathLike | None, agent_config: type[Settings] | None) -> ConfigFile:
    """The file's values, checked. With no `agent_config`, the agent's are passed through unchecked."""
    if path is None:
        return ConfigFile({}, {}, {}, {})
    values = _with_field_names(read_toml(path))
    try:
        tables = {name: values.pop(name, {}) for name in ("env", "train")}
        require(all(isinstance(table, dict) for table in tables.values()), "env and train must be tables, as in [env]")
        env, train = _with_field_names(tables["env"]), _with_field_names(tables["train"])
        require("id" not in env, "a file can't name the environment: give it in the command")
        run = {
            name: checked(name, values.pop(name), kind, parse=True) for name, kind in RUN_KEYS.items() if name in values
        }
        EnvRecipe.from_dict({"id": "", **env})
        TrainConfig.from_dict(train)
        if agent_config is not None:
            _check_agent_values(values, agent_config)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return ConfigFile(run, values, env, train)


def _check_agent_values(values: Mapping[str, Any], config: type[Settings]) -> None:
    known = [*config.__dataclass_fields__, *RUN_KEYS, "env", "train"]
    for name in values:
        for table, settings in ("env", EnvRecipe), ("train", TrainConfig):
            require(name not in settings.__dataclass_fields__, f"{name} belongs under [{table}]")
        require(name in known, f"{config.__name__} has no setting {name!r}: {suggest(name, known)}")
    config.from_dict(values)


def _with_field_names(table: Mapping[str, Any]) -> dict[str, Any]:
    return {"lambda_" if key == "lambda" else key.replace("-", "_"): value for key, value in table.items()}
