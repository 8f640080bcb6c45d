"""Saves and loads agents and policies."""

import contextlib
import math
import shutil
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rl.algos.agent import Agent, AgentConfig, place
from rl.algos.checks import require_same_spaces
from rl.algos.off_policy import OffPolicyAgent
from rl.common.machine import Device, resolve_device
from rl.common.settings import Count, Positive, checked
from rl.common.spaces import space_from_json
from rl.common.validation import require
from rl.data import ReplayBufferDataManager
from rl.envs.ensure import EnvLike
from rl.errors import CheckpointError, DivergenceError, UsageError
from rl.files.text import PathLike
from rl.nn.architecture import Architecture, Networks
from rl.nn.peers import ALONE, Peers
from rl.nn.policies import Policy
from rl.run.algorithms import AnyAgent
from rl.run.checkpoint_format import CHECKPOINTS, Checkpoint, find_checkpoint, numbered_checkpoints, write_checkpoint
from rl.run.description import describe, stored_algorithm, stored_config, stored_env, stored_networks
from rl.run.run_folder import BOOKMARKS, RUN_FILE, flushed_bookmarks, join_run


def save(agent: AnyAgent, path: PathLike, *, save_buffer: bool = True) -> None:
    """Write a checkpoint to the folder `path`, whole or not at all, with the replay buffer if `save_buffer`."""
    require(isinstance(agent, Agent), f"save takes the agent, not {type(agent).__name__}: load_policy reads it back")
    require(not Path(path, RUN_FILE).exists(), f"{path} holds a run: save to a folder of its own")
    save_as(agent, path, save_buffer, agent.peers)


def save_as(agent: AnyAgent, path: PathLike, buffer: bool, peers: Peers, **notes: Any) -> None:
    state = agent.state_dict()
    for name, part in state.items():
        if name != "data" and _is_trained(getattr(agent, name, None)) and not _is_finite(part):
            raise DivergenceError(f"the agent's {name} is no longer finite, so it is not saved: lower lr")
    if not buffer:
        state["data"].pop("replay", None)
    description = {"steps": agent.steps, **describe(agent), "bookmarks": flushed_bookmarks(agent), **notes}
    write_checkpoint(path, description, state.pop("policy"), state, peers)


def load(
    path: PathLike,
    env: EnvLike = None,
    *,
    device: Device = "cpu",
    algo: type[AnyAgent] | None = None,
    config: AgentConfig | None = None,
    networks: Networks | None = None,
    distributed: bool = False,
) -> AnyAgent:
    """An agent that trains on from the checkpoint at `path`, or from the latest whole one of the run there.

    Loading runs no code that a file names. So give again whatever was your own code: the `env`, the class as
    `algo`, the `networks`, or a `config` that held functions. A `config` also serves to change settings.
    """
    return restore(find_checkpoint(path), env, device, algo, config, networks, distributed)


def restore(
    checkpoint: Checkpoint,
    env: EnvLike,
    device: Device,
    algo: type[AnyAgent] | None = None,
    config: Any = None,
    networks: Networks | None = None,
    distributed: bool = False,
) -> AnyAgent:
    manifest = checkpoint.manifest
    algo = stored_algorithm(manifest, algo, to_train=True)
    config = config or stored_config(manifest, algo, to_train=True)
    env, networks = stored_env(manifest, env), stored_networks(manifest, networks)
    agent = algo(env, config, seed=manifest["seed"], device=device, networks=networks, distributed=distributed)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(agent.close)
        require_same_spaces(
            agent.policy, space_from_json(manifest["observation_space"]), space_from_json(manifest["action_space"])
        )
        ranks = len(manifest["files"]) - 1
        require(agent.peers.size in (1, ranks), f"{checkpoint.folder} is of {ranks} ranks: start as many, or one")
        buffer = agent.data.buffer if isinstance(agent.data, ReplayBufferDataManager) else None
        rows = None if buffer is None else {"data/replay/buffer/frames": buffer.ring.rows}
        state = checkpoint.read(f"state{agent.peers.rank}", rows)
        state["data"]["steps"] = manifest["steps"] // agent.peers.size
        if buffer is not None and "replay" not in state["data"]:
            warnings.warn(
                f"{checkpoint.folder} has no replay buffer, so the resume is not exact: it refills", stacklevel=3
            )
        with _fitting(checkpoint):
            agent.load_state_dict({"policy": checkpoint.read("policy"), **state})
        if isinstance(agent, OffPolicyAgent) and agent.peers.size != manifest["world_size"]:
            agent.skip_owed_updates()
        on_failure.pop_all()
    BOOKMARKS[agent] = manifest["bookmarks"]
    return agent


