"""What this CPU is, for choices that follow from the hardware and never from timing."""

import functools
import platform
from pathlib import Path

import torch


@functools.cache
def cpu_description() -> str:
    """The vendor, the model and, on Linux, the instruction sets."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else [platform.processor()]
    return "\n".join(
        line for line in lines if not line.startswith(("cpu MHz", "bogomips", "BogoMIPS", "microcode", "bugs"))
    )


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Elsewhere it is emulated, and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool({"avx512_bf16", "amx_bf16", "bf16"} & set(cpu_description().split()))
