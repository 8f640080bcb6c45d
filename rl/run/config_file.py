"""A run's settings in a TOML file: the agent's at the top, then the tables [env] and [train]."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from rl.common.settings import Count, Natural, Settings, checked
from rl.common.validation import require, suggest
from rl.envs.recipe import EnvRecipe
from rl.errors import UsageError
from rl.files.text import PathLike, read_toml
from rl.run.train_config import TrainConfig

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
    document = read_toml(path)
    try:
        return _split(document, agent_config)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _split(document: Mapping[str, Any], agent_config: type[Settings] | None) -> ConfigFile:
    top = _with_field_names(document)
    tables = top.pop("env", {}), top.pop("train", {})
    require(all(isinstance(table, dict) for table in tables), "env and train must be tables, as in [env]")
    env, train = map(_with_field_names, tables)
    require("id" not in env, "a file can't name the environment: give it in the command")
    top_names = [*RUN_KEYS, *(agent_config.__dataclass_fields__ if agent_config else ())]
    _require_in_place(
        {
            "at the top, above any table": (top, top_names),
            "under [env]": (env, EnvRecipe.__dataclass_fields__),
            "under [train]": (train, TrainConfig.__dataclass_fields__),
        }
    )
    run = {name: checked(name, top.pop(name), kind, parse=True) for name, kind in RUN_KEYS.items() if name in top}
    EnvRecipe.from_dict({"id": "", **env})
    TrainConfig.from_dict(train)
    if agent_config is not None:
        known = [*top_names, "env", "train"]
        for name in top:
            require(name in known, f"{agent_config.__name__} has no setting {name!r}: {suggest(name, known)}")
        agent_config.from_dict(top)
    return ConfigFile(run, top, env, train)


def _require_in_place(places: Mapping[str, tuple[Collection[str], Collection[str]]]) -> None:
    """Each place has the names that were given there, and those that belong there."""
    homes = {name: place for place, (_, names) in places.items() for name in names}
    for given, names in places.values():
        for name in given:
            require(name in names or name not in homes, f"{name} belongs {homes.get(name)}")


def _with_field_names(table: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = "lambda_" if key == "lambda" else key.replace("-", "_")
        require(name not in values, f"{name} is set twice, in two spellings: delete one")
        values[name] = value
    return values
