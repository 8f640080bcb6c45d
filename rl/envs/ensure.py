"""Turns whatever the user calls an environment into one kind of vector environment."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl.common.limits import require_sizes, within_memory
from rl.common.settings import Count, Natural, Positive, checked
from rl.common.validation import require
from rl.envs.multi_agent.lanes import with_agent_lanes
from rl.envs.recipe import EnvRecipe
from rl.envs.vector.adapters import supersuit
from rl.envs.vector.adapters.gymnasium_vector import GymnasiumVecEnv
from rl.envs.vector.adapters.table import adapt, is_vector
from rl.envs.vector.base import Ownership, VecEnv
from rl.envs.vector.batched import BatchedVecEnv
from rl.envs.vector.local import LocalVecEnv
from rl.envs.vector.workers import WorkerVecEnv
from rl.envs.wrappers.encodable import left_out_message
from rl.envs.wrappers.legacy import as_gymnasium
from rl.errors import UsageError

EnvLike: TypeAlias = Any
"""An id, a factory, a list of factories, an environment, or a vector environment."""

_kept_open: ContextVar[list[BatchedVecEnv] | None] = ContextVar("kept_open", default=None)


def ensure_vec_env(
    env: EnvLike,
    *,
    num_envs: int | None = None,
    workers: int = 0,
    start_method: str | None = None,
    timeout: float = 300.0,
) -> VecEnv:
    """A `gymnasium.vector.VectorEnv` with `get_images()`. Given its own result, returns it.

    `env` is a Gymnasium id, a factory, a list of factories, an environment of the new or the old API, a
    Gymnasium vector environment in any autoreset mode, an SB3-style VecEnv, a batched simulator, or a PettingZoo
    parallel environment, where each agent is a lane. An id or a factory is made `num_envs` times.
    With `workers`, the environments are shared out among that many processes, started by
    `start_method` ("fork" or "spawn"); one that takes over `timeout` seconds to answer is an error.
    Closing the result closes the environments that it made, and leaves open those it was given.
    """
    num_envs = checked("num_envs", num_envs, Count | None)
    result = ensure_copies(env, num_envs, workers=workers, start_method=start_method, timeout=timeout)
    if num_envs not in (None, result.copies, result.num_envs):
        if result is not env:
            result.close()
        fix = "pass an id or a factory"
        if is_source(env):
            fix = "vector environments can't be combined, so give the number to their factory"
        raise UsageError(
            f"num_envs is {num_envs}, but {result.copies} environments were given: {fix}, or set num_envs to None"
        )
    return result


def ensure_copies(
    env: EnvLike, count: int | None, *, workers: int = 0, start_method: str | None = None, timeout: float = 300.0
) -> VecEnv:
    """As `ensure_vec_env`, but `count` applies only to an id or a factory that makes single environments."""
    workers = checked("workers", workers, Natural)
    source = EnvRecipe(id=env) if isinstance(env, str) else env
    parts = list(source) if isinstance(source, list | tuple) else [source]
    parts = [EnvRecipe(id=part) if isinstance(part, str) else part for part in parts]
    require(parts, "the list of environments is empty")
    if is_source(source):
        require_sizes({"num_envs": count, "workers": workers})
        parts *= count or 1
    kept = _kept_open.get()
    for simulator in kept or ():
        if simulator.source == source:
            simulator.closed = False
            return simulator
    if workers:
        require(all(map(is_source, parts)), "workers make their own environments: pass an id or factories")
        factories = [part._bound() if isinstance(part, EnvRecipe) else part for part in parts]
        timeout = checked("timeout", timeout, Positive)
        result = with_agent_lanes(WorkerVecEnv(factories, workers, start_method, timeout))
        result.takes_any_count = is_source(source)
    else:
        result = _in_this_process(parts, are_copies=is_source(source))
    if is_source(source):
        result.source = source
        if kept is not None and isinstance(result, BatchedVecEnv) and result.is_simulator:
            result.is_kept_open = True
            kept.append(result)
    if result is not env and result.properties.left_out:
        warnings.warn(left_out_message(result.properties.left_out), stacklevel=1)
    return result


@contextlib.contextmanager
def simulators_made_once() -> Iterator[None]:
    """In here, a factory's simulator is handed out again, and closing it waits until the end.

    A look at the spaces would otherwise cost minutes, and Isaac Lab can't make a second simulation.
    """
    kept: list[BatchedVecEnv] = []
    token = _kept_open.set(kept)
    try:
        yield
    finally:
        _kept_open.reset(token)
        for simulator in kept:
            simulator.is_kept_open = False
            if simulator.closed:
                simulator.close_extras()


def is_source(env: EnvLike) -> bool:
    """Whether `env` is an id or a factory, from which any number of environments can be made."""
    return isinstance(env, str) or inspect.isclass(env) or (callable(env) and not hasattr(env, "step"))


def _in_this_process(parts: Sequence[Callable[[], Any] | Any], *, are_copies: bool) -> VecEnv:
    envs: list[gym.Env[Any, Any]] = []
    owned = []
    with contextlib.ExitStack() as on_failure:
        for part in within_memory(parts):
            env = part() if is_source(part) else part
            # A factory may hand out an environment that is already in use, as a game has only one.
            is_new = env is not part and hasattr(env, "__dict__") and not Ownership.is_known(env)
            if is_new and hasattr(env, "close") and not inspect.isclass(env):
                on_failure.callback(_close_quietly, env)
            if is_vector(env):
                require(are_copies or len(parts) == 1, "vector environments can't be combined: pass one")
                result = _adapt_vector(env, owned=is_new)
                break
            envs.append(as_gymnasium(env))
            if is_new:
                owned.append(envs[-1])
        else:
            result = with_agent_lanes(LocalVecEnv(envs, owned=owned))
            result.takes_any_count = are_copies and len(owned) == len(envs)
        on_failure.pop_all()
    return result


def _close_quietly(env: Any) -> None:
    with contextlib.suppress(Exception):  # Brax's always fails, which would hide the error that led here
        env.close()


def _adapt_vector(env: Any, *, owned: bool) -> VecEnv:
    if isinstance(env, VecEnv):
        return env
    require(
        not (isinstance(base := getattr(env, "unwrapped", env), AsyncVectorEnv) and base.closed),
        "this AsyncVectorEnv has been closed: have its factory make a new one each time, or pass an open one itself",
    )
    if type(env) is SyncVectorEnv:
        Ownership.of(env)
        return LocalVecEnv(env.envs, owned=env.envs if owned else [])
    if supersuit.is_supersuit(env):
        Ownership.of(env)
        if (inside := supersuit.environments_inside(env)) is None:
            return GymnasiumVecEnv(supersuit.SuperSuitProcesses(env), owned=owned)
        envs = [as_gymnasium(part) for part in inside]
        return with_agent_lanes(LocalVecEnv(envs, owned=envs if owned else []))
    supersuit.require_no_supersuit_inside(env)
    return adapt(env, owned=owned)
