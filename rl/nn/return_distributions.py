"""Critics that give a distribution of the return over fixed atoms (Bellemare et al., 2017)."""

import torch
from torch import Tensor

from rl.common.tree import Tree
from rl.nn.architecture import Architecture
from rl.nn.policies import Critics, Policy


class CategoricalCritics(Critics):
    """Two critics with a logit for each of `count` atoms, which are evenly spaced from `-limit` to `limit`."""

    atoms: Tensor

    def __init__(self, architecture: Architecture, policy: Policy, count: int, limit: float) -> None:
        super().__init__(architecture, policy, count=0)
        self.branches.extend(architecture.branch("critic", count, action_inputs=policy.actions.size) for _ in range(2))
        self.limit = limit
        self.register_buffer("atoms", torch.linspace(-limit, limit, count), persistent=False)

    def logits(self, features: Tree, action: Tensor | None) -> Tensor:
        """Of shape (critics, batch, atoms)."""
        return torch.stack([branch(features, action) for branch in self.branches])

    def mean(self, probs: Tensor) -> Tensor:
        """The expected value of each distribution over the atoms."""
        return (probs * self.atoms).sum(-1)

    def forward(self, features: Tree, action: Tensor | None = None) -> Tensor:
        """Q-values of shape (critics, batch)."""
        return self.mean(self.logits(features, action).softmax(-1))

    def onto_atoms(self, values: Tensor, probs: Tensor) -> Tensor:
        """Clamp `values` to the atoms' range, and split the probability of each between its two nearest atoms.

        Both are (batch, values). `scatter_add` would take less arithmetic, but on CUDA it doesn't repeat exactly.
        """
        count = len(self.atoms)
        places = (values / self.limit + 1).clamp(0, 2) * ((count - 1) / 2)
        distances = (places[:, None, :] - torch.arange(count, device=values.device)[:, None]).abs()
        return ((1 - distances).clamp(min=0) * probs[:, None, :]).sum(2)
