"""A quadratic pull toward the weights that the last task left. EWC and MAS weigh it for each parameter."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from rl.continual.method import Method, MethodConfig
from rl.nn import Architecture
from rl.types import Batch, NonNegative


@dataclass(frozen=True, kw_only=True)
class L2Config(MethodConfig):
    penalty_coef: NonNegative = 0.03
    """The weight of the penalty, lambda."""


class L2(Method):
    """Every shared parameter matters equally. Importances add up over the tasks, and there is one anchor."""

    method_config: ClassVar[type[MethodConfig]] = L2Config

    def build(self, architecture: Architecture) -> None:
        super().build(architecture)
        self.anchors: dict[str, Tensor] = {}
        self.importances: dict[str, Tensor] = {}

    def importance(self) -> dict[str, Tensor]:
        """How much each shared parameter matters to the task that is ending."""
        return {name: torch.ones_like(weight) for name, weight in self.shared_parameters.items()}

    def end_task(self) -> None:
        importance = self.importance()  # if this fails, the task has not ended
        super().end_task()
        self.importances = {name: self.importances.get(name, 0) + new for name, new in importance.items()}
        self.anchors = {name: weight.detach().clone() for name, weight in self.shared_parameters.items()}

    def penalty(self, batch: Batch) -> Tensor | None:
        """lambda sum_i w_i (theta_i - anchor_i)^2"""
        terms = [
            (self.importances[name] * (weight - self.anchors[name]).square()).sum()
            for name, weight in self.shared_parameters.items()
            if name in self.anchors and weight.requires_grad
        ]
        return self.config.penalty_coef * torch.stack(terms).sum() if terms else None

    def gradients_of(self, value: Tensor) -> dict[str, Tensor]:
        """The gradient of a number for each shared parameter that it depends on."""
        weights = {name: weight for name, weight in self.shared_parameters.items() if weight.requires_grad}
        if not (weights and value.requires_grad):
            return {}
        gradients = torch.autograd.grad(value, list(weights.values()), retain_graph=True, allow_unused=True)
        return {name: gradient for name, gradient in zip(weights, gradients, strict=True) if gradient is not None}
