"""`rl.auto`: look at an environment, choose, and make the agent."""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl.agent.agent import AnyAgent
from rl.agent.compiled import compiled_if_it_pays
from rl.agent.demos import DemosLike
from rl.common.goals import has_goal_keys
from rl.common.grids import CodeGrids, find_code_grids, grid_layout, with_code_grids
from rl.common.machine import Device, resolve_device
from rl.common.settings import Count, Natural, checked
from rl.common.spaces import space_tree
from rl.common.tree import leaves
from rl.envs.ensure import EnvLike, ensure_copies, simulators_made_once
from rl.envs.recipe import EnvRecipe
from rl.envs.vector.base import VecEnv
from rl.errors import UsageError
from rl.nn.architecture import Networks
from rl.nn.encoders import image_axes
from rl.run.auto.plan import Approach, Plan
from rl.run.auto.rules import DEFAULT_STEPS, default_steps, make_plan
from rl.run.auto.survey import hindsight_obstacle, survey
from rl.run.auto.task import SMALLEST_SIDE, Task
from rl.run.auto.trials import Trial, Trials, first_approach, trial_steps
from rl.run.run_folder import CHOICES

LARGEST_PIXELS, RESIZED_PIXELS = 84 * 84, 64 * 64
PREPROCESSING_REASONS = {
    "resize": "pictures are scaled to {0[0]}x{0[1]}, since an update's cost grows with their pixels",
    "frame_stack": "the last {} frames are stacked, since one shows no motion",
}


