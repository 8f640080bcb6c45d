"""What this machine has: devices and memory."""

import contextlib
import os
from pathlib import Path
from typing import TypeAlias

import torch

from rl.common.validation import require
from rl.errors import UsageError

Device: TypeAlias = str | torch.device


def resolve_device(device: Device) -> torch.device:
    """`cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for the first of CUDA, MPS and the CPU that is there."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"unknown device {device!r}: use cpu, cuda, cuda:N, mps or auto") from None
    if resolved.type == "cpu":
        return torch.device("cpu")
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    require(
        (resolved.index or 0) < counts.get(resolved.type, 0),
        f"device {str(device)!r} is not available to torch {torch.__version__}: use cpu or auto, "
        "or install a build of torch that supports it",
    )
    if resolved.index is None:
        return torch.device(resolved.type, torch.cuda.current_device() if resolved.type == "cuda" else 0)
    return resolved


def memory_limit() -> int | None:
    """The bytes of memory of this machine or container, where the platform tells."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def require_memory(needed: int, what: str, fix: str) -> None:
    limit = memory_limit()
    if limit is not None and needed > limit:
        raise UsageError(f"{what} needs {needed / 1e9:,.1f} GB and this machine has {limit / 1e9:.1f} GB: {fix}")
