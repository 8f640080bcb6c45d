"""Policies: raw observations in, actions in the environment's own units out."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Generator, Tensor, nn

from rl.common.added_inputs import AGENT_ID, added_part, has_added, with_added, without_added
from rl.common.preprocessing import Preprocessing
from rl.common.spaces import flat_mask, space_tree
from rl.common.tree import Batch, Tree, leaves, take, to_numpy, to_tensors, tree_map
from rl.common.validation import require
from rl.errors import UsageError
from rl.nn.actions import Actions, box_actions, choice_actions
from rl.nn.architecture import Architecture, Branch
from rl.nn.distributions import Categorical, SquashedGaussian
from rl.nn.history import RECALLED, PreviousAction, RecurrentEncoder
from rl.nn.layers import evaluation_mode
from rl.nn.masks import joined_masks, observations_hold_masks
from rl.nn.normalizers import ObservationNorm

LOG_STD_RANGE = -20.0, 2.0


class PolicyOutput(NamedTuple):
    """A batch of legal actions, and for a recurrent policy the state to pass in next time."""

    action: Tree
    state: Tensor | None = None


class Policy(nn.Module):
    """Normalisation and scaling live inside, so they can't be lost. Calling it changes no statistics."""

    actions: Actions
    actor: Branch
    was_masked: Tensor
    state_shape: tuple[int, ...] | None = None
    """The shape of one environment's recurrent state, or None for a policy with no memory."""
    previous_action: PreviousAction | None
    preprocessing: Preprocessing | Callable[[], Preprocessing | None] | None = None
    """What the environment's wrappers do before and after this policy, or a function that finds out. For export."""
    unsaved_attributes: tuple[str, ...] = ("preprocessing",)
    agent_ids = 0
    """How many agents it tells apart, if it is told which one it plays."""
    use_action_masks = False
    _observes_mask = _takes_histories = False

    def __init__(self, architecture: Architecture, orthogonal: bool = False) -> None:
        super().__init__()
        self.observation_space, self.action_space = architecture.observation_space, architecture.action_space
        if ids := added_part(self.observation_space, AGENT_ID):
            self.agent_ids = int(ids.n)
        self.actor_space = without_added(architecture.actor_space)
        """What acting needs of an observation: all of it, but for any `critic_only` keys."""
        self._observes_mask = observations_hold_masks(self.actor_space, self.action_space)
        self.normalizer = ObservationNorm(architecture.encoder_space, architecture.config.norm_obs)
        self.encoder = architecture.shared_encoder(orthogonal)
        self.register_buffer("was_masked", torch.tensor(False))
        self.previous_action = architecture.previous_action
        if memory := architecture.memory_of_encoders:
            self._takes_histories, self.state_shape = True, (self._state_size(memory),)

    @property
    def device(self) -> torch.device:
        """Where the weights are. Observations are moved there."""
        return self.was_masked.device

    @property
    def state_bytes(self) -> int:
        """The size of one environment's recurrent state."""
        return 4 * math.prod(self.state_shape or [0])

    @property
    def observes_mask(self) -> bool:
        """Whether it obeys `obs["action_mask"]` when it is given no other mask."""
        return self._observes_mask and self.use_action_masks

    def features(self, obs: Tree) -> Tree:
        """What the actor and the critics take, from raw observations. If the encoder has memory, from a history."""
        return self.encoder(self.normalized(obs))

    def normalized(self, obs: Tree) -> Tree:
        """What the encoder takes, from raw observations or a history of them."""
        if self._takes_histories and isinstance(obs, dict) and "steps" in obs:
            return obs | {"obs": self.normalizer(obs["obs"])}
        return self.normalizer(obs)

    def recall(self, obs: Tree, state: Tensor | None = None) -> tuple[Tree, Tensor | None]:
        """One step's `features`. If the encoder has memory, also its next state, which `with_action` completes."""
        if not self._takes_histories:
            return self.features(obs), None
        encoder = self._recurrent_encoder()
        features, state = encoder.step(self.normalizer(obs), self.state_or_zeros(state, obs))
        return features if self.actor.encoder is None else {RECALLED: features}, state

    def with_action(self, state: Tensor, action: Tree) -> Tensor:
        """The policy's next state, from its memory's and the action that is taken, in the environment's units."""
        if self.previous_action is None:
            return state
        codes = self.previous_action(action)
        return torch.cat([state, codes if state.ndim == 2 else codes[:, None].expand(-1, state.shape[1], -1)], dim=-1)

    def state_after(self, history: Batch) -> Tensor:
        """The state that follows the last step of a history of raw observations."""
        _, state = self._recurrent_encoder().unroll(self.normalized(history))
        return self.with_action(state, take(history["action"], np.s_[:, -1]))

    def state_or_zeros(self, state: Tensor | None, rows: Tree) -> Tensor:
        """With None, the state at an episode's start for each of `rows`."""
        if state is not None:
            return state
        return torch.zeros(leaves(rows)[0].shape[0], *(self.state_shape or ()), device=self.device)

    def forward(
        self,
        obs: Tree,
        state: Tensor | None = None,
        *,
        action_mask: Tree = None,
        deterministic: bool = True,
        generator: Generator | None = None,
        agent_id: Tensor | None = None,
    ) -> PolicyOutput:
        """Legal actions for a batch of observations. A recurrent policy starts from zeros if `state` is None.

        Under `agent_ids`, `agent_id` has each row's place among the agents that share the policy.
        """
        device = self.device
        if self.actor_space is not self.observation_space and has_added(self.observation_space) and not has_added(obs):
            require(agent_id is not None or not self.agent_ids, "this policy trained with agent_ids: give it agent_id")
            obs = with_added(obs, {AGENT_ID: agent_id} if self.agent_ids else {})
        state = None if state is None else to_tensors(state, device)
        if action_mask is None and self.observes_mask:
            mask: Tensor | None = joined_masks(self.action_space, obs["action_mask"], device)
        elif isinstance(action_mask, dict | tuple):
            mask = joined_masks(self.action_space, action_mask, device)
        else:
            mask = None if action_mask is None else to_tensors(action_mask, device)
        if mask is not None and not torch.compiler.is_exporting():
            self.actions.check_mask(mask)
        obs, structure = to_tensors(obs, device), self.normalizer.structure
        if isinstance(obs, Tensor) and isinstance(structure, spaces.Space) and obs.ndim == len(structure.shape or ()):
            raise UsageError(f"a policy takes a batch, not one observation of shape {structure.shape}: use predict")
        with evaluation_mode(self):
            features, recalled = self.recall(obs, state)
            distribution, state = self._step(features, state, mask)
        value = distribution.mode() if deterministic else distribution.sample(generator)
        action, state = self.actions.legal(self.actions.to_env(value)), state if recalled is None else recalled
        return PolicyOutput(action, None if state is None else self.with_action(state, action))

    @torch.no_grad()
    def predict(
        self,
        obs: Tree,
        state: Tensor | None = None,
        *,
        action_mask: Any = None,
        deterministic: bool = True,
        generator: Generator | None = None,
        agent_id: int | None = None,
    ) -> tuple[Any, Tensor | None]:
        """The action for one observation, ready for `env.step`, and the state to pass in next time."""

        def as_batch(space: Any, leaf: Any) -> Any:
            array = np.asarray(to_numpy(leaf), space.dtype)
            require(
                array.shape == space.shape, f"predict takes one observation of shape {space.shape}, not {array.shape}"
            )
            return array[None]

        batch = tree_map(as_batch, space_tree(self.actor_space), obs)
        mask = None if action_mask is None else torch.from_numpy(flat_mask(self.action_space, action_mask)[None])
        if self.agent_ids:
            require(agent_id in range(self.agent_ids), f"this policy needs an agent_id from 0 to {self.agent_ids - 1}")
            batch = with_added(batch, {AGENT_ID: np.array([agent_id])})
        with evaluation_mode(self):  # a subclass may have a `forward` of its own
            action, state = self(batch, state, action_mask=mask, deterministic=deterministic, generator=generator)

        def as_single(space: Any, leaf: Tensor) -> Any:
            return leaf[0].item() if isinstance(space, spaces.Discrete) else to_numpy(leaf[0])

        return tree_map(as_single, space_tree(self.action_space), action), state

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[Any, Tensor | None]:
        """The distribution of actions in the network's units, and the next state of any memory in the branches."""
        raise NotImplementedError

    def _recurrent_encoder(self) -> RecurrentEncoder:
        return cast(RecurrentEncoder, self.encoder if self.actor.encoder is None else self.actor.encoder)

    def _state_size(self, memory: Any) -> int:
        return int(memory.state_size) + (self.previous_action.size if self.previous_action else 0)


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
        self.actions = box_actions(self.action_space)
        self.actor = architecture.branch("actor", self.actions.size)

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[Fixed, None]:
        return Fixed(self.actor(features).tanh()), None


