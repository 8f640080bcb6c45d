"""FlashSAC (Holiday Robotics): SAC with residual networks of fixed weight norm, and categorical critics."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rl.agent.annealing import cosine_to_half
from rl.algos import ReturnScale, compilable, only_with
from rl.algos.sac import SAC, SACConfig
from rl.common.tree import tree_map
from rl.data import ReplayBufferDataManager
from rl.errors import UsageError
from rl.nn import Architecture, SquashedGaussian, SquashedGaussianPolicy, Target, concatenate, detach, evaluation_mode
from rl.nn.held_noise import HeldNoise
from rl.nn.residual import ResidualNetwork, project_weights
from rl.nn.return_distributions import CategoricalCritics
from rl.types import Batch, Count, Natural, Positive, PositiveFraction, Tree

__all__ = ["FlashSAC", "FlashSACConfig"]

ATOMS, VALUE_LIMIT = 101, 5.0
LEAST_LOG_STD, MOST_LOG_STD = -10.0, 2.0
TARGET_STD = 0.15


@dataclass(frozen=True, kw_only=True)
class FlashSACConfig(SACConfig):
    """The settings of FlashSAC, beside those that it inherits."""

    hidden: tuple[Count, ...] = (256, 256)
    """The critics' width, once for each residual block. The actor is half as wide."""
    batch_size: Count = 512
    """Transitions in each gradient step."""
    learning_starts: Natural = 10_000
    """How many transitions of random actions come before the first update."""
    tau: PositiveFraction = 0.01
    """How far the target networks move toward the trained ones each time."""
    temperature: Positive = 0.01
    """The weight of entropy in the objective (the paper's alpha), or where it starts if it is learned."""
    target_entropy: float | None = None
    """That target. None is the entropy of a Gaussian with a spread of 0.15."""
    policy_delay: Count = 2
    """Critic steps for each step of the actor and the temperature."""
    anneal_steps: Count | None = 1_000_000
    """The critics' rate falls to half along a cosine over this many steps, the actor's policy_delay times slower."""


class FlashSACPolicy(SquashedGaussianPolicy):
    """Holds the log of its spread within bounds by tanh, and not by clamping."""

    def distribution(self, features: Tree) -> SquashedGaussian:
        mean, spread = self.actor(features).chunk(2, dim=1)
        return SquashedGaussian(mean, LEAST_LOG_STD + (MOST_LOG_STD - LEAST_LOG_STD) * (1 + spread.tanh()) / 2)


def _half(features: Tree, index: int) -> Tree:
    return tree_map(lambda part: part.chunk(2)[index], features)


