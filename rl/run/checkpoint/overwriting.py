"""Tells an agent's own checkpoints, which a save may replace, from those of another."""

import weakref
from pathlib import Path
from typing import Any

import torch

from rl.agent.agent import AnyAgent
from rl.agent.state.saving import policy_weights
from rl.errors import UsageError
from rl.run.checkpoint.format import MANIFEST, open_checkpoint, read_stamped_json
from rl.run.run_folder import BOOKMARKS

_KNOWN: weakref.WeakKeyDictionary[AnyAgent, dict[int, int]] = weakref.WeakKeyDictionary()  # steps by checksum


def remember(folder: Path, agent: AnyAgent) -> None:
    """The checkpoint in `folder` is one that `agent` wrote, or was loaded from."""
    manifest = read_stamped_json(folder / MANIFEST, "plain-rl checkpoint")
    _KNOWN.setdefault(agent, {})[_policy_checksum(manifest)] = manifest["steps"]


def is_anothers(folder: Path, agent: AnyAgent) -> bool:
    """An earlier one of its run is the agent's own, and so is one that another start of the same program wrote."""
    if not (folder / MANIFEST).is_file():
        return False
    try:
        checkpoint = open_checkpoint(folder, only="policy")
    except UsageError:
        return True
    stored = checkpoint.manifest
    if (stored["algo"], stored["seed"]) != (agent.name, agent.seed):
        return True
    known, runs = _KNOWN.get(agent, {}), stored["bookmarks"].keys()
    # One that went on beyond the point where this agent was loaded is a sibling, such as another fine-tuning.
    is_earlier = runs and runs <= BOOKMARKS.get(agent, {}).keys() and stored["steps"] <= min(known.values(), default=-1)
    if is_earlier or _policy_checksum(stored) in known:
        return False
    theirs, own = policy_weights(checkpoint.read("policy")).values(), agent.policy.state_dict().values()
    is_alike = (stored["steps"], stored["config"], len(theirs)) == (agent.steps, agent.config.to_dict(), len(own))
    return not (is_alike and all(torch.equal(one, other.cpu()) for one, other in zip(theirs, own, strict=True)))


def _policy_checksum(manifest: dict[str, Any]) -> int:
    return int(manifest["files"]["policy"]["crc32"])
