"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import mse_loss

from rl.algos import OnPolicyAgent, OnPolicyConfig, compilable
from rl.nn import Evaluation
from rl.types import Batch, Count, Fraction, Positive, Schedule

__all__ = ["A2C", "A2CConfig", "policy_gradient_loss"]


@dataclass(frozen=True, kw_only=True)
class A2CConfig(OnPolicyConfig):
    """The settings of A2C, beside those that it inherits."""

    lr: Positive | Schedule = 7e-4
    """Adam's learning rate: a number, or a function of `agent.steps`."""
    rollout_length: Count | None = 5
    """Steps from each environment for each update. None plays whole episodes, and updates between them."""
    lambda_: Fraction = 1.0
    """GAE's trade of bias (0) for variance (1)."""
    norm_advantages: bool = False
    """Standardise the advantages over each rollout."""


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """-E[log pi(a|s) A]"""
    return -(log_prob * advantage).mean()


class A2C(OnPolicyAgent[A2CConfig]):
    """Takes one gradient step on each whole rollout."""

    name = "a2c"
    config_class = A2CConfig

    def update(self) -> dict[str, float]:
        (batch,) = self.batches()
        self.take_gradient_step(batch)
        return self.finish_update()

    @compilable
    def take_gradient_step(self, batch: Batch) -> None:
        """Learn from one rollout."""
        self.optimizer.minimize(self.loss(batch, self.policy.evaluate(batch)))

    def batches(self) -> Iterator[Batch]:
        """The whole rollout, as one batch."""
        return self.data.sampler()

    def loss(self, batch: Batch, evaluation: Evaluation) -> Tensor:
        """The loss of one rollout. Override it to add a term."""
        actor_loss = policy_gradient_loss(evaluation.log_prob, batch["advantage"])
        critic_loss = mse_loss(evaluation.value, batch["value_target"])
        entropy = evaluation.distribution.entropy().mean()
        self.record(actor_loss=actor_loss, critic_loss=critic_loss, entropy=entropy)
        return actor_loss + self.config.value_coef * critic_loss - self.current(self.config.entropy_coef) * entropy
