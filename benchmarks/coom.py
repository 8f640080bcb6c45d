"""Runs COOM with discrete SAC: each scenario alone, CO4 with each method, then CO8 with the best of them.

    python -m benchmarks.coom [single] [CO4] [CO8] [--methods NAME ...] [--steps N] [-- FLAGS FOR rl sequence]

It needs COOM_SCENARIOS and Linux, and runs one job on each core. Ctrl-C saves the jobs, and the same command goes on
with them. Each result is stored as it comes, and the table and the plots are made from what is stored.
"""

import argparse
import contextlib
import csv
import json
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import psutil

import rl
from rl.continual.metrics import forward_transfer
from rl.envs.doom.sequences import SCENARIO_ORDER, SEQUENCES
from rl.eval import plot_runs
from rl.eval.sequences import SequenceLog
from rl.files.atomic import write_json
from rl.study.jobs import Command, side_by_side

STEPS = 200_000
STAGES = "single", "CO4", "CO8"
METHODS = "finetune", "packnet", "clonex", "l2", "ewc", "mas"
KEPT_COLUMNS = "steps", "seconds", "task", "episode_reward", "info_success"
# COOM's final success, read from the plots in its repository, to about 0.03.
PUBLISHED = {
    **dict(zip(SCENARIO_ORDER, (0.87, 0.75, 0.63, 0.75, 0.98, 0.97, 0.99, 1.0), strict=True)),
    **dict(zip((f"CO8-{method}" for method in METHODS), (0.5, 0.91, 0.95, 0.75, 0.67, 0.72), strict=True)),
}


