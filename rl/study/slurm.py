"""An executor for a Slurm cluster, on submitit."""

import contextlib
import getpass
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl.common.settings import Count, checked
from rl.common.validation import import_extra, require
from rl.errors import UsageError
from rl.files.text import PathLike
from rl.run.signals import STOPPED
from rl.study.jobs import Command, Ending

MINUTES, WARNING_SECONDS, MOST_REQUEUES, QUEUE_SECONDS = 60, 90, 1000, 10.0
JOB_NAME = "plain-rl"


class Slurm:
    """Submits each job with sbatch. `options` are sbatch's, as in `partition="gpu", gpus=1`, with `time` in minutes.

    A job that is pre-empted or out of time saves, is requeued, and goes on. `folder` gets the scripts and Slurm's logs.
    """

    def __init__(self, folder: PathLike, **options: Any) -> None:
        submitit = import_extra("submitit", "slurm")
        require(all(map(shutil.which, ["sbatch", "srun", "squeue"])), "Slurm's sbatch is not here: use a login node")
        options = {name.replace("-", "_"): value for name, value in options.items()}
        require(all(f"{name}{value}".isprintable() for name, value in options.items()), "an option must be one line")
        require("%" not in str(Path(folder).absolute()), f"Slurm takes the % in {folder} for a pattern: rename it")
        minutes = checked("Slurm's time, in minutes,", options.pop("time", MINUTES), Count, parse=True)
        require(minutes > 2, "Slurm's time must be 3 minutes or more, since a job is warned up to 150 s before its end")
        self._executor = submitit.SlurmExecutor(folder, max_num_timeout=MOST_REQUEUES)
        others = {"job_name": JOB_NAME, "requeue": True} | options
        self._executor.update_parameters(time=minutes, signal_delay_s=WARNING_SECONDS, additional_parameters=others)
        self._queue, self._looked = set[str](), time.monotonic()

    def submit(self, function: Callable[[], Any]) -> "SlurmJob":
        from submitit.core.utils import FailedJobError

        try:
            job = self._executor.submit(_Requeued(function) if isinstance(function, Command) else function)
        except FailedJobError as error:
            raise UsageError(f"Slurm refused the job: {error}") from error
        self._queue.add(job.job_id)
        return SlurmJob(job, self._is_queued)

    def _is_queued(self, job_id: str) -> bool:
        """Not submitit's own check, which needs the accounting database and looks only every ten minutes."""
        if time.monotonic() - self._looked > QUEUE_SECONDS:
            words = ["squeue", "--all", "--noheader", "--format=%i", f"--user={getpass.getuser()}"]
            variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
            with contextlib.suppress(subprocess.CalledProcessError):  # the controller may be restarting
                self._queue = {*subprocess.check_output(words, text=True, env=variables).split()}
            self._looked = time.monotonic()
        return job_id in self._queue


class SlurmJob:
    def __init__(self, job: Any, is_queued: Callable[[str], bool]) -> None:
        self._job, self._is_queued = job, is_queued

    def done(self) -> bool:
        return self._job.paths.result_pickle.exists() or not self._is_queued(self._job.job_id)

    def result(self) -> Any:
        while not self.done():
            time.sleep(1)
        if self._job.paths.result_pickle.name in os.listdir(self._job.paths.folder):  # a listing renews NFS's cache
            return self._job.result()
        return Ending(-1, error=f"Slurm's job {self._job.job_id} was cancelled or killed: see {self._job.paths.stderr}")

    def cancel(self) -> None:
        self._job.cancel()


class _Requeued:
    """Leaves no result when Slurm has stopped the command, since a result would end a job that Slurm may requeue."""

    def __init__(self, command: Command) -> None:
        self._command = command

    def __call__(self) -> Ending:
        ending = self._command()
        if ending.status in (STOPPED, -signal.SIGTERM):
            raise SystemExit(STOPPED)
        return ending

    def checkpoint(self) -> Any:
        delayed = self._command.checkpoint()
        delayed.function = self
        return delayed
