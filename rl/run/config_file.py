"""A run's settings in a TOML file: the agent's at the top, then the tables [env], [train] and [search]."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from rl.common.settings import Count, Natural, Settings, checked
from rl.common.typed_values import TYPE
from rl.common.validation import require, suggest
from rl.envs.recipe import EnvRecipe
from rl.errors import UsageError
from rl.files.atomic import atomic_file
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


def read_search(path: PathLike | None) -> dict[str, Any]:
    search = {} if path is None else read_toml(path).get("search")
    return _with_field_names(search) if isinstance(search, dict) else {}


def write_config(path: PathLike, settings: Mapping[str, Any], comment: str = "") -> None:
    """`settings` are JSON values, for any of the file's places."""
    top = ["# " + "".join(letter if letter.isprintable() else "?" for letter in comment)] * bool(comment)
    env, train = ["", "[env]"], ["", "[train]"]
    for name, value in settings.items():
        place = env if name in EnvRecipe.__dataclass_fields__ else train if name in vars(TrainConfig()) else top
        place.append(f"{name} = {_as_toml(value)}")
    with atomic_file(path) as partial:
        partial.write_text("\n".join([*top, *env * (len(env) > 2), *train * (len(train) > 2), ""]), encoding="utf-8")


def fits_in_file(stored: Any) -> bool:
    """Whether TOML has the type of an environment's stored argument."""
    if isinstance(stored, dict):
        return TYPE not in stored and all(map(fits_in_file, stored.values()))
    return all(map(fits_in_file, stored)) if isinstance(stored, list) else stored is not None


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_as_toml(key)} = {_as_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    return json.dumps("none" if value is None else value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _split(document: Mapping[str, Any], agent_config: type[Settings] | None) -> ConfigFile:
    top = _with_field_names(document)
    if isinstance(top.get("search"), dict):  # else it may be a setting of the user's
        del top["search"]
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
