"""Connects an agent to the compiler."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from rl.agent.config import AgentConfig
from rl.agent.core import AnyCore
from rl.common.validation import require
from rl.compiling.backend import obstacle
from rl.compiling.bytecode import digest_of_code
from rl.compiling.compiler import DATA_STEPS, Compiler
from rl.compiling.numbers import this_thread

Method = TypeVar("Method", bound=Callable[..., Any])


def compilable(method: Method) -> Method:
    """Marks an agent's method as a step that `compile=True` turns into one graph, with all that it calls.

    It takes and returns tensors, in any dicts, lists and tuples. If a result carries a gradient, it runs eagerly.
    """

    @functools.wraps(method)
    def wrapper(agent: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiler = agent._compiler
        # Under a user's torch.compile, that would trace the compiler itself.
        if compiler is None or torch.compiler.is_dynamo_compiling() or this_thread.deferred is not None:
            return method(agent, *args, **kwargs)
        return compiler.call(method, agent, args, kwargs)

    vars(wrapper)["is_compilable"] = True
    return cast(Method, wrapper)


def make_compiler(agent: AnyCore) -> Compiler:
    require(
        has_compilable_step(type(agent)),
        f"{type(agent).__name__} has no step to compile: put @rl.algos.compilable on the method that takes one "
        "gradient step, or turn off compile",
    )
    code = f"{digest_of_code(type(agent))} {torch.__version__} {agent.device.type}"
    return Compiler(agent.device, functools.partial(_must_wait, agent), code)


def has_compilable_step(algo: type[AnyCore]) -> bool:
    members = [item for parent in algo.__mro__ for item in vars(parent).items()]
    return any(hasattr(member, "is_compilable") and name not in DATA_STEPS for name, member in members)


def compiler_of(agent: AnyCore) -> Compiler | None:
    return agent._compiler


def gains_from_compiling(algo: type[AnyCore], config: AgentConfig, steps: int, device: torch.device) -> bool:
    """Whether a run of `steps` takes enough gradient steps to win back the half minute that compiling takes."""
    is_long = config.gradient_steps_in(steps) >= config.steps_to_gain_from_compiling
    return is_long and device.type in ("cpu", "cuda") and has_compilable_step(algo)


def compiled_if_it_pays(algo: type[AnyCore], config: Any, steps: int, device: torch.device) -> tuple[Any, str]:
    """The config, and a line that explains it. A class whose config declares `compile` decides for itself."""
    is_ours = config.__dataclass_fields__["compile"] is AgentConfig.__dataclass_fields__["compile"]
    if not is_ours or config.compile or not gains_from_compiling(algo, config, steps, device):
        return config, ""
    if problem := obstacle(device):
        return config, f"{problem}; running eagerly"
    remark = "compiling the gradient step, which pays in a run this long; --no-compile turns that off"
    return dataclasses.replace(config, compile=True), remark


def fit_compiler_to_data(agent: AnyCore) -> None:
    collector = agent.data.collector
    agent._is_live, agent._simulator_step = collector.is_live, collector.traceable_step
    if (compiler := agent._compiler) is not None:
        compiler.forget_graphs()
        # Whole episodes leave a last batch of any size, and each size would need a graph.
        compiler.only_rows = (agent.config.batch_size or 0) if agent.data.period is None else None
        collector.before_reset = compiler.build_waiting
        collector.step_in_one_graph = collector.traceable_step and functools.partial(_in_one_graph, agent)


def simulator_step(agent: AnyCore, *position: Any) -> Any:
    return agent._simulator_step(*position)


def _in_one_graph(agent: AnyCore, *position: Any) -> Any:
    """None leaves acting and the simulator's step to be taken one after the other."""
    if agent._compiler is None or not agent._acts_in_a_graph():
        return None
    return agent._compiler.call(simulator_step, agent, position, {}, or_none=True)


def _must_wait(agent: AnyCore) -> bool:
    return agent.data.collector.is_live and not agent.between_episodes