class FlashSAC(SAC):
    """Its losses take the features of the current and then the next observations, which batch norm sees together."""

    name = "flashsac"
    config_class = FlashSACConfig
    config: FlashSACConfig
    critics: CategoricalCritics
    target_critics: Target[CategoricalCritics]  # type: ignore[assignment]
    saved_attributes = "return_scale", "held_noise"  # type: ignore[assignment]

    @classmethod
    def make_policy(cls, architecture: Architecture, config: SACConfig) -> FlashSACPolicy:
        if len(set(config.hidden)) != 1:
            raise UsageError(f"FlashSAC's blocks have one width: give hidden such as (64, 64), not {config.hidden}")
        network = functools.partial(ResidualNetwork, blocks=len(config.hidden), activation=config.activation)
        actor, critic = (functools.partial(network, width=math.ceil(config.hidden[0] / part)) for part in (2, 1))
        own = architecture.networks
        architecture.networks = replace(own, actor=own.actor or actor, critic=own.critic or critic)
        return FlashSACPolicy(architecture)

    def make_critics(self, architecture: Architecture) -> CategoricalCritics:
        return CategoricalCritics(architecture, self.policy, ATOMS, VALUE_LIMIT)

    def build(self, architecture: Architecture) -> None:
        only_with(self.config, False, "sac or tqc, which have no batch norm", "layer_norm")
        only_with(self.config, False, "an algorithm that doesn't scale its own rewards", "reward_scale")
        super().build(architecture)
        actor = [*self.policy.actor.parameters(), self.log_temperature]
        self.actor_optimizer = self.make_optimizer([{"params": actor, "lr": self.actor_lr}])
        self.critic_optimizer = self.make_optimizer([{"params": self.critics.parameters(), "lr": self.critic_lr}])
        for branch in self.target_critics.network.branches:
            branch.get_submodule("head").train()  # on each batch's own statistics
        self.return_scale = self.place(ReturnScale(VALUE_LIMIT))

    def make_data(self, seed: int) -> ReplayBufferDataManager:
        self.held_noise = self.place(HeldNoise(self.env.num_envs, self.policy.actions.size))
        return super().make_data(seed)

    @property
    def target_entropy(self) -> float:
        if self.config.target_entropy is not None:
            return self.config.target_entropy
        return self.policy.actions.size * math.log(2 * math.pi * math.e * TARGET_STD**2) / 2

    def critic_lr(self) -> float:
        """The critics' learning rate now."""
        config = self.config
        return self.current(config.critic_lr or config.lr) * cosine_to_half(self, config.anneal_steps or math.inf)

    def actor_lr(self) -> float:
        """The actor and the temperature step less often, and go down their cosine as much more slowly."""
        config = self.config
        return self.current(config.lr) * cosine_to_half(self, config.policy_delay * (config.anneal_steps or math.inf))

    def explore(self, features: Tree) -> Tensor:
        policy = self.acting_policy.distribution(features)
        noise = self.draw_noise() if self.config.noise_color else self.held_noise.sample(self.generator)
        return (policy.mean + policy.log_std.exp() * noise).tanh()

    def reward_factor(self) -> Tensor:
        self.return_scale.update(self)
        return 1 / self.return_scale.divisor

    @compilable
    def take_gradient_step(self, batch: Batch) -> None:
        """At times step the actor and the temperature. Then step the critics, and then the targets."""
        with torch.no_grad(), evaluation_mode(self.critics.encoder):
            next_features = self.critics.encoder(batch["next_obs"])
        features = concatenate([self.critics.encoder(batch["obs"]), next_features])
        if (self.updates - 1) % self.config.policy_delay == 0:
            with self.critic_optimizer.frozen():
                self.actor_optimizer.minimize(self.actor_loss(batch, detach(features)))
            project_weights(self.policy.actor)
        self.critic_optimizer.minimize(self.critic_loss(batch, features))
        project_weights(self.critics)
        self.target_critics.update(self.config.tau)

    def actor_loss(self, batch: Batch, features: Tree) -> Tensor:
        """-(min_i Q_i(s, a) + alpha H), where a ~ pi(s), plus the temperature's loss, alpha (H - target)"""
        current, both = slice(len(batch["reward"])), self.policy.distribution(features)
        policy = SquashedGaussian(both.mean[current], both.log_std[current])
        action, log_prob = policy.sample_with_log_prob(self.generator)
        with evaluation_mode(self.critics):
            q = self.value_for_actor(_half(features, 0), action)
        temperature, entropy = self.log_temperature.exp(), -log_prob.mean()
        loss: Tensor = -(q.mean() + temperature.detach() * entropy)
        self.record(actor_loss=loss, entropy=entropy)
        return loss + temperature * (entropy.detach() - self.target_entropy) if self.config.learn_temperature else loss

    def critic_loss(self, batch: Batch, features: Tree) -> Tensor:
        """The cross-entropy to r + gamma (z - alpha log pi(a'|s')), where z is the lower target's return of (s', a')"""
        size, critics, targets = len(batch["reward"]), self.critics, self.target_critics.network
        with torch.no_grad(), evaluation_mode(self.policy):
            policy = self.policy.distribution(_half(features, 1))
            next_action, next_log_prob = policy.sample_with_log_prob(self.generator)
            actions = torch.cat([batch["action"], next_action])
            target_features = targets.encoder(concatenate([batch["obs"], batch["next_obs"]]))
            first, second = targets.logits(target_features, actions)[:, size:].softmax(2)
            lower = torch.where((critics.mean(first) <= critics.mean(second))[:, None], first, second)
            soft = critics.atoms - self.log_temperature.exp() * next_log_prob[:, None]
            target = critics.onto_atoms(batch["reward"][:, None] + batch["discount"][:, None] * soft, lower)
        log_probs = critics.logits(features, actions)[:, :size].log_softmax(2)
        loss: Tensor = -(batch.get("weight", 1.0) * (target * log_probs).sum(2)).mean()
        if "index" in batch:
            self.prioritize(batch, critics.mean(log_probs.exp() - target))
        self.record(critic_loss=loss)
        return loss
