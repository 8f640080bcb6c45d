"""Writes files whole or not at all."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl.errors import UsageError
from rl.files.text import PathLike


@contextlib.contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yields an empty file beside `path`, which replaces `path` only if the block succeeds."""
    target = Path(path).absolute()
    partial = target.with_name(f".partial-{secrets.token_hex(4)}{target.suffix}")
    try:
        if target.exists() and not target.is_file():
            raise UsageError(f"{path} is a {'folder' if target.is_dir() else 'device or a pipe'}: name a file")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}") from error
    try:
        yield partial
        sync(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: PathLike, value: Any) -> None:
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def sync(path: Path) -> None:
    """Wait until a file or a folder's listing is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
