"""Policies: raw observations in, actions in the environment's own units out."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Generator, Tensor, nn

from rl.common.spaces import space_tree
from rl.common.tree import Tree, to_numpy, to_tensors, tree_map
from rl.common.validation import require
from rl.errors import UsageError
from rl.nn.actions import BoxActions, ChoiceActions
from rl.nn.architecture import Architecture, Tower
from rl.nn.distributions import Categorical, SquashedGaussian
from rl.nn.layers import evaluation_mode
from rl.nn.normalizers import ObservationNorm

LOG_STD_RANGE = -20.0, 2.0


class PolicyOutput(NamedTuple):
    """A batch of legal actions, and for a recurrent policy the state to pass in next time."""

    action: Tensor
    state: Tensor | None = None


class Policy(nn.Module):
    """Normalisation and scaling live inside, so they can't be lost. Calling it changes no statistics."""

    actions: BoxActions | ChoiceActions
    actor: Tower
    was_masked: Tensor
    state_shape: tuple[int, ...] | None = None
    """The shape of one environment's recurrent state, or None for a policy with no memory."""
    use_action_masks = False

    def __init__(self, architecture: Architecture, orthogonal: bool = False) -> None:
        super().__init__()
        self.observation_space, self.action_space = architecture.observation_space, architecture.action_space
        self.actor_space = architecture.actor_space
        """What acting needs of an observation: all of it, but for any `critic_only` keys."""
        self.normalizer = ObservationNorm(self.observation_space, architecture.config.norm_obs)
        self.encoder = architecture.shared_encoder(orthogonal)
        self.register_buffer("was_masked", torch.tensor(False))

    @property
    def device(self) -> torch.device:
        """Where the weights are. Observations are moved there."""
        return self.was_masked.device

    def features(self, obs: Tree) -> Tree:
        """What the actor and the critics take, from raw observations."""
        return self.encoder(self.normalizer(obs))

    def forward(
        self,
        obs: Tree,
        state: Tensor | None = None,
        *,
        action_mask: Tensor | None = None,
        deterministic: bool = True,
        generator: Generator | None = None,
    ) -> PolicyOutput:
        """Legal actions for a batch of observations. A recurrent policy starts from zeros if `state` is None."""
        device = self.device
        state, mask = [None if value is None else to_tensors(value, device) for value in (state, action_mask)]
        if mask is not None and not torch.compiler.is_exporting():
            self.actions.check_mask(mask)
        obs, structure = to_tensors(obs, device), self.normalizer.structure
        if isinstance(obs, Tensor) and isinstance(structure, spaces.Space) and obs.ndim == len(structure.shape or ()):
            raise UsageError(f"a policy takes a batch, not one observation of shape {structure.shape}: use predict")
        with evaluation_mode(self):
            distribution, state = self._step(self.features(obs), state, mask)
        value = distribution.mode() if deterministic else distribution.sample(generator)
        return PolicyOutput(self.actions.legal(self.actions.to_env(value)), state)

    @torch.no_grad()
    def predict(
        self,
        obs: Tree,
        state: Tensor | None = None,
        *,
        action_mask: Any = None,
        deterministic: bool = True,
        generator: Generator | None = None,
    ) -> tuple[Any, Tensor | None]:
        """The action for one observation, ready for `env.step`, and the state to pass in next time."""

        def as_batch(space: Any, leaf: Any) -> Any:
            array = np.asarray(to_numpy(leaf), space.dtype)
            require(
                array.shape == space.shape, f"predict takes one observation of shape {space.shape}, not {array.shape}"
            )
            return array[None]

        batch = tree_map(as_batch, space_tree(self.actor_space), obs)
        mask = None if action_mask is None else torch.from_numpy(np.hstack(action_mask).astype(bool)[None])
        with evaluation_mode(self):  # a subclass may have a `forward` of its own
            action, state = self(batch, state, action_mask=mask, deterministic=deterministic, generator=generator)
        single = to_numpy(action[0])
        return single.item() if isinstance(self.action_space, spaces.Discrete) else single, state

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[Any, Tensor | None]:
        """The distribution of actions in the network's units, and the next state."""
        raise NotImplementedError


class Fixed(NamedTuple):
    """The distribution of a policy that has no randomness."""

    value: Tensor

    def mode(self) -> Tensor:
        return self.value

    def sample(self, generator: Generator | None = None) -> Tensor:
        return self.value


class DeterministicPolicy(Policy):
    """Takes tanh of the actor's output."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        assert isinstance(self.action_space, spaces.Box)
        self.actions = BoxActions(self.action_space)
        self.actor = architecture.tower("actor", self.actions.size)

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[Fixed, None]:
        return Fixed(self.actor(features).tanh()), None


class SquashedGaussianPolicy(Policy):
    """The actor gives a mean and a log standard deviation for each element of a Box action."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        assert isinstance(self.action_space, spaces.Box)
        self.actions = BoxActions(self.action_space)
        self.actor = architecture.tower("actor", 2 * self.actions.size)

    def distribution(self, features: Tree) -> SquashedGaussian:
        """Actions in the network's units."""
        mean, log_std = self.actor(features).chunk(2, dim=1)
        return SquashedGaussian(mean, log_std.clamp(*LOG_STD_RANGE))

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[SquashedGaussian, None]:
        return self.distribution(features), None


class CategoricalPolicy(Policy):
    """The actor gives a logit for each action."""

    actions: ChoiceActions

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.actions = ChoiceActions(self.action_space)
        self.actor = architecture.tower("actor", self.actions.size)

    def distribution(self, features: Tree, action_mask: Tensor | None = None) -> Categorical:
        """Action indices from 0, among those that `action_mask` allows."""
        distribution: Categorical = self.actions(self.actor(features), action_mask)
        return distribution

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[Categorical, None]:
        return self.distribution(features, mask), None


class GreedyPolicy(Policy):
    """Takes the action of the highest Q-value."""

    actions: ChoiceActions

    def __init__(self, architecture: Architecture, dueling: bool) -> None:
        super().__init__(architecture)
        self.actions = ChoiceActions(self.action_space)
        self.dueling = dueling
        self.actor = architecture.tower("actor", self.actions.size + dueling)

    def q_values(self, features: Tree) -> Tensor:
        """Each action's value, of shape (batch, choices)."""
        output: Tensor = self.actor(features)
        if not self.dueling:
            return output
        value, advantages = output[:, :1], output[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[Fixed, None]:
        return Fixed(self.actions(self.q_values(features), mask).mode()), None


class Critics(nn.Module):
    """`count` Q-functions on the policy's shared encoder, which is theirs to train."""

    def __init__(self, architecture: Architecture, policy: Policy, count: int) -> None:
        super().__init__()
        size = policy.actions.size
        action_inputs, outputs = (size, 1) if isinstance(policy.actions, BoxActions) else (0, size)
        self.encoder = policy.encoder
        self.towers = nn.ModuleList(
            architecture.tower("critic", outputs, action_inputs=action_inputs) for _ in range(count)
        )

    def forward(self, features: Tree, action: Tensor | None = None) -> Tensor:
        """Q-values of shape (critics, batch), or (critics, batch, choices) for discrete actions."""
        if action is None:
            return torch.stack([tower(features) for tower in self.towers])
        return torch.cat([tower(features, action) for tower in self.towers], dim=1).T