class Benchmark:
    def __init__(self, steps: int, flags: list[str], trial: Path | None) -> None:
        self.steps, self.flags, self.length = steps, flags, f"{steps}-steps"
        self.runs = (trial or Path()) / "runs/coom" / self.length
        self.results = (trial or Path()) / "benchmarks/results/coom" / self.length
        self.images = (trial or Path()) / "docs/images"

    def result_of(self, job: str) -> dict | None:
        file = self.results / job / "results.json"
        return json.loads(file.read_text()) if file.exists() else None

    def jobs_of(self, stage: str, methods: list[str] | None) -> list[str]:
        if stage == "single":
            return list(SCENARIO_ORDER)
        if stage == "CO8" and not methods:
            finals = {
                name: result["final_performance"] for name in METHODS if (result := self.result_of(f"CO4-{name}"))
            }
            if not finals:
                sys.exit("CO8 takes the best method on CO4: run that first, or name one with --methods")
            methods = [max(finals, key=finals.get)]
        return [f"{stage}-{method}" for method in methods or METHODS]

    def command_of(self, job: str) -> list[str]:
        """A scenario alone is a sequence of one task."""
        (sequence, _, method), folder, steps = job.partition("-"), self.runs / job, self.steps
        if (folder / "run.json").exists():
            return ["resume", str(folder)]
        return [
            *("sequence", "sac", sequence if method else f"COOM/{job}-v0", "--method", method or "finetune"),
            *("--out", str(folder), "--steps", str(steps), "--threads", "1", "--device", "cpu"),
            *schedules_of(scenarios_of(job)[0], steps),
            *("--no-eval-deterministic", "--keep-checkpoints", "1", "--checkpoint-seconds", "900", "--no-progress"),
            *self.flags,
        ]

    def run(self, jobs: list[str]) -> bool:
        """Returns whether all of them have finished."""
        commands = {job: Command(self.command_of(job)) for job in jobs if not self.result_of(job)}
        with watching([self.runs / job for job in commands]), contextlib.closing(side_by_side(commands)) as endings:
            for job, (status, output, _) in endings:
                print(output or f"{job} stopped with status {status}\n", end="", flush=True)
                if output and not status:
                    self.store(job)
        return all(map(self.result_of, jobs))

    def store(self, job: str) -> None:
        """Keep what the table, `rl plot` and `--baselines` need. The result comes last: it marks the job as done."""
        run, kept = self.runs / job, self.results / job
        kept.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run / "run.json", kept / "run.json")
        with (run / "metrics.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
        with (kept / "metrics.csv").open("w", newline="") as file:
            columns = [name for name in rows[0] if name.startswith(KEPT_COLUMNS)]
            writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        figures = [json.loads(path.read_text()) for path in (run / "results.json", usage_file(run))]
        write_json(kept / "results.json", figures[0] | figures[1] | {"flags": self.flags})

    def transfer_of(self, job: str) -> float | None:
        """From the stored curves, so that the scenarios alone may be run after the sequence."""
        scenarios = scenarios_of(job)
        if job in SCENARIO_ORDER or not all(map(self.result_of, scenarios)):
            return None
        log = SequenceLog(self.results / job)
        in_sequence = [log.training_means(self.steps, task)["success"] for task in range(len(scenarios))]
        alone = [SequenceLog(self.results / name).training_means(self.steps)["success"] for name in scenarios]
        return forward_transfer(in_sequence, alone, is_success=True)

    def report(self) -> None:
        names = "final_performance", "average_performance", "forgetting", "forward_transfer", "hours", "peak_gb"
        print(f"\n{self.steps:,} steps a task, one seed, sampled actions:\n")
        print("| Run | COOM | Final success | Average performance | Forgetting | Transfer | Hours | Peak GB | Score |")
        print("|---" * 9 + "|")
        for job in [*SCENARIO_ORDER, *(f"{stage}-{method}" for stage in STAGES[1:] for method in METHODS)]:
            if result := self.result_of(job):
                result["forward_transfer"] = self.transfer_of(job)
                score = result["final_scores"][0] if job in SCENARIO_ORDER else None
                cells = [PUBLISHED.get(job), *map(result.get, names), score]
                label = job if result["measure"] == "success" else f"{job} (returns)"
                print("|", " | ".join([label, *("" if cell is None else f"{cell:z,.2f}" for cell in cells)]), "|")
        for stage in STAGES[1:]:
            if done := {name: self.results / job for name in METHODS if self.result_of(job := f"{stage}-{name}")}:
                plot_runs(done, self.images / f"coom-{stage}-{self.length}.png", title=f"{stage}, discrete SAC")


def scenarios_of(job: str) -> list[str]:
    tasks = SEQUENCES.get(job.partition("-")[0], ())
    return [re.split("[/-]", env_id)[1] for env_id, _ in tasks] or [job]


def schedules_of(scenario: str, steps: int) -> list[str]:
    """The flags that stretch the preset's schedules to `steps`."""
    return [
        f"--{name.replace('_', '-')}={value.start}:{value.end}:{value.steps * steps // STEPS}"
        for name, value in vars(rl.preset("sac", f"COOM/{scenario}-v0")).items()
        if isinstance(value, rl.LinearSchedule)
    ]


def usage_file(run: Path) -> Path:
    return run.with_name(f"{run.name}.usage.json")


@contextlib.contextmanager
def watching(runs: list[Path]):
    """Adds up each job's hours over its sittings, and notes the peak of its memory with that of its Doom engines."""
    done = threading.Event()

    def watch() -> None:
        last = time.monotonic()
        while not done.wait(1):
            seconds, last = time.monotonic() - last, time.monotonic()
            for process in psutil.Process().children():
                with contextlib.suppress(psutil.Error, OSError, TypeError):  # it has just ended
                    for run in {*map(Path, process.cmdline())} & {*runs}:
                        note_usage(usage_file(run), process, seconds)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def note_usage(file: Path, process: psutil.Process, seconds: float) -> None:
    """The engines count with all of their resident memory, though they share some of it."""
    own_peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
    peak = own_peak + sum(child.memory_info().rss for child in process.children(recursive=True))
    before = json.loads(file.read_text()) if file.exists() else {"hours": 0, "peak_gb": 0}
    write_json(file, {"hours": before["hours"] + seconds / 3600, "peak_gb": max(before["peak_gb"], peak / 1e9)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}; all by default")
    parser.add_argument("--methods", nargs="+", choices=METHODS, help="(default: all for CO4, and the best for CO8)")
    parser.add_argument("--steps", type=int, default=STEPS, help="for each task; each length has results of its own")
    parser.add_argument("--trial", type=Path, metavar="DIR", help="write everything under this folder")
    parser.add_argument("--report", action="store_true", help="only make the table and the plots")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    if set(args.stages) - {*STAGES}:
        parser.error(f"the stages are {', '.join(STAGES)}")
    if flags and not args.trial:
        parser.error("results with other flags are kept apart: give --trial")
    benchmark = Benchmark(args.steps, flags, args.trial)
    stages = [] if args.report else [stage for stage in STAGES if stage in (args.stages or STAGES)]
    has_finished = all(benchmark.run(benchmark.jobs_of(stage, args.methods)) for stage in stages)
    benchmark.report()
    if not has_finished:
        sys.exit("some jobs have not finished: give the same command to go on")


if __name__ == "__main__":
    main()
