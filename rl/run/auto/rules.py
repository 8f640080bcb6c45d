"""The rules of `auto`. They see spaces and figures, and never an environment's name."""

import math
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from rl.algos.crossq import CrossQ
from rl.algos.flashsac import FlashSAC
from rl.algos.ppo import PPO
from rl.algos.sac import SAC
from rl.common.settings import Count, checked
from rl.common.spaces import action_kinds, space_tree
from rl.common.tree import leaves
from rl.nn.encoders import has_image
from rl.nn.normalizers import ObservationNorm
from rl.run.auto.algorithms import MANY_LANES, STEPS_FOR_EACH_LANE, first_allowed, ranked_algorithms
from rl.run.auto.horizon import USUAL_GAMMA
from rl.run.auto.plan import Approach, Plan
from rl.run.auto.replay_rules import fit_replay
from rl.run.auto.task import Task

DEFAULT_STEPS, DEFAULT_LIVE_STEPS = 200_000, 10_000
LONGEST_WINDOW = 256


def default_steps(task: Task, given: Mapping[str, Any]) -> int:
    lanes = (_asked_copies(given) or task.fixed_copies or 1) * task.agents
    return max(DEFAULT_STEPS, STEPS_FOR_EACH_LANE * lanes) if task.seen else DEFAULT_LIVE_STEPS


def make_plan(
    task: Task, approach: Approach, steps: int, budget: int, given: Mapping[str, Any], init_algo: str | None
) -> Plan:
    """For a run or a trial of `steps`, out of a `budget`. `init_algo` made a policy that the run is to start from."""
    asked = _asked_copies(given)
    lanes = (asked or task.fixed_copies or 1) * task.agents
    memory, hindsight = (str(given.get(name)).lower() for name in ("memory", "hindsight"))
    # Hindsight can't relabel what is remembered.
    has_memory = memory != "none" if "memory" in given else approach.has_memory and hindsight == "none"
    options = ranked_algorithms(task, approach, has_memory, budget, lanes)
    if memory == "transformer":
        options.insert(0, (PPO, "a transformer's state is too large for a replay buffer"))
    algo, reason = first_allowed(options, task, given, init_algo)
    known = {name: value for name, value in given.items() if name in algo.config_class.__dataclass_fields__}
    parsed = vars(algo.config_class.from_dict(known))
    plan = Plan(algo, steps, {name: parsed[name] for name in known})
    plan.reasons += [task.description(), reason]
    if task.fixed_copies is None and not asked:
        copies = max(_copies(task, steps, 16 if algo is PPO and has_memory else 8), parsed["workers"])
        plan.set(f"{copies} copies of the environment share the cost of acting" * (copies > 1), num_envs=copies)
        lanes *= copies
    _fit_networks(plan, task)
    _fit_horizon(plan, task, approach, has_memory)
    if has_memory:
        _fit_memory(plan, task, approach)
    if algo is PPO:
        _fit_ppo(plan, task, lanes)
    else:
        fit_replay(plan, task, approach, lanes, budget)
    return plan


def _asked_copies(given: Mapping[str, Any]) -> int:
    return int(checked("num_envs", given.get("num_envs"), Count | None, parse=True) or "num_envs" in given)


