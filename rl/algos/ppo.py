"""Proximal Policy Optimization (Schulman et al., 2017)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from rl import LinearSchedule
from rl.algos import OnPolicyAgent, OnPolicyConfig, compilable, demo_log_prob, with_demo_rows
from rl.nn import Evaluation, keep_rates_on_device, kl_divergence, outputs_of, scale_rates
from rl.types import Batch, Count, NonNegative, Positive, Schedule

__all__ = ["PPO", "PPOConfig", "approximate_kl", "clipped_surrogate_loss", "value_loss"]


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnPolicyConfig):
    """The settings of PPO, beside those that it inherits."""

    batch_size: Count = 64
    """Transitions in each gradient step."""
    epochs: Count = 10
    """Passes over each rollout."""
    clip_range: Positive | Schedule = 0.2
    """How far the probability ratio may move from 1 before it stops being rewarded."""
    value_clip_range: Positive | None = None
    """How far a value may move from the one in the rollout before it stops being rewarded."""
    target_kl: Positive | None = None
    """End an update early once a minibatch's KL divergence is over 1.5 times this."""
    desired_kl: Positive | None = None
    """Let the learning rate follow the KL divergence from the rollout's policy, toward this. It starts at lr."""
    cloning_coef: NonNegative | Schedule = LinearSchedule(1.0, 0.0, 50_000)  # noqa: RUF009
    """With demos, the weight of their negative log-likelihood. `rl train` lets it fade over half of the run."""

    def defaults_for_many_lanes(self, lanes: int) -> dict[str, Any]:
        """Five epochs of four minibatches, at a rate that follows the KL unless the rate was chosen."""
        unit = self.sequence_length if self.memory else 1
        sizes = {"epochs": 5, "batch_size": max(min((self.rollout_length or 32) * lanes // 4, 2**15) // unit, 1) * unit}
        has_own_rate = "lr" not in self.open_settings or callable(self.lr) or self.critic_lr
        return sizes if has_own_rate else sizes | {"lr": 1e-3, "desired_kl": 0.01}


def clipped_surrogate_loss(ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """-E[min(r A, clip(r, 1 - e, 1 + e) A)]"""
    clipped_ratio = ratio.clamp(1 - clip_range, 1 + clip_range)
    return -torch.minimum(ratio * advantage, clipped_ratio * advantage).mean()


def value_loss(value: Tensor, target: Tensor, old_value: Tensor, clip_range: float | None) -> Tensor:
    """The squared error; with a `clip_range`, the worse of that and the error of the clipped value."""
    if clip_range is None:
        return mse_loss(value, target)
    clipped_value = old_value + (value - old_value).clamp(-clip_range, clip_range)
    return torch.maximum((value - target).square(), (clipped_value - target).square()).mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """KL(old, new) is about E[r - 1 - log r], an estimate that is never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def lr_factor(kl: Tensor, desired_kl: float) -> Tensor:
    """1 / 1.5 above twice the desired KL, and 1.5 below half of it. A policy that has not moved yet leaves it at 1."""
    return torch.where(kl > 2 * desired_kl, 1 / 1.5, torch.where((kl > 1e-11) & (kl < desired_kl / 2), 1.5, 1.0))


class PPO(OnPolicyAgent[PPOConfig]):
    """`collect()` fills a rollout and computes its advantages. `update()` learns from it."""

    name = "ppo"
    config_class = PPOConfig
    learns_from_demos = True

    def update(self) -> dict[str, float]:
        if self.config.desired_kl:
            keep_rates_on_device(self.optimizer)
        log_ratios: list[Tensor] = []
        for batch in self.batches():
            if log_ratios and self._moved_too_far(batch):
                break
            log_ratio, entropy = self.take_gradient_step(batch)
            log_ratios.append(log_ratio)

        log_ratio = torch.cat(log_ratios)
        is_clipped = (log_ratio.exp() - 1).abs() > self.current(self.config.clip_range)
        self.record(kl=approximate_kl(log_ratio), clip_fraction=is_clipped.float(), entropy=entropy)
        return self.finish_update()

    @compilable
    def take_gradient_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Learn from one minibatch. Returns its log-ratios and entropies before the step."""
        evaluation = self.policy.evaluate(batch)
        with torch.no_grad():
            log_ratio, entropy = evaluation.log_prob - batch["log_prob"], evaluation.distribution.entropy()
            if self.config.desired_kl:
                self.adapt_lr(batch, evaluation, self.config.desired_kl)
        loss = self.loss(batch, evaluation)
        if "cloning_batch" in batch:
            loss = loss + self.cloning_loss(batch["cloning_batch"])
        self.optimizer.minimize(loss)
        return log_ratio, entropy

    def batches(self) -> Iterator[Batch]:
        """The rollout in shuffled minibatches, `epochs` times over."""
        for _ in range(self.config.epochs):
            for batch in self.data.sampler():
                yield with_demo_rows(self, batch)

    def loss(self, batch: Batch, evaluation: Evaluation) -> Tensor:
        """The loss of one minibatch. Override it to add a term, or to look at each minibatch."""
        config = self.config
        ratio = (evaluation.log_prob - batch["log_prob"]).exp()
        actor_loss = clipped_surrogate_loss(ratio, batch["advantage"], self.current(config.clip_range))
        critic_loss = value_loss(evaluation.value, batch["value_target"], batch["value"], config.value_clip_range)
        self.record(actor_loss=actor_loss, critic_loss=critic_loss)

        loss = actor_loss + config.value_coef * critic_loss
        if entropy_coef := self.current(config.entropy_coef):
            loss = loss - entropy_coef * evaluation.distribution.entropy().mean()
        return loss

    def cloning_loss(self, demos: Batch) -> Tensor:
        """-c E[log pi(a|s)] over demonstrated steps"""
        loss = -demo_log_prob(self.policy, demos).mean()
        self.record(cloning_loss=loss)
        return self.current(self.config.cloning_coef) * loss

    def adapt_lr(self, batch: Batch, evaluation: Evaluation, desired_kl: float) -> None:
        """Before each step, by the exact mean KL(old, new) on its minibatch, and within [1e-5, 1e-2]."""
        kl = kl_divergence(batch["distribution"], outputs_of(evaluation.distribution)).mean()
        scale_rates(self.optimizer, lr_factor(self.peers.sum(kl) / self.peers.size, desired_kl), 1e-5, 1e-2)

    def _moved_too_far(self, batch: Batch) -> bool:
        limit = self.config.target_kl
        return limit is not None and self.peers.mean(self._kl_on_batch(batch).item()) > 1.5 * limit

    @compilable
    def _kl_on_batch(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            return approximate_kl(self.policy.evaluate(batch).log_prob - batch["log_prob"])
