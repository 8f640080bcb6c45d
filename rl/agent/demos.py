"""Gives an agent its demonstrations, and puts them into the batches of the online algorithms."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from rl.agent.checks import only_with
from rl.agent.core import AnyCore
from rl.common.tree import Array, Batch, to_numpy, to_tensors, tree_map
from rl.common.validation import require
from rl.data.demos.buffer import DemoBuffer
from rl.data.demos.source import DemosLike as DemosLike
from rl.data.manager import RewardFn, checked_rewards
from rl.errors import UsageError
from rl.nn.policies import Policy

DEMO_SETTINGS = "demo_share", "cloning_coef", "demos_from_other_env"
STATISTICS_BATCH = 1024
DEMO_KEYS = {
    *("obs", "action", "reward", "next_obs", "terminated", "discount", "action_mask", "next_action_mask"),
    *("weight", "index", "agent", "row"),
}


def attach_demos(agent: AnyCore, demos: DemosLike | None) -> None:
    """For the constructor, once the networks are built."""
    config = agent.config
    ours = [name for name in DEMO_SETTINGS if name in vars(config)]
    only_with(config, demos is not None, "demos", *ours)
    if demos is None:
        return
    require(
        agent.learns_from_demos,
        f"{type(agent).__name__} doesn't learn from demos: use bc, iql, ppo or a replay algorithm, "
        "or clone them with bc and start from that with --init",
    )
    require(
        agent.policy.state_shape is None or "held_out_share" in vars(config),
        "demos have none of the stored states that an agent with memory learns from: "
        "clone them with bc and the same memory, and start from that with --init",
    )
    require(
        not (agent.replays and vars(config).get("step_info_keys")),
        "demos have no infos to put in a batch: leave out step_info_keys, or demos",
    )
    agent._attached_demos = buffer = DemoBuffer(
        demos,
        agent.env,
        [agent.seed, agent.peers.rank, 2],
        from_other_env=config.demos_from_other_env,
        obeys_masks=config.use_action_masks,
    )
    for start in range(0, len(buffer), STATISTICS_BATCH) if agent.policy.normalizer.enabled else ():
        rows = np.arange(start, min(start + STATISTICS_BATCH, len(buffer)))
        agent.policy.normalizer.update(to_tensors(buffer.observations(rows), agent.device))
    agent.policy.normalizer.unscale_constants()


def demos_of(agent: AnyCore) -> DemoBuffer | None:
    return agent._attached_demos


def demo_transitions(agent: AnyCore, rows: Array, n_step: int, reward_fn: RewardFn | None) -> Batch:
    demos, gamma = agent._attached_demos, agent.config.gamma
    assert demos is not None

    def rewards_of(steps: Array) -> Array:
        batch = to_tensors(demos.transitions(steps.ravel(), 1, gamma), agent.device)
        return np.reshape(to_numpy(checked_rewards(cast(RewardFn, reward_fn), batch)), steps.shape)

    return demos.transitions(rows, n_step, gamma, rewards_of if reward_fn else None)


def with_demo_transitions(agent: AnyCore, own: Batch, count: int, reward_fn: RewardFn | None) -> Batch:
    """A replay batch, followed by `count` demonstrated transitions. They have no priority, so `index` is shorter."""
    demos, config = agent._attached_demos, agent.config
    assert demos is not None
    if "action_mask" in own:
        demos.assume_masks(own["action_mask"].shape[1], agent.policy.action_space)
    if lacking := own.keys() - DEMO_KEYS:
        raise UsageError(f"this agent stores {sorted(lacking)} with each transition, which demos lack: leave out demos")

    shown = demo_transitions(agent, demos.draw(count), config.n_step, reward_fn)
    shown |= {"weight": np.ones(count, np.float32), "agent": np.full(count, -1), "row": np.full(count, -1)}
    for name in own.keys() - {"index"}:
        rows = to_tensors(shown[name], agent.device)
        own[name] = tree_map(lambda first, second: torch.cat([first, second.to(first.dtype)]), own[name], rows)
    return own


def with_demo_rows(agent: AnyCore, batch: Batch) -> Batch:
    """A minibatch, with a sample of demonstrations under "cloning_batch" for as long as `cloning_coef` is above 0."""
    demos = agent._attached_demos
    if demos is None or not agent.current(agent.config.cloning_coef):
        return batch
    return batch | {"cloning_batch": to_tensors(demos.choices(demos.draw(agent.config.batch_size)), agent.device)}


def demo_log_prob(policy: Policy, batch: Batch) -> Tensor:
    """log pi(a|s) of the demonstrated actions, from raw observations."""
    distribution = policy.actions(policy.actor(policy.features(batch["obs"])), batch.get("action_mask"))
    log_prob: Tensor = distribution.log_prob(policy.actions.from_env(batch["action"]))
    return log_prob
