"""The rules of `auto`. They see spaces and figures, and never an environment's name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces

from rl.agent.agent import AnyAgent
from rl.algos.crossq import CrossQ
from rl.algos.dqn import DQN
from rl.algos.ppo import PPO
from rl.algos.tqc import TQC
from rl.common.settings import Count, LinearSchedule, checked
from rl.common.spaces import action_kinds, nbytes, space_tree
from rl.common.tree import leaves
from rl.nn.actions import has_bounds
from rl.nn.encoders import has_image
from rl.nn.normalizers import ObservationNorm
from rl.run.auto.task import Task

CANDIDATES: tuple[type[AnyAgent], ...] = PPO, DQN, CrossQ, TQC
DEFAULT_STEPS, DEFAULT_LIVE_STEPS, STEPS_FOR_EACH_LANE = 200_000, 10_000, 2000
MANY_LANES, MANY_STEPS = 64, 3_000_000  # from here on, data is cheaper than learning from it again and again
BUFFER_BYTES = 2e9
UPDATE_TRANSITIONS = 32  # several gradient steps then share the overhead of an update


@dataclass
class Plan:
    algo: type[AnyAgent]
    steps: int
    given: dict[str, Any]
    """The user's settings. They are not in `settings`, which fit them."""
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    def set(self, reason: str = "", **settings: Any) -> None:
        """Choose those that the user hasn't. The `reason` is for the first."""
        self.settings |= {name: value for name, value in settings.items() if name not in self.given}
        if reason and next(iter(settings)) not in self.given:
            self.reasons.append(reason)

    def falling(self, start: float, end: float, share: float = 1.0) -> LinearSchedule:
        """A schedule over that `share` of the run."""
        return LinearSchedule(start, end, max(round(share * self.steps), 1))

    def fading(self, start: float) -> LinearSchedule:
        """A rate that ends at 0. A longer run goes on at a tenth of it."""
        return LinearSchedule(start, 0.0, self.steps, float(f"{start / 10:g}"))


def make_plan(task: Task, steps: int | None, given: Mapping[str, Any], init_algo: str | None = None) -> Plan:
    """`init_algo` names the algorithm of a policy that the run is to start from."""
    asked = checked("num_envs", given.get("num_envs"), Count | None, parse=True) or int("num_envs" in given)
    lanes = (asked or task.fixed_copies or 1) * task.agents
    steps = steps or (max(DEFAULT_STEPS, STEPS_FOR_EACH_LANE * lanes) if task.seen else DEFAULT_LIVE_STEPS)
    options = _algorithms(task, steps, lanes)
    obstacles = [_obstacle(algo, task, given, init_algo) for algo, _ in options]
    algo, reason = options[obstacles.index("") if "" in obstacles else 0]
    known = {name: value for name, value in given.items() if name in algo.config_class.__dataclass_fields__}
    parsed = vars(algo.config_class.from_dict(known))
    plan = Plan(algo, steps, {name: parsed[name] for name in known})
    plan.reasons += [task.description(), reason if algo is options[0][0] else obstacles[0]]
    if task.fixed_copies is None and not asked:
        copies = max(_copies(task, steps), parsed["workers"])
        plan.set(f"{copies} copies of the environment share the cost of acting" * (copies > 1), num_envs=copies)
        lanes *= copies
    _fit_networks(plan, task)
    if algo is PPO:
        _fit_ppo(plan, task, lanes)
    else:
        _fit_replay(plan, task, lanes)
        (_fit_dqn if algo is DQN else _fit_actor_critic)(plan, task)
    return plan


def _obstacle(algo: type[AnyAgent], task: Task, given: Mapping[str, Any], init_algo: str | None) -> str:
    """What the user has asked for that rules `algo` out."""
    if init_algo not in (None, algo.name) and {init_algo, algo.name} & {DQN.name, CrossQ.name}:
        return f"{algo.name}'s networks don't fit a policy from {init_algo}"
    if "memory" in given and "burn_in" not in given and algo is not PPO:
        return "with memory, ppo's settings need the least tuning"
    refused: dict[type[AnyAgent], set[str]] = {
        CrossQ: {"tau", "layer_norm"},
        DQN: {"share_encoder", "critic_lr", "critic_only"},
        PPO: set() if action_kinds(task.actions) == {spaces.Box} else {"noise_color"},
    }
    lacking = given.keys() - (algo.config_class.__dataclass_fields__.keys() - refused.get(algo, set()))
    return f"{algo.name} has no {min(lacking)}" if lacking else ""


