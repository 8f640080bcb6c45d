"""Reads text files as editors, Windows and spreadsheets save them."""

import math
import os
import re
import tomllib
import warnings
from pathlib import Path
from typing import Any

import charset_normalizer

from rl.errors import UsageError

PathLike = str | os.PathLike[str]
# In order of preference. Left to guess, the library takes a short Western file for Arabic or Chinese.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_bytes(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from error


def decode(data: bytes, path: PathLike) -> str:
    matches = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    text = str(match).lstrip("\ufeff").rstrip("\0\x1a")  # a power cut can leave zeros at the end
    if match is None or "\0" in text:
        raise UsageError(f"{path} is not a text file in an encoding that we read: save it as UTF-8")
    if match.encoding == "cp1252":
        warnings.warn(f"{path} is not UTF-8, so it is read as Western European text: save it as UTF-8", stacklevel=1)
    return text


def read_text(path: PathLike) -> str:
    """The file's text, with no byte-order mark and with `\\n` for every line ending."""
    return re.sub("\r\n?", "\n", decode(read_bytes(path), path))


def read_toml(path: PathLike) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Escaped, since the cause is often a no-break space or a curly quote from a web page.
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else None
        raise UsageError(f"{path} is not valid TOML: {error}" + (f" in {line[:80]!a}" if line else "")) from error
