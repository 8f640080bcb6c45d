"""`auto` in place of an algorithm's name."""

import argparse
from collections.abc import Callable
from typing import Any

from rl.cli import arguments, starting
from rl.cli.quoting import command_line
from rl.common.limits import require_sizes
from rl.run import launch
from rl.run.algorithms import preset
from rl.run.auto.algorithms import CANDIDATES
from rl.run.auto.choice import PREPROCESSING_REASONS, Choice, choose
from rl.run.auto.rules import DEFAULT_STEPS
from rl.run.checkpoint.format import find_checkpoint
from rl.run.config_file import read_config
from rl.run.train_config import TrainConfig

AUTO = "auto"
HELP = (
    "\nauto plays a few random episodes, and may run short trials. It chooses one of "
    f"{', '.join(algo.name for algo in CANDIDATES)},\nand its settings for --steps (default: {DEFAULT_STEPS:,}), which "
    "count the trials too.\nAny of their settings can be given, and then holds: see rl train ALGO --help."
)


def choice_for(args: argparse.Namespace, adapt: Callable[[Any], Any] = lambda algo: algo) -> Choice:
    """The settings that `adapt` adds to an algorithm, as a sequence's method does, have no say in the choice."""
    file = read_config(args.config, None)
    groups = arguments.setting_groups(*(adapt(algo).config_class for algo in CANDIDATES))
    added = groups[0].keys() - arguments.setting_groups(*(algo.config_class for algo in CANDIDATES))[0].keys()
    groups.append(dict.fromkeys(starting.FLAGS, str))
    agent_flags, env_flags, train_flags, start = arguments.read_setting_flags(args.rest, groups, AUTO)
    TrainConfig.from_dict(file.train | train_flags)  # so that a mistake is found before anything is played
    require_sizes(vars(args))
    preprocessing, steps = file.env | env_flags, args.steps or file.run.get("steps")
    recipe = arguments.recipe_of(args, preprocessing)
    given = {name: value for name, value in (file.agent | agent_flags).items() if name not in added}
    kept = PREPROCESSING_REASONS if start else preprocessing  # a dataset or a policy has its own
    init_algo = None
    if start.get("init"):
        source = find_checkpoint(start["init"], only="policy").manifest
        init_algo, memory = source["algo"], source["config"].get("memory")
        given = ({"memory": memory} if memory else {}) | given
    return choose(
        recipe,
        steps,
        given,
        kept,
        init_algo=init_algo,
        may_time=not launch.is_under_torchrun(),  # each rank chooses for itself, and their clocks would disagree
        is_free=not start and not added,
        needs_distribution=getattr(adapt(CANDIDATES[0]), "needs_distribution", False),
    )


def explanation(choice: Choice, env_id: str) -> str:
    """The reasons, and the choice as flags, which can be edited and given to the algorithm itself."""
    plan, defaults = choice.plan, vars(choice.plan.algo.config_class())
    tuned = {name for name, value in vars(preset(plan.algo, env_id)).items() if value != defaults.get(name)}
    # The algorithm's own command starts from the environment's preset, which the flags must undo.
    undone = {name: defaults[name] for name in sorted(tuned - plan.given.keys() - plan.settings.keys())}
    flags = arguments.setting_flags({"steps": plan.steps} | plan.settings | undone | choice.preprocessing)
    return f"{choice.explanation()}\nas flags, beside your own: {command_line(flags)}"
