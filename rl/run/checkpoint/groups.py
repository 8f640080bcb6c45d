"""How a checkpoint holds a game's groups. Its policy file has whatever plays each, be that another run's policy."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rl.agent.agent import AnyAgent
from rl.agent.groups import groups_of
from rl.agent.state.saving import NOTES, policy_notes
from rl.common.validation import require
from rl.nn.group_policies import own_actor
from rl.nn.policies import Policy
from rl.run.checkpoint.format import Checkpoint

POLICY_KEYS = (
    *("algo", "custom_class", "class_path", "custom_policy", "custom_networks", "config"),
    *("env", "preprocessing", "num_envs", "observation_space", "action_space"),
)
_ORIGINS: weakref.WeakKeyDictionary[Policy, tuple[dict[str, Any], dict[str, Any]]] = weakref.WeakKeyDictionary()


def note_origin(policy: Policy, manifest: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """So that a loaded policy can be stored with a run in which it plays. One that needs code counts as a script."""
    if not (manifest["custom_policy"] or manifest["custom_networks"]):
        notes = {key: note for key, note in saved.get(NOTES, {}).items() if key != "earlier_tasks"}
        _ORIGINS[policy] = _about_policy(manifest), notes


def describe_groups(agent: AnyAgent, describe: Callable[[AnyAgent], dict[str, Any]]) -> dict[str, Any]:
    """Each group's "player" is its "own" policy, a "saved" one, or a "script", which alone has no "policy"."""
    groups = {}
    for name, own in groups_of(agent).items():
        actor, group = agent.policy[name], {"agents": list(own.env.properties.agents)}
        if actor is own.policy:
            groups[name] = {**group, "player": "own", "policy": _about_policy(describe(own))}
        elif isinstance(actor, Policy) and actor in _ORIGINS:
            groups[name] = {**group, "player": "saved", "policy": _ORIGINS[actor][0]}
        else:
            groups[name] = {**group, "player": "script"}
    return {"groups": groups} if groups else {}


def policies_to_save(agent: AnyAgent, states: Mapping[str, Any]) -> dict[str, Any]:
    """`states` are those of the groups' agents."""
    saved: dict[str, Any] = {NOTES: {}}
    for name, own in groups_of(agent).items():
        if (actor := agent.policy[name]) is own.policy or (isinstance(actor, Policy) and actor in _ORIGINS):
            weights = states[name]["policy"] if actor is own.policy else actor.state_dict()
            saved |= {f"{name}.{key}": weight for key, weight in weights.items()}
            saved[NOTES][name] = policy_notes(own) if actor is own.policy else _ORIGINS[actor][1]
    return saved


def is_same(actor: Any, seated: Mapping[str, Any], name: str) -> bool:
    """Whether `actor` plays that group already, as when a command names a saved policy again."""
    pair: tuple[Any, Any] = own_actor(actor, name), seated.get(name)
    if not all(isinstance(each, Policy) for each in pair):
        return pair[0] is pair[1]
    new, old = (each.state_dict() for each in pair)
    return new.keys() == old.keys() and all(torch.equal(new[key].cpu(), old[key].cpu()) for key in new)


def require_players(description: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name, group in description.get("groups", {}).items():
        require(
            group["player"] == "own" or name in known,
            f"the {group['player']} player of the group {name} isn't stored: give it again, with --player "
            f"{name}={'MODULE:FUNCTION' if group['player'] == 'script' else 'RUN'}, or players={{{name!r}: actor}}",
        )


@dataclass(frozen=True)
class GroupCheckpoint(Checkpoint):
    """Reads like a checkpoint of one group's policy alone."""

    whole: Checkpoint
    name: str

    def read(self, part: str, rows: Mapping[str, int] | None = None) -> Any:
        saved, prefix = self.whole.read(part), f"{self.name}."
        weights = {key.removeprefix(prefix): weight for key, weight in saved.items() if key.startswith(prefix)}
        return weights | {NOTES: saved[NOTES][self.name]}


def group_checkpoints(checkpoint: Checkpoint, *players: str) -> dict[str, GroupCheckpoint]:
    """Of the groups that have one of these kinds of player."""
    groups = checkpoint.manifest.get("groups", {})
    return {
        name: GroupCheckpoint(checkpoint.folder, group["policy"], checkpoint, name)
        for name, group in groups.items()
        if group["player"] in players
    }


def _about_policy(description: Mapping[str, Any]) -> dict[str, Any]:
    return {key: description[key] for key in POLICY_KEYS if key in description}
