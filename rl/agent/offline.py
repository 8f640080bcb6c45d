"""What the offline algorithms have in common: batches of demonstrations, and a loss on those that are held out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

import numpy as np
import torch

from rl.agent.agent import Agent, AgentConfig
from rl.agent.checks import only_with
from rl.agent.demos import demo_log_prob, demo_transitions
from rl.agent.memory import DemoStates
from rl.common.settings import Count, Decay
from rl.common.spaces import ARRAY_SPACES
from rl.common.tree import Array, Batch, to_tensors
from rl.data.demos.buffer import DemoBuffer
from rl.data.demos.manager import OfflineDataManager
from rl.errors import UsageError
from rl.nn.architecture import Architecture, HistoryConfig
from rl.nn.layers import evaluation_mode
from rl.nn.offline_networks import ActorPolicy


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(AgentConfig, HistoryConfig):
    """The settings that BC and IQL share. Their `steps` are gradient steps."""

    hidden: tuple[Count, ...] = (256, 256)
    """The sizes of the hidden layers."""
    activation: Literal["tanh", "relu", "elu"] = "relu"
    """What follows each hidden layer."""
    norm_obs: bool = True
    """Standardise observations, other than images, by the mean and variance of the demos."""
    batch_size: Count = 256
    """Transitions in each gradient step. With images, `rl train` takes 64."""
    gradient_steps: Count = 10
    """Gradient steps in each update."""
    held_out_share: Decay = 0.1
    """The share of the episodes that is not learned from, and gives held_out_loss."""

    def gradient_steps_in(self, steps: int) -> float:
        return steps


ConfigT = TypeVar("ConfigT", bound=OfflineConfig)


class OfflineAgent(Agent[ConfigT, ActorPolicy]):
    """Learns from `demos` alone. Its environment only gives the spaces, and serves for evaluation."""

    action_spaces = ARRAY_SPACES
    learns_from_demos = True
    unsaved_attributes: ClassVar[tuple[str, ...]] = ("_training_rows", "_held_out_rows", "_config_of_split")

    @classmethod
    def make_policy(cls, architecture: Architecture, config: ConfigT) -> ActorPolicy:
        return ActorPolicy(architecture, use_action_masks=config.use_action_masks)

    def make_data(self, seed: int) -> OfflineDataManager:
        only_with(self.config, False, "an algorithm that plays", "episodes_per_update")
        self._split()
        if self.config.memory and "_demo_states" not in vars(self):
            self._demo_states = DemoStates(self.demos, self.policy, self.config)
        self.policy.was_masked.fill_(self.demos.masks is not None and not self.policy.observes_mask)
        return OfflineDataManager(self.env, self.device, seed)

    @property
    def demos(self) -> DemoBuffer:
        """The demonstrations, in memory."""
        if self._attached_demos is None:
            raise UsageError(f"{self.name} learns from demonstrations: give --demos FOLDER, or in Python demos=")
        return self._attached_demos

    def chosen_episodes(self, returns: Array) -> Array:
        """The indices of the episodes to use, given each one's return."""
        return np.arange(len(returns))

    def collect(self) -> int:
        """There is nothing to collect, but the usual loop works."""
        return 0

    def rows_as_batch(self, rows: Array) -> Batch:
        """The arrays of one batch: `obs`, `action` and any `action_mask`."""
        return self.demos.choices(rows)

    def scaled_transitions(self, rows: Array, n_step: int) -> Batch:
        """As a replay batch, with rewards in units of the data's root mean square."""
        batch = demo_transitions(self, rows, n_step, self._reward_fn)
        return batch | {"reward": batch["reward"] / self.demos.reward_scale}

    def batches(self) -> Iterator[Batch]:
        """The batches of one update, with raw observations, and actions in the environment's units.

        With memory, `obs` is a history, which `policy.features` turns into a row for each action.
        """
        if self.config is not self._config_of_split:
            self._split()
        for _ in range(self.config.gradient_steps):
            yield self._draw_batch(self._training_rows, self.rows_as_batch)
            self.data.steps += 1

    def finish_update(self) -> dict[str, float]:
        """Report the metrics, with the negative log-likelihood of a batch of held-out actions."""
        if len(self._held_out_rows):
            batch = self._draw_batch(self._held_out_rows, self.demos.choices)
            with torch.no_grad(), evaluation_mode(self.policy):
                self.record(held_out_loss=-demo_log_prob(self.policy, batch).mean())
        return self.report()

    def _draw_batch(self, rows: Array, gather: Callable[[Array], Batch]) -> Batch:
        config, rng = self.config, self.demos.rng
        if config.memory:
            return self._demo_states.draw(config, rows, gather)
        batch: Batch = to_tensors(gather(rows[rng.integers(len(rows), size=config.batch_size)]), self.device)
        return batch

    def _split(self) -> None:
        """Neighbouring steps are alike, so whole episodes are held out, unless there are too few for that."""
        episodes, self._config_of_split = self.chosen_episodes(self.demos.returns()), self.config
        owners, share = self.demos.episode_of_row, self.config.held_out_share
        rows, rng = np.flatnonzero(np.isin(owners, episodes)), np.random.default_rng([self.seed, 3])
        if count := math.floor(share * len(episodes)):
            is_held_out = np.isin(owners[rows], rng.permutation(episodes)[:count])
        else:
            is_held_out = rng.permutation(len(rows)) < math.floor(share * len(rows))
        self._training_rows, self._held_out_rows = rows[~is_held_out], rows[is_held_out]
