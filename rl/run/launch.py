"""Runs in several processes: a study's jobs, and the ranks that torchrun starts."""

import contextlib
import importlib
import os
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from rl.common.machine import available_cores, resolve_device
from rl.common.validation import require
from rl.run.signals import terminate_main_thread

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
    # Optimisers import this. Imported later, it keeps the group alive, whose threads can then abort Python's exit.
    importlib.import_module("torch._dynamo")
    dist.init_process_group(backend)
    try:
        yield resolved
    finally:
        dist.destroy_process_group()


def stop_with_parent() -> None:
    """In a process that a study's `Command` started."""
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
