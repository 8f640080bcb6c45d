"""Saves and loads agents and policies."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias, cast, runtime_checkable

import torch

from rl.agent.agent import Agent, AgentConfig, place
from rl.agent.checks import require_same_spaces, stored_settings_pass
from rl.agent.demos import DemosLike
from rl.agent.groups import InGroups, groups_of
from rl.agent.state.saving import (
    NOTES,
    PartsMissing,
    as_constructed,
    load_policy_state,
    policy_alone,
    policy_notes,
    policy_weights,
)
from rl.common.machine import Device, resolve_device
from rl.common.spaces import space_from_json
from rl.common.validation import require
from rl.data.collect.actors import Actor
from rl.envs.ensure import EnvLike
from rl.errors import DivergenceError, UsageError
from rl.files.text import PathLike
from rl.nn.architecture import Architecture, Networks
from rl.nn.compile_wrappers import uncompiled
from rl.nn.group_policies import GroupPolicies
from rl.nn.policies import Policy
from rl.nn.ranks import Ranks
from rl.run.algorithms import BUILT_IN, AnyAgent
from rl.run.checkpoint.description import (
    check_demos,
    describe,
    stored_algorithm,
    stored_config,
    stored_demos,
    stored_env,
    stored_networks,
    stored_preprocessing,
)
from rl.run.checkpoint.format import Checkpoint, find_checkpoint, write_checkpoint
from rl.run.checkpoint.groups import group_checkpoints, is_same, note_origin, policies_to_save, require_players
from rl.run.checkpoint.methods import policy_of_task, with_earlier_tasks
from rl.run.checkpoint.migrations import migrate_optimizers
from rl.run.checkpoint.overwriting import is_anothers, remember
from rl.run.run_folder import BOOKMARKS, RUN_FILE, as_last_told, flushed_bookmarks

Prepare: TypeAlias = Callable[[AnyAgent], object] | None


def save(agent: AnyAgent, path: PathLike, *, save_buffer: bool = True, overwrite: bool = False) -> None:
    """Write a checkpoint to the folder `path`, whole or not at all, with the replay buffer if `save_buffer`.

    It replaces a checkpoint of this agent's, and another agent's only with `overwrite`.
    """
    require(isinstance(agent, Agent), f"save takes the agent, not {type(agent).__name__}: load_policy reads it back")
    require(not Path(path, RUN_FILE).exists(), f"{path} holds a run: save to a folder of its own")
    if not overwrite and agent.peers.any(agent.peers.rank == 0 and is_anothers(Path(path), agent)):
        names = (Path(f"{Path(path).resolve()}-{number}") for number in itertools.count(2))
        free = next(name for name in names if not name.exists())
        agent.peers.barrier()
        save_as(agent, free, save_buffer, agent.peers)  # the error may well end a program that has trained for long
        raise UsageError(
            f"{path} holds another agent's checkpoint, so this one was saved in {free}: "
            "choose another folder, or pass overwrite=True"
        )
    save_as(agent, path, save_buffer, agent.peers)


def save_as(agent: AnyAgent, path: PathLike, buffer: bool, peers: Ranks, **notes: Any) -> None:
    state, groups = agent.state_dict(), groups_of(agent)
    for own, own_state in [(own, state["groups"][name]) for name, own in groups.items()] or [(agent, state)]:
        for name, part in own_state.items():
            if name != "data" and _is_trained(vars(own).get(name)) and not _is_finite(part):
                raise DivergenceError(f"the agent's {name} is no longer finite, so it is not saved: lower lr")
        if not buffer:
            own_state["data"].pop("replay", None)
    description = {"steps": agent.steps, **describe(agent), "bookmarks": flushed_bookmarks(agent), **notes}
    if groups:
        policy = policies_to_save(agent, state["groups"])
    else:
        policy = with_earlier_tasks({**state.pop("policy"), NOTES: policy_notes(agent)}, agent)
    write_checkpoint(path, description, policy, state, peers)
    if peers.rank == 0:
        remember(Path(path), agent)


def load(
    path: PathLike,
    env: EnvLike = None,
    *,
    device: Device = "cpu",
    algo: type[AnyAgent] | str | None = None,
    config: AgentConfig | None = None,
    networks: Networks | None = None,
    distributed: bool = False,
    demos: DemosLike | None = None,
    prepare: Prepare = None,
    players: Mapping[str, Actor] | None = None,
) -> AnyAgent:
    """An agent that trains on from the checkpoint at `path`, or from the latest whole one of the run there.

    Loading runs no code that a file names. So give again whatever was your own code: the `env`, the class as
    `algo`, the `networks`, or a `config` that held functions. A `config` also serves to change settings.
    Demonstrations are read again from where they were. Give `demos` if they were arrays, or have moved or changed.

    `prepare(agent)` is called on the new agent before it gets its state. It makes again what was added after `build`
    and is code, such as a hook, a parametrisation or a scheduler. Whatever it leaves out is taken not to be needed.

    In a game with groups, it is called on each group's agent. `players` gives the scripts again, or replaces others.
    """
    checkpoint = find_checkpoint(path)
    return restore(
        checkpoint,
        as_last_told(Path(path), checkpoint),
        env,
        device,
        algo,
        config,
        networks,
        distributed,
        demos,
        prepare,
        players,
    )


def make_agent(
    description: Mapping[str, Any],
    env: EnvLike,
    device: Device,
    algo: type[AnyAgent] | str | None = None,
    config: Any = None,
    networks: Networks | None = None,
    distributed: bool = False,
    demos: DemosLike | None = None,
) -> AnyAgent:
    """The agent that `description` is of, untrained."""
    algo = stored_algorithm(description, algo, to_train=True)
    if isinstance(config, AgentConfig):  # where it leaves them open, the networks are those that were saved
        stored = description["config"]
        config = config.with_defaults(critic_only=stored.get("critic_only", ()), cameras=stored.get("cameras", True))
        config = config.with_open(config.open_settings - {"critic_only"})
    config, env = config or stored_config(description, algo, to_train=True), stored_env(description, env)
    if algo in BUILT_IN.values():  # a user's class may bring the networks itself
        networks = stored_networks(description, networks)
    parts: dict[str, Any] = {"networks": networks, "demos": stored_demos(description) if demos is None else demos}
    options = {name: part for name, part in parts.items() if part is not None}  # a user's constructor may lack them
    agent = algo(env, config, seed=description["seed"], device=device, distributed=distributed, **options)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(agent.close)
        stored_networks(description, agent.networks)
        check_demos(description, agent, were_given=demos is not None)
        on_failure.pop_all()
    return agent


def restore(
    checkpoint: Checkpoint,
    description: Mapping[str, Any],
    env: EnvLike,
    device: Device,
    algo: type[AnyAgent] | str | None = None,
    config: Any = None,
    networks: Networks | None = None,
    distributed: bool = False,
    demos: DemosLike | None = None,
    prepare: Prepare = None,
    players: Mapping[str, Actor] | None = None,
) -> AnyAgent:
    _require_function(prepare)
    manifest = checkpoint.manifest
    with stored_settings_pass(manifest["config"]):
        agent = make_agent(description, env, device, algo, config, networks, distributed, demos)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(agent.close)
        saved = space_from_json(manifest["observation_space"]), space_from_json(manifest["action_space"])
        require_same_spaces(saved, agent.env)
        _require_same_groups(manifest, agent)
        # The episodes under way go on with the players that began them, or else end as truncated.
        scripts = {name for name, group in manifest.get("groups", {}).items() if group["player"] == "script"}
        seated = {name: actor for name, actor in (players or {}).items() if name in scripts}
        seated |= {name: restore_policy(own, device) for name, own in group_checkpoints(checkpoint, "saved").items()}
        require_players(manifest, seated)
        set_players(agent, seated)
        ranks = len(manifest["files"]) - 1
        require(agent.peers.size in (1, ranks), f"{checkpoint.folder} is of {ranks} ranks: start as many, or one")
        agent.apply_changed_settings(manifest["config"])
        rows = {f"data/{name}": count for name, count in agent.data.room_when_loading().items()}
        state = checkpoint.read(f"state{agent.peers.rank}", rows)
        state["data"] |= {"steps": manifest["steps"] // agent.peers.size, "disposable": True}
        migrate_optimizers(state, vars(agent), manifest)
        for own in groups_of(agent).values() or [agent]:
            if prepare is not None:
                prepare(own)
        with _fitting(checkpoint, prepare):
            agent.load_state_dict({"policy": policy_weights(checkpoint.read("policy")), **state})
        set_players(agent, {name: actor for name, actor in (players or {}).items() if not is_same(actor, seated, name)})
        if agent.peers.size != manifest["world_size"]:
            agent.skip_owed_updates()
        on_failure.pop_all()
    BOOKMARKS[agent] = manifest["bookmarks"]
    remember(checkpoint.folder, agent)
    return agent


def set_players(agent: AnyAgent, players: Mapping[str, Actor]) -> None:
    for name, actor in players.items():
        require(groups_of(agent), f"a player for {name} needs groups: name them, as in --groups {name}=AGENTS")
        cast(InGroups, agent).set_player(name, actor)


def _require_same_groups(manifest: Mapping[str, Any], agent: AnyAgent) -> None:
    then = {name: group["agents"] for name, group in manifest.get("groups", {}).items()}
    now = {name: list(own.env.properties.agents) for name, own in groups_of(agent).items()}
    require(then == now, f"the agent was saved with the groups {then}, and would have {now}: give the same again")


def load_policy(
    path: PathLike,
    *,
    device: Device = "cpu",
    algo: type[AnyAgent] | str | None = None,
    networks: Networks | None = None,
    task: int | None = None,
    prepare: Prepare = None,
) -> Any:
    """The policy alone, which needs no environment. `path` is as for `load`. With groups, index it by their names.

    Of a sequence of tasks, it is the one that plays `task`, counted from 0, or by default the latest.
    `prepare` is as for `load`. The agent that it gets has its networks and optimisers, and no environment.
    """
    return restore_policy(find_checkpoint(path, only="policy"), device, algo, networks, task, prepare)


def restore_policy(
    checkpoint: Checkpoint,
    device: Device,
    algo: type[AnyAgent] | str | None = None,
    networks: Networks | None = None,
    task: int | None = None,
    prepare: Prepare = None,
) -> Any:
    """A `Policy`, or `GroupPolicies`."""
    manifest = checkpoint.manifest
    spaces = space_from_json(manifest["observation_space"]), space_from_json(manifest["action_space"])
    if "groups" in manifest:
        own, others = (group_checkpoints(checkpoint, player).items() for player in ("own", "saved"))
        actors = {name: restore_policy(each, device, algo, networks, task, prepare) for name, each in own}
        actors |= {name: restore_policy(each, device) for name, each in others}
        agents = {name: tuple(group["agents"]) for name, group in manifest["groups"].items()}
        return GroupPolicies(actors, agents, *spaces)
    algo = stored_algorithm(manifest, algo, to_train=False)
    config = stored_config(manifest, algo, to_train=False)
    saved, own_class = policy_of_task(checkpoint.read("policy"), task), algo

    def make(runs_build: bool) -> Policy:
        architecture = Architecture(*spaces, config, stored_networks(manifest, networks))
        policy: Policy = own_class.make_policy(architecture, config)
        built = as_constructed(policy_alone(policy))
        if runs_build:
            agent = own_class.around_policy(policy, architecture, manifest["num_envs"])
            if prepare is not None:
                prepare(agent)
            policy = agent.policy
        with _fitting(checkpoint, prepare):
            if missing := load_policy_state(policy, built, saved):
                raise PartsMissing(missing)
        return uncompiled(policy)

    _require_function(prepare)
    with torch.random.fork_rng(devices=[]), stored_settings_pass(manifest["config"]):
        try:
            policy = make(runs_build=prepare is not None)
        except UsageError as error:
            if prepare is not None or not manifest["custom_class"]:
                raise
            if algo in BUILT_IN.values():
                raise UsageError(
                    f"{error}. If {manifest['custom_class']} makes it, give that as algo=, or --algo"
                ) from None
            policy = make(runs_build=True)  # the user's `build` may change the policy
    policy.preprocessing = stored_preprocessing(manifest)
    note_origin(policy, manifest, saved)
    return place(policy, resolve_device(device)).eval().requires_grad_(False)


def _require_function(prepare: Prepare) -> None:
    require(prepare is None or callable(prepare), f"prepare must be a function of the agent, not {prepare!r}")


@runtime_checkable
class _HasState(Protocol):
    def state_dict(self) -> Any: ...


def _is_trained(part: Any) -> bool:
    """A user's plain tensor, such as a best score so far, may be infinite on purpose."""
    if isinstance(part, dict | list | tuple):
        return any(map(_is_trained, part.values() if isinstance(part, dict) else part))
    return part.requires_grad if isinstance(part, torch.Tensor) else isinstance(part, _HasState)


def _is_finite(part: Any) -> bool:
    if isinstance(part, dict | list | tuple):
        return all(map(_is_finite, part.values() if isinstance(part, dict) else part))
    return not isinstance(part, torch.Tensor) or bool(part.isfinite().all())


@contextlib.contextmanager
def _fitting(checkpoint: Checkpoint, prepare: Prepare) -> Iterator[None]:
    try:
        yield
    except PartsMissing:
        if prepare is None:
            raise
    except RuntimeError as error:
        if "state_dict" not in str(error):
            raise
        detail = " ".join(str(error).split())[:300]
        raise UsageError(
            f"{checkpoint.folder} doesn't fit these networks. Give the ones that it trained with, and make any later "
            f"change to them again with prepare=, or --prepare: {detail}"
        ) from error
