"""Reads text files as editors, Windows and spreadsheets save them."""

import codecs
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from rl.errors import UsageError

PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    """The file's text, with no byte-order mark and with `\\n` for every line ending."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: PathLike) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Escaped, since the cause is often a no-break space or a curly quote from a web page.
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else None
        raise UsageError(f"{path} is not valid TOML: {error}" + (f" in {line[:80]!a}" if line else "")) from error
