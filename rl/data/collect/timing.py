"""Where the time goes, and why a live environment's steps are late."""

import contextlib
import math
import time
import warnings
from collections import Counter
from collections.abc import Iterator

LATE_STEPS_BEFORE_WARNING = 3

CURES = {
    "environment": "lower its rate or make its step cheaper",
    "acting": "use a smaller network or observation, or lower the environment's rate",
    "updating": "update between episodes (rollout_length=None or update_period=None), or train with background=True",
    "logging": "log, evaluate and save only where agent.between_episodes is true",
}


class Stopwatch:
    """Seconds spent in each phase of the loop."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(CURES, 0.0)

    @contextlib.contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] += time.perf_counter() - started


class LatenessWatch:
    """Warns once, naming the phase that took the time before most late steps."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._culprits: Counter[str] = Counter()
        self._worst = 0.0
        self.restart()

    def restart(self) -> None:
        self._time, self._seconds = time.perf_counter(), dict(self._stopwatch.seconds)

    def after_step(self, late: float) -> None:
        if late and self._culprits.total() < LATE_STEPS_BEFORE_WARNING:
            spent = {phase: total - self._seconds[phase] for phase, total in self._stopwatch.seconds.items()}
            # A user's own loop doesn't time its updates, so whatever is unaccounted for counts as one.
            spent["updating"] += time.perf_counter() - self._time - sum(spent.values())
            self._culprits[max(spent, key=spent.__getitem__)] += 1
            self._worst = max(self._worst, late)
            if self._culprits.total() == LATE_STEPS_BEFORE_WARNING:
                phase = self._culprits.most_common(1)[0][0]
                message = f"steps are up to {math.ceil(self._worst * 1e3)} ms late, and the {phase} phase took the time"
                warnings.warn(f"{message}: {CURES[phase]}", stacklevel=2)
        self.restart()
