"""A sequence's tasks, as its `run.json` holds them."""

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from rl.agent.agent import AnyAgent
from rl.agent.checks import require_same_spaces
from rl.common.limits import require_sizes
from rl.common.settings import Count, checked
from rl.common.validation import require
from rl.envs.ensure import ensure_vec_env
from rl.envs.recipe import EnvRecipe
from rl.errors import UsageError
from rl.eval.evaluate import try_at_random
from rl.run.checkpoint.env_arguments import to_json
from rl.run.checkpoint.format import CHECKPOINTS, Checkpoint
from rl.run.run_folder import RUN_FILE, read_run


class Task(TypedDict):
    env: dict[str, Any]
    steps: int
    alone: NotRequired[dict[str, float]]
    """The mean "reward" and any mean "success" of single-task runs, over their first `steps` steps."""


class Plan(TypedDict):
    tasks: list[Task]
    env_args: dict[str, Any]
    """Those that were given for every task, which a task that is added gets too."""
    final_episodes: int


def stored_recipe(recipe: EnvRecipe) -> dict[str, Any]:
    return recipe.to_dict() | {"args": {name: to_json(value) for name, value in recipe.args.items()}}


def plan_of(run: Mapping[str, Any], folder: Path) -> Plan:
    plan: Any = run["sequence"]
    is_whole = isinstance(plan, dict) and plan.keys() >= Plan.__required_keys__ and isinstance(plan["tasks"], list)
    is_whole = is_whole and all(isinstance(task, dict) and task.keys() >= {"env", "steps"} for task in plan["tasks"])
    require(is_whole, f"{folder / RUN_FILE} has lost some of its 'sequence': restore it from a copy")
    final_episodes = checked("final_episodes", plan["final_episodes"], Count)
    require_sizes({"final_episodes": final_episodes})
    return Plan(tasks=plan["tasks"], env_args=plan["env_args"], final_episodes=final_episodes)


def tasks_beside(checkpoint: Checkpoint) -> list[Task]:
    """Those of the run that a checkpoint is in. Empty for one that was moved, or saved from a loop of the user's."""
    folder = checkpoint.folder.resolve().parent
    if folder.name != CHECKPOINTS or not (folder.parent / RUN_FILE).exists():
        return []
    run = read_run(folder.parent)
    is_its_own = "sequence" in run and run["id"] in checkpoint.manifest["bookmarks"]
    return plan_of(run, folder.parent)["tasks"] if is_its_own else []


def require_tasks_fit(agent: AnyAgent, recipes: Sequence[EnvRecipe], to_try: Container[int]) -> None:
    """Make each task once, so that a mistake in the last one shows before any training.

    The tasks `to_try` must also show that their episodes end. The loop asks that of the agent's own.
    """
    for index, recipe in enumerate(recipes):
        if stored_recipe(recipe) not in map(stored_recipe, [agent.env.source, *recipes[:index]]):
            with naming_task(index, recipe.id), contextlib.closing(ensure_vec_env(recipe)) as env:
                require_same_spaces((agent.policy.observation_space, agent.policy.action_space), env)
                if index in to_try and not agent.data.collector.is_live:
                    try_at_random(env, agent.policy, seed=0)


@contextlib.contextmanager
def naming_task(index: int, env_id: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"task {index}, {env_id}: {error}") from error
