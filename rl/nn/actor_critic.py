"""The policy of the on-policy algorithms, with its value function and any memory."""

from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Generator, Tensor

from rl.common.tree import Batch, Tree
from rl.nn.actions import ChoiceActions, GaussianActions
from rl.nn.architecture import Architecture, Tower
from rl.nn.distributions import Categorical, Gaussian
from rl.nn.policies import Policy


class Evaluation(NamedTuple):
    """What the current networks make of a batch."""

    distribution: Categorical | Gaussian
    log_prob: Tensor
    value: Tensor


class ActorCritic(Policy):
    actions: GaussianActions | ChoiceActions

    def __init__(
        self,
        architecture: Architecture,
        *,
        log_std: float,
        memory: tuple[str, int] | None,
        sequence_length: int,
        use_action_masks: bool,
    ) -> None:
        super().__init__(architecture, orthogonal=True)
        space = self.action_space
        self.actions = GaussianActions(space, log_std) if isinstance(space, spaces.Box) else ChoiceActions(space)
        self.actor = architecture.tower("actor", self.actions.size, memory=memory, orthogonal_gain=0.01)
        self.critic = architecture.tower("critic", 1, memory=memory, orthogonal_gain=1.0)
        self.sequence_length, self.use_action_masks = sequence_length, use_action_masks
        if self.actor.memory is not None:
            self.state_shape = 2, self.actor.memory.state_size
        # One pass over the finished rollout is cheaper than many small ones, unless the encoder is the cost.
        self.scores_while_acting = architecture.encoder_learns or memory is not None

    def _step(
        self, features: Tree, state: Tensor | None, mask: Tensor | None
    ) -> tuple[Categorical | Gaussian, Tensor | None]:
        if self.state_shape is None:
            return self.actions.distribution(self.actor(features), mask), None
        output, _, state = self._step_both(features, state)
        return self.actions.distribution(output, mask), state

    def act(self, obs: Tree, state: Tensor | None, mask: Tensor | None, generator: Generator) -> Batch:
        """Sample actions for a rollout."""
        features = self.features(obs)
        if not self.scores_while_acting:
            return {"action": self.actions.to_env(self._step(features, None, mask)[0].sample(generator))}
        output, value, state = self._step_both(features, state)
        distribution = self.actions.distribution(output, mask)
        action = self.actions.to_env(distribution.sample(generator))
        result = {"action": action, "log_prob": distribution.log_prob(self.actions.from_env(action)), "value": value}
        return result if state is None else {**result, "state": state}

    def value(self, obs: Tree, state: Tensor | None = None) -> Tensor:
        features = self.features(obs)
        return self._step_both(features, state)[1] if self.state_shape else self.critic(features).squeeze(1)

    def evaluate(self, batch: Batch) -> Evaluation:
        """Score a batch's stored actions. For a recurrent policy, the rows are sequences laid end to end."""
        features = self.features(batch["obs"])
        if self.state_shape is None:
            output, value = self.actor(features), self.critic(features)
        else:
            output, value = (
                self._unroll(self.actor, 0, features, batch),
                self._unroll(self.critic, 1, features, batch),
            )
        distribution = self.actions.distribution(output, batch.get("action_mask"))
        return Evaluation(distribution, distribution.log_prob(self.actions.from_env(batch["action"])), value.squeeze(1))

    def _step_both(self, features: Tree, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.state_shape is None:
            return self.actor(features), self.critic(features).squeeze(1), None
        outputs, states = [], []
        for index, tower in enumerate((self.actor, self.critic)):
            assert tower.memory is not None
            inputs = tower.encode(features)
            own = inputs.new_zeros(inputs.shape[0], self.state_shape[1]) if state is None else state[:, index]
            remembered, own = tower.memory(inputs, own)
            outputs.append(tower.head(remembered))
            states.append(own)
        return outputs[0], outputs[1].squeeze(1), torch.stack(states, dim=1)

    def _unroll(self, tower: Tower, index: int, features: Tree, batch: Batch) -> Tensor:
        assert tower.memory is not None
        inputs, stored = tower.encode(features), batch["state"][:, index]
        if "restart" in batch:
            remembered = tower.memory.unroll(inputs, stored, batch["restart"], self.sequence_length)
        else:  # not sequences, so each row starts from its own stored state
            remembered = tower.memory(inputs, stored)[0]
        output: Tensor = tower.head(remembered)
        return output