def _algorithms(task: Task, steps: int, lanes: int) -> list[tuple[type[AnyAgent], str]]:
    """Those that can learn the task, the best first, each with its reason."""
    kinds = action_kinds(task.actions)
    replay: list[tuple[type[AnyAgent], str]]
    if isinstance(task.actions, spaces.Discrete):
        replay = [(DQN, "an action is one of a few choices, and replay needs the fewest steps")]
    elif kinds == {spaces.Box} and has_bounds(task.actions):
        reason = "actions are continuous, and replay needs the fewest steps"
        replay = [(CrossQ, reason), (TQC, reason)]
        if task.has_outliers:
            replay = [(TQC, f"{reason}; a few rewards dwarf the rest, which would swamp a squared error"), replay[0]]
        elif has_image(task.observations) or task.has_goals or task.seen is None:
            replay.reverse()  # targets steady an encoder that learns, and rewards that are relabelled or unknown
    else:
        return [(PPO, "only the on-policy algorithms take actions of this kind")]
    reason = ""
    if task.has_goals:
        pass
    elif task.agents > 1:
        reason = "the other agents keep changing, so old transitions mislead"
    elif lanes >= MANY_LANES or (steps >= MANY_STEPS and not task.is_costly):
        reason = "steps are plentiful, so it learns the most in a given time"
    elif task.code_grids:
        reason = "a grid world shows only part of its state, where a policy that samples does better"
    elif task.seen is None and isinstance(task.actions, spaces.Discrete):
        reason = "its updates are short, and the game waits for each"
    return [(PPO, reason), *replay] if reason else [*replay, (PPO, "")]