class SquashedGaussianPolicy(Policy):
    """The actor gives a mean and a log standard deviation for each element of a Box action."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.actions = box_actions(self.action_space)
        self.actor = architecture.branch("actor", 2 * self.actions.size)

    def distribution(self, features: Tree) -> SquashedGaussian:
        """Actions in the network's units."""
        mean, log_std = self.actor(features).chunk(2, dim=1)
        return SquashedGaussian(mean, log_std.clamp(*LOG_STD_RANGE))

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[SquashedGaussian, None]:
        return self.distribution(features), None


class CategoricalPolicy(Policy):
    """The actor gives a logit for each action."""

    def __init__(self, architecture: Architecture, *, use_action_masks: bool = False) -> None:
        super().__init__(architecture)
        self.actions, self.use_action_masks = choice_actions(self.action_space), use_action_masks
        self.actor = architecture.branch("actor", self.actions.size)

    def distribution(self, features: Tree, action_mask: Tensor | None = None) -> Categorical:
        """Action indices from 0, among those that `action_mask` allows."""
        distribution: Categorical = self.actions(self.actor(features), action_mask)
        return distribution

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[Categorical, None]:
        return self.distribution(features, mask), None


class GreedyPolicy(Policy):
    """Takes the action of the highest Q-value."""

    def __init__(self, architecture: Architecture, dueling: bool, *, use_action_masks: bool = False) -> None:
        super().__init__(architecture)
        self.actions = choice_actions(self.action_space)
        self.dueling, self.use_action_masks = dueling, use_action_masks
        self.actor = architecture.branch("actor", self.actions.size + dueling)

    def q_values(self, features: Tree) -> Tensor:
        """Each action's value, of shape (batch, choices)."""
        output: Tensor = self.actor(features)
        if not self.dueling:
            return output
        value, advantages = output[:, :1], output[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def best(self, q_values: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The index of each row's highest value, among the actions that `action_mask` allows."""
        if action_mask is not None:
            q_values = q_values.masked_fill(~self.actions.allowed(action_mask), -torch.inf)
        return q_values.argmax(1)

    def _step(self, features: Tree, state: Tensor | None, mask: Tensor | None) -> tuple[Fixed, None]:
        return Fixed(self.best(self.q_values(features), mask)), None


class Critics(nn.Module):
    """`count` Q-functions on the policy's shared encoder, which is theirs to train."""

    def __init__(self, architecture: Architecture, policy: Policy, count: int) -> None:
        super().__init__()
        size = policy.actions.size
        action_inputs, outputs = (size, 1) if policy.actions.box_size else (0, size)
        self.encoder = policy.encoder
        self.branches = nn.ModuleList(
            architecture.branch("critic", outputs, action_inputs=action_inputs) for _ in range(count)
        )

    def forward(self, features: Tree, action: Tensor | None = None) -> Tensor:
        """Q-values of shape (critics, batch), or (critics, batch, choices) for discrete actions."""
        if action is None:
            return torch.stack([branch(features) for branch in self.branches])
        return torch.cat([branch(features, action) for branch in self.branches], dim=1).T
