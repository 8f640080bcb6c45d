"""The `rl` command: argument parsing and printing, nothing else."""

from rl.cli.main import main

__all__ = ["main"]
