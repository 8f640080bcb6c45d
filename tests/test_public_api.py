"""A released name, parameter, default, flag or route may never change. Running this file adds new ones."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import json
import operator
import pkgutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import rl
from rl.cli.arguments import WRAPPER_SETTINGS, flag
from rl.cli.main import make_parser
from rl.run.algorithms import ALGORITHMS
from rl.run.train import TrainConfig

SNAPSHOT = Path(__file__).with_name("public_api.json")


def public_objects():
    names = ["rl", *(module.name for module in pkgutil.walk_packages(rl.__path__, "rl."))]
    for name in names:
        source = Path(importlib.util.find_spec(name).origin).read_text()
        if "\n__all__ = " in source:
            module = importlib.import_module(name)
            yield from ((f"{name}.{member}", getattr(module, member)) for member in module.__all__)


def is_code(value):
    return inspect.isfunction(value) or (inspect.isclass(value) and value.__module__.startswith("rl."))


def public_members(kind):
    own = [parent for parent in reversed(kind.__mro__) if parent.__module__.startswith("rl.")]
    fields = getattr(kind, "__dataclass_fields__", {})
    return {
        name: member for parent in own for name, member in vars(parent).items() if name[0] != "_" and name not in fields
    }


def parameters(function):
    """Each parameter's position, kind and default."""
    found = {}
    for index, item in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if item.kind is item.KEYWORD_ONLY else f"{item.kind.name.lower()} {index}"
        if item.kind in (item.VAR_KEYWORD, item.VAR_POSITIONAL):
            found[item.name] = f"{item.kind.name.lower()} = any"
        else:
            found[item.name] = place if item.default is item.empty else f"{place} = {item.default!r}"
    return found


def current_api():
    api = {}
    for name, value in public_objects():
        if not is_code(value):
            api[name] = {}
            continue
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        api[name] = (
            dict.fromkeys((parent.__name__ for parent in value.__mro__), "base = any")
            if is_error
            else parameters(value)
        )
        for member_name, member in public_members(value).items() if inspect.isclass(value) else ():
            function = getattr(member, "__func__", member)
            api[f"{name}.{member_name}"] = parameters(function) if inspect.isfunction(function) else {}
    (commands,) = [action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        positional = [action for action in parser._actions if not action.option_strings]
        api[f"rl {command}"] = {action.dest: f"positional {index}" for index, action in enumerate(positional)} | {
            flag: "flag" if action.required else f"flag = {str(action.default)!r}"
            for action in parser._actions
            for flag in action.option_strings
        }
    for name, algo in ALGORITHMS.items():
        api[f"rl train {name}"] = setting_flags(algo.config_class.__dataclass_fields__)
    api["rl train"] |= setting_flags(WRAPPER_SETTINGS) | setting_flags(TrainConfig.__dataclass_fields__)
    api["rl.train"] |= parameters(TrainConfig)
    return api | host_routes()


def setting_flags(fields):
    return dict.fromkeys(map(flag, fields), "flag = the preset's")


def host_routes():
    from rl.envs.screen.api import make_app
    from rl.envs.screen.profile_file import load_profile

    rules = make_app(load_profile("elden-ring"), "token", None, Mock()).url_map.iter_rules()
    return {f"{method} {rule.rule}": {} for rule in rules for method in sorted(rule.methods - {"HEAD", "OPTIONS"})}


def breaks(released, current):
    for name, old in released.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        for key in old.keys() | current[name].keys():
            was, now = old.get(key), current[name].get(key)
            if was != now and (was is not None or " = " not in now):
                yield f"{name}: {key} was {was} and is now {now}"


def test_the_documented_attributes_exist():
    """These are made in `__init__` or belong to unlisted classes, where the snapshot can't see them."""
    shared = "config device env.get_images generator peers policy.actions.size policy.actor seed"
    shared += " data.env data.nenv data.steps"
    on_policy = "optimizer data.storage.lengths policy.evaluate"
    actor_critic = "actor_optimizer critic_optimizer critics.encoder critics.towers target_critics.network"
    actor_critic += " data.buffer.n data.buffer.buffers"
    own = {"ppo": on_policy, "a2c": on_policy, "dqn": "optimizer target data.buffer.n"}
    own |= dict.fromkeys(["sac", "tqc", "discrete-sac"], f"{actor_critic} log_temperature")
    own["crossq"] = own["sac"].replace("target_critics.network", "")
    for name, algo in ALGORITHMS.items():
        agent = algo("CartPole-v1" if name in ("dqn", "discrete-sac") else "Pendulum-v1", seed=0)
        found = operator.attrgetter(*shared.split(), *own.get(name, actor_critic).split())(agent)
        assert all(value is not None for value in found)


def test_nothing_released_has_changed():
    assert not list(breaks(json.loads(SNAPSHOT.read_text()), current_api()))


def test_a_copy_of_an_algorithm_or_an_example_imports_only_public_names():
    public = {name for name, _ in public_objects()}
    examples = (SNAPSHOT.parents[1] / "examples").glob("*.py")
    for path in [*map(inspect.getfile, ALGORITHMS.values()), *examples]:
        imports = [node for node in ast.walk(ast.parse(Path(path).read_text())) if isinstance(node, ast.ImportFrom)]
        names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
        assert not {name for name in names if name.startswith("rl.")} - public, path


def test_nothing_is_public_by_accident():
    assert current_api() == json.loads(SNAPSHOT.read_text()), "if it is meant, run python -m tests.test_public_api"


@pytest.mark.parametrize(
    ("function", "is_break"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=2: 0, True),
        (lambda a, c=0, b=1: 0, True),
        (lambda a, b=1, *, c: 0, True),
        (lambda a: 0, True),
    ],
)
def test_a_break_is_told_from_an_addition(function, is_break):
    assert any(breaks({"f": parameters(lambda a, b=1: 0)}, {"f": parameters(function)})) == is_break


def test_every_public_name_is_documented():
    missing = []
    for name, value in public_objects():
        if not is_code(value):
            continue
        if not value.__doc__ or (dataclasses.is_dataclass(value) and value.__doc__.startswith(f"{value.__name__}(")):
            missing.append(name)
        for member_name, member in public_members(value).items() if inspect.isclass(value) else ():
            is_method = isinstance(member, property | classmethod) or inspect.isfunction(member)
            if is_method and not inspect.getdoc(getattr(value, member_name)):
                missing.append(f"{name}.{member_name}")
    assert not missing


if __name__ == "__main__":
    if broken := list(breaks(json.loads(SNAPSHOT.read_text()), current_api())):
        raise SystemExit("\n".join(broken))
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(current_api().items())]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
