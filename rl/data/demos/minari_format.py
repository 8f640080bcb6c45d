"""Reads and writes datasets through Minari's storage classes.

`minari.load_dataset` is not used: where a dataset states no spaces, it imports and runs the environment named there.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rl import __version__
from rl.common.spaces import Space
from rl.common.validation import import_extra, require
from rl.data.demos.source import DemosLike, DemoSource, as_dict, from_arrays
from rl.errors import UsageError
from rl.files.atomic import retry_while_held, sync, write_json
from rl.files.text import PathLike, read_text

DATA, METADATA, OUR_NOTES = "data", "metadata.json", "plain_rl"
# Arrow keeps each episode in a folder of its own. A crash while adding to HDF5's one file can ruin all of it.
WRITTEN_FORMAT = "arrow"
LONGEST_EPISODE = 32_000  # Arrow splits a table of over 32,768 rows, and Minari then reads only its first part
MINARI_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def open_demos(demos: DemosLike) -> DemoSource:
    if isinstance(demos, str | os.PathLike):
        return open_dataset(demos)
    minari: Any = sys.modules.get("minari")  # whoever holds one of its datasets has imported it
    if minari is None or not isinstance(demos, minari.MinariDataset):
        return from_arrays(demos)
    # It may be a selection of the folder's episodes, so the folder can't stand in for it at a resume.
    return dataclasses.replace(
        open_dataset(demos.storage.data_path),
        location=None,
        episodes=demos.total_episodes,
        steps=demos.total_steps,
        read=lambda *_: map(as_dict, demos),
    )


def open_dataset(name: PathLike) -> DemoSource:
    """The dataset in the folder `name`, or else the local one with that Minari id. No episode is read yet."""
    data, location = _find(name)
    minari = import_extra("minari", "demos")
    with _reading(data / METADATA):
        metadata = json.loads(read_text(data / METADATA))
        spaces = {
            key: minari.serialization.deserialize_space(metadata[key])
            for key in ("observation_space", "action_space")
            if key in metadata
        }
        episodes, steps = int(metadata["total_episodes"]), int(metadata["total_steps"])
        if min(episodes, steps) < 0:
            raise ValueError("a count is negative")
        notes = metadata.get(OUR_NOTES, {})
        preprocessing = notes.get("preprocessing") and dict(notes["preprocessing"])
        action_names = tuple(map(str, notes.get("action_names", ())))
        env_id = notes.get("env_id") or json.loads(metadata.get("env_spec") or "{}").get("id")
        storage = functools.partial(
            _storage_class(metadata["data_format"]), data, jpeg_encoding=bool(metadata.get("jpeg_encoding", True))
        )

    def read(observation_space: Space, action_space: Space) -> Iterator[Mapping[str, Any]]:
        with _reading(data):
            opened = storage(**{"observation_space": observation_space, "action_space": action_space} | spaces)
        for index in range(episodes):
            with _reading(f"{location}, episode {index}"):
                (episode,) = opened.get_episodes([index])
            yield episode

    return DemoSource(
        location=location,
        episodes=episodes,
        steps=steps,
        read=read,
        preprocessing=preprocessing,
        env_id=env_id,
        action_names=action_names,
        **spaces,
    )


def holds_a_dataset(folder: Path) -> bool:
    return (folder / DATA / METADATA).is_file()


class DatasetWriter:
    """Adds episodes to the dataset in `folder`, or starts one. Whenever the process dies, the dataset is whole.

    Minari writes each episode beside the dataset. It is then moved in, and counts once the metadata is replaced.
    """

    def __init__(
        self,
        folder: Path,
        observation_space: Space,
        action_space: Space,
        spec: EnvSpec | None,
        notes: Mapping[str, Any],
    ) -> None:
        self._minari = import_extra("minari", "demos")
        _storage_class(WRITTEN_FORMAT)
        self._data_folder = folder.absolute() / DATA
        self._partial = folder.absolute() / ".partial"  # Minari needs it absolute
        self._spaces = observation_space, action_space
        if holds_a_dataset(folder):
            self._metadata = json.loads(read_text(self._data_folder / METADATA))
            require(
                (self._metadata["data_format"], self._metadata.get("jpeg_encoding")) == (WRITTEN_FORMAT, False),
                f"{folder} was written by another tool, in a form that can't be added to safely: choose a new folder",
            )
            return
        require(not any(self._data_folder.glob("[!.]*")), f"{self._data_folder} holds other files: choose a new folder")
        with self._scratch_storage() as storage:
            self._metadata = storage.read_raw_metadata(self._partial) | {
                "dataset_id": _id_for(folder),
                "minari_version": self._minari.__version__,
                "dataset_size": 0.0,
                OUR_NOTES: {"version": __version__, **notes},
            }
        with contextlib.suppress(TypeError, ValueError):  # such a spec holds a function, and Minari does without one
            self._metadata |= {"env_spec": spec.to_json()} if spec else {}

    @property
    def episodes(self) -> int:
        return int(self._metadata["total_episodes"])

    @property
    def steps(self) -> int:
        return int(self._metadata["total_steps"])

    def add(self, episode: Mapping[str, Any]) -> None:
        name, rewards = str(self.episodes), episode["rewards"]
        with self._scratch_storage() as storage:
            storage.update_episodes([self._minari.data_collector.EpisodeBuffer(id=self.episodes, **episode)])
            summary = {
                f"rewards_{kind}": float(getattr(rewards, kind)()) for kind in ("sum", "mean", "std", "max", "min")
            }
            storage.update_episode_metadata([summary], [self.episodes])
            files = list((self._partial / name).iterdir())
            megabytes = sum(file.stat().st_size for file in files) / 1e6
            for path in *files, self._partial / name:
                sync(path)
            if not holds_a_dataset(self._data_folder.parent):
                write_json(self._data_folder / METADATA, self._metadata)
            shutil.rmtree(self._data_folder / name, ignore_errors=True)  # a crash left it before it was counted
            retry_while_held(lambda: (self._partial / name).rename(self._data_folder / name))
        sync(self._data_folder)
        counted = self._metadata | {
            "total_episodes": self.episodes + 1,
            "total_steps": self.steps + len(rewards),
            "dataset_size": round(self._metadata.get("dataset_size", 0.0) + megabytes, 3),
        }
        write_json(self._data_folder / METADATA, counted)
        self._metadata = counted

    @contextlib.contextmanager
    def _scratch_storage(self) -> Iterator[Any]:
        shutil.rmtree(self._partial, ignore_errors=True)
        try:
            yield self._minari.dataset.minari_storage.MinariStorage.new(
                self._partial, *self._spaces, data_format=WRITTEN_FORMAT, jpeg_encoding=False
            )
        finally:
            shutil.rmtree(self._partial, ignore_errors=True)


def _storage_class(data_format: str) -> Any:
    for module in "PIL", "h5py" if data_format == "hdf5" else "pyarrow":
        import_extra(module, "demos")
    return import_extra("minari.dataset._storages", "demos").get_minari_storage(data_format)


def _minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def _find(name: PathLike) -> tuple[Path, str]:
    """The folder with the metadata, and the name that finds it again from any working directory."""
    folder = Path(os.path.abspath(name))
    for data in folder / DATA, folder:
        if (data / METADATA).is_file():
            return data, str(folder)
    is_id = MINARI_ID.fullmatch(str(name))
    if is_id and holds_a_dataset(_minari_root() / name):
        return _minari_root() / name / DATA, str(name)
    if folder.exists():
        problem = f"has no episodes (there is no {DATA}/{METADATA})" if folder.is_dir() else "is a file"
        raise UsageError(f"{name} {problem}: give a folder that rl collect, rl play or Minari has written to")
    if is_id:
        raise UsageError(f"{name} is neither a folder nor in {_minari_root()}: fetch it with `minari download {name}`")
    raise UsageError(f"{name} doesn't exist: give a dataset's folder, or a local Minari id")


def _id_for(folder: Path) -> str:
    """Minari wants an id with a version, and under its own folder one that matches the path."""
    folder, root = folder.resolve(), _minari_root().resolve()
    name = folder.relative_to(root).as_posix() if folder.is_relative_to(root) else folder.name
    return name if MINARI_ID.fullmatch(name) else re.sub(r"[^-\w]+", "_", name) + "-v0"


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Box (low|high)'s precision")
            yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # JSON, HDF5, Arrow, Pillow and Minari's assertions each have their own
        detail = f"{type(error).__name__}: {str(error)[:200]}"
        raise UsageError(f"{what} is cut off or corrupt ({detail}): restore it from a copy") from error
