"""Flags that several commands share, and settings as flags."""

import argparse
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, get_args, get_type_hints

from rl.agent.agent import AnyAgent
from rl.cli.quoting import command_line
from rl.common.settings import Natural, Settings, checked, field_docs, our_name
from rl.common.validation import require, suggest
from rl.envs.ensure import EnvLike
from rl.envs.recipe import EnvRecipe, import_user_module
from rl.errors import UsageError
from rl.run.algorithms import BUILT_IN
from rl.run.checkpoint.agents import Prepare
from rl.run.checkpoint.description import ClassNeeded, EnvNeeded, stored_algorithm, stored_env
from rl.run.checkpoint.env_arguments import from_json
from rl.run.flags import env_arg_flags as env_arg_flags
from rl.run.flags import flag as flag
from rl.run.flags import read_value, setting_text
from rl.run.flags import setting_flags as setting_flags
from rl.run.train_config import TrainConfig

WRAPPER_SETTINGS = {field.name: field for field in dataclasses.fields(EnvRecipe) if field.name not in ("id", "args")}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}: see {self.prog} --help")


def whole_number(text: str) -> int:
    """Takes 1_000_000 and 1e6 too."""
    try:
        number: int = checked("", text, Natural, parse=True)
    except UsageError:
        raise argparse.ArgumentTypeError(f"must be a whole number of 0 or more, not {text!r}") from None
    return number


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


def add_own_class(parser: Parser) -> None:
    parser.add_argument("--algo", metavar="MODULE:CLASS", help="the agent's class; needed again if it is your own")
    text = "a function of the new agent that adds what it gained in mid-run, such as a hook; none if that isn't needed"
    parser.add_argument("--prepare", metavar="MODULE:FUNCTION", help=text)


def prepare_of(args: argparse.Namespace) -> Prepare:
    if args.prepare in (None, "none"):
        return args.prepare and (lambda agent: None)
    module, _, name = args.prepare.rpartition(":")
    require(module and name, f"--prepare takes module:function or none, not {args.prepare!r}")
    function: Prepare = vars(import_user_module(module)).get(name)
    require(callable(function), f"{module} has no function {name}: define it there")
    return function


def env_args(args: argparse.Namespace) -> dict[str, Any]:
    values = {}
    for pair in args.env_arg:
        name, equals, text = pair.partition("=")
        require(name and equals, f"--env-arg takes NAME=VALUE, not {pair!r}")
        values[name] = from_json(read_value(text))
    return values


def recipe_of(args: argparse.Namespace, values: Mapping[str, Any]) -> EnvRecipe:
    """The command's ENV and `--env-arg`s, over the `values` of a config file and of flags."""
    return EnvRecipe.from_dict({**values, "id": args.env, "args": {**values.get("args", {}), **env_args(args)}})


def own_code_of(
    description: Mapping[str, Any], args: argparse.Namespace, *, to_train: bool
) -> tuple[type[AnyAgent], EnvLike]:
    """A stored agent's class and environment, or an error with the command that names them."""
    given = env_args(args)
    _require_named(args, flags_for_own_code(description, args.algo, args.env, given, to_train=to_train))
    return stored_algorithm(description, args.algo, to_train=to_train), stored_env(description, args.env, given)


def own_class_of(description: Mapping[str, Any], args: argparse.Namespace) -> type[AnyAgent]:
    _require_named(args, _class_flags(description, args.algo, to_train=False))
    return stored_algorithm(description, args.algo, to_train=False)


def flags_for_own_code(
    description: Mapping[str, Any],
    algo: str | None = None,
    env: str | None = None,
    env_values: Mapping[str, Any] | None = None,
    *,
    to_train: bool,
) -> list[str]:
    """What a command on this stored agent lacks, beside what was given. Nothing is imported."""
    flags = _class_flags(description, algo, to_train=to_train)
    try:
        stored_env(description, env, env_values)
    except EnvNeeded as needed:
        flags += ([] if env else ["--env", needed.env_id]) + env_arg_flags(needed.env_args)
    return flags


