"""The secret that a host and its client share. It is never an argument, since arguments get saved."""

import os
import re
import secrets
from pathlib import Path

from rl.common.validation import require
from rl.errors import UsageError
from rl.files.text import read_text

DEFAULT_PORT = 8642


def token_file() -> Path:
    return Path(os.environ.get("RL_HOST_TOKEN_FILE") or Path.home() / ".config" / "plain-rl" / "host-token")


def load_token(*, create: bool = False) -> str:
    """`RL_HOST_TOKEN`, or else what the token file holds. With `create`, a missing file is made."""
    origin, token = "RL_HOST_TOKEN", os.environ.get("RL_HOST_TOKEN")
    if not token:
        path = token_file()
        if create and not path.exists():
            _create(path)
        require(
            path.exists(),
            f"there is no token for the host: start `rl host PROFILE`, which writes {path}. "
            "If it runs on another PC, copy that file here or put its text in RL_HOST_TOKEN",
        )
        origin, token = str(path), read_text(path)
    token = token.strip()
    require(
        re.fullmatch(r"[!-~]{16,256}", token),
        f"the token in {origin} won't do: use 16 to 256 ASCII characters with no spaces",
    )
    return token


def _create(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_urlsafe(32) + "\n")
    except OSError as error:
        raise UsageError(f"can't write a token to {path} ({error.strerror}): set RL_HOST_TOKEN") from error
