"""Replays a compiled step as one CUDA graph, so that a step is one launch and the host never waits for it."""

from collections.abc import Callable

import torch
from torch import Tensor

from rl.compiling.graph import Graph

Runner = Callable[[list[Tensor]], list[Tensor]]


class CudaGraph:
    """A CUDA graph reads fixed addresses. Held tensors keep theirs, and the other inputs are copied into place."""

    def __init__(self, runner: Runner, graph: Graph, device: torch.device) -> None:
        self._runner, self._device, self._passed = runner, device, graph.passed_inputs
        self._written = [index for index in graph.written_inputs if index < self._passed]
        self._addresses: list[int] = []

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        passed, held = inputs[: self._passed], inputs[self._passed :]
        if (addresses := [-1, *map(Tensor.data_ptr, held)]) != self._addresses:
            self._capture(passed, held)
            self._addresses = addresses
        for fixed, tensor in zip(self._fixed, passed, strict=True):
            # Pinning copies it, so the host may write the next step's numbers while this copy is still queued.
            fixed.copy_(tensor.pin_memory() if tensor.is_cpu else tensor, non_blocking=True)
        self._graph.replay()
        for index in self._written:
            passed[index].copy_(self._fixed[index])
        return [output.clone() for output in self._outputs]

    def _capture(self, passed: list[Tensor], held: list[Tensor]) -> None:
        self._fixed = [tensor.to(self._device, copy=True) for tensor in passed]
        self._runner([tensor.clone() for tensor in self._fixed + held])  # libraries set themselves up in the first run
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._outputs = self._runner(self._fixed + held)
