"""Soft Actor-Critic for discrete actions (Christodoulou, 2019): sums over actions replace sampling."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rl.algos import OffPolicyAgent, OffPolicyConfig, compilable, only_with, td_loss
from rl.algos.sac import temperature_loss
from rl.nn import Architecture, Categorical, CategoricalPolicy, Critics, Target, detach
from rl.types import Batch, Fraction, Positive, Schedule, Tree

__all__ = ["DiscreteSAC", "DiscreteSACConfig", "soft_value"]


@dataclass(frozen=True, kw_only=True)
class DiscreteSACConfig(OffPolicyConfig):
    """The settings of DiscreteSAC, beside those that it inherits."""

    temperature: Positive = 0.1
    """The weight of entropy in the objective (the paper's alpha), or where it starts if it is learned."""
    learn_temperature: bool = True
    """Tune the temperature so that the entropy meets its target."""
    target_entropy_share: Fraction | Schedule = 0.5
    """That target, as a share of log(n), the entropy of a uniform choice among the n legal actions."""


def soft_value(policy: Categorical, q: Tensor, temperature: Tensor) -> Tensor:
    """V(s) = sum_a pi(a|s) (Q(s, a) - alpha log pi(a|s))"""
    return (policy.log_probs.exp() * (q - temperature * policy.log_probs)).sum(1)


class DiscreteSAC(OffPolicyAgent[DiscreteSACConfig, CategoricalPolicy]):
    """Maximises the return plus the policy's entropy. Each of two critics values every action at once."""

    name = "discrete-sac"
    config_class = DiscreteSACConfig
    action_spaces = (spaces.Discrete,)
    saved_attributes = "critics", "target_critics", "log_temperature", "actor_optimizer", "critic_optimizer"

    @classmethod
    def make_policy(cls, architecture: Architecture, config: DiscreteSACConfig) -> CategoricalPolicy:
        return CategoricalPolicy(architecture, use_action_masks=config.use_action_masks)

    def build(self, architecture: Architecture) -> None:
        only_with(self.config, self.config.learn_temperature, "learn_temperature", "target_entropy_share")
        self.critics = self.place(Critics(architecture, self.policy, count=2))
        self.target_critics = Target(self.critics)
        self.log_temperature = torch.tensor(math.log(self.config.temperature), device=self.device, requires_grad=True)
        self.actor_optimizer = self.make_optimizer([*self.policy.actor.parameters(), self.log_temperature])
        self.critic_optimizer = self.make_optimizer(self.critics.parameters())

    @property
    def target_entropy(self) -> float:
        """The entropy that the temperature steers toward, where every action is legal."""
        return self.current(self.config.target_entropy_share) * math.log(self.policy.actions.size)

    def explore(self, features: Tree, action_mask: Tensor | None = None) -> Tensor:
        return self.draw_choices(self.acting_policy.distribution(features, action_mask))

    def update(self) -> dict[str, float]:
        for batch in self.batches():
            self.take_gradient_step(batch)
        metrics = self.report(temperature=math.exp(self.log_temperature.item()))
        metrics.setdefault("target_entropy", self.target_entropy)
        return metrics

    @compilable
    def take_gradient_step(self, batch: Batch) -> None:
        """Step the critics, then the actor and the temperature, then the targets."""
        features = self.critics.encoder(batch["obs"])
        self.critic_optimizer.minimize(self.critic_loss(batch, features))
        self.actor_optimizer.minimize(self.actor_loss(batch, detach(features)))
        self.target_critics.update(self.config.tau)

    def critic_loss(self, batch: Batch, features: Tree) -> Tensor:
        """(Q_i(s, a) - y)^2, where y = r + gamma V'(s')"""
        with torch.no_grad():
            next_features = self.target_critics.network.encoder(batch["next_obs"])
            next_q = self.target_critics.network(next_features).amin(0)
            next_policy = self.policy.distribution(next_features, batch.get("next_action_mask"))
            next_value = soft_value(next_policy, next_q, self.log_temperature.exp())
            target = batch["reward"] + batch["discount"] * next_value
        q = self.critics(features).take_along_dim(batch["action"][None, :, None], dim=2).squeeze(2)
        loss = td_loss(q - target, batch.get("weight"))
        self.prioritize(batch, q - target)
        self.record(critic_loss=loss)
        return loss

    def actor_loss(self, batch: Batch, features: Tree) -> Tensor:
        """-V(s), plus the temperature's loss"""
        with torch.no_grad():
            q = self.critics(features).amin(0)
        policy = self.policy.distribution(features, batch.get("action_mask"))
        loss, entropy = (-soft_value(policy, q, self.log_temperature.detach().exp()).mean(), policy.entropy().mean())
        self.record(actor_loss=loss, entropy=entropy)
        if self.config.learn_temperature:
            return loss + temperature_loss(self.log_temperature, entropy, self._target_entropy_of(batch))
        return loss

    def _target_entropy_of(self, batch: Batch) -> Any:
        """Fewer legal actions allow less entropy. A target out of reach would raise the temperature without end."""
        if "action_mask" not in batch:
            return self.target_entropy
        most_entropy = self.policy.actions.allowed(batch["action_mask"]).sum(1).log().mean()
        target = self.target_entropy * most_entropy / math.log(max(self.policy.actions.size, 2))
        self.record(target_entropy=target)
        return target
