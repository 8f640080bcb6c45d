"""Runs the seeds that `--seeds` has laid out."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from rl.cli.quoting import path_argument
from rl.run import launch
from rl.run.signals import STOPPED


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Those that say where the seeds run."""


def run_seeds(folders: Sequence[Path], flags: Sequence[str], args: argparse.Namespace) -> int:
    """`flags` are for each one's `rl resume`."""
    worst = finished = 0
    commands = {str(folder): ["resume", path_argument(folder), *flags] for folder in folders}
    with contextlib.closing(launch.side_by_side(commands)) as endings:
        for name, status, output in endings:
            print(output, end="", file=args.results, flush=True)
            finished += bool(output)
            if status not in (0, STOPPED):
                print(f"rl: error: {name} ended with status {status}", file=sys.stderr)
                worst = max(worst, status, 1)
    return worst or (STOPPED if finished < len(folders) else 0)
