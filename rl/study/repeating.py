"""The commands that would train a comparison's runs again."""

import contextlib
import shlex
from collections.abc import Sequence
from typing import Any

from rl.common.settings import CUSTOM_FUNCTION
from rl.envs.recipe import EnvRecipe
from rl.errors import UsageError
from rl.run.algorithms import BUILT_IN, preset
from rl.run.flags import env_arg_flags, setting_flags
from rl.run.train_config import TrainConfig
from rl.study.runs import Run


def command_of(runs: Sequence[Run], out: str) -> str | None:
    """For runs that differ only by seed. None where a part of them was made in Python, or they had ranks."""
    run, seeds = runs[0].stored, [own.seed for own in runs]
    algo = run.get("class_path") if run["custom_class"] else run["algo"]
    is_code = run["custom_networks"] or CUSTOM_FUNCTION in run["config"].values() or run.get("set_env_count")
    is_code = is_code or run["first_step"] or run["world_size"] > 1
    if is_code or not (algo and run["env"] and run["steps"]) or None in seeds or runs[0].is_sequence:
        return None
    defaults = EnvRecipe(id="").to_dict() | TrainConfig().to_dict() | _preset_of(run)
    asked = {name: value for name, value in run.get("asked", {}).items() if name not in ("algo", "env", "args")}
    stored = {name: value for name, value in (run["env"] | run["train"]).items() if name not in ("id", "args")}
    stored |= run["config"]
    settings = asked | {
        name: value for name, value in stored.items() if name in asked or value != defaults.get(name, ...)
    }
    settings |= {name: path for name in ("demos", "init") if (path := runs[0].settings[name])}
    words = ["rl", "train", algo, run["env"]["id"], "--steps", str(max(own.stored["steps"] for own in runs))]
    words += [*env_arg_flags(run["env"]["args"]), *setting_flags(settings)]
    return shlex.join([*words, "--seeds", *map(str, sorted(seeds)), "--out", out])


def _preset_of(run: dict[str, Any]) -> dict[str, Any]:
    """A class of the user's is not imported, so its command's settings are all that is known to differ."""
    if run["custom_class"]:
        return dict(run["config"]) if "asked" in run else {}
    with contextlib.suppress(KeyError, UsageError):
        return dict(preset(BUILT_IN[run["algo"]], run["env"]["id"]).to_dict())
    return {}
