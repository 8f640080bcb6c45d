"""Memories, and how one is run over sequences.

A memory is a module that is made from `(inputs, size)`, and has:

- `state_size`, the numbers in one lane's state. They are zeros when an episode begins.
- `forward(inputs, state)`, one step. It gives the outputs, of shape (batch, size), and the next state.
- optionally `unroll(inputs, state, starts)`, the same for inputs of shape (batch, time, inputs), all at once.
  `starts` is (batch, time), and true at the steps that begin from zeros.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rl.common.validation import require
from rl.nn.layers import evaluation_mode


class RecurrentCell(nn.Module):
    """An LSTM or a GRU whose state is one tensor."""

    def __init__(self, inputs: int, size: int, kind: str) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, size) if kind == "lstm" else nn.GRUCell(inputs, size)
        self.state_size = 2 * size if kind == "lstm" else size

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.cell, nn.GRUCell):
            state = self.cell(inputs, state)
            return state, state
        output, cell = self.cell(inputs, state.chunk(2, dim=1))
        return output, torch.cat([output, cell], dim=1)


class Sequences(NamedTuple):
    """Says that a batch's rows are sequences of `length` laid end to end. The last may be shorter."""

    length: int
    restart: Tensor
    """The rows that go on from their own stored state, and not from the row before."""
    starts: Tensor | None = None
    """The rows that begin an episode, if those are the only restarts inside a sequence."""


def unroll(memory: Any, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs for inputs of shape (batch, time, inputs), each within one episode, and the last state."""
    if hasattr(memory, "unroll"):
        outputs, state = memory.unroll(inputs, state, inputs.new_zeros(inputs.shape[:2], dtype=torch.bool))
        return outputs, state
    outputs = []
    for step in inputs.unbind(1):
        output, state = memory(step, state)
        outputs.append(output)
    return torch.stack(outputs, dim=1), state


def unroll_rows(memory: Any, inputs: Tensor, states: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """An output for each row, and each sequence's last state. Each row has its stored state."""
    length, restart, starts = sequences

    def by_time(rows: Tensor) -> Tensor:
        return functional.pad(rows, (0, 0, 0, -len(rows) % length)).reshape(-1, length, rows.shape[1])

    state = states[::length]
    if starts is not None and hasattr(memory, "unroll"):
        outputs, state = memory.unroll(by_time(inputs), state, by_time(starts[:, None]).squeeze(2))
        return outputs.flatten(0, 1)[: len(inputs)], state
    outputs, columns = [], [by_time(rows).unbind(1) for rows in (inputs, states, restart[:, None])]
    for step, stored, restarts in zip(*columns, strict=True):
        output, state = memory(step, torch.where(restarts, stored, state))
        outputs.append(output)
    return torch.stack(outputs, dim=1).flatten(0, 1)[: len(inputs)], state


def check_memory(memory: Any, inputs: int, size: int) -> None:
    """Try a user's module, which also gives its lazy layers their shapes."""
    state_size = getattr(memory, "state_size", None)
    require(
        isinstance(memory, nn.Module) and isinstance(state_size, int | np.integer) and state_size > 0,
        "Networks(memory=...) must make a module with state_size, the numbers in one lane's state: "
        "wrap a layer such as nn.GRU in a module of your own",
    )
    steps, starts = torch.linspace(-1, 1, 10 * inputs).view(2, 5, inputs), torch.arange(10).view(2, 5) == 3
    outputs, states = [], [torch.zeros(2, memory.state_size)]
    with torch.no_grad(), evaluation_mode(memory.cpu()):
        for step, begins in zip(steps.unbind(1), starts.unbind(1), strict=True):
            state = states[-1] * ~begins[:, None]
            output, next_state = _tried_step(memory, step, state, size)
            require(
                _are_close(_tried_step(memory, step[1:], state[1:], size), (output[1:], next_state[1:])),
                "a memory's results for a lane must follow from that lane's inputs and state alone: keep nothing in "
                "the module between calls, draw no random numbers in eval mode, and don't mix the rows of a batch",
            )
            outputs.append(output)
            states.append(next_state)
        if hasattr(memory, "unroll"):
            result = _leaving_alone(memory.unroll, steps[:, 1:], states[1], starts[:, 1:])
            require(
                _are_close(result, (torch.stack(outputs[1:], 1), states[-1])),
                "a memory's unroll must give what its forward gives step by step, from the state that it is given, and "
                "from zeros where starts is true: mend it, or leave it out",
            )


def _tried_step(memory: Any, inputs: Tensor, state: Tensor, size: int) -> Any:
    result, rows = _leaving_alone(memory, inputs, state), len(inputs)
    require(
        _shapes(result) == [(rows, size), state.shape],
        f"a memory must return its outputs, of shape (batch, {size}) as memory_size says, and its next "
        f"state, of shape (batch, {state.shape[1]}); for a batch of {rows}, this one gave {_shapes(result)}",
    )
    require(
        all(part.dtype is torch.float32 and part.isfinite().all() for part in result),
        "a memory's outputs and state must be finite and float32, also from the zeros that begin an episode",
    )
    return result


def _leaving_alone(method: Callable[..., Any], *given: Tensor) -> Any:
    """Calls it with slices of wider tensors, as training does."""
    slices = [functional.pad(part, (0, 1))[..., :-1] for part in given]
    result = method(*slices)
    require(
        all(map(torch.equal, slices, given)),
        "a memory must not change its arguments in place: write state = state + x, and not state += x",
    )
    return result


def _are_close(result: Any, wanted: tuple[Tensor, Tensor]) -> bool:
    return _shapes(result) == _shapes(wanted) and all(
        torch.allclose(*pair, rtol=1e-3, atol=1e-4) for pair in zip(result, wanted, strict=True)
    )


def _shapes(result: Any) -> list[Any]:
    parts = result if isinstance(result, tuple | list) else [result]
    return [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
