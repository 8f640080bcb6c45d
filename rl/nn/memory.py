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

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.cell, nn.GRUCell):
            state = self.cell(inputs, state)
            return state, state
        output, cell = self.cell(inputs, state.chunk(2, dim=1))
        return output, torch.cat([output, cell], dim=1)

    def unroll(self, inputs: Tensor, stored: Tensor, restart: Tensor, length: int) -> Tensor:
        """Run over rows that are sequences of `length` laid end to end; the last may be shorter.

        The state is carried from row to row, and taken from `stored` where `restart` is set.
        """

        def by_time(rows: Tensor) -> tuple[Tensor, ...]:
            return functional.pad(rows, (0, 0, 0, -len(rows) % length)).reshape(-1, length, rows.shape[1]).unbind(1)

        outputs, state = [], by_time(stored)[0]
        for step, saved, restarts in zip(by_time(inputs), by_time(stored), by_time(restart[:, None]), strict=True):
            output, state = self.forward(step, torch.where(restarts, saved, state))
            outputs.append(output)
        return torch.stack(outputs, dim=1).flatten(0, 1)[: len(inputs)]
