"""Protects a policy that was taken from another run, while the new critic knows nothing.

The actor is first frozen. For as long again it then keeps a growing share of each update, because a new optimiser's
first steps are its largest. The state is plain data in an attribute of the agent, so it is saved with it.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl.data.replay import ReplayBufferDataManager

if TYPE_CHECKING:
    from rl.algos.agent import AnyAgent

LEAST_UPDATES = 2  # of each phase, where one rollout is longer than the warm-up


def begin_warm_start(agent: "AnyAgent", origin: str | None, steps: int) -> None:
    """`origin` is the run that the policy came from. `steps` are counted from where learning starts."""
    waiting = agent.data.warm_up_left * agent.peers.size if isinstance(agent.data, ReplayBufferDataManager) else 0
    held = {name: tensor for name, tensor in _actor_weights(agent).items() if steps and tensor.requires_grad}
    for tensor in held.values():
        tensor.requires_grad_(False)
    agent._warm_start_state = {
        "origin": origin,
        "steps": steps,
        "since": agent.steps + waiting,  # the step at which this phase began
        "updates": 0,  # in this phase
        "frozen": list(held),
        "weights": {},  # as the last update left them
    }


def describe_warm_start(agent: "AnyAgent") -> dict[str, Any] | None:
    state = agent._warm_start_state
    return state and {"run": state["origin"], "critic_warm_up": state["steps"]}


def advance_warm_start(agent: "AnyAgent", state: dict[str, Any]) -> None:
    """After each update."""
    if not (state["frozen"] or state["weights"]):
        return
    state["updates"] += 1
    progress = min(max(agent.steps - state["since"], 0) / state["steps"], state["updates"] / LEAST_UPDATES, 1.0)
    weights = _actor_weights(agent)
    if state["frozen"]:
        if progress == 1:
            kept = {
                name: weights[name].requires_grad_().detach().clone() for name in state["frozen"] if name in weights
            }
            state.update(frozen=[], weights=kept, since=agent.steps, updates=0)
        return
    with torch.no_grad():
        for name in state["weights"].keys() & weights.keys():
            weights[name].copy_(state["weights"][name].lerp_(weights[name], progress**2))
    if progress == 1:
        state["weights"] = {}


def _actor_weights(agent: "AnyAgent") -> dict[str, Tensor]:
    """All that decides the actions, a shared encoder included, and any temperature."""
    weights: dict[str, Tensor] = {
        name: weight for name, weight in agent.policy.named_parameters() if not name.startswith("critic.")
    }
    return weights | {name: part for name, part in vars(agent).items() if name == "log_temperature"}
