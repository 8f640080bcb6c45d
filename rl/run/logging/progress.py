"""What a person watching a run sees, on stderr."""

import contextlib
import functools
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping

import torch
from tqdm import TqdmWarning

from rl.agent.compiled import compiler_of
from rl.agent.groups import groups_of
from rl.eval.measures import training_column
from rl.run.algorithms import AnyAgent
from rl.run.logging.logs import time_shares
from rl.run.signals import StopSignals

SHOWN = {"episode_reward": "return", "info_score": "score", "success_rate": "success"}
TICK_SECONDS = 0.25
NVIDIA_SIGNS = "/proc/driver/nvidia/version", "/dev/nvidia0", r"C:\Windows\System32\nvcuda.dll"


class ProgressBar:
    """Says which device is used, shows a bar up to `steps` with the finish time, and sums up when closed."""

    def __init__(self, agent: AnyAgent, steps: int, metric: str = "return") -> None:
        self._agent, self._steps, self._labels = agent, steps, {training_column(metric): metric} | SHOWN
        for group in groups_of(agent):
            self._labels[f"{group}/{training_column(metric)}"] = group
        self._first_steps, self._started = agent.steps, time.monotonic()
        self._shown: Mapping[str, float] | None = None
        threads = torch.get_num_threads()
        print(
            f"{agent.name} on {agent.device}, {threads} thread{'s' * (threads > 1)}, seed {agent.seed}", file=sys.stderr
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TqdmWarning)  # a notebook without ipywidgets gets a bar of text
            from tqdm.auto import tqdm
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._interval = 0.2 if is_watched else 10.0  # a log file needs fewer lines
        self._bar = tqdm(
            total=steps, initial=min(agent.steps, steps), unit="step", mininterval=self._interval, smoothing=0.05
        )
        self._lock, self._shown_time = threading.Lock(), self._started
        if (compiler := compiler_of(agent)) is not None:
            compiler.announce = functools.partial(tqdm.write, file=sys.stderr)

    def show(self, figures: Mapping[str, float]) -> None:
        """Move to the agent's steps. `figures` is a `Logger`'s `latest`."""
        steps = min(self._agent.steps, self._steps)
        if figures is not self._shown and steps > self._first_steps:
            self._shown = figures
            seconds_left = (time.monotonic() - self._started) * (self._steps - steps) / (steps - self._first_steps)
            finish = time.strftime(
                "%H:%M" if seconds_left < 43_200 else "%b %d %H:%M", time.localtime(time.time() + seconds_left)
            )
            parts = [f"{label} {figures[name]:.4g}" for name, label in self._labels.items() if name in figures]
            self._bar.set_postfix_str(", ".join([*parts, f"ends {finish}"]), refresh=False)
        self._move(steps)

    def _move(self, steps: int) -> None:
        with self._lock:
            if self._bar.update(steps - self._bar.n):
                self._shown_time = time.monotonic()

    def _tick(self) -> None:
        """For another thread: keeps the count and the clock moving while the loop is in a long phase."""
        if time.monotonic() - self._shown_time > max(self._interval, 1.0):
            self._move(min(self._agent.steps, self._steps))
            if time.monotonic() - self._shown_time > self._interval:
                self._shown_time = time.monotonic()
                self._bar.refresh()

    def close(self) -> None:
        """End the bar, and print where the time went."""
        self._bar.n = min(self._agent.steps, self._steps)
        self._bar.close()
        shares = ", ".join(f"{phase} {share:.0%}" for phase, share in time_shares(self._agent).items())
        steps, seconds = self._agent.steps - self._first_steps, time.monotonic() - self._started
        print(f"{steps:,} steps in {seconds:.1f} s: {shares}", file=sys.stderr)


@contextlib.contextmanager
def ticking(bar: ProgressBar | None, signals: StopSignals) -> Iterator[None]:
    """Keeps the bar and the signals going from another thread, since the loop may be in a long call."""
    done = threading.Event()

    def tick() -> None:
        while not done.wait(TICK_SECONDS):
            signals.interrupt_if_overdue()
            if bar:
                bar._tick()

    thread = threading.Thread(target=tick, name="ticker", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def warn_of_unusable_gpu() -> None:
    has_gpu = any(os.path.exists(path) for path in NVIDIA_SIGNS)
    if has_gpu and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and not torch.cuda.is_available():
        cure = "check the driver with nvidia-smi" if torch.version.cuda else "install a CUDA build of torch"
        warnings.warn(f"an NVIDIA GPU is present, but torch {torch.__version__} can't use it: {cure}", stacklevel=3)
