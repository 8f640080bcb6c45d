"""When an agent is loaded with other settings than it was saved with, each takes effect or is refused."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from rl.agent.config import AgentConfig
from rl.agent.core import AnyCore
from rl.agent.optimizers import configured_optimizers, optimizers_of
from rl.common.settings import CUSTOM_FUNCTION, setting_to_json
from rl.common.validation import require
from rl.errors import UsageError
from rl.nn.optimizer import Adam, add_minimize, follows_schedule

SHAPE_THE_NETWORKS = (
    *("hidden", "layer_norm", "image_features", "share_encoder", "norm_obs", "critic_only"),
    *("memory", "memory_size", "dueling", "code_grids", "cameras", "quantiles", "action_range"),
    *("central_critic", "agent_ids", "norm_values", "groups"),
    *("memory_window", "memory_layers", "previous_action"),
)
KEPT_BY_THE_DATA = {
    *("gamma", "lambda_", "batch_size", "rollout_length", "norm_advantages", "norm_rewards", "episodes_per_update"),
    *("n_step", "update_period", "learning_starts"),
}
FIXED_WHEN_MADE = {
    *("activation", "bfloat16", "compile", "use_action_masks", "sequence_length", "buffer_size", "priority_alpha"),
    *("hindsight", "hindsight_share", "noise", "noise_theta", "noise_color", "num_envs", "workers"),
    *("step_info_keys", "keep_next_obs", "desired_kl", "stagger_episodes"),
}


def changed_settings(agent: AnyCore, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The stored value of each setting that differs now. An older file lacks the newer settings."""
    fields = [field for field in dataclasses.fields(agent.config) if field.default is not dataclasses.MISSING]
    before = {field.name: setting_to_json(field.default) for field in fields} | dict(stored)
    now = agent.config.to_dict()
    return {name: old for name, old in before.items() if name in now and now[name] != old}


def state_to_drop(agent: AnyCore, changed: Mapping[str, Any], new: AgentConfig) -> set[str]:
    """The attributes whose saved value would undo a change. Refuses the changes that can't take effect."""
    config = vars(new)
    has_encoder = any("encoder." in name for name, _ in agent.policy.named_parameters())
    for name in SHAPE_THE_NETWORKS:
        require(
            name not in changed or (name == "share_encoder" and not has_encoder),
            f"{name} shapes the saved networks, so it can't change: set it back to {changed.get(name)}, "
            "or train a new agent",
        )
    require(
        "log_std" not in changed,
        f"log_std is only where the learned spread starts: set it back to {changed.get('log_std')}, "
        "and change agent.policy.actions.log_std after loading",
    )
    dropped = {"_colored_noise"} if "noise_color" in changed else set()
    if "log_temperature" not in vars(agent) or not changed.keys() & {"temperature", "learn_temperature"}:
        return dropped
    require(
        "temperature" not in changed or not config.get("learn_temperature"),
        f"temperature is only where a learned one starts: set it back to {changed.get('temperature')}, "
        "or turn off learn_temperature",
    )
    return dropped if config.get("learn_temperature") else dropped | {"log_temperature"}


def update_optimizers(agent: AnyCore, changed: Mapping[str, Any]) -> None:
    """After loading, which brings back the groups' saved settings. What was set by hand doesn't follow the config."""
    ours = configured_optimizers(agent)
    groups = [group for optimizer in ours for group in optimizer.param_groups]
    for group in groups if changed.get("desired_kl") and not vars(agent.config)["desired_kl"] else ():
        group["lr"] = group["scheduled_lr"]
    for name in sorted(changed.keys() & {"lr", "critic_lr", "betas", "weight_decay"}):
        if name.endswith("lr"):
            is_followed = any(map(follows_schedule, groups)) or bool(vars(agent.config).get("desired_kl"))
        else:
            old, new = changed[name], vars(agent.config)[name]
            followers = [group for group in groups if setting_to_json(group[name]) in (old, setting_to_json(new))]
            for group in followers:
                if name == "betas" or all(isinstance(each, nn.Parameter) for each in group["params"]):
                    group[name] = new
            is_followed = bool(followers)
        is_theirs = not ours and all(isinstance(each, Adam) for each in optimizers_of(agent))  # and may read the config
        require(
            is_followed or is_theirs or changed[name] == CUSTOM_FUNCTION,
            f"{name} can't take effect, because this agent's optimiser, or that setting of it, is your own: set it "
            f"back to {changed[name]}, and change the optimiser's param_groups after loading",
        )


def follow_new_config(agent: AnyCore, new: AgentConfig) -> None:
    """For `agent.config = new` in mid-run. Most settings are read at each use, and these are the ones that are kept."""
    old = agent.config
    for name in "betas", "weight_decay":
        require(
            vars(new)[name] == vars(old)[name],
            f"{name} is kept in the optimiser: change it in the optimiser's param_groups",
        )
    require(
        (vars(new).get("critic_lr") is None) == (vars(old).get("critic_lr") is None),
        "critic_lr gives the critics a parameter group, so it can't be turned on or off in mid-run: "
        "save, and load with the new config",
    )
    before = {name: value for name, value in vars(old).items() if vars(new).get(name, value) != value}
    changed = {name: setting_to_json(value) for name, value in before.items()}
    if later := sorted(changed.keys() & FIXED_WHEN_MADE):
        raise UsageError(
            f"{' and '.join(later)} can't change in mid-run: save the agent, and load it with the new config"
        )
    if "log_temperature" in state_to_drop(agent, changed, new):
        vars(agent)["log_temperature"].data.fill_(math.log(vars(new)["temperature"]))
    for name in sorted(changed.keys() & KEPT_BY_THE_DATA):
        if hasattr(agent.data, name):
            setattr(
                agent.data,
                name,
                -(-vars(new)[name] // agent.peers.size) if name == "learning_starts" else vars(new)[name],
            )
    for optimizer in optimizers_of(agent) if new.max_grad_norm != old.max_grad_norm else ():
        if optimizer in configured_optimizers(agent):
            optimizer.max_grad_norm = new.max_grad_norm
        elif "minimize" in vars(optimizer):
            add_minimize(optimizer, new.max_grad_norm, agent.peers)
