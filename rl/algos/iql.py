"""Implicit Q-learning (Kostrikov et al., 2022): learn values without ever asking for an action outside the data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rl.algos import OfflineAgent, OfflineConfig, compilable
from rl.common.tree import Array
from rl.errors import UsageError
from rl.nn import ActionCritics, Architecture, Target
from rl.types import Batch, Count, Fraction, NonNegative, Positive, PositiveFraction, Schedule

__all__ = ["IQL", "IQLConfig", "expectile_loss"]


@dataclass(frozen=True, kw_only=True)
class IQLConfig(OfflineConfig):
    """The settings of IQL, beside those that it inherits."""

    critic_lr: Positive | Schedule | None = None
    """The learning rate of the Q-functions, and of a shared encoder. None is lr."""
    expectile: Fraction = 0.7
    """Which expectile of Q over the data's actions V learns: 0.5 is their mean, and 1 their best."""
    beta: NonNegative = 1.0
    """How strongly cloning favours actions of high advantage, in its standard deviations. 0 is plain cloning."""
    max_weight: Positive = 100.0
    """The limit on an action's weight."""
    tau: PositiveFraction = 0.005
    """How far the target Q-functions move toward the trained ones at each step."""
    n_step: Count = 1
    """How many rewards a target sums before it bootstraps."""


def expectile_loss(difference: Tensor, expectile: float) -> Tensor:
    """E[|tau - 1(u < 0)| u^2]"""
    return ((expectile - (difference < 0).float()).abs() * difference.square()).mean()


class IQL(OfflineAgent[IQLConfig]):
    """V follows the better of the data's actions, Q bootstraps from V, and cloning is weighted by Q - V.

    The paper scales each task's rewards by hand. Here they get a size of 1, and the advantages are standardised.
    """

    name = "iql"
    config_class = IQLConfig
    saved_attributes = "critics", "target_critics", "value", "optimizer"
    default_steps = 100_000, 10_000

    def build(self, architecture: Architecture) -> None:
        if self.config.memory:
            raise UsageError(
                "IQL can't have memory, because its targets need the states of the steps that follow, which "
                "demonstrations don't have: use bc with memory, or frame_stack"
            )
        self.critics = self.place(ActionCritics(architecture, self.policy, count=2))
        self.target_critics = Target(self.critics)
        self.value = self.place(architecture.branch("critic", 1))
        networks = self.policy, self.critics, self.value
        self.optimizer = self.make_optimizer([weight for network in networks for weight in network.parameters()])

    def rows_as_batch(self, rows: Array) -> Batch:
        return self.scaled_transitions(rows, self.config.n_step)

    def update(self) -> dict[str, float]:
        for batch in self.batches():
            self.take_gradient_step(batch)
        return self.finish_update()

    @compilable
    def take_gradient_step(self, batch: Batch) -> None:
        """Step all the networks, and then the targets."""
        self.optimizer.minimize(self.loss(batch))
        self.target_critics.update(self.config.tau)

    def loss(self, batch: Batch) -> Tensor:
        """L_V = L_tau(Q'(s, a) - V(s)), L_Q = (r + gamma V(s') - Q(s, a))^2, L_pi = -exp(beta A) log pi(a|s)"""
        config, policy, targets = self.config, self.policy, self.target_critics.network
        obs, action = policy.normalizer(batch["obs"]), policy.actions.from_env(batch["action"])
        features = policy.encoder(obs)
        with torch.no_grad():
            target_q = targets(targets.encoder(obs), action).amin(0)
            next_value = self.value(policy.features(batch["next_obs"])).squeeze(1)

        advantage = target_q - self.value(features).squeeze(1)
        value_loss = expectile_loss(advantage, config.expectile)
        critic_loss = (
            (batch["reward"] + batch["discount"] * next_value - self.critics(features, action)).square().mean()
        )

        standardised = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        weight = (config.beta * standardised.detach()).exp().clamp(max=config.max_weight)
        log_prob = policy.distribution(features, batch.get("action_mask")).log_prob(action)
        actor_loss = -(weight * log_prob).sum() / weight.sum()

        self.record(
            value_loss=value_loss, critic_loss=critic_loss, actor_loss=actor_loss, cloning_loss=-log_prob.mean()
        )
        loss: Tensor = value_loss + critic_loss + actor_loss
        return loss
