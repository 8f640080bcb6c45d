"""`--player`, which lets a saved policy or a script play a group."""

import argparse
from pathlib import Path

from rl.agent.agent import AnyAgent
from rl.common.machine import Device
from rl.common.validation import require
from rl.data.collect.actors import Actor
from rl.envs.recipe import import_user_module
from rl.run.checkpoint.agents import load_policy
from rl.run.checkpoint.description import describe


def add_flag(parser: argparse.ArgumentParser) -> None:
    text = "let a run's policy, or a function of a batch of observations, play a group; may be repeated"
    parser.add_argument("--player", action="append", default=[], metavar="GROUP=RUN|MODULE:FUNCTION", help=text)


def flags_of(args: argparse.Namespace) -> list[str]:
    return [f"--player={pair}" for pair in args.player]


def script_flags(agent: AnyAgent) -> list[str]:
    """What a resume needs again."""
    scripts = [name for name, group in describe(agent).get("groups", {}).items() if group["player"] == "script"]
    paths = {
        name: f"{agent.policy[name].__module__}:{getattr(agent.policy[name], '__name__', 'FUNCTION')}"
        for name in scripts
    }
    return [f"--player={name}={path}" for name, path in paths.items()]


def players_of(args: argparse.Namespace, device: Device) -> dict[str, Actor]:
    found: dict[str, Actor] = {}
    for pair in args.player:
        name, _, source = pair.partition("=")
        require(name and source, f"--player takes GROUP=RUN or GROUP=MODULE:FUNCTION, not {pair!r}")
        require(name not in found, f"--player names {name} twice: leave one out")
        module, _, function = source.rpartition(":")
        if Path(source).exists() or not (module and function.isidentifier()):
            found[name] = load_policy(source, device=device)
        else:
            found[name] = getattr(import_user_module(module), function, None)  # type: ignore[assignment]
            require(callable(found[name]), f"{module} has no function {function}: define it there")
    return found
