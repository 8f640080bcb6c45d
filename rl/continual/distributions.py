"""What the methods need of a policy's distribution of actions."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from rl.nn import ActorCritic, Categorical, Gaussian, SquashedGaussian, evaluation_mode
from rl.types import Batch

Outputs: TypeAlias = tuple[dict[str, Tensor], ...]
"""For each independent part of the action, its "logits", or its Gaussian's "mean" and "log_std"."""


class _Distribution(nn.Module):
    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, states: Batch) -> Any:
        if isinstance(self.policy, ActorCritic):
            return self.policy.evaluate(states).distribution
        features = self.policy.features(states["obs"])
        if "action_mask" in states:
            return self.policy.distribution(features, states["action_mask"])
        return self.policy.distribution(features)


def distribution_of(policy: nn.Module, states: Batch, head: Mapping[str, Tensor]) -> Any:
    """With the tensors of `head` in place of the policy's, and with dropout and the like turned off."""
    replaced = {f"policy.{name}": tensor for name, tensor in head.items()}
    with evaluation_mode(policy):
        return torch.func.functional_call(_Distribution(policy), replaced, (states,), tie_weights=False)


def outputs_of(distribution: Any) -> Outputs:
    """A squashed Gaussian counts as the Gaussian under it, since tanh changes neither a KL nor a Fisher."""
    if isinstance(distribution, Categorical):
        return ({"logits": distribution.logits},)
    if isinstance(distribution, Gaussian | SquashedGaussian):
        return ({"mean": distribution.mean, "log_std": distribution.log_std.expand_as(distribution.mean)},)
    return outputs_of(distribution.choices) + outputs_of(distribution.values)


def kl_divergence(old: Outputs, new: Outputs) -> Tensor:
    """KL(old, new) for each row."""
    terms = []
    for p, q in zip(old, new, strict=True):
        if "logits" in p:
            log_p, log_q = p["logits"].log_softmax(-1), q["logits"].log_softmax(-1)
            terms.append(log_p.exp() * (log_p - log_q))
        else:
            log_ratio, distance = p["log_std"] - q["log_std"], (p["mean"] - q["mean"]) / q["log_std"].exp()
            terms.append(((2 * log_ratio).exp() + distance.square() - 1) / 2 - log_ratio)
    return _side_by_side(terms).sum(1)


def fisher_terms(outputs: Outputs) -> Tensor:
    """Numbers v for each row, such that E_a[(d log pi(a) / d theta)^2] = sum_k (d v_k / d theta)^2."""
    terms = []
    for part in outputs:
        if "logits" in part:
            log_probs = part["logits"].log_softmax(-1)
            terms.append((log_probs.detach() / 2).exp() * log_probs)
        else:
            terms += [part["mean"] / part["log_std"].detach().exp(), math.sqrt(2) * part["log_std"]]
    return _side_by_side(terms)


def _side_by_side(terms: list[Tensor]) -> Tensor:
    return torch.cat([term.flatten(1) for term in terms], dim=1)