def _class_flags(description: Mapping[str, Any], algo: str | None, *, to_train: bool) -> list[str]:
    try:
        if algo is None:
            stored_algorithm(description, None, to_train=to_train)
    except ClassNeeded as needed:
        return ["--algo", needed.class_path]
    return []


def _require_named(args: argparse.Namespace, flags: Sequence[str]) -> None:
    end = args.argv.index("--") if "--" in args.argv else len(args.argv)
    command = command_line(["rl", *args.argv[:end], *flags, *args.argv[end:]])
    require(
        not flags,
        f"code that a run names, and what could not be stored, must be given again; if you trust it, run: {command}",
    )


def setting_kinds(settings: type[Settings], leave_out: Iterable[str] = ()) -> dict[str, Any]:
    hints = get_type_hints(settings)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings) if field.name not in leave_out}


def setting_groups(*agent_configs: type[Settings]) -> list[dict[str, Any]]:
    """The types of the agent's, the preprocessing's and the loop's settings, by name."""
    agent = {name: kind for config in agent_configs for name, kind in setting_kinds(config).items()}
    return [agent, setting_kinds(EnvRecipe, leave_out=("id", "args")), setting_kinds(TrainConfig)]


def setting_name(key: str, known: Iterable[str]) -> str:
    """The field that a flag or a file's key means: dashes are underscores, and `lambda` is `lambda_`."""
    name = key.replace("-", "_")
    return next((field for field in known if field.rstrip("_") == name.rstrip("_")), name)


def read_setting_flags(words: Sequence[str], groups: Sequence[Mapping[str, Any]], owner: str) -> list[dict[str, Any]]:
    """Sort `--name VALUE...`, `--name=VALUE`, `--name` and `--no-name` into the groups that have those names.

    Each group maps names to their types.
    """
    names = [flag(name) for group in groups for name in group] + [*_OWN_FLAGS, "--help"]
    for name in names:
        require(names.count(name) == 1, f"{name} is both a setting of {owner} and the command's: rename the setting")
    homes = {name: index for index, group in enumerate(groups) for name in group}
    given: list[list[str]] = []
    for word in words:
        require(given or word.startswith("--"), f"unexpected argument {word!r}: see rl train --help")
        given.append(word[2:].split("=", 1)) if word.startswith("--") else given[-1].append(word)
    found: list[dict[str, Any]] = [{} for _ in groups]
    for key, *values in given:
        name = setting_name(key if values else key.removeprefix("no-"), homes)
        if name not in homes:
            others = [algo for algo, kind in BUILT_IN.items() if name in kind.config_class.__dataclass_fields__]
            hint = suggest(flag(our_name(name, homes)), [*map(flag, homes), *_OWN_FLAGS])
            hint = f"it is for {', '.join(others)}" if others and our_name(name, homes) == name else hint
            raise UsageError(f"{owner} has no setting --{key}: {hint}")
        kind = groups[homes[name]][name]
        require(values or bool in (kind, *get_args(kind)), f"{flag(name)} needs a value: see rl train {owner} --help")
        text = " ".join(values) if values else str(not key.startswith("no-"))
        keeps_spaces = kind == tuple[str, ...] and " " in "".join(values) and "," not in text  # as in "net profit"
        found[homes[name]][name] = values if keeps_spaces else text
    return found


def settings_help(title: str, settings: Settings, names: Iterable[str] | None = None) -> str:
    docs, values = field_docs(type(settings)), settings.to_dict()
    empty = command_line([""])
    if values.get("compile") is False:
        values["compile"] = "(by the run's length)"
    lines = [
        f"  {flag(name)} {setting_text(values[name]) or empty}\n      {docs.get(name, '')}".rstrip()
        for name in names or values
    ]
    return "\n".join([f"\n{title}:", *lines])


_OWN_FLAGS = (
    *("--steps", "--seed", "--seeds", "--out", "--config"),
    *("--device", "--threads", "--env-arg", "--resume", "--slurm", "--player"),
)
