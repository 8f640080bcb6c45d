"""Holds a compiled step against the eager one, and against a new recording. Neither check leaves a trace."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl.compiling.graph import SUM_OVER_RANKS, NotCompilable, instances, substitute
from rl.compiling.numbers import this_thread
from rl.compiling.program import NeedsEagerStep, Program

# Errors, as a share of what the step changes. bfloat16 and cuDNN's TensorFloat-32 keep only two or three digits.
TOLERANCE, COARSE_TOLERANCE = 0.005, 0.25
# What is left when terms cancel, as in the mean of standardised advantages.
NOISE = 1e-5
MOST_NEAR_MISSES = 5


def require_same_recording(program: Program, record: Callable[[], Program]) -> None:
    with contextlib.suppress(NotCompilable, NeedsEagerStep):
        if record().describe() == program.describe():
            return
    raise NotCompilable(
        "a new recording differs from its graph: it reads state that can't be watched, "
        "and its latest steps may have used old values"
    )


def require_same_as_eager(program: Program, step: Callable[..., Any], args: Any, kwargs: Any, device: Any) -> None:
    """Rounding can tip a ReLU over, so a few near misses are no fault. Those steps are left to run eagerly."""

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return program.run(instances((args, kwargs), Tensor), args)

    before = [tensor.detach().clone() for tensor in program.watch.tensors.values()]
    wanted, got = (_dry_run(program, each, copy_of((args, kwargs)), before, device) for each in (step, compiled))
    is_coarse = any(
        operation.kwargs.get("dtype") in (torch.bfloat16, torch.float16)
        or (device.type == "cuda" and "convolution" in operation.name)
        for operation in program.graph.operations
    )
    noisy = _leave_out_noise(program, wanted, got)

    def agree(tolerance: float) -> bool:
        return all(_agree(wanted[key], got[key], tolerance) for key in ("results", "carried")) and all(
            _agree(wanted["gradients"].get(key), got["gradients"].get(key), tolerance)
            and _are_close(wanted["tensors"][key], got["tensors"][key], tolerance, old)
            for key, old in zip(program.watch.tensors, before, strict=True)
            if key not in noisy
        )

    if agree(COARSE_TOLERANCE if is_coarse else TOLERANCE):
        return
    program.usage.near_misses += 1
    if program.usage.near_misses <= MOST_NEAR_MISSES and agree(COARSE_TOLERANCE):
        raise NeedsEagerStep
    raise NotCompilable(f"its compiled step differs from the eager one, on {device} with torch {torch.__version__}")


def copy_of(arguments: Any) -> Any:
    """With the same strides, which a compiled step takes for granted."""

    def copy_one(tensor: Tensor) -> Tensor:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        span = tensor.as_strided([last + 1 if tensor.numel() else 0], [1])
        return span.clone().as_strided(tensor.shape, tensor.stride())

    return substitute(arguments, Tensor, copy_one)


def _dry_run(program: Program, step: Callable[..., Any], arguments: Any, before: list[Tensor], device: Any) -> Any:
    """All that `step` does, which is then undone."""
    watch, (args, kwargs) = program.watch, arguments
    generators = [*watch.generators, torch.default_generator]
    states = [generator.get_state() for generator in generators]
    gradients = {key: tensor.grad for key, tensor in watch.tensors.items() if tensor.is_leaf}
    talks_to_ranks = any(operation.name == SUM_OVER_RANKS for operation in program.graph.operations)
    noted = this_thread.deferred = []
    places, carried = program.carried.places, program.carried.values()
    try:
        for (holder, key), copied in zip(places, copy.deepcopy(carried), strict=True):  # which share what those share
            holder[key] = copied
        with watch.undone(), _same_draws(device), _Alone() if talks_to_ranks else contextlib.nullcontext():
            result = step(*args, **kwargs)
            numbers = [value for *_, value in watch.numbers()]
        batches = [each for each in args if type(each) is dict]
        new = {key: watch.tensors[key].grad for key, old in gradients.items() if watch.tensors[key].grad is not old}
        outcome = {
            "results": [result, batches, instances(arguments, Tensor), numbers, [call[1:] for call in noted]],
            "carried": program.carried.values(),
            "gradients": new,
            "tensors": dict(watch.tensors),
        }
        return substitute(outcome, Tensor, lambda tensor: tensor.detach().clone())
    finally:
        this_thread.deferred = None
        for (holder, key), tensor in zip(places, carried, strict=True):
            holder[key] = tensor
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        for key, gradient in gradients.items():
            watch.tensors[key].grad = gradient
        for tensor, old in zip(watch.tensors.values(), before, strict=True):
            if not torch.equal(tensor, old):
                tensor.data.copy_(old)


@contextlib.contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" and torch.cuda.is_initialized() else []):
        yield


class _Alone(TorchFunctionMode):
    """Ranks check at different times, so nothing is sent."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if function is torch.distributed.all_reduce else function(*args, **kwargs or {})


def _leave_out_noise(program: Program, wanted: Any, got: Any) -> set[int]:
    """A bias before a batch norm has a gradient of rounding errors alone, which Adam scales up to whole steps.

    Single such weights are made equal. Whole such tensors are returned, with their optimiser's state.
    """
    gradients = {key: each.abs() for key, each in wanted["gradients"].items() if each is not None and each.numel()}
    for key, sizes in gradients.items():
        is_noise = sizes < 10 * NOISE * sizes.max()
        got["tensors"][key] = torch.where(is_noise, wanted["tensors"][key], got["tensors"][key])
    norms = {key: _norm(sizes) for key, sizes in gradients.items()}
    noisy = {key for key, norm in norms.items() if 0 < norm < NOISE * max(norms.values())}
    states = [state for each in program.watch.optimizers for key, state in each.state.items() if id(key) in noisy]
    return noisy | set(map(id, instances(states, Tensor)))


def _agree(wanted: Any, got: Any, tolerance: float) -> bool:
    if isinstance(wanted, dict) and isinstance(got, dict):
        return wanted.keys() == got.keys() and all(_agree(wanted[key], got[key], tolerance) for key in wanted)
    if isinstance(wanted, list | tuple) and isinstance(got, list | tuple):
        return len(wanted) == len(got) and all(_agree(*pair, tolerance) for pair in zip(wanted, got, strict=True))
    if isinstance(wanted, float) and isinstance(got, float):
        wanted, got = torch.tensor([wanted, got], dtype=torch.float64)
    if isinstance(wanted, Tensor) and isinstance(got, Tensor):
        return _are_close(wanted, got, tolerance)
    return not isinstance(wanted, Tensor) and not isinstance(got, Tensor) and bool(wanted == got)


def _are_close(wanted: Tensor, got: Tensor, tolerance: float, before: Tensor | None = None) -> bool:
    """A weight moves by far less than its size in one step, so it is the moves that are compared."""
    if wanted.shape != got.shape or wanted.dtype != got.dtype:
        return False
    wanted, got = wanted + 0.0, got + 0.0
    error = torch.where((wanted == got) | (wanted.isnan() & got.isnan()), 0, wanted - got).abs().double().norm().item()
    if before is None:
        return bool(error <= tolerance * _norm(wanted) + NOISE * tolerance / TOLERANCE * math.sqrt(wanted.numel()))
    return bool(error <= tolerance * _norm(wanted - (before + 0.0)) + 4 * torch.finfo(wanted.dtype).eps * _norm(wanted))


def _norm(tensor: Tensor) -> float:
    """Of the finite elements."""
    return float(tensor.abs().double().nan_to_num(0, 0).norm())
