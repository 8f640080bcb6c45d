"""Connects an agent to the compiler."""

import functools
from typing import TYPE_CHECKING

from rl.common.validation import require
from rl.compiling.compiler import ACTING, Compiler

if TYPE_CHECKING:
    from rl.algos.agent import AnyAgent


def make_compiler(agent: "AnyAgent") -> Compiler:
    require(
        has_compilable_step(type(agent)),
        f"{type(agent).__name__} has no step to compile: put @rl.algos.compilable on the method that takes one "
        "gradient step, or turn off compile",
    )
    return Compiler(agent.device, functools.partial(_must_wait, agent), functools.partial(_is_in_background, agent))


def has_compilable_step(algo: "type[AnyAgent]") -> bool:
    members = [item for parent in algo.__mro__ for item in vars(parent).items()]
    return any(hasattr(member, "is_compilable") and name != ACTING for name, member in members)


def fit_compiler_to_data(agent: "AnyAgent") -> None:
    if (compiler := agent._compiler) is not None:
        compiler.forget_graph_counts()
        # Whole episodes leave a last batch of any size, and each size would need a graph.
        compiler.only_rows = (agent.config.batch_size or 0) if agent.data.period is None else None
        agent.data.collector.before_reset = compiler.build_waiting


def _is_in_background(agent: "AnyAgent") -> bool:
    return agent._acting_policy is not None


def _must_wait(agent: "AnyAgent") -> bool:
    """A live episode can't wait for the compiler, and an actor must not run on without its background learner."""
    return _is_in_background(agent) or (agent.data.collector.is_live and not agent.between_episodes)
