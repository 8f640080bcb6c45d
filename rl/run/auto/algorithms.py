"""Which algorithm `auto` takes."""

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
from rl.common.spaces import action_kinds
from rl.nn.actions import has_bounds
from rl.nn.encoders import has_image
from rl.run.auto.plan import Approach
from rl.run.auto.task import Task

CANDIDATES: tuple[type[AnyAgent], ...] = PPO, DQN, CrossQ, TQC, FlashSAC, SAC
MANY_LANES = 64
MANY_STEPS, STEPS_FOR_EACH_LANE = 3_000_000, 2000  # from here on, new data is cheaper than learning from old again
FLASH_STEPS, FLASH_INPUTS = 200_000, 64  # it takes three minutes to compile, and only a narrow one is cheap
WON = "it did better than the other family of algorithms in a trial"

Option: TypeAlias = tuple[type[AnyAgent], str]


def ranked_algorithms(task: Task, approach: Approach, has_memory: bool, steps: int, lanes: int) -> list[Option]:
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
    usual: list[Option] = [(CrossQ, reason), (TQC, reason)]
    if task.has_outliers or task.has_penalties:
        return [
            (TQC, f"{reason}; a few rewards are far larger than the rest, and would swamp a squared error"),
            usual[0],
        ]
    if has_image(task.observations) or task.has_goals or task.seen is None:
        return usual[::-1]  # targets steady an encoder that learns, and rewards that are relabelled or unknown
    is_small = spaces.flatdim(task.observations) <= FLASH_INPUTS
    if task.is_about_survival and is_small and task.agents == 1 and steps >= FLASH_STEPS:
        return [(FlashSAC, "actions are continuous and a fall ends the episode, where it is the steadiest"), *usual]
    return usual


def first_allowed(options: list[Option], task: Task, given: Mapping[str, Any], init_algo: str | None) -> Option:
    """If the user's settings rule them all out, the first, which then names the setting that it lacks."""
    if init_algo == FlashSAC.name:  # no other takes its policy
        options = [*options, (FlashSAC, "")]
    obstacles = [_obstacle(algo, task, given, init_algo) for algo, _ in options]
    index = obstacles.index("") if "" in obstacles else 0
    return (options[index][0], obstacles[0]) if index else options[0]


def _obstacle(algo: type[AnyAgent], task: Task, given: Mapping[str, Any], init_algo: str | None) -> str:
    """What the user has asked for that rules `algo` out."""
    if init_algo not in (None, algo.name) and {init_algo, algo.name} & {DQN.name, CrossQ.name, FlashSAC.name}:
        return f"{algo.name}'s networks don't fit a policy from {init_algo}"
    if algo is DQN and task.needs_distribution:
        return "the method needs a distribution of actions, which dqn lacks"
    refused: dict[type[AnyAgent], set[str]] = {
        CrossQ: {"tau", "layer_norm"},
        FlashSAC: {"layer_norm", "reward_scale", "hidden"},  # its hidden means something else
        DQN: {"share_encoder", "critic_lr", "critic_only"},
        PPO: set() if action_kinds(task.actions) == {spaces.Box} else {"noise_color"},
    }
    lacking = given.keys() - (algo.config_class.__dataclass_fields__.keys() - refused.get(algo, set()))
    return f"{algo.name} has no {min(lacking)}" if lacking else ""