def load_policy(
    path: PathLike, *, device: Device = "cpu", algo: type[AnyAgent] | None = None, networks: Networks | None = None
) -> Policy:
    """The policy alone, which needs no environment. `path` is as for `load`."""
    return restore_policy(find_checkpoint(path, only="policy"), device, algo, networks)


def restore_policy(
    checkpoint: Checkpoint, device: Device, algo: type[AnyAgent] | None = None, networks: Networks | None = None
) -> Policy:
    manifest = checkpoint.manifest
    algo = stored_algorithm(manifest, algo, to_train=False)
    config = stored_config(manifest, algo, to_train=False)
    spaces = space_from_json(manifest["observation_space"]), space_from_json(manifest["action_space"])
    with torch.random.fork_rng(devices=[]):
        policy: Policy = algo.make_policy(Architecture(*spaces, config, stored_networks(manifest, networks)), config)
    with _fitting(checkpoint):
        policy.load_state_dict(checkpoint.read("policy"))
    return place(policy, resolve_device(device)).eval().requires_grad_(False)


class Checkpointer:
    """Keeps an agent's latest few checkpoints in the folder `out`, where `load(out)` finds them.

    One is due every `period` steps, and after `seconds` without one. A folder that holds another agent's run
    is refused.
    """

    def __init__(
        self,
        agent: AnyAgent,
        out: PathLike,
        *,
        period: int | None = None,
        seconds: float | None = 300.0,
        keep: int = 3,
        save_buffer: bool = True,
    ) -> None:
        self._agent, self._folder, self._buffer = agent, Path(out), save_buffer
        self._period: int | None = checked("period", period, Count | None)
        self._seconds: float | None = checked("seconds", seconds, Positive | None)
        self._keep: int = checked("keep", keep, Count)
        if agent.peers.rank == 0:
            join_run(self._folder, agent)
        self.saved_steps, self._saved_time = agent.steps, time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether it is time to `save`."""
        by_steps = self._period is not None and self._agent.steps // self._period > self.saved_steps // self._period
        by_time = self._seconds is not None and time.monotonic() - self._saved_time >= self._seconds
        return self._agent.peers.any(by_steps or by_time)

    def save(self) -> None:
        """Write a checkpoint, and delete the oldest beyond `keep`."""
        agent, folder = self._agent, self._folder / CHECKPOINTS
        with agent.data.collector.stopwatch.measure("logging"):
            if agent.peers.rank == 0:
                for leftover in folder.glob(".*.partial"):
                    shutil.rmtree(leftover)
            save_as(agent, folder / f"{agent.steps:010d}", self._buffer, agent.peers)
            if agent.peers.rank == 0:
                earlier = [path for path in numbered_checkpoints(folder) if int(path.name) <= agent.steps]
                for old in earlier[: -self._keep]:
                    # Renamed first, so that a kill leaves no half-deleted one.
                    shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))
        self.saved_steps, self._saved_time = agent.steps, time.monotonic()

    def save_if_best(self, score: float) -> None:
        """Keep the agent as `out/best`, without its replay buffer, unless a higher score is there."""
        best, score = self._folder / "best", checked("score", score, float)
        with self._agent.data.collector.stopwatch.measure("logging"):
            with contextlib.suppress(CheckpointError):
                if find_checkpoint(best, only="policy").manifest.get("score", -math.inf) > score:
                    return
            save_as(self._agent, best, False, ALONE, score=score)


def _is_trained(part: Any) -> bool:
    """A user's plain tensor, such as a best score so far, may be infinite on purpose."""
    if isinstance(part, dict | list | tuple):
        return any(map(_is_trained, part.values() if isinstance(part, dict) else part))
    return hasattr(part, "state_dict") or getattr(part, "requires_grad", False)


def _is_finite(part: Any) -> bool:
    if isinstance(part, dict | list | tuple):
        return all(map(_is_finite, part.values() if isinstance(part, dict) else part))
    return not isinstance(part, torch.Tensor) or bool(part.isfinite().all())


@contextlib.contextmanager
def _fitting(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "state_dict" not in str(error):
            raise
        detail = " ".join(str(error).split())[:300]
        raise UsageError(
            f"{checkpoint.folder} doesn't fit these networks; give the ones it trained with: {detail}"
        ) from error
