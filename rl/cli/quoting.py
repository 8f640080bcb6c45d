"""Commands that are printed for the user to paste."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

USES_CMD = sys.platform == "win32"


def command_line(words: Iterable[str]) -> str:
    """Quoted for cmd.exe on Windows, and for a POSIX shell elsewhere."""
    return " ".join(map(_for_cmd, words)) if USES_CMD else shlex.join(words)


def path_argument(path: Path) -> str:
    """Which no command takes for a flag."""
    return os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)


def _for_cmd(word: str) -> str:
    if re.fullmatch(r"[\w./\\:=+-]+", word):
        return word
    quoted = subprocess.list2cmdline([word])
    if not quoted.startswith('"'):
        quoted = '"' + re.sub(r"(\\+)$", r"\1\1", quoted) + '"'
    # cmd.exe ends its quoting at \" too, and expands %NAME% even within quotes. A caret hides a character from it.
    return re.sub(r'["%!^&|<>()]', r"^\g<0>", quoted) if re.search('["%!]', word) else quoted
