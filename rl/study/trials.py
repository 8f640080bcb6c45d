"""A search's trials, kept in one file that is replaced whole, and Optuna's choice of the next."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from rl.common.settings import checked
from rl.common.validation import import_extra, require
from rl.errors import UsageError
from rl.files.atomic import write_json
from rl.files.text import read_json
from rl.run.run_folder import RUN_FILE, seed_folders
from rl.study.space import Choices, Range

STUDY_FILE, FORMAT = "study.json", {"format": "plain-rl study", "version": 1}
RANDOM_TRIALS = 8
State = Literal["running", "finished", "failed"]


class Trial(TypedDict):
    number: int
    """Trial 0 has the defaults."""
    drawn: dict[str, Any]
    settings: dict[str, Any]
    state: State
    score: float | None
    error: str


class Trials:
    """Those in `folder`, which must be of the same `plan`."""

    def __init__(self, folder: Path, plan: Mapping[str, Any]) -> None:
        self._path, self._plan = folder / STUDY_FILE, json.loads(json.dumps(plan))
        self.all: list[Trial] = []
        self.seconds = 0.0
        """Spent on the search so far."""
        if not self._path.exists():
            is_taken = any(
                (folder / name).exists() for name in ("trials", "final", "best.toml", "report.html", RUN_FILE)
            )
            require(not (is_taken or seed_folders(folder)), f"{folder} holds other work: choose another folder")
            return
        try:
            stored = read_json(self._path)
            require(stored["version"] <= FORMAT["version"], f"{self._path} is of a later release: upgrade plain-rl")
            self.all, self.seconds, before = stored["trials"], stored["seconds"], stored["plan"]
            for number, trial in enumerate(self.all):
                trial["number"], trial["state"] = number, checked(f"in {self._path}, a state", trial["state"], State)
                trial["score"] = checked(f"in {self._path}, a score", trial["score"], float | None)
        except UsageError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{self._path} is damaged ({error!r}): restore it, or choose another folder") from error
        for name in {**before, **self._plan}:
            then, now = (repr(side[name]) if name in side else "not given" for side in (before, self._plan))
            message = f"{folder} holds another search: {name} was {then}, and is now {now}. Choose another folder"
            require(before.get(name, ...) == self._plan.get(name, ...), message)

    def save(self) -> None:
        write_json(self._path, FORMAT | {"plan": self._plan, "seconds": self.seconds, "trials": self.all})

    def add(self, drawn: dict[str, Any], settings: dict[str, Any]) -> Trial:
        self.all.append(
            Trial(number=len(self.all), drawn=drawn, settings=settings, state="running", score=None, error="")
        )
        self.save()
        return self.all[-1]

    def ranked(self, minimize: bool) -> list[Trial]:
        """The finished ones, best first."""
        finished = [trial for trial in self.all if trial["state"] == "finished"]
        return sorted(finished, key=lambda trial: trial["score"] or 0.0, reverse=not minimize)

    def draw(self, space: Mapping[str, Range | Choices], minimize: bool) -> dict[str, Any]:
        """By the tree-structured Parzen estimator. A trial that failed or is running counts as the worst so far."""
        optuna = import_extra("optuna", "tune")
        distributions = {name: part.distribution(optuna.distributions) for name, part in space.items()}
        verbosity, ranked = optuna.logging.get_verbosity(), self.ranked(minimize)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            sampler = optuna.samplers.TPESampler(seed=len(self.all), n_startup_trials=RANDOM_TRIALS, multivariate=True)
            study = optuna.create_study(sampler=sampler)
            for trial in self.all[1:] if ranked else ():
                place = ranked.index(trial) if trial in ranked else len(ranked)  # the estimator uses only the order
                study.add_trial(
                    optuna.trial.create_trial(params=trial["drawn"], distributions=distributions, value=place)
                )
            return dict(study.ask(distributions).params)
        finally:
            optuna.logging.set_verbosity(verbosity)
