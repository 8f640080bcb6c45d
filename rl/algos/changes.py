"""When an agent is loaded with other settings than it was saved with, each takes effect or is refused."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from rl.algos.optimizers import CurrentSetting
from rl.common.settings import CUSTOM_FUNCTION, setting_to_json
from rl.common.validation import require
from rl.nn.optimizer import Adam, follows_schedule

if TYPE_CHECKING:
    from rl.algos.agent import AnyAgent

SHAPE_THE_NETWORKS = (
    *("hidden", "layer_norm", "image_features", "share_encoder", "norm_obs", "critic_only"),
    *("memory", "memory_size", "dueling"),
)


def changed_settings(agent: "AnyAgent", stored: Mapping[str, Any]) -> dict[str, Any]:
    """The stored value of each setting that differs now. An older file lacks the newer settings."""
    fields = [field for field in dataclasses.fields(agent.config) if field.default is not dataclasses.MISSING]
    before = {field.name: setting_to_json(field.default) for field in fields} | dict(stored)
    now = agent.config.to_dict()
    return {name: old for name, old in before.items() if name in now and now[name] != old}


def state_to_drop(agent: "AnyAgent", changed: Mapping[str, Any]) -> set[str]:
    """The attributes whose saved value would undo a change. Refuses the changes that can't take effect."""
    config = vars(agent.config)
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
    if "log_temperature" not in vars(agent) or not changed.keys() & {"temperature", "learn_temperature"}:
        return set()
    require(
        "temperature" not in changed or not config.get("learn_temperature"),
        f"temperature is only where a learned one starts: set it back to {changed.get('temperature')}, "
        "or turn off learn_temperature",
    )
    return set() if config.get("learn_temperature") else {"log_temperature"}


def require_optimizers_follow(agent: "AnyAgent", changed: Mapping[str, Any]) -> None:
    """A rate that was set by hand or by a scheduler, or an optimiser of the user's, doesn't follow the config."""
    ours = [part for part in vars(agent).values() if isinstance(part, Adam) and isinstance(part.lr, CurrentSetting)]
    overridden = [group for optimizer in ours for group in optimizer.param_groups if "scheduled_lr" in group]
    is_overridden = bool(overridden) and not any(map(follows_schedule, overridden))
    # torch's own load_state_dict brings back the saved settings.
    was_replaced = not ours and any(
        isinstance(part, Optimizer) and not isinstance(part, Adam) for part in vars(agent).values()
    )
    for name in "lr", "critic_lr", "betas", "weight_decay":
        if name in changed and changed[name] != CUSTOM_FUNCTION:
            require(
                not was_replaced and not (is_overridden and name.endswith("lr")),
                f"{name} can't take effect, because this agent's optimiser or its rate is your own: set it back to "
                f"{changed[name]}, and change the optimiser's param_groups after loading",
            )
