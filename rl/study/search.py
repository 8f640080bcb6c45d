"""Keeps a search's jobs going: first the trials, and then the winner and the defaults on fresh seeds."""

import shutil
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rl.common.validation import require
from rl.errors import EnvError, UsageError
from rl.eval.measures import evaluation_column
from rl.eval.statistics import as_text
from rl.run.checkpoint.format import CHECKPOINTS
from rl.run.flags import setting_text
from rl.run.run_folder import RUN_FILE, read_run
from rl.study.jobs import Ending, Jobs
from rl.study.runs import Run
from rl.study.seeds import Training
from rl.study.space import Choices, Range
from rl.study.trials import Trial, Trials

# The fresh seeds count from 0. A run's environments take the seeds after its own, so these are far from all others.
FIRST_SEED, SEED_STRIDE = 10_000_000, 100_000
TRIAL_OPTIONS = {"eval_period": 10**15, "eval_episodes": 10, "keep_checkpoints": 1}
SAVE_SECONDS = 10.0
MOST_ALIKE_FAILURES = 4


class Search:
    """`space_for` gives the space, from the run.json that the defaults turn out to have."""

    def __init__(
        self,
        folder: Path,
        training: Training,
        trials: Trials,
        space_for: Callable[[Mapping[str, Any]], dict[str, Range | Choices]],
        jobs: Jobs[Path],
        trial_seeds: int,
        threads: int | None,
        progress: bool,
    ) -> None:
        self.folder, self.training, self.trials, self.jobs = folder, training, trials, jobs
        self._space_for, self._trial_seeds, self._threads, self._progress = space_for, trial_seeds, threads, progress
        self.metric, self.minimize = training.settings.get("metric", "return"), training.settings.get("minimize", False)
        self._config: dict[str, Any] = {}
        self._space: dict[str, Range | Choices] = {}
        self._waiting: dict[Path, tuple[int, Mapping[str, Any]]] = {}  # each run's seed and settings, until it ends
        self._kills: Counter[Path] = Counter()

    def try_settings(self, most_trials: int | None, most_seconds: float | None, parallel: int) -> None:
        """Once the time is up, the trials under way still finish."""
        trials, began, saved = self.trials, time.monotonic() - self.trials.seconds, time.monotonic()
        finished = trials.ranked(self.minimize)
        require(
            not finished or (self.folder / "trials").is_dir(),
            f"{self.folder / 'trials'} is gone: restore it, or choose another folder",
        )
        # Then the cause was probably not in the settings.
        may_be_mended = not finished or all(trial["state"] == "failed" for trial in trials.all[1:])
        for trial in trials.all or [trials.add({}, {})]:
            if trial["state"] == "running" or (trial["state"] == "failed" and may_be_mended):
                trial["state"], trial["error"] = "running", ""
                self._start(trial)
        done = sum(trial["state"] != "running" for trial in trials.all)
        with tqdm(
            total=most_trials and max(most_trials, len(trials.all)),
            initial=done,
            unit="trial",
            disable=not self._progress,
        ) as bar:
            while not self.jobs.signals.received:
                trials.seconds, count = time.monotonic() - began, len(trials.all)
                has_budget = count < (most_trials or count + 1) and (
                    count < 2 or trials.seconds < (most_seconds or float("inf"))
                )
                if has_budget and self._knows_space() and len(self._waiting) < parallel:
                    self._start(self._next_trial())
                    continue
                if not self._waiting:
                    break
                for folder, ending in sorted(self._ended().items(), key=lambda item: not item[1].status):
                    trial = trials.all[int(folder.parent.name)]
                    if trial["state"] == "running" and self._note(trial, folder, ending):
                        trials.save()
                        bar.update()
                        self._require_hope()
                if time.monotonic() - saved > SAVE_SECONDS:
                    trials.save()
                    saved = time.monotonic()
        trials.save()

    def confirm(self, contenders: Mapping[Path, Mapping[str, Any]], seeds: int) -> None:
        """Train each folder's settings on the fresh seeds."""
        for seed in range(seeds):
            for folder, settings in contenders.items():
                run = folder / f"seed{seed}"
                if not ((run / RUN_FILE).exists() and Run(run).final):
                    self._submit(run, seed, settings)
        with tqdm(total=len(self._waiting), desc="fresh seeds", unit="run", disable=not self._progress) as bar:
            while self._waiting and not self.jobs.signals.received:
                for run, ending in self._ended().items():
                    if ending.status:
                        self.say(f"{run} failed: {ending.error}")
                    bar.update()

    def failure(self, trial: Trial) -> EnvError:
        log = f"{self.folder / 'trials' / str(trial['number'])}/*/log.txt"
        return EnvError(
            f"every trial failed, trial {trial['number']} because {trial['error']}: see {log}, mend the cause, and "
            "give the same command"
        )

    def say(self, line: str) -> None:
        if self._progress:
            tqdm.write(line, file=sys.stderr)

    def runs_of(self, trial: Trial) -> dict[Path, int]:
        """Each trial has seeds of its own, so that the search can't fit one seed's luck."""
        first = trial["number"] * self._trial_seeds
        seeds = (FIRST_SEED + SEED_STRIDE * index for index in range(first, first + self._trial_seeds))
        return {self.folder / "trials" / str(trial["number"]) / f"seed{seed}": seed for seed in seeds}

    def _require_hope(self) -> None:
        """A fault of the environment's would otherwise use up the budget."""
        first = self.trials.all[0]
        alike = [trial for trial in self.trials.all if trial["state"] == "failed" and trial["error"] == first["error"]]
        if len(alike) >= MOST_ALIKE_FAILURES and not self.trials.ranked(self.minimize):
            raise self.failure(first)

    def _knows_space(self) -> bool:
        """Only the defaults' run knows what they are on this environment. It also finds any mistake in the command."""
        if not self._space:
            for folder in self.runs_of(self.trials.all[0]):
                if (folder / RUN_FILE).exists():
                    run = read_run(folder)
                    self._config, self._space = run["config"], self._space_for(run)
                    self.say(
                        "searching " + "  ".join(f"{name.rstrip('_')}={part}" for name, part in self._space.items())
                    )
                    break
        return bool(self._space)

    def _next_trial(self) -> Trial:
        drawn = self.trials.draw(self._space, self.minimize)
        return self.trials.add(
            drawn, {name: part.value(drawn[name], self._config.get(name)) for name, part in self._space.items()}
        )

    def _start(self, trial: Trial) -> None:
        options = {name: value for name, value in TRIAL_OPTIONS.items() if name not in self.training.settings}
        for folder, seed in self.runs_of(trial).items():
            self._submit(folder, seed, options | trial["settings"])

    def _submit(self, folder: Path, seed: int, settings: Mapping[str, Any]) -> None:
        self._waiting[folder] = seed, settings
        self.jobs.submit(folder, self.training.command(seed, folder, self._threads, settings))

    def _ended(self) -> dict[Path, Ending]:
        """A run that was killed goes on once. If it is killed again, its settings may need too much memory."""
        endings = {}
        for folder, ending in self.jobs.ended().items():
            if self.jobs.signals.received:
                continue  # it may have been hurt by the signal, and the next start will tell
            seed, settings = self._waiting.pop(folder)
            if ending.status not in (0, 1, 2) and not self._kills[folder]:
                self._kills[folder] += 1
                self._submit(folder, seed, settings)
            else:
                endings[folder] = ending._replace(error=ending.error or "it was killed")
        return endings

    def _note(self, trial: Trial, folder: Path, ending: Ending) -> bool:
        """Returns whether the trial is over."""
        number, runs = trial["number"], self.runs_of(trial)
        if ending.status == 2 and number == 0:
            raise UsageError(ending.error)
        if ending.status and number == 0 and not (folder / RUN_FILE).exists():
            raise EnvError(f"the defaults could not start ({ending.error}): rl train with the same flags tells more")
        if ending.status:
            trial["state"], trial["error"] = "failed", ending.error
            self.say(f"trial {number} failed: {ending.error}")
            return True
        if any(run in self._waiting for run in runs) or not all((run / RUN_FILE).exists() for run in runs):
            return False
        # Not the final evaluation, whose episodes are kept fresh for the winner.
        scores = [Run(run).last_row.get(evaluation_column(self.metric)) for run in runs]
        require(
            number or None not in scores, f"the evaluations in {folder} have no {self.metric}: choose another metric"
        )
        if None in scores:
            trial["state"], trial["error"] = "failed", f"its evaluation has no {self.metric}"
            return True
        trial["state"], trial["score"] = (
            "finished",
            (score := statistics.fmean(each for each in scores if each is not None)),
        )
        self.trials.save()
        for run in runs:
            shutil.rmtree(run / CHECKPOINTS, ignore_errors=True)  # replay buffers would fill the disk; best/ stays
        best = " (the best so far)" * (self.trials.ranked(self.minimize)[0] is trial)
        self.say(f"trial {number}: {self.metric} {as_text(score)}{best} with {described(trial['settings'])}")
        return True


def described(settings: Mapping[str, Any]) -> str:
    return "  ".join(f"{name.rstrip('_')}={setting_text(value)}" for name, value in settings.items()) or "the defaults"
