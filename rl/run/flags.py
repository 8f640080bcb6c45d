"""Settings as the flags of `rl train`."""

import json
from collections.abc import Mapping
from typing import Any

from rl.common.settings import setting_to_json
from rl.files.text import parse_json
from rl.run.checkpoint.env_arguments import is_unsaved


def setting_flags(values: Mapping[str, Any]) -> list[str]:
    """The flags from which `read_setting_flags` reads `values`."""
    words = []
    for name, value in values.items():
        if isinstance(stored := setting_to_json(value), bool):
            words.append(flag(name if stored else f"no_{name}"))
        elif isinstance(stored, str) and stored.startswith("-"):
            words.append(f"{flag(name)}={stored}")
        else:
            words += [
                flag(name),
                *(map(str, stored) if stored and isinstance(stored, list) else [setting_text(stored)]),
            ]
    return words


def env_arg_flags(values: Mapping[str, Any]) -> list[str]:
    """The flags from which `env_args` reads `values`, which are in their stored form."""
    flags = []
    for name, value in values.items():
        is_plain = isinstance(value, str) and value.isprintable() and read_value(value) == value
        flags += ["--env-arg", f"{name}={'VALUE' if is_unsaved(value) else value if is_plain else json.dumps(value)}"]
    return flags


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def read_value(text: str) -> Any:
    try:
        return parse_json({"True": "true", "False": "false", "None": "null"}.get(text, text), "--env-arg")
    except json.JSONDecodeError:
        return text


def setting_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return value if isinstance(value, str) else str(value).lower()
