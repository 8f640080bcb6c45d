"""Trains several seeds, each by one `rl train` command that starts its run or continues it."""

import contextlib
import inspect
import json
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rl.common.machine import available_cores, thread_limit
from rl.common.settings import CUSTOM_FUNCTION, Natural, checked, setting_to_json
from rl.common.validation import require
from rl.envs.recipe import EnvRecipe
from rl.errors import EnvError, UsageError
from rl.files.text import PathLike
from rl.run.algorithms import BUILT_IN
from rl.run.checkpoint.env_arguments import is_unsaved, to_json
from rl.run.flags import env_arg_flags, setting_flags
from rl.run.signals import STOPPED
from rl.study.comparison import Comparison, compare
from rl.study.jobs import IS_JOB, Command, Executor, side_by_side


@dataclass(frozen=True)
class Training:
    """An `rl train` command, but for its seed and folder. The values are as JSON holds them."""

    algo: str
    env: str
    env_args: dict[str, Any]
    settings: dict[str, Any]
    """Any flag of the command, by its setting's name."""

    @classmethod
    def of(cls, algo: Any, env: Any, settings: Mapping[str, Any]) -> Self:
        require(IS_JOB not in os.environ, "a job has imported your script: start it under if __name__ == '__main__'")
        recipe = env if isinstance(env, EnvRecipe) else EnvRecipe(id=_importable(env))
        defaults = EnvRecipe(id="").to_dict()
        values = {name: value for name, value in recipe.to_dict().items() if value != defaults[name]}
        values |= {name: setting_to_json(value) for name, value in settings.items()}
        values = {name: value for name, value in values.items() if name not in ("id", "args")}
        args = {name: to_json(value) for name, value in recipe.args.items()}
        for name in *values, *args:
            is_code = values.get(name) == CUSTOM_FUNCTION or is_unsaved(args.get(name))
            require(not is_code, f"{name} can't be sent to another process: give data, or put it in your class")
        require(
            not {"seed", "seeds", "out"} & {*values}, "each run gets a seed and a folder of its own: leave yours out"
        )
        return cls(
            algo.name if algo in BUILT_IN.values() else _importable(algo),
            recipe.id,
            args,
            json.loads(json.dumps(values)),
        )

    def command(
        self, seed: int, folder: Path, threads: int | None, changes: Mapping[str, Any] | None = None
    ) -> Command:
        flags = [*env_arg_flags(self.env_args), *setting_flags({**self.settings, **(changes or {})})]
        words = ["train", self.algo, self.env, *flags, f"--seed={seed}", f"--out={folder}", "--resume"]
        return Command(words, folder, threads)


def train_seeds(
    algo: Any, env: Any, seeds: Iterable[int], out: PathLike, *, executor: Executor | None = None, **settings: Any
) -> Comparison:
    """Train a run for each seed in `out/seedS`, or go on with those that are there, and return their summary.

    `algo` and `env` are as for `rl train`, or a class and a factory that another process can import, or an `EnvRecipe`.
    `settings` are its flags, as in `steps=10_000, lr=1e-3`. The runs are local processes, or the `executor`'s jobs.
    Ctrl-C and SIGTERM save them, and raise KeyboardInterrupt.
    """
    listed = checked("seeds", [*seeds] if isinstance(seeds, Iterable) else seeds, tuple[Natural, ...])
    require(listed and len({*listed}) == len(listed), "give one or more seeds, and none twice")
    training, folders = Training.of(algo, env, settings), {seed: Path(out, f"seed{seed}") for seed in listed}
    threads = None if executor else threads_each(len(listed))
    commands = {folder: training.command(seed, folder, threads) for seed, folder in folders.items()}
    with contextlib.closing(side_by_side(commands, executor)) as running:
        endings = {folder: ending for folder, ending in running if ending.status}
    for folder, ending in endings.items():
        if ending.status != STOPPED:
            raise (UsageError if ending.status == 2 else EnvError)(f"{folder}: {ending.error or 'it was killed'}")
    if endings:
        raise KeyboardInterrupt
    return compare([*folders.values()])


def threads_each(runs: int) -> int:
    return max(min(available_cores() // runs, thread_limit()), 1)


def _importable(code: Any) -> str:
    """As `module:name`."""
    if isinstance(code, str):
        return code
    name, module = getattr(code, "__qualname__", "<object>"), inspect.getmodule(code)
    file = getattr(module, "__file__", None)
    require(
        module and file and "<" not in name,
        f"{code!r} can't be imported by another process: define it at the top level of a .py file",
    )
    assert module and file
    if module is sys.modules["__main__"]:
        return f"{module.__spec__.name if module.__spec__ else os.path.splitext(os.path.basename(file))[0]}:{name}"
    return f"{module.__name__}:{name}"
