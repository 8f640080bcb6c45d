"""Runs the seeds of `--seeds`, here or on Slurm, and sums them up."""

import argparse
import contextlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rl.cli.quoting import path_argument
from rl.errors import UsageError
from rl.run.signals import STOPPED
from rl.study.comparison import compare
from rl.study.jobs import Command, Executor, side_by_side
from rl.study.slurm import MINUTES, Slurm


def add_flags(parser: argparse.ArgumentParser) -> None:
    text = f"run on Slurm, with these options of sbatch, as in partition=gpu gpus=1 time={MINUTES} (minutes)"
    parser.add_argument("--slurm", nargs="*", metavar="OPTION=VALUE", help=text)


def executor_of(args: argparse.Namespace, out: Path) -> Executor | None:
    if args.slurm is None:
        return None
    options = [word.partition("=") for word in args.slurm]
    return Slurm(out / "slurm", **{name: value if equals else True for name, equals, value in options})


def run_seeds(folders: Sequence[Path], flags: Sequence[str], args: argparse.Namespace) -> int:
    """Runs that have been laid out. `flags` are for each one's `rl resume`."""
    is_remote = args.slurm is not None
    commands = {each: Command(["resume", path_argument(each), *flags], each if is_remote else None) for each in folders}
    return run_commands(commands, args, folders[0].parent)


def run_commands(commands: Mapping[Path, Command], args: argparse.Namespace, out: Path) -> int:
    statuses, executor = set(), executor_of(args, out)
    if executor:
        print(f"submitting {len(commands)} to Slurm; each run's folder gets a log.txt", file=sys.stderr)
    with contextlib.closing(side_by_side(commands, executor)) as endings:
        for folder, (status, output, error) in endings:
            print(output, end="", file=args.results, flush=True)
            statuses.add(status if status in (0, 2, STOPPED) else 1)
            if status not in (0, STOPPED):
                print(
                    f"rl: error: {folder}" + (f": {error}" if error else f" ended with status {status}"),
                    file=sys.stderr,
                )
    if statuses == {0} and len(commands) > 1:
        with contextlib.suppress(UsageError):  # the runs are whole, even if they have no score
            print(compare([*commands]).verdict, file=args.results)
    return max(statuses - {STOPPED}, default=0) or max(statuses)
