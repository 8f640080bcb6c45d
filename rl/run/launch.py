"""Runs in several processes: seeds side by side, and the ranks that torchrun starts."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import torch
import torch.distributed as dist

from rl.common.machine import resolve_device
from rl.run.signals import StopSignals
from rl.run.tuning import available_cores


def is_under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def own_cores() -> int:
    """This process's share of the machine's cores."""
    return max(available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


@contextlib.contextmanager
def process_group(device: str) -> Iterator[torch.device]:
    """Join torchrun's job, if there is one: nccl with a GPU for each rank, or else gloo. Yields the device."""
    resolved = resolve_device(device)
    if not is_under_torchrun():
        yield resolved
        return
    if resolved.type == "cuda":
        resolved = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(resolved)
    dist.init_process_group("nccl" if resolved.type == "cuda" else "gloo")
    try:
        yield resolved
    finally:
        dist.destroy_process_group()


def side_by_side(commands: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, int, str]]:
    """Run `rl` commands, one for each core at a time. Yields each one's name, status and output as it ends."""
    waiting, told = list(commands), set()
    running: dict[str, tuple[subprocess.Popen[bytes], IO[str]]] = {}
    with StopSignals() as signals, contextlib.ExitStack() as stack:
        while running or (waiting and not signals.received):
            if waiting and not signals.received and len(running) < available_cores():
                name, output = waiting.pop(0), stack.enter_context(tempfile.TemporaryFile("w+"))
                process = stack.enter_context(
                    subprocess.Popen([sys.executable, "-m", "rl", *commands[name]], stdout=output)
                )
                stack.callback(process.terminate)
                running[name] = process, output
                continue
            time.sleep(0.05)
            for name, (process, printed) in list(running.items()):
                if (status := process.poll()) is not None:
                    del running[name]
                    printed.seek(0)
                    # A run that is only starting up, or has already saved, just dies of the signal.
                    was_stopped = signals.received and status in (-signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGINT)
                    yield name, 0 if was_stopped else status, printed.read()
                elif signals.received and name not in told:
                    process.terminate()
                    told.add(name)
