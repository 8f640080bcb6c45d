"""Turns what an earlier release stored into today's format, as it is read. The files stay as they are."""

import re
from typing import Any

import numpy as np
import torch

from rl.common.cameras import has_camera
from rl.common.settings import LinearSchedule, setting_to_json
from rl.common.spaces import space_from_json, space_tree
from rl.common.tree import leaves, put, take, tree_map
from rl.common.validation import require
from rl.data.replay.ring import AGE, EPISODE
from rl.data.table import where_rows
from rl.nn.compile_wrappers import plain_name
from rl.nn.optimizer import Adam, parameters_of
from rl.run.checkpoint.old_values import migrate_values

# The rates of the presets in formats 1 and 2 that ended at 0, as (start, steps).
PRESETS_TO_ZERO = {
    "ppo": {(3e-3, 49_152), (2e-3, 131_072), (2e-3, 122_880), (2e-3, 299_008), (2e-3, 960_000)}
    | {(5e-4, 1_000_000), (2.5e-4, 10_000_000)},
    "a2c": {(2e-3, 200_000), (1e-3, 400_000)},
    "dqn": {(5e-3, 60_000), (2e-3, 80_000)},
    "discrete-sac": {(5e-3, 60_000)},
    "sac": {(1e-2, 20_000)},
    "ddpg": {(2e-3, 20_000)},
    "td3": {(3e-3, 20_000), (3e-3, 30_000)},
}
TOWERS = re.compile(r"\btowers(?=\.\d+\.(head|encoder|memory)\b)|((?<=critics\.)|(?<=critics\.network\.))towers\b")
# Data classes that users can get hold of, and so may have kept on an agent.
MOVED_CLASSES = {
    "rl.data.episodes:Episode": "rl.data.collect.episodes:Episode",
    "rl.envs.monitor:Episodes": "rl.envs.episode_files:Episodes",
    "rl.envs.check:Finding": "rl.envs.check.playing:Finding",
    "rl.nn.peers:Peers": "rl.nn.ranks:Ranks",
}


def migrated_description(description: dict[str, Any]) -> dict[str, Any]:
    """Of a checkpoint's manifest, or of a `run.json`."""
    if description["version"] >= 3 or not isinstance(description.get("config"), dict):
        return description
    config = dict(description["config"])
    if description.get("demos"):
        config["demos_from_other_env"] = True  # those of any environment were taken
    for start, steps in _library_rates_to_zero(description.get("algo", ""), config):
        for name in "lr", "critic_lr":
            if config.get(name) == _to_zero(start, steps):
                config[name] = setting_to_json(LinearSchedule(start, 0, steps, float(f"{start / 10:g}")))
    if "observation_space" in description and has_camera(space_from_json(description["observation_space"])):
        config["cameras"] = False  # they were flattened
    return description | {"config": config}


def _library_rates_to_zero(algo: str, config: dict[str, Any]) -> set[tuple[float, int]]:
    """Those of the presets, those that `--init` made of them, and those of `auto`, which its epsilon gives away."""
    rates = PRESETS_TO_ZERO.get(algo, set())
    rates = rates | {(3e-4, steps) for start, steps in rates if config.get("critic_lr") == _to_zero(start, steps)}
    if algo == "dqn" and (steps := int(found[1]) if (found := re.search(r":(\d+)$", str(config.get("lr")))) else 0):
        is_auto = config.get("layer_norm") and config.get("epsilon") == _to_zero(1.0, max(round(0.3 * steps), 1))
        rates |= {(2e-3, steps), (7e-4, steps)} if is_auto else set()
    return rates


def _to_zero(start: float, steps: int) -> Any:
    return setting_to_json(LinearSchedule(start, 0, steps))


def migrated_state(state: Any, manifest: dict[str, Any]) -> Any:
    """Of any of a checkpoint's tensor files."""
    if manifest["version"] >= 3:
        return state
    state = _with_plain_names(state)
    migrate_values(state)
    if data := state.get("data"):
        if "rng" in data:
            data.setdefault("random_since", 0)
        if replay := data.get("replay"):
            _migrate_replay(replay, data["steps"], manifest)
        paused = data.get("paused") or {}
        if rows := paused.pop("rows", None):
            paused["storage"], paused["taken"] = (
                _simulator_rollout(rows, paused["storage"], data["collector"]),
                len(rows),
            )
        for rollout in filter(None, [data.get("rollout"), paused.get("storage")]):
            lengths = np.array(rollout.pop("lengths"))
            rollout["active"] = np.arange(lengths.max())[:, None] < lengths
    return state