def _copies(task: Task, steps: int) -> int:
    """Up to eight lanes, as long as each still plays a dozen episodes."""
    assert task.seen is not None
    return max(min(8 // task.agents, steps // (12 * task.seen.length)), 1)


def _fit_networks(plan: Plan, task: Task) -> None:
    if task.code_grids:
        plan.set("the observation looks like a grid of codes, so each code is an input", code_grids=task.code_grids)
    boxes = [leaf for leaf in leaves(space_tree(task.observations)) if isinstance(leaf, spaces.Box)]
    are_flags = all(box.dtype.kind != "f" and box.low.min() >= 0 and box.high.max() <= 1 for box in boxes)
    # Statistics would come from the real goals alone, and could clip the relabelled ones.
    if ObservationNorm(task.observations).enabled and not (are_flags or task.has_goals):
        plan.set(norm_obs=True)
    plan.set(hidden=(64, 64) if plan.algo is PPO else (128, 128))
    if has_image(task.observations):
        plan.set(hidden=(128,), image_features=256, bfloat16="auto")
        if plan.algo is not CrossQ:
            plan.set(layer_norm=True, activation="relu")


def _gamma(task: Task) -> float:
    if task.seen is None:
        return 0.95
    return 0.95 if task.seen.lengths and max(task.seen.lengths) <= 50 and task.is_uneventful else 0.99


def _fit_ppo(plan: Plan, task: Task, lanes: int) -> None:
    is_image, kinds = has_image(task.observations), action_kinds(task.actions)
    plan.set(gamma=_gamma(task), norm_rewards=True, lr=plan.falling(3e-4 if is_image else 1.5e-3, 5e-5))
    if kinds != {spaces.Box}:
        plan.set(entropy_coef=plan.falling(0.02, 0.002))
    if task.is_sparse:
        reason = "advantages are not standardised, which would blow noise up until a reward is found"
        plan.set(reason, norm_advantages=False, **({} if kinds == {spaces.Box} else {"entropy_coef": 0.003}))
    if spaces.Box in kinds:
        plan.set(log_std=-0.5)
    if kinds == {spaces.Box}:
        plan.set(noise_color=1.0 if task.is_uneventful else 0.5)
    usual = max(min(max(plan.steps // 150, 256), 4096) // lanes, 16) if task.seen else None
    length = plan.given.get("rollout_length", usual)
    plan.set(epochs=4 if is_image or task.seen is None or lanes >= MANY_LANES else 8)
    if task.seen is None:
        plan.set(lambda_=0.8)
    if length is None:
        plan.set("updates come between episodes", rollout_length=None, episodes_per_update=2, batch_size=64)
        return
    unit = plan.given.get("sequence_length", 16)  # with memory, a batch is made of whole sequences
    batch = max(length * lanes // 4, 64) if lanes >= MANY_LANES else min(max(length * lanes // 4, 64), 256)
    reason = f"the run has about {max(plan.steps // (length * lanes), 1):,} updates, with a falling learning rate"
    plan.set(reason, rollout_length=length, batch_size=max(batch // unit, 1) * unit)


def _fit_replay(plan: Plan, task: Task, lanes: int) -> None:
    is_image, steps = has_image(task.observations), plan.steps
    capacity = max(
        min(steps, 1_000_000, int(BUFFER_BYTES * task.stacked_frames / nbytes(task.observations))), 100 * lanes
    )
    plan.set(gamma=_gamma(task), n_step=3, batch_size=64 if is_image else 128, buffer_size=capacity)
    plan.set(learning_starts=min(steps // (5 if task.is_uneventful else 20), 10_000 if task.is_uneventful else 4000))
    # A short run is cheap anyway, and needs more from each transition.
    budget, least = (20_000, 1 / 8) if plan.algo is DQN or is_image else (50_000, 1 / 4)
    ratio = min(max(budget / steps, 1 / 2 if task.is_costly else least), 1.0)
    period = plan.given.get("update_period", math.ceil(UPDATE_TRANSITIONS / lanes) if task.seen else None)
    if period is None:
        plan.set("updates come between episodes", update_period=None)
        plan.set(gradient_steps=max(round(ratio * task.seen.length * lanes), 1) if task.seen else 200)
    else:
        count = max(round(ratio * period * lanes), 1)
        reason = f"each update takes {count} gradient steps for {period * lanes} new transitions"
        plan.set(reason + ", since those are costly" * task.is_costly, gradient_steps=count, update_period=period)
    if task.has_goals:
        plan.set("the observation has goals, so failures are replayed as successes", hindsight="future")
    if task.is_uneventful:
        plan.set("random play seems to get nowhere, so exploration holds its course for many steps", noise_color=2.0)
    else:
        plan.set(noise_color=1.0)
    # A small cost for each step says nothing of the reward for a goal that was not reached.
    if (seen := task.seen) and (seen.typical_reward > 30 or (0 < seen.largest_reward < 0.003 and not task.is_sparse)):
        size = seen.typical_reward if seen.typical_reward > 30 else seen.largest_reward
        scale = 10.0 ** -round(math.log10(size))
        plan.set(f"rewards are multiplied by {scale:g} for learning, to bring them near 1", reward_scale=scale)


def _fit_dqn(plan: Plan, task: Task) -> None:
    plan.set(layer_norm=True, epsilon=plan.falling(1.0, 0.0, 0.3), lr=plan.fading(2e-3))
    tau = 0.03
    if has_image(task.observations):
        plan.set(lr=plan.falling(4e-4, 5e-5))
    elif task.seen and task.is_dense and task.has_outliers:
        reason = "a few rewards dwarf the dense rest, so it looks further ahead and learns more gently"
        plan.set(reason, gamma=0.995, n_step=5, lr=plan.fading(7e-4), hidden=(256, 256))
        tau = 0.01
        scale = float(f"{5 / task.seen.largest_reward:.1g}")
        if scale < 1 and "reward_scale" not in plan.settings:
            reason = f"rewards are multiplied by {scale:g} for learning, or the Huber loss would play the largest down"
            plan.set(reason, reward_scale=scale)
    if not plan.given.keys() & {"target_period", "tau"}:
        plan.set(target_period=1, tau=tau)
    elif plan.given.get("tau", 1) < 1:
        plan.set(target_period=1)


def _fit_actor_critic(plan: Plan, task: Task) -> None:
    plan.set(temperature=0.2, lr=plan.falling(5e-4, 1e-4) if has_image(task.observations) else plan.falling(1e-3, 2e-4))
    if plan.algo is TQC:
        plan.set(layer_norm=True, tau=0.02)
