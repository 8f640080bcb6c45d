"""The settings that `auto` gives a replay algorithm."""

import math

from rl.algos.dqn import DQN
from rl.algos.flashsac import FlashSAC
from rl.algos.sac import SAC
from rl.algos.tqc import TQC
from rl.common.spaces import nbytes
from rl.nn.encoders import has_image
from rl.run.auto.algorithms import MANY_LANES
from rl.run.auto.plan import Approach, Plan
from rl.run.auto.task import Task

BUFFER_BYTES = 2e9
UPDATE_TRANSITIONS = 32  # several gradient steps then share the overhead of an update
# The gradient steps that a run should have, as far as one for each transition allows, and the fewest for each.
UPDATES = {
    "dqn": (20_000, 1 / 8),
    "large pictures": (20_000, 1 / 8),
    "small pictures": (20_000, 1 / 16),
    "memory": (6000, 1 / 8),
    "flashsac": (30_000, 1 / 8),
    "other": (50_000, 1 / 4),
}
UPDATES_OF_MANY_LANES = 20_000
UPDATES_OF_A_TRIAL = 4000  # or DQN would lose to PPO for want of them


def fit_replay(plan: Plan, task: Task, approach: Approach, lanes: int, budget: int) -> None:
    _fit_buffer(plan, task, lanes)
    _fit_updates(plan, task, lanes, budget)
    _fit_targets(plan, task, approach)
    if plan.algo is FlashSAC:  # it has its own exploration, and scales its own rewards
        plan.set(hidden=(32, 32), lr=plan.fading(2e-3))
        return
    plan.set(noise_color=1.0)
    if task.is_uneventful and not plan["memory"]:
        plan.set("random play seems to get nowhere, so exploration holds its course for many steps", noise_color=2.0)
        plan.set(learning_starts=max(min(plan.steps // 5, 10_000), plan["learning_starts"]))
    if (size := _size_to_scale_away(task)) and (plan.algo is DQN or not plan["memory"]):
        scale = 10.0 ** -round(math.log10(size))
        plan.set(f"rewards are multiplied by {scale:g} for learning, to bring them near 1", reward_scale=scale)
    (_fit_dqn if plan.algo is DQN else _fit_actor_critic)(plan, task)


def _fit_buffer(plan: Plan, task: Task, lanes: int) -> None:
    room = int(BUFFER_BYTES * task.stacked_frames / nbytes(task.observations))
    plan.set(buffer_size=max(min(plan.steps, 1_000_000, room), 100 * lanes))
    plan.set(learning_starts=max(min(plan.steps // 20, 4000), min(8 * lanes, plan.steps // 10)))
    batch = 64 if has_image(task.observations) else 256 if lanes >= MANY_LANES or plan["memory"] else 128
    unit = plan["sequence_length"] if plan["memory"] else 1
    plan.set(batch_size=max(batch // unit, 8) * unit)
    if task.has_goals and not plan["memory"]:
        plan.set("the observation has goals, so failures are replayed as successes", hindsight="future")


def _fit_updates(plan: Plan, task: Task, lanes: int, budget: int) -> None:
    kind = "memory" if plan["memory"] else plan.algo.name if plan.algo.name in UPDATES else "other"
    if has_image(task.observations):
        kind = "large pictures" if task.has_large_pictures else "small pictures"
    updates, least = (UPDATES_OF_MANY_LANES, 4 / lanes) if lanes >= MANY_LANES else UPDATES[kind]
    ratio = max(updates / budget, 1 / 2 if task.is_costly else least, UPDATES_OF_A_TRIAL / plan.steps * (kind == "dqn"))
    ratio = min(ratio, 1.0)
    period = plan.given.get("update_period", math.ceil(UPDATE_TRANSITIONS / lanes) if task.seen else None)
    if period is None:
        plan.set("updates come between episodes", update_period=None)
        plan.set(gradient_steps=max(round(ratio * task.seen.length * lanes), 1) if task.seen else 200)
    else:
        count = max(round(ratio * period * lanes), 1)
        reason = f"each update takes {count} gradient steps for {period * lanes} new transitions"
        plan.set(reason + ", since those are costly" * task.is_costly, gradient_steps=count, update_period=period)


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
    plan.set(temperature=0.2, lr=plan.fading(5e-4 if has_image(task.observations) else 1.5e-3))
    if plan["memory"] and task.seen and task.seen.typical_reward and not has_image(task.observations):
        scale = float(f"{0.1 / max(task.seen.typical_reward, task.seen.largest_reward / 30):.2g}")
        reason = f"rewards are multiplied by {scale:g} for learning, since large values saturate a memory"
        plan.set(reason, reward_scale=scale, temperature=0.006, lr=plan.fading(4e-3))
        if plan.algo is SAC:
            plan.set(tau=0.05)
    if plan.algo is TQC:
        plan.set(layer_norm=True, tau=0.02)
