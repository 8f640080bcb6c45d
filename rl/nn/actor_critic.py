"""The policy of the on-policy algorithms, with its value function and any memory."""

from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from rl.common.tree import Batch, Tree, leaves, tree_map
from rl.nn.actions import sampled_actions
from rl.nn.architecture import Architecture
from rl.nn.distributions import Categorical, Gaussian, Hybrid, outputs_of
from rl.nn.memory import Sequences
from rl.nn.policies import Policy
from rl.nn.value_norm import ValueNorm

MANY_ENVS = 64


class Evaluation(NamedTuple):
    """What the current networks make of a batch."""

    distribution: Categorical | Gaussian | Hybrid
    log_prob: Tensor
    value: Tensor
    """Standardised under `norm_values`, as a minibatch's "value" and "value_target" then are."""


class ActorCritic(Policy):
    """An `actor` and a `critic` on the policy's features.

    `log_std` is where a Gaussian's spread starts. If the config asks for memory, each has its own.
    With `norm_values`, the critic predicts standardised returns.
    """

    keeps_distributions = False
    """Whether a rollout has each step's whole "distribution", for an exact KL divergence."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        log_std: float = 0.0,
        use_action_masks: bool = True,
        norm_values: bool = False,
    ) -> None:
        super().__init__(architecture, orthogonal=True)
        self.actions = sampled_actions(self.action_space, log_std)
        self.actor = architecture.branch("actor", self.actions.size, remembers=True, orthogonal_gain=0.01)
        self.critic = architecture.branch("critic", 1, remembers=True, orthogonal_gain=1.0)
        self.value_norm = ValueNorm() if norm_values else None
        self.use_action_masks = use_action_masks
        if memory := architecture.memory:
            self.sequence_length, self.state_shape = memory.sequence_length, (2, self._state_size(self.actor.memory))
        self.scores_while_acting = architecture.encoder_learns or memory is not None

    def evaluate(self, batch: Batch) -> Evaluation:
        """Score a batch's stored actions. For a recurrent policy, the rows are sequences laid end to end."""
        features = self.features(batch["obs"])
        sequences = None
        if self.state_shape and "restart" in batch:
            sequences = Sequences(self.sequence_length, batch["restart"], batch.get("episode_start"))
        output, value, _ = self._actor_and_critic(features, batch.get("state"), sequences)
        distribution = self.actions(output, batch.get("action_mask"))
        return Evaluation(distribution, distribution.log_prob(self.actions.from_env(batch["action"])), value)

    def act(
        self, obs: Tree, state: Tensor | None, mask: Tensor | None, generator: Generator, noise: Tensor | None = None
    ) -> Batch:
        """Sample actions for a rollout. A Gaussian takes the standard normal `noise`, if any, in place of a draw."""
        features = self.features(obs)
        # One pass over the finished rollout is cheaper than many small ones, unless these are costly too.
        if not self.scores_while_acting and len(leaves(features)[0]) < MANY_ENVS:
            return {"action": self.actions.to_env(_sample(self.actions(self.actor(features), mask), generator, noise))}
        output, value, state = self._actor_and_critic(features, state)
        distribution = self.actions(output, mask)
        action = self.actions.to_env(_sample(distribution, generator, noise))
        log_prob = distribution.log_prob(self.actions.from_env(action))
        result = {"action": action, **self.scores(Evaluation(distribution, log_prob, value))}
        return result if state is None else {**result, "state": self.with_action(state, action)}

    def scores(self, evaluation: Evaluation) -> Batch:
        """What a rollout keeps of an evaluation."""
        scores: Batch = {"log_prob": evaluation.log_prob, "value": self._as_return(evaluation.value)}
        if self.keeps_distributions:
            scores["distribution"] = tree_map(Tensor.clone, outputs_of(evaluation.distribution))
        return scores

    def value(self, obs: Tree, state: Tensor | None = None) -> Tensor:
        """V(s) for a batch of raw observations."""
        features = self.features(obs)
        if self.state_shape:
            return self._as_return(self.critic(features, state=self._part(state, 1, obs))[0].squeeze(1))
        return self._as_return(self.critic(features).squeeze(1))

    def _as_return(self, value: Tensor) -> Tensor:
        return value if self.value_norm is None else self.value_norm.restore(value)

    def _step(
        self, features: Tree, state: Tensor | None, mask: Tensor | None
    ) -> tuple[Categorical | Gaussian | Hybrid, Tensor | None]:
        if self.state_shape is None:
            return self.actions(self.actor(features), mask), None
        if self.actor_space is self.observation_space:
            output, _, state = self._actor_and_critic(features, state)
            return self.actions(output, mask), state
        output, own = self.actor(features, state=self._part(state, 0, features))  # the critic's inputs may be missing
        return self.actions(output, mask), torch.stack([own, torch.zeros_like(own)], dim=1)

    def _actor_and_critic(
        self, features: Tree, state: Tensor | None, sequences: Sequences | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.state_shape is None:
            return self.actor(features), self.critic(features).squeeze(1), None
        output, actor_state = self.actor(features, state=self._part(state, 0, features), sequences=sequences)
        value, critic_state = self.critic(features, state=self._part(state, 1, features), sequences=sequences)
        return output, value.squeeze(1), torch.stack([actor_state, critic_state], dim=1)

    def _part(self, state: Tensor | None, index: int, rows: Tree) -> Tensor:
        return self.state_or_zeros(state, rows)[:, index]


def _sample(distribution: Any, generator: Generator, noise: Tensor | None) -> Any:
    return distribution.sample(generator) if noise is None else distribution.mean + distribution.log_std.exp() * noise