def _copies(task: Task, steps: int, most_lanes: int) -> int:
    """As many as still play a dozen episodes each."""
    assert task.seen is not None
    return max(min(max(most_lanes // task.agents, 4), steps // (12 * task.seen.length * task.agents)), 1)


def _fit_networks(plan: Plan, task: Task) -> None:
    if task.code_grids:
        plan.set("the observation looks like a grid of codes, so each code is an input", code_grids=task.code_grids)
    boxes = [leaf for leaf in leaves(space_tree(task.observations)) if isinstance(leaf, spaces.Box)]
    are_flags = all(box.dtype.kind != "f" and box.low.min() >= 0 and box.high.max() <= 1 for box in boxes)
    # Statistics would come from the real goals alone, and could clip the relabelled ones.
    if ObservationNorm(task.observations).enabled and not (are_flags or task.has_goals or plan.algo is FlashSAC):
        plan.set(norm_obs=True)
    if task.has_lookalikes:
        plan.set("the agents often see the same, so each is told which one it is", agent_ids=True)
    plan.set(hidden=(64, 64) if plan.algo is PPO else (128, 128))
    if has_image(task.observations):
        plan.set(hidden=(128,), image_features=256 if task.has_large_pictures else 64, bfloat16="auto")
        if plan.algo is not CrossQ:
            plan.set(layer_norm=True, activation="relu")


def _fit_horizon(plan: Plan, task: Task, approach: Approach, has_memory: bool) -> None:
    if task.seen is None:
        plan.set(gamma=0.95)
    elif approach.horizon == "usual" and plan.algo is FlashSAC and task.is_about_survival:
        plan.set("gamma is 0.997, or a fall late in an episode would cost too little to avoid", gamma=0.997)
    elif approach.horizon == "usual":
        plan.set(gamma=0.98 if has_memory and plan.algo is SAC else USUAL_GAMMA)
    else:
        longest = max(task.seen.lengths, default=task.seen.length)
        gamma = 0.9 if approach.horizon == "short" else round(1 - 1 / min(max(2 * longest, 300), 1000), 4)
        plan.set(f"gamma is {gamma:g}, since {approach.horizon_reason}", gamma=gamma)


def _fit_memory(plan: Plan, task: Task, approach: Approach) -> None:
    history, seen = approach.history, task.seen
    # Attention finds a cue far sooner than a GRU does.
    kind = "transformer" if plan.algo is PPO and history.target != "motion" else "gru"
    reason = f"it has memory, since earlier steps explain {history.share:.0%} of what one leaves open about the"
    plan.set(f"{reason} {history.target}", memory=kind)
    plan.set(previous_action=True, hidden=(64,) if plan.algo is PPO else (64, 64))
    plan.set(memory_size=32 if seen and 0 < seen.played.obs.shape[2] <= 16 else 64)
    if plan["memory"] == "transformer":
        longest = max([history.reach, *seen.lengths]) if seen and history.reach else 0
        plan.set(sequence_length=16, memory_layers=1, memory_window=min(max(longest, 16), LONGEST_WINDOW))
    elif history.reach:  # the gradient must get back to the cue
        plan.set(sequence_length=min(2 ** math.ceil(math.log2(max(history.reach, 16))), LONGEST_WINDOW))
    else:
        plan.set(sequence_length=8 if history.is_likely else 16)
    if batch := plan.given.get("batch_size"):  # it must be made of whole sequences
        least = min(plan["sequence_length"], batch)
        plan.set(sequence_length=next(length for length in range(least, batch + 1) if batch % length == 0))
    if plan.algo.replays:
        plan.set(burn_in=8)


def _fit_ppo(plan: Plan, task: Task, lanes: int) -> None:
    is_image, kinds = has_image(task.observations), action_kinds(task.actions)
    plan.set(norm_rewards=True, lr=plan.falling(3e-4 if is_image else 4e-3 if plan["memory"] else 1.5e-3, 5e-5))
    if kinds != {spaces.Box}:
        plan.set(entropy_coef=plan.falling(0.02, 0.002))
    if task.is_sparse and not task.is_about_survival:
        reason = "advantages are not standardised, which would blow noise up until a reward is found"
        plan.set(reason, norm_advantages=False, **({} if kinds == {spaces.Box} else {"entropy_coef": 0.003}))
    if spaces.Box in kinds:
        plan.set(log_std=-0.5)
    if kinds == {spaces.Box}:
        plan.set(noise_color=1.0 if task.is_uneventful else 0.5)
    if task.agents > 1:
        _fit_team(plan, task)
    if task.seen is None or plan["gamma"] <= 0.9:
        plan.set(lambda_=0.8)
    elif plan["gamma"] > 0.995:
        plan.set(lambda_=0.98)
    unit = plan["sequence_length"] if plan["memory"] else 1  # a batch is made of whole sequences
    usual = math.ceil(max(min(max(plan.steps // 150, 256), 4096) // lanes, 16) / unit) * unit if task.seen else None
    length = plan.given.get("rollout_length", usual)
    plan.set(epochs=4 if is_image or task.seen is None or lanes >= MANY_LANES else 6 if plan["memory"] else 8)
    if length is None:
        plan.set("updates come between episodes", rollout_length=None, episodes_per_update=2)
        plan.set(batch_size=max(64 // unit, 1) * unit)
        return
    batch = max(length * lanes // 4, 64) if lanes >= MANY_LANES else min(max(length * lanes // 4, 64), 256)
    reason = f"the run has about {max(plan.steps // (length * lanes), 1):,} updates, with a falling learning rate"
    plan.set(reason, rollout_length=length, batch_size=max(batch // unit, min(lanes, 8)) * unit)


def _fit_team(plan: Plan, task: Task) -> None:
    plan.set(norm_values=True)
    if not (has_image(task.observations) or plan["memory"]):
        plan.set(activation="relu", lr=plan.fading(3e-3))
    if task.has_shared_rewards and task.agents <= 8 and not has_image(task.observations):
        plan.set("the agents share their reward, so the critic sees what they all see", central_critic="observations")