def migrate_optimizers(state: Any, attributes: Any, manifest: dict[str, Any]) -> None:
    """Format 1 listed the moments of the trainable parameters, so this needs the new agent's `attributes` too."""
    if manifest["version"] > 1 or not isinstance(attributes, dict | list | tuple):
        return
    for key, part in attributes.items() if isinstance(attributes, dict) else enumerate(attributes):
        if key not in (state if isinstance(state, dict) else range(len(state))):
            continue
        saved = state[key]
        if isinstance(part, Adam):
            numbers = [number for number, each in enumerate(parameters_of(part)) if each.requires_grad]
            require(len(numbers) == len(saved["mean"]), "the saved optimiser has other parameters than this one")
            moments = zip(numbers, saved.pop("mean"), saved.pop("square"), strict=True)
            step = saved.pop("step").float()
            saved["state"] = {n: {"step": step.clone(), "exp_avg": m, "exp_avg_sq": v} for n, m, v in moments}
            saved["param_groups"] = part.state_dict()["param_groups"]
        elif isinstance(saved, dict | list | tuple):
            migrate_optimizers(saved, part, manifest)


def _migrate_replay(replay: dict[str, Any], steps: int, manifest: dict[str, Any]) -> None:
    """Episodes were numbered over all lanes, and only the newest frame of each one's first stack was kept."""
    old = replay["buffer"]
    counts, lanes = old["counts"], len(old["counts"])
    replay.setdefault("filling_since", max(steps - int(counts.sum()), 0))
    replay.setdefault("normalized", replay["seen"])
    if replay["priorities"] is not None:
        replay["priorities"].setdefault("alpha", manifest["config"].get("priority_alpha"))
    new = replay["buffer"] = {"sizes": old["sizes"], "counts": counts, "oldest": np.zeros_like(counts)}
    new |= {
        "has_lost_rows": False,
        "latest": np.full(lanes, -1),
        "next_age": np.zeros(lanes, np.int32),
        "info_layouts": old.get("info_layouts", []),
    }
    if "frames" not in old:
        return
    shape = leaves(space_tree(space_from_json(manifest["observation_space"])), old["frames"])[0].shape
    history = shape[0] if len(shape) == leaves(old["frames"])[0].ndim else 1
    length, numbers, episodes = int(old["sizes"].max()) + history, np.zeros(len(old["age"]), np.int64), []
    for lane, count in enumerate(counts.tolist()):
        rows = np.arange(max(count - length, 0), count) % length * lanes + lane
        begins = (old["age"][rows] == 0) | (np.arange(len(rows)) == 0)
        numbers[rows], new["latest"][lane] = begins.cumsum() - 1, begins.sum() - 1
        episodes.append(old["episode"][rows[begins]])
        if (going_on := old["open_episodes"][lane]) >= 0:
            new["next_age"][lane] = old["episode_lengths"][going_on]
    most = max(map(len, episodes))
    slots = np.stack([np.pad(own, (0, most - len(own))) for own in episodes], axis=1).ravel()
    obs = take(old["first_frames"], slots)
    if history > 1:
        obs = tree_map(lambda frames: frames[:, None].repeat(history, 1), obs)
        if old["padding"] is not None:
            put(obs, np.s_[:, :-1], old["padding"])
        for episode, stack in old.get("first_stacks", {}).items():
            put(obs, slots == episode, stack)
    new |= {"frames": old["frames"], "fields": old["fields"] | {AGE: old["age"], EPISODE: numbers}}
    new["episodes"] = {"obs": obs, "length": old["episode_lengths"][slots]}


def _simulator_rollout(rows: list[Any], storage: dict[str, Any], collector: dict[str, Any]) -> dict[str, Any]:
    """A half-done one was a list of steps, each with notes."""
    for row, following in zip(rows, [*rows[1:], collector], strict=True):
        notes, now = row.pop("rl_notes"), following.get("obs", row["obs"])
        row["next_obs"] = where_rows(row["terminated"] | row["truncated"], notes.get("final_obs", now), now)
        row |= {"next_state": notes["state"]} if "state" in notes else {}
    batch = tree_map(lambda *steps: torch.stack(steps, dim=1).flatten(0, 1), *rows)
    batch["next_value"] = torch.zeros_like(batch["reward"])
    return storage | {"batch": batch, "lengths": [len(rows)] * len(storage["lengths"])}


def _with_plain_names(value: Any) -> Any:
    """The weights inside a `torch.compile` wrapper had its name in theirs, and critics' branches were "towers"."""
    if isinstance(value, dict):
        return {_with_plain_names(key): _with_plain_names(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_plain_names, value))
    if not isinstance(value, str):
        return value
    return MOVED_CLASSES.get(value) or TOWERS.sub("branches", plain_name(value))
