"""What the methods need of a policy's distribution of actions."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl.nn import ActorCritic, evaluation_mode
from rl.types import Batch


class _Distribution(nn.Module):
    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, states: Batch) -> Any:
        if isinstance(self.policy, ActorCritic):
            return self.policy.evaluate(states).distribution
        features, _ = self.policy.recall(states["obs"], states.get("state"))
        if "action_mask" in states:
            return self.policy.distribution(features, states["action_mask"])
        return self.policy.distribution(features)


def distribution_of(policy: nn.Module, states: Batch, head: Mapping[str, Tensor]) -> Any:
    """With the tensors of `head` in place of the policy's, and with dropout and the like turned off."""
    replaced = {f"policy.{name}": tensor for name, tensor in head.items()}
    with evaluation_mode(policy):
        return torch.func.functional_call(_Distribution(policy), replaced, (states,), tie_weights=False)


def fisher_terms(outputs: tuple[dict[str, Tensor], ...]) -> Tensor:
    """Numbers v for each row, such that E_a[(d log pi(a) / d theta)^2] = sum_k (d v_k / d theta)^2."""
    terms = []
    for part in outputs:
        if "logits" in part:
            log_probs = part["logits"].log_softmax(-1)
            terms.append((log_probs.detach() / 2).exp() * log_probs)
        else:
            terms += [part["mean"] / part["log_std"].detach().exp(), math.sqrt(2) * part["log_std"]]
    return torch.cat([term.flatten(1) for term in terms], dim=1)
