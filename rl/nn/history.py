"""Memory as part of an encoder, so that a loss which was written for single steps serves for sequences too.

Such an encoder takes a *history* where others take observations. That is a dict of sequences, each within one episode:

- "obs" and "action", of shape (sequences, time, ...)
- "state", the policy's before each sequence's first step
- "steps", of shape (sequences, length): the times whose features are wanted. Those come out as one flat batch.
"""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.common.spaces import Space, space_tree, zeros
from rl.common.tree import Batch, Tree, leaves, to_tensors, tree_map
from rl.errors import UsageError
from rl.nn.actions import BoxActions
from rl.nn.encoders import make_encoder
from rl.nn.memory import unroll

RECALLED = "recalled"


class PreviousAction(nn.Module):
    """Keeps the action that was taken at the end of a state: choices one-hot, and Boxes in the network's units."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.structure = space_tree(space)
        self.parts = nn.ModuleList(
            BoxActions(leaf) if isinstance(leaf, spaces.Box) else make_encoder(leaf) for leaf in leaves(self.structure)
        )
        self.size: int = self(to_tensors(zeros(space, 1))).shape[1]

    def forward(self, action: Tree) -> Tensor:
        codes = [
            part.from_env(part.legal(leaf)) if isinstance(part, BoxActions) else part(leaf)
            for part, leaf in zip(self.parts, leaves(action, self.structure), strict=True)
        ]
        return torch.cat(codes, dim=1)


def memory_inputs(memory: Any, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One step's inputs and the memory's own state, from a policy's state that may end in the previous action."""
    size = memory.state_size
    if state.shape[1] == size:
        return features, state
    return torch.cat([features, state[:, size:]], dim=1), state[:, :size]


class RecurrentEncoder(nn.Module):
    """An encoder and then a memory. One that only a critic has doesn't act, so it starts each sequence from zeros."""

    def __init__(self, encoder: nn.Module, memory: nn.Module, previous_action: PreviousAction | None, acts: bool):
        super().__init__()
        self.encoder, self.previous_action, self.acts = encoder, previous_action, acts
        self.memory: Any = memory

    def step(self, obs: Tree, state: Tensor) -> tuple[Tensor, Tensor]:
        """The features of one step, and the memory's next state."""
        features, state = self.memory(*memory_inputs(self.memory, self.encoder(obs), state))
        return features, state

    def forward(self, history: Batch) -> Tensor:
        """The features of the history's "steps". A `step`'s result passes through, under the key "recalled"."""
        if isinstance(history, dict) and RECALLED in history:
            return torch.as_tensor(history[RECALLED])
        outputs, _ = self.unroll(history)
        return outputs.gather(1, history["steps"][:, :, None].expand(-1, -1, outputs.shape[2])).flatten(0, 1)

    def unroll(self, history: Batch) -> tuple[Tensor, Tensor]:
        """The features at all times, and the memory's last state."""
        if not (isinstance(history, dict) and {"obs", "state", "action"} <= history.keys()):
            raise UsageError(
                'with memory, an encoder takes a history, such as batch["obs"] of agent.batches(): '
                "for single steps, call policy.recall(obs, state)"
            )
        state, size = history["state"], self.memory.state_size
        inputs = _at_each_time(self.encoder, history["obs"])
        if self.previous_action is not None:
            taken = _at_each_time(self.previous_action, history["action"])
            inputs = torch.cat([inputs, torch.cat([state[:, None, size:], taken[:, :-1]], dim=1)], dim=2)
        return unroll(self.memory, inputs, state[:, :size] if self.acts else torch.zeros_like(state[:, :size]))


def _at_each_time(network: nn.Module, sequences: Tree) -> Tensor:
    rows = network(tree_map(lambda leaf: leaf.flatten(0, 1), sequences))
    return torch.unflatten(rows, 0, leaves(sequences)[0].shape[:2])
