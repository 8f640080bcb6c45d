"""`rl.auto`: look at an environment, choose, and make the agent."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

from rl.agent.agent import AnyAgent
from rl.agent.compiled import compiled_if_it_pays
from rl.agent.demos import DemosLike
from rl.common.goals import has_goal_keys
from rl.common.grids import CodeGrids, find_code_grids, grid_layout, with_code_grids
from rl.common.machine import Device, resolve_device
from rl.common.settings import Count, checked
from rl.common.spaces import space_tree
from rl.common.tree import leaves
from rl.envs.ensure import EnvLike, ensure_copies, simulators_made_once
from rl.envs.recipe import EnvRecipe
from rl.envs.vector.base import VecEnv
from rl.errors import UsageError
from rl.nn.architecture import Networks
from rl.nn.encoders import image_axes
from rl.run.auto.rules import Plan, make_plan
from rl.run.auto.survey import hindsight_obstacle, survey
from rl.run.auto.task import Task

LARGEST_PIXELS, RESIZED_PIXELS, SMALLEST_SIDE = 84 * 84, 64 * 64, 36
PREPROCESSING_REASONS = {
    "resize": "pictures are scaled to {0[0]}x{0[1]}, since an update's cost grows with their pixels",
    "frame_stack": "the last {} frames are stacked, since one shows no motion",
}


class Choice(NamedTuple):
    plan: Plan
    env: EnvLike
    """With any preprocessing that was chosen."""
    preprocessing: dict[str, Any]

    def config(self, algo: type[AnyAgent], given: Mapping[str, Any]) -> Any:
        """For `algo`, which is the plan's or a subclass of it, with the user's settings on top."""
        return algo.config_class.from_dict({**self.plan.settings, **given})

    def explanation(self) -> str:
        return "\n".join([f"auto chose {self.plan.algo.name}:", *(f"- {reason}" for reason in self.plan.reasons)])


@simulators_made_once()
def auto(
    env: EnvLike,
    steps: int,
    *,
    seed: int | None = None,
    device: Device = "cpu",
    networks: Networks | None = None,
    demos: DemosLike | None = None,
    **settings: Any,
) -> AnyAgent:
    """An agent that suits `env` and a run of `steps`, as `rl train auto` makes it. Prints the reasons on stderr.

    `settings` take the place of those that it would choose. It plays a few random episodes first, unless `env` is live.
    """
    choice = choose(env, checked("steps", steps, Count), settings, () if demos is None else PREPROCESSING_REASONS)
    algo = choice.plan.algo
    for name in _settings_replaced_by(networks or Networks()):
        choice.plan.settings.pop(name, None)
    config = choice.config(algo, settings)
    if "compile" not in settings:
        config, _ = compiled_if_it_pays(algo, config, steps, resolve_device(device))
    agent = algo(choice.env, config, seed=seed, device=device, networks=networks, demos=demos)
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
) -> Choice:
    """`given` are the user's settings of the agent, and `kept` the names of preprocessing that is not to be chosen."""
    env, applied = EnvRecipe(env) if isinstance(env, str) else env, {}
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the run itself gives any that matter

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
                env, can_be_copied = lambda: vector, False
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
        seen = None if is_live else survey(vector, may_time=may_time, masks=masks)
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
            seen=seen,
        )
    plan = make_plan(task, steps, given, init_algo)
    plan.reasons.extend([obstacle] if obstacle else [])
    plan.reasons.extend(PREPROCESSING_REASONS[name].format(value) for name, value in applied.items())
    return Choice(plan, env, applied)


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
