import pytest
import torch
from gymnasium import spaces
from torch import nn

from rl.errors import UsageError
from rl.nn.history import PreviousAction
from rl.nn.memory import RecurrentCell, Sequences, check_memory, unroll_rows
from rl.nn.transformer import Transformer


def step_by_step(memory, inputs, starts):
    """The outputs, and the state that went into each step."""
    outputs, states, state = [], [], torch.zeros(len(inputs), memory.state_size)
    for step, begins in zip(inputs.unbind(1), starts.unbind(1), strict=True):
        states.append(state * ~begins[:, None])
        output, state = memory(step, states[-1])
        outputs.append(output)
    return torch.stack(outputs, 1), torch.stack(states, 1)


@pytest.mark.parametrize("kind", ["gru", "lstm", 1, 3, 20])
@pytest.mark.parametrize(("steps", "length"), [(12, 4), (12, 12), (7, 4)])
def test_sequences_give_what_single_steps_gave(kind, steps, length):
    torch.manual_seed(0)
    memory = RecurrentCell(2, 6, kind) if isinstance(kind, str) else Transformer(2, 6, window=kind, layers=2)
    inputs, starts = torch.randn(3, steps, 2), torch.rand(3, steps) < 0.2
    outputs, states = step_by_step(memory, inputs, starts)
    restart = (starts | (torch.arange(steps) == 0)).flatten() | (torch.arange(3 * steps) % length == 0)
    sequences = Sequences(length, restart, None if steps % length else starts.flatten())
    stored = torch.where(restart[:, None], states.flatten(0, 1), torch.nan)
    unrolled, _ = unroll_rows(memory, inputs.flatten(0, 1), stored, sequences)
    torch.testing.assert_close(unrolled, outputs.flatten(0, 1), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("layers", [1, 2])
def test_each_layer_of_the_transformer_reaches_one_window_back_and_never_ahead(layers):
    torch.manual_seed(0)
    memory, inputs = Transformer(2, 8, window=3, layers=layers), torch.randn(1, 12, 2, requires_grad=True)
    outputs, _ = memory.unroll(inputs, torch.zeros(1, memory.state_size), torch.zeros(1, 12, dtype=torch.bool))
    outputs[0, 8, 0].backward()
    assert inputs.grad[0].any(1).nonzero().flatten().tolist() == list(range(8 - 3 * layers, 9))


def test_the_previous_action_is_the_legal_one_in_the_networks_units():
    space = spaces.Dict(a=spaces.Box(0, 4, (2,)), b=spaces.Discrete(3, start=1), c=spaces.MultiBinary(2))
    action = {"c": torch.tensor([[0, 1]]), "b": torch.tensor([3]), "a": torch.tensor([[1.0, 9.0]])}
    assert PreviousAction(space)(action).tolist() == [[-0.5, 1, 0, 0, 1, 0, 1]]


class Sum(nn.Module):
    state_size = 2

    def forward(self, inputs, state):
        return state + inputs, state + inputs


class SumAcrossEpisodes(Sum):
    def unroll(self, inputs, state, starts):
        sums = state[:, None] + inputs.cumsum(1)
        return sums, sums[:, -1]


def test_a_module_that_breaks_the_interface_is_refused():
    for memory in Sum(), RecurrentCell(2, 2, "lstm"), Transformer(2, 2, window=2, layers=2):
        check_memory(memory, 2, 2)
    for memory, size, cause in [
        (nn.GRU(2, 2), 2, "state_size"),
        (Sum(), 5, r"\(batch, 5\) as memory_size says"),
        (SumAcrossEpisodes(), 2, "from zeros where starts is true"),
    ]:
        with pytest.raises(UsageError, match=cause):
            check_memory(memory, 2, size)
