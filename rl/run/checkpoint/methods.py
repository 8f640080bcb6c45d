"""The methods of continual learning by name, and how a checkpoint stores an agent's method and tasks."""

from collections.abc import Mapping
from typing import Any

from rl.agent.agent import AnyAgent
from rl.agent.groups import groups_of
from rl.agent.state.saving import NOTES
from rl.common.settings import Natural, checked
from rl.common.validation import require, suggest
from rl.continual import EWC, L2, MAS, ClonEx, Finetune, Method, PackNet
from rl.continual.method import taken_apart
from rl.envs.recipe import import_user_module

METHODS: dict[str, type[Method]] = {kind.__name__.lower(): kind for kind in (Finetune, L2, EWC, MAS, PackNet, ClonEx)}


def find_method(name: str) -> type[Method]:
    """The class for one of our names, or for `module:Class`."""
    module, _, path = name.rpartition(":")
    if not module:
        hint = suggest(name.lower(), METHODS)
        require(name.lower() in METHODS, f"unknown method {name!r}: {hint}" + ", or module:Class" * (hint[-1] != "?"))
        return METHODS[name.lower()]
    found: Any = import_user_module(module)
    for part in path.split("."):
        require(part in vars(found), f"{module} has no {path}: define it there")
        found = vars(found)[part]
    require(
        isinstance(found, type) and issubclass(found, Method),
        f"{name} is not a method: name a subclass of rl.continual.Method",
    )
    method: type[Method] = found
    return method


def algorithm_of(agent: AnyAgent) -> type[AnyAgent]:
    """The agent's class, without its method or its groups."""
    return taken_apart(type(next(iter(groups_of(agent).values()), agent)))[1]


def describe_method(agent: AnyAgent) -> dict[str, Any]:
    if not isinstance(agent, Method):
        return {}
    if (method := taken_apart(type(agent))[0]) is None:  # the user's own class has both
        return {"task": agent.task}
    names = {kind: name for name, kind in METHODS.items()}
    return {"task": agent.task, "method": names.get(method, f"{method.__module__}:{method.__qualname__}")}


def with_stored_method(description: Mapping[str, Any], algo: type[AnyAgent]) -> type[AnyAgent]:
    if (name := description.get("method")) is None or issubclass(algo, Method):
        return algo
    own = f"{name.rpartition(':')[2]}.on({algo.__name__})"
    require(name in METHODS, f"this agent's method {name} is your own, and code is not stored: give algo={own}")
    return METHODS[name].on(algo)


def with_earlier_tasks(saved_policy: dict[str, Any], agent: AnyAgent) -> dict[str, Any]:
    """Adds the weights that play each earlier task, so that playing one needs neither the method nor its memory."""
    if not isinstance(agent, Method):
        return saved_policy
    earlier = [dict(agent.policy_of(task).state_dict()) for task in range(agent.task)]
    return saved_policy | {NOTES: saved_policy.get(NOTES, {}) | {"earlier_tasks": earlier}}


def policy_of_task(saved_policy: dict[str, Any], task: int | None) -> dict[str, Any]:
    """The saved policy with the weights of `task`. None is the latest."""
    if task is None:
        return saved_policy
    earlier = saved_policy.get(NOTES, {}).get("earlier_tasks")
    require(earlier is not None, "this agent did not train on a sequence of tasks: leave out the task")
    task = checked("task", task, Natural)
    require(task <= len(earlier), f"there is no task {task} in this checkpoint: choose from 0 to {len(earlier)}")
    return saved_policy | (earlier[task] if task < len(earlier) else {})
