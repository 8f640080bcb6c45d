"""Runs in several processes: seeds side by side, and the ranks that torchrun starts."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import IO

import torch
import torch.distributed as dist

from rl.common.machine import available_cores, resolve_device
from rl.common.validation import require
from rl.run.signals import StopSignals, terminate_main_thread

STOP_AT_END_OF_INPUT = "PLAIN_RL_STOP_AT_END_OF_INPUT"


def is_under_torchrun() -> bool:
    return world_size() > 1


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def own_cores() -> int:
    """This process's share of the machine's cores."""
    return max(available_cores() // local_ranks(), 1)


@contextlib.contextmanager
def process_group(device: str) -> Iterator[torch.device]:
    """Join torchrun's job, if there is one: by nccl if each rank has a GPU, or else by gloo. Yields the device."""
    resolved = resolve_device(device)
    if not is_under_torchrun():
        yield resolved
        return
    require(resolved.type != "mps", "ranks can't share tensors on MPS: give --device cpu")
    backend = "gloo"
    if resolved.type == "cuda":
        gpus = torch.cuda.device_count()
        resolved = resolve_device(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}")
        torch.cuda.set_device(resolved)
        if dist.is_nccl_available() and gpus >= local_ranks():  # Windows has no nccl
            backend = "nccl"
    dist.init_process_group(backend)
    try:
        yield resolved
    finally:
        dist.destroy_process_group()


def side_by_side(commands: Mapping[str, Sequence[str]]) -> Generator[tuple[str, int, str], None, None]:
    """Run `rl` commands, one for each core at a time. Yields each one's name, status and output as it ends.

    Each saves and stops when its stdin closes. That works on Windows too, and also when this process is killed.
    """
    waiting, variables = list(commands), {**os.environ, STOP_AT_END_OF_INPUT: "1"}
    running: dict[str, tuple[subprocess.Popen[bytes], IO[str]]] = {}
    with StopSignals() as signals, contextlib.ExitStack() as stack:
        while running or (waiting and not signals.received):
            if waiting and not signals.received and len(running) < available_cores():
                name, output = waiting.pop(0), stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
                words = [sys.executable, "-m", "rl", *commands[name]]
                process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=output, env=variables)
                running[name] = stack.enter_context(process), output
                continue
            time.sleep(0.05)
            for name, (process, printed) in list(running.items()):
                if (status := process.poll()) is not None:
                    del running[name]
                    printed.seek(0)
                    # A run that is only starting up, or has already saved, just dies of the signal.
                    yield name, 0 if signals.received and status not in (1, 2) else status, printed.read()
                elif signals.received and process.stdin:
                    process.stdin.close()


def stop_with_parent() -> None:
    """In a process that `side_by_side` started."""
    if not os.environ.pop(STOP_AT_END_OF_INPUT, None):
        return
    # Moved off stdin, where on Windows a pending read blocks the loading of libraries.
    pipe = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(pipe, 1)
        terminate_main_thread()

    threading.Thread(target=wait, name="parent watcher", daemon=True).start()
