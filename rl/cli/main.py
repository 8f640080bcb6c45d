"""Picks the subcommand, and turns errors and warnings into single lines."""

import argparse
import atexit
import functools
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from rl import __version__
from rl.cli import comparing, demonstrations, games, inspection, resuming, sequences, submitting, training, tuning
from rl.cli.arguments import Parser
from rl.cli.output import divert_stdout, results_stream
from rl.envs.ensure import simulators_made_once
from rl.errors import DivergenceError, EnvError, UsageError
from rl.run.launch import STOP_AT_END_OF_INPUT, stop_with_parent
from rl.run.loop import exited
from rl.run.signals import STOPPED

INTERRUPTED = 130
OUT_OF_MEMORY = re.compile("can't allocate memory|not enough memory|out of memory|size calculation overflowed")


def make_parser() -> Parser:
    parser = Parser(prog="rl", description="Reinforcement learning in pure PyTorch.")
    parser.add_argument("--version", action="version", version=f"plain-rl {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in training, resuming, sequences, comparing, tuning, inspection, demonstrations, games:
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, 2 for a user's mistake, 1 for a failure on the way, or `STOPPED`."""
    is_program = argv is None
    argv = list(sys.argv[1:] if argv is None else argv)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for module:factory; last, so that no file here hides an installed one
    is_job = STOP_AT_END_OF_INPUT in os.environ
    stop_with_parent()
    if is_job and sys.platform != "win32":
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning is for the parent, which then stops this
    with warnings.catch_warnings():
        warnings.showwarning = functools.partial(_show_warning, set())
        try:
            args, rest = make_parser().parse_known_args(argv)
            if rest and args.run not in (training.train, sequences.sequence, tuning.run):
                raise UsageError(f"unrecognized arguments: {' '.join(rest)}: see rl {argv[0]} --help")
            args.argv, args.rest = argv, rest
            with results_stream() as args.results, simulators_made_once():
                status = _run(args)
            tells_stop = is_job or args.run is tuning.run or vars(args).get("resume")
            return 0 if status == STOPPED and not tells_stop else status
        except UsageError as error:
            return _fail(error, 2)
        except (EnvError, DivergenceError, OSError) as error:
            return _fail(error, 1)
        except KeyboardInterrupt:
            return INTERRUPTED
        finally:
            if is_program:
                atexit.register(divert_stdout)  # the last one registered runs first, and libraries print at exit too


def _run(args: argparse.Namespace) -> int:
    try:
        is_submitted = vars(args).get("slurm") is not None and args.run is not tuning.run
        return submitting.on_slurm(args) if is_submitted else int(args.run(args) or 0)
    except SystemExit as stop:
        raise exited(stop) from stop
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or OUT_OF_MEMORY.search(str(error))):
            raise
        raise UsageError(
            "out of memory: lower a size, such as hidden, batch_size, num_envs, rollout_length or buffer_size "
            f"({str(error)[-200:] or type(error).__name__})"
        ) from error


def _fail(error: Exception, status: int) -> int:
    print(f"rl: error: {_one_line(error)}", file=sys.stderr)
    return status


def _show_warning(shown: set[str], message: Warning | str, *_: Any, **__: Any) -> None:
    """Each only once. Python forgets what it has shown whenever a library changes a filter."""
    if (line := _one_line(message)) not in shown:
        shown.add(line)
        tqdm.write(f"rl: warning: {line}", file=sys.stderr)


def _one_line(message: object) -> str:
    return " ".join(line.strip() for line in str(message).splitlines())
