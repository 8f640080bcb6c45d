"""Finding a scenario's engine settings and map on disk."""

import os
from pathlib import Path

from rl.common.validation import import_extra, require

LUMP_ENTRY_BYTES = 16
WHERE_TO_GET_MAPS = (
    "run `git clone https://github.com/TTomilin/COOM` and name its COOM/env/scenarios folder with "
    "scenarios=DIR (on the command line, --env-arg scenarios=DIR) or the COOM_SCENARIOS environment variable"
)


def find_files(scenario: str, folder: str | os.PathLike[str] | None, variant: str) -> tuple[Path, Path]:
    """The scenario's .cfg and .wad files, as absolute paths."""
    namespace, name = scenario.split("/")
    if namespace == "COOM":
        return _find_in_coom(name, folder or os.environ.get("COOM_SCENARIOS"), variant)
    require(folder is None, f"{scenario} comes with ViZDoom: leave out scenarios=, which is for COOM's maps")
    require(variant == "default", f"{scenario} has no variant {variant!r}: its only one is default")
    bundled = Path(import_extra("vizdoom", "doom").scenarios_path)
    return bundled / f"{name}.cfg", bundled / f"{name}.wad"


def _find_in_coom(name: str, folder: str | os.PathLike[str] | None, variant: str) -> tuple[Path, Path]:
    require(folder, f"COOM's maps are not part of plain-rl: {WHERE_TO_GET_MAPS}")
    settings = Path(str(folder)).expanduser().resolve() / name / "conf.cfg"
    maps = {path.stem: path for path in sorted(settings.parent.glob("*.wad"))}
    require(settings.is_file() and maps, f"{folder} has no {name}/conf.cfg with .wad maps: {WHERE_TO_GET_MAPS}")
    require(variant in maps, f"COOM/{name} has no variant {variant!r}: choose from {', '.join(maps)}")
    require(_is_whole_map(maps[variant]), f"{maps[variant]} is not a Doom map, or is cut off: {WHERE_TO_GET_MAPS}")
    return settings, maps[variant]


def _is_whole_map(path: Path) -> bool:
    """On anything else the engine spins for ever, or plays Freedoom's first level instead."""
    data = path.read_bytes() if path.is_file() else b""
    lumps, start = (int.from_bytes(data[at : at + 4], "little") for at in (4, 8))
    index = data[start : start + LUMP_ENTRY_BYTES * lumps]
    return data.startswith((b"PWAD", b"IWAD")) and len(index) == LUMP_ENTRY_BYTES * lumps and b"MAP" in index
