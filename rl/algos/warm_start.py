"""Protects a policy that was taken from another run, while the new critic knows nothing.

The actor is first frozen, and then eased in for as long again. An on-policy actor keeps a growing share of each
update. A replay algorithm's climbs its critic's errors wherever the data has no actions, however slowly it goes, so it
is held within a growing distance of the first policy. The state is plain data on the agent, and is saved with it.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl.common.tree import Tree
from rl.data.replay import ReplayBufferDataManager

if TYPE_CHECKING:
    from rl.algos.agent import AnyAgent

LEAST_UPDATES = 2  # of each phase, where one rollout is longer than the warm-up
MOST_DRIFT, PROBE_SIZE = 0.1, 128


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
        "weights": {},  # what the actor is pulled back toward
        "probe": None,  # observations, and the first policy's actions there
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
            _unfreeze(agent, state, weights)
        return
    share = progress**2
    if state["probe"] is not None:
        obs, first_actions = state["probe"]
        share = min(MOST_DRIFT * progress / (_distance(_actions(agent, obs), first_actions) + 1e-8), 1.0)
    with torch.no_grad():
        for name in state["weights"].keys() & weights.keys():
            weights[name].lerp_(state["weights"][name], 1 - share)
            if state["probe"] is None:
                state["weights"][name].copy_(weights[name])
    if progress == 1:
        state.update(weights={}, probe=None)


def _unfreeze(agent: "AnyAgent", state: dict[str, Any], weights: dict[str, Tensor]) -> None:
    kept = {name: weights[name].requires_grad_().detach().clone() for name in state["frozen"] if name in weights}
    state.update(frozen=[], weights=kept, since=agent.steps, updates=0)
    if isinstance(agent.data, ReplayBufferDataManager):
        obs = agent.data.sample(PROBE_SIZE)["obs"]
        state["probe"] = obs, _actions(agent, obs)


def _actions(agent: "AnyAgent", obs: Tree) -> Tensor:
    with torch.no_grad():
        actions: Tensor = agent.policy.actions.from_env(agent.policy(obs).action)
    return actions


def _distance(actions: Tensor, others: Tensor) -> float:
    """The root mean square difference, where the bounds are -1 and 1, or the share of choices that differ."""
    if actions.is_floating_point():
        return (actions - others).square().mean().sqrt().item()
    return (actions != others).float().mean().item()


def _actor_weights(agent: "AnyAgent") -> dict[str, Tensor]:
    """All that decides the actions, a shared encoder included, and any temperature."""
    weights: dict[str, Tensor] = {
        name: weight for name, weight in agent.policy.named_parameters() if not name.startswith("critic.")
    }
    return weights | {name: part for name, part in vars(agent).items() if name == "log_temperature"}
