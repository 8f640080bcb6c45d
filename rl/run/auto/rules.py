"""The rules of `auto`. They see spaces and figures, and never an environment's name."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from gymnasium import spaces

from rl.agent.agent import AnyAgent
from rl.algos.crossq import CrossQ
from rl.algos.dqn import DQN
from rl.algos.flashsac import FlashSAC
from rl.algos.ppo import PPO
from rl.algos.sac import SAC
from rl.algos.tqc import TQC
from rl.common.settings import Count, checked
from rl.common.spaces import action_kinds, nbytes, space_tree
from rl.common.tree import leaves
from rl.nn.actions import has_bounds
from rl.nn.encoders import has_image
from rl.nn.normalizers import ObservationNorm
from rl.run.auto.horizon import USUAL_GAMMA
from rl.run.auto.plan import Approach, Plan
from rl.run.auto.task import Task

CANDIDATES: tuple[type[AnyAgent], ...] = PPO, DQN, CrossQ, TQC, FlashSAC, SAC
DEFAULT_STEPS, DEFAULT_LIVE_STEPS, STEPS_FOR_EACH_LANE = 200_000, 10_000, 2000
MANY_LANES, MANY_STEPS = 64, 3_000_000  # from here on, data is cheaper than learning from it again and again
FLASH_STEPS = 100_000  # its updates take three times as long as CrossQ's, and three minutes to compile
BUFFER_BYTES, LONGEST_WINDOW = 2e9, 256
UPDATE_TRANSITIONS = 32  # several gradient steps then share the overhead of an update
WON = "it did better than the other family of algorithms in a trial"

Option: TypeAlias = tuple[type[AnyAgent], str]


def default_steps(task: Task, given: Mapping[str, Any]) -> int:
    lanes = (_asked_copies(given) or task.fixed_copies or 1) * task.agents
    return max(DEFAULT_STEPS, STEPS_FOR_EACH_LANE * lanes) if task.seen else DEFAULT_LIVE_STEPS


def make_plan(
    task: Task, approach: Approach, steps: int, budget: int, given: Mapping[str, Any], init_algo: str | None
) -> Plan:
    """For a run or a trial of `steps`, out of a `budget`. `init_algo` made a policy that the run is to start from."""
    asked = _asked_copies(given)
    lanes = (asked or task.fixed_copies or 1) * task.agents
    has_memory = str(given["memory"]).lower() != "none" if "memory" in given else approach.has_memory
    has_memory &= "memory" in given or "hindsight" not in given  # hindsight can't relabel what is remembered
    options = _algorithms(task, approach, has_memory, budget, lanes)
    obstacles = [_obstacle(algo, task, given, init_algo) for algo, _ in options]
    algo, reason = options[obstacles.index("") if "" in obstacles else 0]
    known = {name: value for name, value in given.items() if name in algo.config_class.__dataclass_fields__}
    parsed = vars(algo.config_class.from_dict(known))
    plan = Plan(algo, steps, {name: parsed[name] for name in known})
    plan.reasons += [task.description(), reason if algo is options[0][0] else obstacles[0]]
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
        _fit_replay(plan, task, lanes, budget)
        _fit_targets(plan, task, approach)
        (_fit_dqn if algo is DQN else _fit_actor_critic)(plan, task)
    return plan


def _asked_copies(given: Mapping[str, Any]) -> int:
    return int(checked("num_envs", given.get("num_envs"), Count | None, parse=True) or "num_envs" in given)


def _obstacle(algo: type[AnyAgent], task: Task, given: Mapping[str, Any], init_algo: str | None) -> str:
    """What the user has asked for that rules `algo` out."""
    if init_algo not in (None, algo.name) and {init_algo, algo.name} & {DQN.name, CrossQ.name, FlashSAC.name}:
        return f"{algo.name}'s networks don't fit a policy from {init_algo}"
    refused: dict[type[AnyAgent], set[str]] = {
        CrossQ: {"tau", "layer_norm"},
        FlashSAC: {"layer_norm", "reward_scale", "hidden"},  # its hidden means something else
        DQN: {"share_encoder", "critic_lr", "critic_only"},
        PPO: set() if action_kinds(task.actions) == {spaces.Box} else {"noise_color"},
    }
    lacking = given.keys() - (algo.config_class.__dataclass_fields__.keys() - refused.get(algo, set()))
    return f"{algo.name} has no {min(lacking)}" if lacking else ""


def _algorithms(task: Task, approach: Approach, has_memory: bool, steps: int, lanes: int) -> list[Option]:
    """Those that can learn the task, the best first, each with its reason."""
    if not (replay := _replay_algorithms(task, has_memory, steps)):
        return [(PPO, "only the on-policy algorithms take actions of this kind")]
    reason = ""
    if task.has_goals and not has_memory:
        pass
    elif has_memory and not _replay_suits_memory(task, approach):
        reason = "it learns from whole sequences with fresh states, which suits memory"
    elif task.agents > 1:
        reason = "the other agents keep changing, so old transitions mislead"
    elif steps >= max(MANY_STEPS, STEPS_FOR_EACH_LANE * lanes) and not task.is_costly:
        reason = "steps are plentiful, so it learns the most in a given time"
    elif task.code_grids:
        reason = "a grid world shows only part of its state, where a policy that samples does better"
    elif task.seen is None and task.has_choices:
        reason = "its updates are short, and the game waits for each"
    if approach.other_family:
        replay, reason = [(algo, WON) for algo, _ in replay], "" if reason else WON
    return [(PPO, reason), *replay] if reason else [*replay, (PPO, "")]


def _replay_suits_memory(task: Task, approach: Approach) -> bool:
    """It unrolls long sequences slowly. With choices it gains only where a rare reward must be kept and replayed."""
    if task.has_choices:
        return task.is_sparse and not (task.is_about_survival or task.has_goals) and approach.history.reach <= 32
    return not (task.has_goals or approach.history.reach)


def _replay_algorithms(task: Task, has_memory: bool, steps: int) -> list[Option]:
    if task.has_choices:
        return [(DQN, "an action is one of a few choices, and replay needs the fewest steps")]
    if action_kinds(task.actions) != {spaces.Box} or not has_bounds(task.actions):
        return []
    reason = "actions are continuous, and replay needs the fewest steps"
    if has_memory:
        return [(SAC, reason), (TQC, reason), (CrossQ, reason)]
    if task.has_outliers or task.has_penalties:
        return [
            (TQC, f"{reason}; a few rewards are far larger than the rest, and would swamp a squared error"),
            (CrossQ, reason),
        ]
    # Targets steady an encoder that learns, and rewards that are relabelled or unknown.
    needs_targets = has_image(task.observations) or task.has_goals or task.seen is None
    if not needs_targets and task.agents == 1 and steps >= FLASH_STEPS and (task.is_about_survival or task.is_costly):
        return [
            (FlashSAC, f"{reason}; the run is long enough for its slower, steadier updates"),
            (CrossQ, reason),
            (TQC, reason),
        ]
    return [(algo, reason) for algo in ((TQC, CrossQ) if needs_targets else (CrossQ, TQC))]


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
    # Attention finds a cue far sooner than a GRU does, but its state is too large for a replay buffer.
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


def _fit_replay(plan: Plan, task: Task, lanes: int, budget: int) -> None:
    is_image, steps = has_image(task.observations), plan.steps
    room = int(BUFFER_BYTES * task.stacked_frames / nbytes(task.observations))
    plan.set(buffer_size=max(min(steps, 1_000_000, room), 100 * lanes))
    plan.set(batch_size=64 if is_image else 256 if lanes >= MANY_LANES or plan["memory"] else 128)
    if plan["memory"] and "batch_size" in plan.settings:
        plan.set(batch_size=max(plan["batch_size"] // plan["sequence_length"], 8) * plan["sequence_length"])
    is_lost = task.is_uneventful and not plan["memory"]
    plan.set(learning_starts=min(steps // 5, 10_000) if is_lost else min(steps // 20, 4000))
    plan.set(learning_starts=max(plan["learning_starts"], min(8 * lanes, steps // 10)))
    # A short run is cheap anyway, and needs more from each transition.
    updates, least = (20_000, 1 / 8) if plan.algo is DQN or is_image else (50_000, 1 / 4)
    if is_image and not task.has_large_pictures:  # such steps cost next to nothing beside a convolution
        least = 1 / 16
    if plan["memory"] or plan.algo is FlashSAC:
        updates, least = 6000 if plan["memory"] else 30_000, 1 / 8
    if lanes >= MANY_LANES:
        updates, least = 20_000, 4 / lanes
    ratio = min(max(updates / budget, 1 / 2 if task.is_costly else least), 1.0)
    if plan.algo is DQN and not (is_image or plan["memory"]):  # in a trial it would lose to PPO for want of updates
        ratio = max(ratio, min(4000 / steps, 1.0))
    period = plan.given.get("update_period", math.ceil(UPDATE_TRANSITIONS / lanes) if task.seen else None)
    if period is None:
        plan.set("updates come between episodes", update_period=None)
        plan.set(gradient_steps=max(round(ratio * task.seen.length * lanes), 1) if task.seen else 200)
    else:
        count = max(round(ratio * period * lanes), 1)
        reason = f"each update takes {count} gradient steps for {period * lanes} new transitions"
        plan.set(reason + ", since those are costly" * task.is_costly, gradient_steps=count, update_period=period)
    if task.has_goals and not plan["memory"]:
        plan.set("the observation has goals, so failures are replayed as successes", hindsight="future")
    if plan.algo is FlashSAC:  # it has its own exploration, and scales its own rewards
        return
    if is_lost:
        plan.set("random play seems to get nowhere, so exploration holds its course for many steps", noise_color=2.0)
    else:
        plan.set(noise_color=1.0)
    if (size := _size_to_scale_away(task)) and (plan.algo is DQN or not plan["memory"]):
        scale = 10.0 ** -round(math.log10(size))
        plan.set(f"rewards are multiplied by {scale:g} for learning, to bring them near 1", reward_scale=scale)


def _fit_targets(plan: Plan, task: Task, approach: Approach) -> None:
    if task.has_penalties:
        plan.set("targets have one step, or they would blame a good action for a later, exploring one", n_step=1)
    elif approach.has_noisy_rewards and approach.horizon != "long":
        plan.set("rewards are noisy, so targets have one step and batches are larger", n_step=1)
        plan.set(batch_size=2 * plan["batch_size"])
    else:
        plan.set(n_step=10 if approach.horizon == "long" else 5 if plan["memory"] else 3)


def _size_to_scale_away(task: Task) -> float:
    if (seen := task.seen) is None or seen.typical_reward > 30:
        return seen.typical_reward if seen else 0
    # A small cost for each step says nothing of the reward for a goal that was not reached.
    return seen.largest_reward if seen.largest_reward < 0.03 and (task.is_about_survival or not task.is_sparse) else 0


def _fit_dqn(plan: Plan, task: Task) -> None:
    plan.set(layer_norm=True, huber_delta=None, epsilon=plan.falling(1.0, 0.0, 0.3), lr=plan.fading(2e-3))
    tau = 0.03
    if task.has_large_pictures:
        plan.set(lr=plan.falling(4e-4, 5e-5))
    elif has_image(task.observations):
        plan.set(lr=plan.fading(1e-3))
    elif task.seen and task.is_dense and task.has_outliers and plan["n_step"] > 1:
        reason = "most rewards are small and a few are large, so it looks further ahead and learns more gently"
        plan.set(reason, gamma=max(plan["gamma"], 0.995), lr=plan.fading(7e-4), hidden=(256, 256))
        plan.set(n_step=max(plan["n_step"], 5))
        tau = 0.01
        scale = float(f"{5 / task.seen.largest_reward:.1g}")
        if scale < 1 and "reward_scale" not in plan.settings:
            reason = f"rewards are multiplied by {scale:g} for learning, to bring the largest near 5"
            plan.set(reason, reward_scale=scale)
    if not plan.given.keys() & {"target_period", "tau"}:
        plan.set(target_period=1, tau=tau)
    elif plan.given.get("tau", 1) < 1:
        plan.set(target_period=1)


def _fit_actor_critic(plan: Plan, task: Task) -> None:
    if plan.algo is FlashSAC:
        plan.set(hidden=(64, 64) if task.is_costly else (32, 32), lr=plan.fading(2e-3))
        return
    plan.set(temperature=0.2, lr=plan.fading(5e-4 if has_image(task.observations) else 1.5e-3))
    if plan["memory"] and task.seen and task.seen.typical_reward and not has_image(task.observations):
        scale = float(f"{0.1 / max(task.seen.typical_reward, task.seen.largest_reward / 30):.2g}")
        reason = f"rewards are multiplied by {scale:g} for learning, since large values saturate a memory"
        plan.set(reason, reward_scale=scale, temperature=0.006, lr=plan.fading(4e-3))
        if plan.algo is SAC:
            plan.set(tau=0.05)
    if plan.algo is TQC:
        plan.set(layer_norm=True, tau=0.02)
