"""A run's folder: who may write to it, and the `run.json` that describes it."""

import contextlib
import functools
import secrets
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from rl.common.validation import require
from rl.errors import CheckpointError, UsageError
from rl.files.atomic import retry_while_held, write_json
from rl.files.locks import locked as locked
from rl.run.algorithms import AnyAgent
from rl.run.checkpoint.description import describe
from rl.run.checkpoint.format import (
    CHECKPOINTS,
    FORMAT_VERSION,
    MANIFEST,
    Checkpoint,
    delete_checkpoint,
    numbered_checkpoints,
    open_checkpoint,
    read_stamped_json,
)
from rl.run.checkpoint.migrations import migrated_description

RUN_FILE, EVALUATION_FILE = "run.json", "evaluation.json"
SIGNS_OF_A_RUN = RUN_FILE, "monitor.csv", "metrics.csv", CHECKPOINTS, "best", MANIFEST
NEEDED_KEYS = (
    *("id", "first_step", "steps", "train", "algo", "custom_class", "custom_networks"),
    *("env", "config", "seed", "device", "threads", "world_size"),
)
# What a run can be told anew. For these, run.json may be ahead of the latest checkpoint.
CHANGEABLE_KEYS = "config", "env", "device", "threads", "custom_class", "class_path"

Bookmark: TypeAlias = dict[str, Any]
BOOKMARKS: weakref.WeakKeyDictionary[AnyAgent, dict[str, Bookmark]] = weakref.WeakKeyDictionary()
"""For each agent, the ids of the runs that it trained in, and where their logs stood. Saved with the agent."""
CHOICES: weakref.WeakKeyDictionary[AnyAgent, dict[str, Any]] = weakref.WeakKeyDictionary()
"""For each agent that `auto` made, the evidence for its choice. A new run stores it as "auto"."""
OPEN_LOGGERS: weakref.WeakKeyDictionary[AnyAgent, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def read_run(folder: Path) -> dict[str, Any]:
    require((folder / RUN_FILE).is_file(), f"{folder} has no {RUN_FILE}: give the folder of a run")
    run = read_stamped_json(folder / RUN_FILE, "plain-rl run")
    for key in NEEDED_KEYS:
        require(key in run, f"{folder / RUN_FILE} has lost its {key!r}: restore it from a copy")
    return migrated_description(run)


def require_unused(folder: Path) -> None:
    require(not folder.is_file(), f"{folder} is a file: a run needs a folder")
    require(
        not any((folder / name).exists() for name in SIGNS_OF_A_RUN) and not seed_folders(folder),
        f"{folder} already holds a run: resume it (rl train takes --resume), or choose another folder",
    )


def seed_folders(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob(f"seed*/{RUN_FILE}"))


def copy_plan(source: Path, folder: Path, **changes: Any) -> None:
    """Lay out a run like the one in `source`, for `rl resume` to begin."""
    with locked(folder):
        require_unused(folder)
        write_json(
            folder / RUN_FILE, read_run(source) | {"version": FORMAT_VERSION, "id": secrets.token_hex(8)} | changes
        )


@contextlib.contextmanager
def discarded_if_it_fails_at_once(folder: Path, agent: AnyAgent) -> Iterator[None]:
    """For a new run. With no step taken it holds nothing, and would only block the corrected command."""
    require_unused(folder)
    try:
        yield
    except Exception:
        if agent.steps == 0:
            for checkpoint in numbered_checkpoints(folder / CHECKPOINTS):
                delete_checkpoint(checkpoint)
            with contextlib.suppress(OSError):
                (folder / CHECKPOINTS).rmdir()
            for name in "monitor.csv", "metrics.csv", RUN_FILE:
                (folder / name).unlink(missing_ok=True)
        raise


def own_run(folder: Path, agent: AnyAgent) -> dict[str, Any]:
    """The run in `folder` if this agent trained in it, and otherwise nothing."""
    run = read_run(folder) if (folder / RUN_FILE).exists() else {}
    return run if run.get("id") in BOOKMARKS.get(agent, {}) else {}


def after_trials(steps: int, choice: Mapping[str, Any] | None) -> int:
    """The steps that `auto` was given stand for those that its trials have left. Any other number stands for itself."""
    return int(choice["steps"]) if choice and choice["budget"] == steps else steps


def own_bookmark(folder: Path, agent: AnyAgent) -> Bookmark:
    return BOOKMARKS[agent][run["id"]] if (run := own_run(folder, agent)) else {}


def moment_of(agent: AnyAgent) -> list[int]:
    """Tells whether a note in a bookmark is of the agent as it is now."""
    return [agent.steps, agent.set_env_count]


def require_in_place(folder: Path, agent: AnyAgent | None = None) -> None:
    """Before each write, or a run that was moved would go on as two halves. With `agent`, reads the run's id too."""
    if not (own_run(folder, agent) if agent else (folder / RUN_FILE).exists()):
        raise FileNotFoundError(
            f"{folder} was moved or deleted during training: resume it where it is now, from its last checkpoint"
        )


def join_run(folder: Path, agent: AnyAgent, **plan: Any) -> Bookmark:
    """Start a run in `folder`, or go on with one that this agent trained in. Returns the agent's bookmark there.

    `plan` is what `rl resume` needs beside the agent: the total `steps`, and the `train` options.
    """
    bookmarks = BOOKMARKS.setdefault(agent, {})
    if run := own_run(folder, agent):
        _set_aside_later_checkpoints(folder, agent.steps)
    else:
        require_unused(folder)
        run = {"format": "plain-rl run", "version": FORMAT_VERSION, "id": secrets.token_hex(8)}
        run |= {"first_step": agent.steps, "steps": None, "train": {}}
        run |= {"auto": CHOICES[agent]} if agent in CHOICES else {}
    _update(folder, run, describe(agent) | plan)
    return bookmarks.setdefault(run["id"], new_bookmark())


def keep_description_current(folder: Path, agent: AnyAgent) -> None:
    require_in_place(folder, agent)
    _update(folder, read_run(folder), describe(agent))


def as_last_told(folder: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's manifest, with whatever the run in `folder` has been told since."""
    with contextlib.suppress(UsageError):  # a checkpoint on its own
        run = read_run(folder)
        # Format 1 has no count, and didn't keep run.json current.
        if run.get("set_env_count") == checkpoint.manifest.get("set_env_count", 0):
            return checkpoint.manifest | {key: run.get(key) for key in CHANGEABLE_KEYS}
    return checkpoint.manifest


def tell_run(folder: Path, description: Mapping[str, Any], steps: int | None) -> None:
    """Store new settings at once, so that they hold even if the run is killed before it starts."""
    told = {key: description.get(key) for key in CHANGEABLE_KEYS} | {
        "set_env_count": description.get("set_env_count", 0)
    }
    _update(folder, read_run(folder), told | ({"steps": steps} if steps else {}))


def new_bookmark() -> Bookmark:
    return {"episode_rows": 0, "metric_rows": 0}


def flushed_bookmarks(agent: AnyAgent) -> dict[str, Bookmark]:
    for logger in OPEN_LOGGERS.get(agent, ()):
        logger._update_bookmark()
    return BOOKMARKS.get(agent, {})


def _update(folder: Path, run: dict[str, Any], changes: dict[str, Any]) -> None:
    if (updated := run | changes | {"version": FORMAT_VERSION}) != run:
        write_json(folder / RUN_FILE, updated)


def _set_aside_later_checkpoints(folder: Path, steps: int) -> None:
    later = [path for path in numbered_checkpoints(folder / CHECKPOINTS) if int(path.name) > steps]
    for path in later:
        with contextlib.suppress(CheckpointError):
            open_checkpoint(path)
            raise UsageError(f"{folder} has gone on to {path.name} steps: load it again, or choose another folder")
    for path in later:
        retry_while_held(functools.partial(path.rename, f"{path}.unreadable-{secrets.token_hex(2)}"))