@dataclass(frozen=True)
class Choice:
    task: Task
    budget: int
    """The steps of the trials and the run together."""
    given: Mapping[str, Any]
    init_algo: str | None
    is_free: bool
    approach: Approach
    env: EnvLike
    """With any preprocessing that was chosen."""
    preprocessing: dict[str, Any]
    remarks: list[str]
    trials: Sequence[Trial] = ()

    @functools.cached_property
    def plan(self) -> Plan:
        return self._plan_for(self.approach, self.budget - sum(trial.steps for trial in self.trials))

    @property
    def has_room_for_trials(self) -> bool:
        return self.is_free and trial_steps(self.task, self.budget) > 0

    def after_trials(self, seed: int, device: Device, say: Callable[[str], None]) -> "Choice":
        # Its own agent would close the environment of a factory that has only one to give.
        env = self.env.vector if isinstance(self.env, _TakenOver) else self.env
        seed = int(np.random.SeedSequence([seed, 3]).generate_state(1)[0] // 2)

        def make(plan: Plan) -> AnyAgent:
            config = plan.algo.config_class.from_dict({**plan.settings, **self.given, "compile": False})
            return plan.algo(env, config, seed=seed, device=device)

        trials = Trials(self.task, self.budget, self._plan_for, make, lambda line: say(f"auto: {line}"))
        with _quietly_on_one_thread():
            return dataclasses.replace(self, approach=trials.best_approach(self.approach), trials=trials.done)

    def config(self, algo: type[AnyAgent], given: Mapping[str, Any]) -> Any:
        """For `algo`, which is the plan's or a subclass of it, with the user's settings on top."""
        return algo.config_class.from_dict({**self.plan.settings, **given})

    def reasons(self) -> list[str]:
        spent = self.budget - self.plan.steps
        cost = f"trials took {spent:,} of the {self.budget:,} steps, which leaves {self.plan.steps:,} for the run"
        return [*self.plan.reasons, *[cost] * bool(spent), *self.remarks]

    def explanation(self) -> str:
        return "\n".join([f"auto chose {self.plan.algo.name}:", *(f"- {reason}" for reason in self.reasons())])

    def evidence(self) -> dict[str, Any]:
        """What run.json keeps of the choice."""
        seen = self.task.seen
        return {
            "budget": self.budget,
            "steps": self.plan.steps,
            "algo": self.plan.algo.name,
            "settings": self.plan.stored_settings() | self.preprocessing,
            "reasons": self.reasons(),
            "survey": seen and seen.to_dict(),
            "history": self.approach.history._asdict(),
            "trials": [trial.to_dict() for trial in self.trials],
        }

    def _plan_for(self, approach: Approach, steps: int) -> Plan:
        return make_plan(self.task, approach, steps, self.budget, self.given, self.init_algo)


@dataclass(frozen=True)
class _TakenOver:
    """A factory for the vector environment that the survey played."""

    vector: VecEnv

    def __call__(self) -> VecEnv:
        return self.vector


@simulators_made_once()
def auto(
    env: EnvLike,
    steps: int,
    *,
    seed: int | None = None,
    device: Device | None = None,
    networks: Networks | None = None,
    demos: DemosLike | None = None,
    **settings: Any,
) -> AnyAgent:
    """An agent that suits `env` and a run of `steps`, as `rl train auto` makes it. Prints the reasons on stderr.

    `settings` take the place of those that it would choose. Unless `env` is live, it plays a few random episodes
    first, and may run short trials. `rl.train(agent, steps)` then takes the steps that those have left.
    """
    seed = checked("seed", int(np.random.default_rng().integers(2**31)) if seed is None else seed, Natural)
    kept = () if demos is None else PREPROCESSING_REASONS
    choice = choose(env, checked("steps", steps, Count), settings, kept, is_free=demos is None and networks is None)
    device = resolve_device(device or choice.task.device or "cpu")
    if choice.has_room_for_trials:
        choice = choice.after_trials(seed, device, functools.partial(print, file=sys.stderr))
    algo = choice.plan.algo
    for name in _settings_replaced_by(networks or Networks()):
        choice.plan.settings.pop(name, None)
    config = choice.config(algo, settings)
    if "compile" not in settings:
        lanes = (config.num_envs or choice.task.fixed_copies or 1) * choice.task.agents
        cost, _ = compiled_if_it_pays(algo, dataclasses.replace(config, num_envs=lanes), choice.plan.steps, device)
        config = choice.config(algo, settings | {"compile": cost.compile})
    agent = algo(choice.env, config, seed=seed, device=device, networks=networks, demos=demos)
    CHOICES[agent] = choice.evidence()
    print(choice.explanation(), file=sys.stderr)
    return agent


def choose(
    env: EnvLike,
    steps: int | None,
    given: Mapping[str, Any],
    kept: Collection[str] = (),
    *,
    init_algo: str | None = None,
    may_time: bool = True,
    is_free: bool = True,
    needs_distribution: bool = False,
) -> Choice:
    """The choice before any trial.

    `given` are the user's settings of the agent, and `kept` the names of preprocessing that is not to be chosen.
    Without `is_free` there is no memory and no trial, as for a run that has demonstrations or a policy to start from.
    """
    env, applied = EnvRecipe(env) if isinstance(env, str) else env, {}
    with contextlib.ExitStack() as stack, _quietly_on_one_thread():

        def opened(source: EnvLike) -> VecEnv:
            copy = ensure_copies(source, 1)
            return copy if copy is source else stack.enter_context(contextlib.closing(copy))

        vector = opened(env)
        is_live = bool(vector.metadata.get("live"))
        grids = checked("code_grids", given.get("code_grids", code_grids_of(vector)), CodeGrids, parse=True)
        can_be_copied = vector.takes_any_count and not is_live
        if not isinstance(env, EnvRecipe):
            if vector.takes_any_count and (is_live or not opened(env).takes_any_count):
                stack.pop_all()  # the factory may have only this one to give, so the agent takes it over
                env, can_be_copied = _TakenOver(vector), False
        elif can_be_copied and not grids:
            changes = {name: value for name, value in _preprocessing(vector).items() if name not in kept}
            if changes := {name: value for name, value in changes.items() if vars(env)[name] is None}:
                stack.close()
                with contextlib.suppress(UsageError):  # pictures that the wrappers don't take stay as they are
                    opened(changed := dataclasses.replace(env, **changes))
                    env, applied = changed, changes
                stack.close()
                vector = opened(env)
        space = vector.single_observation_space
        masks = checked("use_action_masks", given.get("use_action_masks", True), bool, parse=True)
        seen = None if is_live else survey(vector, steps or DEFAULT_STEPS, may_time=may_time, masks=masks)
        has_goals = has_goal_keys(space) and vector.properties.has_goals
        obstacle = hindsight_obstacle(vector, seen, masks) if has_goals and "hindsight" not in given else ""
        task = Task(
            observations=with_code_grids(space, grids),
            actions=vector.single_action_space,
            code_grids=grids,
            stacked_frames=vector.properties.stack_size or 1,
            has_goals=has_goals and not obstacle,
            agents=len(vector.properties.agents) or 1,
            fixed_copies=None if can_be_copied else vector.copies,
            device=vector.properties.device,
            seen=seen,
            needs_distribution=needs_distribution,
        )
        approach = first_approach(task, may_remember=is_free)
    remarks = [obstacle] * bool(obstacle) + [PREPROCESSING_REASONS[name].format(applied[name]) for name in applied]
    return Choice(task, steps or default_steps(task, given), given, init_algo, is_free, approach, env, applied, remarks)


@contextlib.contextmanager
def _quietly_on_one_thread() -> Iterator[None]:
    """The run itself gives any warning that matters. Results depend on the thread count, and a choice shouldn't."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_num_threads(threads)


def code_grids_of(env: VecEnv) -> CodeGrids:
    """The setting that suits a few first observations. Nothing is reset unless the space has a small grid."""
    if env.metadata.get("live") or env.properties.device is not None:
        return False
    starts = (start.obs for seed in range(4) for start in env.sample_starts(seed))
    return find_code_grids(env.single_observation_space, starts)


def _settings_replaced_by(networks: Networks) -> list[str]:
    of_heads, of_encoder = ["hidden", "activation", "layer_norm"], ["image_features", "bfloat16", "code_grids"]
    return of_heads * (networks.actor is not None) + of_encoder * (networks.encoder is not None)


def _preprocessing(env: VecEnv) -> dict[str, Any]:
    space, changes = env.single_observation_space, dict[str, Any]()
    layouts = [grid_layout(leaf.shape) for leaf in leaves(space_tree(space)) if image_axes(leaf)]
    if not layouts:
        return changes
    planes, height, width, channels = max(layouts, key=lambda layout: layout[1] * layout[2])
    if height * width > LARGEST_PIXELS:
        factor = (RESIZED_PIXELS / (height * width)) ** 0.5
        changes["resize"] = tuple(max(4 * round(side * factor / 4), SMALLEST_SIDE) for side in (height, width))
    is_one_frame = isinstance(space, spaces.Box) and not env.properties.stack_size and planes * channels in (1, 3)
    if is_one_frame and min(height, width) >= SMALLEST_SIDE:
        changes["frame_stack"] = 4 if planes * channels == 1 else 2
    return changes
