"""Flags that several commands share, and settings as flags."""

import argparse
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from rl._settings import Settings, field_docs
from rl._support import require, suggest
from rl.envs.ensure import EnvLike
from rl.envs.recipe import EnvRecipe
from rl.errors import UsageError
from rl.run.description import EnvNeeded, stored_env

WRAPPER_SETTINGS = [name for name in EnvRecipe.__dataclass_fields__ if name not in ("id", "args")]


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}: see {self.prog} --help")


def whole_number(text: str) -> int:
    """Takes 1_000_000 and 1e6 too."""
    number = int(text) if text.isdecimal() else float(text)
    if number < 0 or number % 1 != 0:
        raise ValueError(text)
    return int(number)


def count(text: str) -> int:
    if (number := whole_number(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def add_env_args(parser: Parser) -> None:
    help_text = "an argument for the environment, as JSON or plain text; may be repeated"
    parser.add_argument("--env-arg", action="append", default=[], metavar="NAME=VALUE", help=help_text)


def add_stored_env(parser: Parser) -> None:
    parser.add_argument("--env", help="the environment; needed again for a run on module:factory or a live game")
    add_env_args(parser)


def env_args(args: argparse.Namespace) -> dict[str, Any]:
    values = {}
    for pair in args.env_arg:
        name, equals, text = pair.partition("=")
        require(name and equals, f"--env-arg takes NAME=VALUE, not {pair!r}")
        try:
            values[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except json.JSONDecodeError:
            values[name] = text
    return values


def env_of(description: Mapping[str, Any], args: argparse.Namespace) -> EnvLike:
    """A stored agent's environment, or an error with the command that names it."""
    try:
        return stored_env(description, args.env, env_args(args))
    except EnvNeeded as error:
        flags = error.flags if args.env is None else error.flags[2:]
        raise UsageError(
            "a stored environment that runs code must be named again; if you trust it, run: "
            + shlex.join(["rl", *args.argv, *flags])
        ) from None


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def setting_name(key: str, known: Iterable[str]) -> str:
    """The field that a flag or a file's key means: dashes are underscores, and `lambda` is `lambda_`."""
    name = key.replace("-", "_")
    return next((field for field in known if field.rstrip("_") == name.rstrip("_")), name)


def read_setting_flags(words: Sequence[str], groups: Sequence[Iterable[str]], owner: str) -> list[dict[str, str]]:
    """Sort `--name VALUE...`, `--name=VALUE`, `--name` and `--no-name` into the groups that have those names."""
    homes = {name: index for index, names in enumerate(groups) for name in names}
    given: list[list[str]] = []
    for word in words:
        require(given or word.startswith("--"), f"unexpected argument {word!r}: see rl train --help")
        given.append(word[2:].split("=", 1)) if word.startswith("--") else given[-1].append(word)
    found: list[dict[str, str]] = [{} for _ in groups]
    for key, *values in given:
        if key.startswith("no-") and not values:
            key, values = key[3:], ["false"]
        name = setting_name(key, homes)
        require(
            name in homes, f"{owner} has no setting --{key}: {suggest(f'--{key}', [*map(flag, homes), *_OWN_FLAGS])}"
        )
        found[homes[name]][name] = " ".join(values) if values else "true"
    return found


def settings_help(title: str, settings: Settings, names: Iterable[str] | None = None) -> str:
    docs, values = field_docs(type(settings)), settings.to_dict()
    lines = [f"  {flag(name)} {_as_text(values[name])}\n      {docs[name]}" for name in names or values]
    return "\n".join([f"\n{title}:", *lines])


def _as_text(value: Any) -> str:
    return " ".join(map(str, value)) or "''" if isinstance(value, list) else str(value).lower()


_OWN_FLAGS = "--steps", "--seed", "--seeds", "--out", "--config", "--device", "--threads", "--env-arg"
