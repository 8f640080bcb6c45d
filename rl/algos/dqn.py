"""Deep Q-learning (Mnih et al., 2015), double (van Hasselt et al., 2016) and dueling (Wang et al., 2016)."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import huber_loss

from rl import LinearSchedule
from rl.algos import OffPolicyAgent, OffPolicyConfig, compilable
from rl.errors import UsageError
from rl.nn import Architecture, GreedyPolicy, Target
from rl.types import Batch, Count, Fraction, Positive, PositiveFraction, Schedule, Tree

__all__ = ["DQN", "DQNConfig"]


@dataclass(frozen=True, kw_only=True)
class DQNConfig(OffPolicyConfig):
    """The settings of DQN, beside those that it inherits."""

    batch_size: Count = 64
    """Transitions in each gradient step."""
    max_grad_norm: Positive | None = 10.0
    """Scale the gradient down to at most this norm."""
    epsilon: Fraction | Schedule = LinearSchedule(1.0, 0.05, 10_000)  # noqa: RUF009
    """The chance of a random action."""
    target_period: Count = 250
    """Gradient steps between updates of the target network."""
    tau: PositiveFraction = 1.0
    """How far the target network moves toward the trained one each time. 1 copies it."""
    huber_delta: Positive | None = 1.0
    """The error above which the loss is linear. None keeps it squared, so that rare large rewards count in full."""
    double: bool = True
    """Let the trained network choose the next action, and the target network value it."""
    dueling: bool = True
    """Learn a state's value and each action's advantage, and add them."""

    def defaults_for_many_lanes(self, lanes: int) -> dict[str, Any]:
        """Larger batches, and since those are fewer, a target that follows sooner."""
        return {"batch_size": min(max(lanes, 64), 4096), "target_period": min(self.target_period, 50)}


class DQN(OffPolicyAgent[DQNConfig, GreedyPolicy]):
    """Learns each action's value, and explores with a random action now and then."""

    name = "dqn"
    config_class = DQNConfig
    action_spaces = (spaces.Discrete,)
    saved_attributes = "optimizer", "target"

    @classmethod
    def make_policy(cls, architecture: Architecture, config: DQNConfig) -> GreedyPolicy:
        if architecture.networks.critic is not None:
            raise UsageError("DQN has one network: pass its head as Networks(actor=...)")
        if not config.share_encoder:
            raise UsageError("DQN has one network, and so one encoder: leave share_encoder on")
        return GreedyPolicy(architecture, config.dueling, use_action_masks=config.use_action_masks)

    def build(self, architecture: Architecture) -> None:
        self.optimizer = self.make_optimizer(self.policy.parameters())
        self.target = Target(self.policy)

    def explore(self, features: Tree, action_mask: Tensor | None = None) -> Tensor:
        greedy = self.acting_policy.best(self.acting_policy.q_values(features), action_mask)
        return self.sometimes_random(greedy, self.current(self.config.epsilon), action_mask)

    def update(self) -> dict[str, float]:
        for batch in self.batches():
            self.take_gradient_step(batch)
            if self.updates % self.config.target_period == 0:
                self.target.update(self.config.tau)
        return self.report(epsilon=self.current(self.config.epsilon))

    @compilable
    def take_gradient_step(self, batch: Batch) -> None:
        """Learn from one batch."""
        self.optimizer.minimize(self.loss(batch))

    def loss(self, batch: Batch) -> Tensor:
        """huber(Q(s, a) - y), where y = r + gamma Q'(s', argmax_a' Q(s', a')) over the legal actions"""
        with torch.no_grad():
            next_q = _q_values(self.target.network, batch["next_obs"])
            chooser = _q_values(self.policy, batch["next_obs"]) if self.config.double else next_q
            next_action = self.policy.best(chooser, batch.get("next_action_mask"))
            next_value = next_q.gather(1, next_action[:, None]).squeeze(1)
            target = batch["reward"] + batch["discount"] * next_value
        q = _q_values(self.policy, batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
        delta = self.config.huber_delta
        losses = (q - target).square() / 2 if delta is None else huber_loss(q, target, reduction="none", delta=delta)
        loss: Tensor = (batch.get("weight", 1.0) * losses).mean()
        self.prioritize(batch, (q - target)[None])
        self.record(critic_loss=loss)
        return loss


def _q_values(network: GreedyPolicy, normalised_obs: Tree) -> Tensor:
    return network.q_values(network.encoder(normalised_obs))
