"""Twin Delayed DDPG (Fujimoto et al., 2018): DDPG with three changes against overestimated values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rl.algos.ddpg import DDPG, DDPGConfig
from rl.types import Batch, Count, NonNegative, Tree

__all__ = ["TD3", "TD3Config"]


@dataclass(frozen=True, kw_only=True)
class TD3Config(DDPGConfig):
    """The settings of TD3, beside those that it inherits."""

    policy_delay: Count = 2
    """Critic steps for each step of the actor and the targets."""
    target_noise_std: NonNegative = 0.2
    """The spread of the noise on the target's action."""
    target_noise_clip: NonNegative = 0.5
    """The limit on that noise."""


class TD3(DDPG[TD3Config]):
    """Two critics, noise on the target's action, and an actor that steps less often."""

    name = "td3"
    config_class = TD3Config
    num_critics = 2

    def next_value(self, next_features: Tree) -> Tensor:
        """min_i Q'_i(s', mu'(s') + clipped noise)"""
        action, limit = self.target_actor.network(next_features).tanh(), self.config.target_noise_clip
        noise = torch.randn(action.shape, device=self.device, generator=self.generator)
        noise = (self.config.target_noise_std * noise).clamp(-limit, limit)
        value: Tensor = self.target_critics.network(next_features, (action + noise).clamp(-1, 1)).amin(0)
        return value

    def update_actor_and_targets(self, batch: Batch, features: Tree) -> None:
        if self.updates % self.config.policy_delay == 0:
            super().update_actor_and_targets(batch, features)
