"""Protects a policy that was taken from another run, while the new critic knows nothing.

The actor is first frozen, and then eased in for as long again. An on-policy actor keeps a growing share of each
update. A replay algorithm's climbs its critic's errors wherever the data has no actions, however slowly it goes, so it
is held within a growing distance of the first policy, and its critic is first shown some poor play. The state is plain
data on the agent, and is saved with it.
"""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rl.agent.core import AnyCore
from rl.common.tree import Tree
from rl.data.replay.manager import ReplayBufferDataManager
from rl.nn.compile_wrappers import plain_name

LEAST_UPDATES = 2  # of each phase, where one rollout is longer than the warm-up
MOST_DRIFT, PROBE_SIZE = 0.1, 128
DETOUR_STEPS, DETOUR_SHARE = 10, 0.3


def begin_warm_start(agent: AnyCore, origin: str | None, steps: int) -> None:
    """`origin` is the run that the policy came from. `steps` are counted from where learning starts."""
    waiting = agent.data.warm_up_left * agent.peers.size
    held = {name: tensor for name, tensor in _actor_weights(agent).items() if steps and tensor.requires_grad}
    for tensor in held.values():
        tensor.requires_grad_(False)
    agent._warm_start_state = {
        "origin": origin,
        "steps": steps,
        "since": agent.steps + waiting,  # the step at which this phase began
        "updates": 0,  # in this phase
        "frozen": list(held),
        "weights": _copies(_actor_buffers(agent)) if held else {},  # what the actor is pulled back toward
        "probe": None,  # observations, any states, and the first policy's actions there
    }


def describe_warm_start(agent: AnyCore) -> dict[str, Any] | None:
    state = agent._warm_start_state
    return state and {"run": state["origin"], "critic_warm_up": state["steps"]}


def advance_warm_start(agent: AnyCore, state: dict[str, Any]) -> None:
    """After each update."""
    if not (state["frozen"] or state["weights"]):
        return
    state["updates"] += 1
    progress = min(max(agent.steps - state["since"], 0) / state["steps"], state["updates"] / LEAST_UPDATES, 1.0)
    weights = _actor_weights(agent) | _actor_buffers(agent)
    if state["frozen"]:
        _pull_back(weights, state["weights"], 0.0)
        if progress == 1:
            _unfreeze(agent, state, weights)
        return
    share = progress**2
    if state["probe"] is not None:
        *inputs, first_actions = state["probe"]
        share = min(MOST_DRIFT * progress / (_distance(_actions(agent, *inputs), first_actions) + 1e-8), 1.0)
    _pull_back(weights, state["weights"], share)
    if progress == 1:
        state.update(weights={}, probe=None)
    elif state["probe"] is None:
        state["weights"] = _copies({name: weights[name] for name in state["weights"] if name in weights})


def with_detours(agent: AnyCore, actions: Tensor, action_mask: Tensor | None = None) -> Tensor:
    """While a replay algorithm's actor is frozen, an environment at times holds one random action for some steps.

    A critic that has never seen the policy overshoot would steer it there. Noise doesn't show that, because it cancels
    out over time, and tanh swallows it where the actions are at their bounds.
    """
    state, space = agent._warm_start_state, agent.policy.actions
    if state is None or not state["frozen"]:
        return actions
    # Seeded by the stretch of steps, so that there is no state to save.
    stretch = agent.data.steps // (DETOUR_STEPS * len(actions))
    rng = np.random.default_rng([agent.seed, agent.peers.rank, 5, stretch])
    draws = torch.from_numpy(rng.random((len(actions), 1 + space.size), np.float32)).to(actions.device)
    is_on_detour, random = draws[:, 0] < DETOUR_SHARE, 2 * draws[:, 1:] - 1
    if space.box_size:
        return torch.where(is_on_detour[:, None], random, actions)
    return torch.where(is_on_detour, space(random, action_mask).mode(), actions)


def _pull_back(weights: dict[str, Tensor], earlier: dict[str, Tensor], share: float) -> None:
    """Keep only `share` of the way from `earlier`. A counter or a flag keeps all of it, unless `share` is 0."""
    with torch.no_grad():
        for name in earlier.keys() & weights.keys():
            if not share:
                weights[name].copy_(earlier[name])
            elif weights[name].is_floating_point() and not weights[name].equal(earlier[name]):  # inf - inf is NaN
                weights[name].lerp_(earlier[name], 1 - share)


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _unfreeze(agent: AnyCore, state: dict[str, Any], weights: dict[str, Tensor]) -> None:
    thawed = {name: weights[name].requires_grad_() for name in state["frozen"] if name in weights}
    state.update(frozen=[], weights=_copies(thawed | _actor_buffers(agent)), since=agent.steps, updates=0)
    if agent.replays:
        batch = cast(ReplayBufferDataManager, agent.data).sample(PROBE_SIZE)
        inputs = (batch["obs"], batch["state"]) if agent.policy.state_shape else (batch["obs"],)
        state["probe"] = *inputs, _actions(agent, *inputs)


def _actions(agent: AnyCore, *inputs: Tree) -> Tensor:
    with torch.no_grad():
        actions: Tensor = agent.policy.actions.from_env(agent.policy(*inputs).action)
    return actions


def _distance(actions: Tensor, others: Tensor) -> float:
    """The root mean square difference, where the bounds are -1 and 1, or the share of choices that differ."""
    if actions.is_floating_point():
        return (actions - others).square().mean().sqrt().item()
    return (actions != others).float().mean().item()


def _actor_weights(agent: AnyCore) -> dict[str, Tensor]:
    """All that decides the actions, a shared encoder included, and any temperature."""
    weights: dict[str, Tensor] = {
        plain_name(name): weight for name, weight in agent.policy.named_parameters() if not name.startswith("critic.")
    }
    return weights | {name: part for name, part in vars(agent).items() if name == "log_temperature"}


def _actor_buffers(agent: AnyCore) -> dict[str, Tensor]:
    """These move with no gradient, as the statistics of batch norm and of the normaliser do."""
    buffers = agent.policy.named_buffers()
    return {plain_name(name): part for name, part in buffers if not name.startswith(("critic.", "was_masked"))}
