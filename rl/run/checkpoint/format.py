"""A checkpoint on disk: a JSON manifest, and the safetensors files that it lists with their checksums."""

import contextlib
import functools
import json
import re
import shutil
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rl.errors import CheckpointError, UsageError
from rl.files.atomic import retry_while_held, sync, write_json
from rl.files.text import PathLike, read_json
from rl.nn.ranks import Ranks
from rl.run.checkpoint.migrations import migrated_description, migrated_state
from rl.run.checkpoint.tensor_file import checksum, read_state, write_state

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
CHECKPOINTS = "checkpoints"
TENSOR_FILE = re.compile(r"(?:policy|state\d+)\.(\d+)\.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    def read(self, part: str, rows: Mapping[str, int] | None = None) -> Any:
        state = read_state(self.folder / self.manifest["files"][part]["name"], rows)
        return migrated_state(state, self.manifest)


def read_stamped_json(path: Path, kind: str) -> dict[str, Any]:
    """A JSON file of ours, if it is of this `kind` and of a format version that this release knows."""
    try:
        content = read_json(path)
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path} is cut off or corrupt ({error}): restore it from a copy") from error
    except UsageError as error:
        if isinstance(error.__cause__, OSError):  # it may be whole
            raise
        raise CheckpointError(str(error)) from error
    if not isinstance(content, dict) or content.get("format") != kind or type(content.get("version")) is not int:
        raise CheckpointError(f"{path} is not a {kind}: give a folder that plain-rl wrote")
    if content["version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {content['version']}, newer than this release's {FORMAT_VERSION}: upgrade plain-rl"
        )
    return content


def open_checkpoint(folder: Path, only: str | None = None) -> Checkpoint:
    """The checkpoint in `folder`, once its files, or `only` one part, have been checked."""
    if not (folder / MANIFEST).is_file():
        problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder" if folder.exists() else "doesn't exist"
        raise CheckpointError(f"{folder} {problem}: give a run folder or a checkpoint that plain-rl wrote")
    manifest = read_stamped_json(folder / MANIFEST, "plain-rl checkpoint")
    if manifest.pop("crc32", None) != _manifest_checksum(manifest):
        raise CheckpointError(f"{folder / MANIFEST} is corrupt or was edited: use another checkpoint")
    for part, entry in manifest["files"].items():
        path = folder / entry["name"]
        if path.parent != folder or (
            only in (None, part) and not (path.is_file() and checksum(path) == entry["crc32"])
        ):
            raise CheckpointError(f"{path} is missing, cut off or corrupt: use another checkpoint")
    return Checkpoint(folder, migrated_description(manifest))


def numbered_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints that a `Checkpointer` keeps in `folder`, oldest first."""
    found = [path for path in folder.glob("*") if path.name.isdecimal() and _own_files(path)]
    return sorted(found, key=lambda path: int(path.name))


def delete_checkpoint(folder: Path) -> None:
    """Delete only the files that we wrote. One that a reader holds on Windows is left for the next time."""
    with contextlib.suppress(OSError):
        for file in _own_files(folder):
            file.unlink()
        folder.rmdir()


def _own_files(folder: Path) -> list[Path]:
    """The manifest comes first, so that a half-deleted checkpoint is never taken for a whole one."""
    return [*folder.glob(MANIFEST), *(file for file in folder.glob("*") if TENSOR_FILE.fullmatch(file.name))]


def find_checkpoint(path: PathLike, only: str | None = None) -> Checkpoint:
    """The checkpoint at `path`, or the latest whole one of the run there."""
    folder = Path(path)
    candidates = [] if (folder / MANIFEST).exists() else numbered_checkpoints(folder / CHECKPOINTS)
    problems = []
    for candidate in reversed(candidates or [folder]):
        try:
            checkpoint = open_checkpoint(candidate, only)
        except CheckpointError as error:
            problems.append(error)
            continue
        for problem in problems:
            warnings.warn(f"{str(problem).rpartition(': ')[0]}; falling back to {candidate}", stacklevel=3)
        return checkpoint
    if not candidates and (folder / "run.json").exists():
        raise CheckpointError(f"{folder} has no checkpoint yet: wait for one, or resume the run")
    if seeds := sorted(folder.glob("seed*/run.json")):
        raise UsageError(f"{folder} holds several runs: name one, such as {seeds[0].parent}")
    if not candidates and folder.name == "best" and (groups := sorted(folder.glob(f"*/{MANIFEST}"))):
        raise UsageError(f"{folder} holds the run at each group's best: name one, such as {groups[0].parent}")
    raise problems[0]


def write_checkpoint(path: PathLike, description: Mapping[str, Any], policy: Any, state: Any, peers: Ranks) -> None:
    """Write beside `path`, then move into place. Whatever fails, a checkpoint already there stays whole."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.partial")
    if target.is_file():
        raise UsageError(f"{path} is a file: a checkpoint is a folder")
    # New names each time, so that the old manifest's files stay until the new manifest replaces it.
    old_files = {file: int(match[1]) for file in target.glob("*") if (match := TENSOR_FILE.fullmatch(file.name))}
    generation = max(old_files.values(), default=0) + 1
    names = {part: f"{part}.{generation}.safetensors" for part in ["policy", *map("state{}".format, range(peers.size))]}
    own = {f"state{peers.rank}": state} | ({"policy": policy} if peers.rank == 0 else {})
    try:
        if peers.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True, exist_ok=True)
        peers.barrier()
        for part, content in own.items():
            write_state(content, partial / names[part])
        crcs = peers.sum(torch.tensor([checksum(partial / name) if part in own else 0 for part, name in names.items()]))
        if peers.rank == 0:
            files = {part: {"name": names[part], "crc32": crc} for part, crc in zip(names, crcs.tolist(), strict=True)}
            manifest = {"format": "plain-rl checkpoint", "version": FORMAT_VERSION, **description, "files": files}
            write_json(partial / MANIFEST, {**manifest, "crc32": _manifest_checksum(manifest)})
            _move_into_place(partial, target, [*names.values(), MANIFEST], list(old_files))
        peers.barrier()
    finally:
        if peers.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


def _move_into_place(partial: Path, target: Path, names: list[str], old_files: list[Path]) -> None:
    if not target.exists():
        sync(partial)
        retry_while_held(lambda: partial.rename(target))
        sync(target.parent)
        return
    for name in names:
        retry_while_held(functools.partial((partial / name).replace, target / name))
    sync(target)
    for file in old_files:
        with contextlib.suppress(PermissionError):  # a reader holds it on Windows, so the next save deletes it
            file.unlink()


def _manifest_checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(json.loads(json.dumps(manifest)), sort_keys=True).encode())
