"""Recurrent memory, for single steps and for sequences cut from a rollout."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Memory(nn.Module):
    """An LSTM or a GRU whose state is one tensor."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, size) if kind == "lstm" else nn.GRUCell(inputs, size)
        self.state_size = 2 * size if kind == "lstm" else size

    def forward(
        self, inputs: Tensor, state: Tensor | None = None, sequences: tuple[Tensor, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the next state. Each row is one step from its own `state`, or from zeros.

        With `sequences`, which is (restart, length), the rows are sequences of that length laid end to end; the last
        may be shorter. The state is then carried from row to row, and taken from `state` only where `restart` is set.
        """
        if state is None:
            state = inputs.new_zeros(inputs.shape[0], self.state_size)
        if sequences is None:
            return self._step(inputs, state)
        restart, length = sequences

        def by_time(rows: Tensor) -> tuple[Tensor, ...]:
            return functional.pad(rows, (0, 0, 0, -len(rows) % length)).reshape(-1, length, rows.shape[1]).unbind(1)

        outputs, carried = [], by_time(state)[0]
        for step, stored, restarts in zip(by_time(inputs), by_time(state), by_time(restart[:, None]), strict=True):
            output, carried = self._step(step, torch.where(restarts, stored, carried))
            outputs.append(output)
        return torch.stack(outputs, dim=1).flatten(0, 1)[: len(inputs)], carried

    def _step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.cell, nn.GRUCell):
            state = self.cell(inputs, state)
            return state, state
        output, cell = self.cell(inputs, state.chunk(2, dim=1))
        return output, torch.cat([output, cell], dim=1)
