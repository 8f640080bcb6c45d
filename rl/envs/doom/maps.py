"""Finding a scenario's engine settings and map on disk."""

import os
from pathlib import Path

from rl._support import import_extra, require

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
    # The engine would ignore such a file, and play Freedoom's first level instead.
    is_wad = maps[variant].read_bytes().startswith((b"PWAD", b"IWAD"))
    require(is_wad, f"{maps[variant]} is not a Doom map: {WHERE_TO_GET_MAPS}")
    return settings, maps[variant]
