"""What the replay algorithms have in common: random warm-up, and batches ready for the networks."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from rl.agent.agent import Agent, AgentConfig, PolicyT
from rl.agent.checks import only_with
from rl.agent.compiled import compilable
from rl.agent.demos import with_demo_transitions
from rl.agent.mask_support import require_mask_support
from rl.agent.memory import sequence_priorities, sequences_in_a_batch
from rl.agent.warm_start import with_detours
from rl.common.machine import require_memory
from rl.common.settings import Count, Decay, Fraction, Natural, NonNegative, Positive, PositiveFraction, Schedule
from rl.common.tree import Batch, Tree, concatenate, leaves
from rl.common.validation import accepts, require
from rl.compiling.program import after_the_graph
from rl.data.replay.buffer import BatchedReplayBuffer, ReplayBuffer
from rl.data.replay.hindsight import Strategy
from rl.data.replay.manager import ReplayBufferDataManager
from rl.nn.architecture import HistoryConfig
from rl.nn.distributions import Categorical
from rl.nn.policies import Policy

SCALE_SAMPLE = 1024
LARGEST_SCALED_REWARD = 10  # rare rewards have a tiny root mean square


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AgentConfig, HistoryConfig):
    """The settings that the replay algorithms share."""

    hidden: tuple[Count, ...] = (256, 256)
    """The sizes of the actor's and the critic's hidden layers."""
    activation: Literal["tanh", "relu", "elu"] = "relu"
    """What follows each hidden layer."""
    critic_lr: Positive | Schedule | None = None
    """The learning rate of the critics, and of the encoder that they train. None is lr."""
    buffer_size: Count = 1_000_000
    """How many transitions the replay buffer holds, over all environments."""
    batch_size: Count = 256
    """Transitions in each gradient step."""
    learning_starts: Natural = 1000
    """How many transitions of random actions come before the first update."""
    update_period: Count | None = 1
    """Steps of each environment between updates. None updates between episodes."""
    gradient_steps: Count | None = None
    """Gradient steps in each update. None is one for each new transition."""
    tau: PositiveFraction = 0.005
    """How far the target networks move toward the trained ones each time."""
    n_step: Count = 1
    """How many rewards a target sums before it bootstraps."""
    priority_alpha: Fraction = 0.0
    """Above 0, replay a transition in proportion to its TD error to this power."""
    priority_beta: Fraction | Schedule = 0.5
    """How fully importance weights make up for prioritised sampling."""
    hindsight: Strategy | None = None
    """Replay transitions with a goal that was reached: later, at the end, or anywhere in their episode."""
    hindsight_share: Fraction = 0.8
    """The share of each batch that gets such a goal."""
    demo_share: Decay = 0.5
    """With demos, the share of each batch that comes from them."""
    reward_scale: Positive | Literal["auto"] = 1.0
    """What rewards are multiplied by for learning. auto brings the buffer's near 1. Logs keep the raw return."""
    noise_color: NonNegative = 0.0
    """Explore with noise that is smooth in time, whose power falls as 1 / frequency to this power: 1 is pink, 2 red."""
    step_info_keys: tuple[str, ...] = ()
    """Keys of each step's info that batches have under "info"."""
    action_range: Positive = 1.0
    """Where Box actions have no bounds, they run from minus this to this."""

    def defaults_for_many_lanes(self, lanes: int) -> dict[str, Any]:
        """A few large gradient steps for each step of the lanes, and room for a thousand steps of each."""
        return {
            "gradient_steps": max(1024 // lanes, 4) * (self.update_period or 100),
            "batch_size": min(max(lanes, 256), 4096),
            "learning_starts": max(self.learning_starts, 32 * lanes),
            "buffer_size": max(self.buffer_size, 1000 * lanes),
        }

    def gradient_steps_in(self, steps: int) -> float:
        period, each = self.update_period, self.gradient_steps
        ratio = each / (period * (self.num_envs or 1)) if period and each else 0.0 if each else 1.0
        return (steps - self.learning_starts) * ratio


ConfigT = TypeVar("ConfigT", bound=OffPolicyConfig)


def td_loss(errors: Tensor, weight: Tensor | None) -> Tensor:
    """The mean squared TD error, under the importance weights of prioritised replay."""
    return (errors.square() if weight is None else weight * errors.square()).mean()


def _outputs(policy: Policy, actions: Tensor, state: Tensor | None) -> Batch:
    action = policy.actions.to_env(actions)
    return {"action": action} if state is None else {"action": action, "state": policy.with_action(state, action)}


class OffPolicyAgent(Agent[ConfigT, PolicyT]):
    """Has a replay buffer in `data`. A subclass is laid out like `SAC`: it explores, and learns from `batches`."""

    saved_attributes: ClassVar[tuple[str, ...]] = ("updates", "_learned_until")
    learns_from_demos = replays = True
    data: ReplayBufferDataManager
    updates = 0
    """How many gradient steps have been taken."""
    _learned_until = 0

    def make_data(self, seed: int) -> ReplayBufferDataManager:
        config, count = self.config, self.env.num_envs
        require(config.buffer_size >= count, f"buffer_size must be at least the number of environments ({count})")
        require(
            config.update_period or self.peers.size == 1, "ranks must make equal numbers of updates: set update_period"
        )
        only_with(self.config, config.priority_alpha, "a priority_alpha above 0", "priority_beta")
        only_with(self.config, config.hindsight, "hindsight", "hindsight_share")
        if config.memory:
            sequences_in_a_batch(config)
            require(
                not config.hindsight,
                "hindsight gives steps other goals than those that the stored states remember: "
                "turn off hindsight or memory, or use frame_stack",
            )
            require(
                accepts(self.act, "state"),
                f"{type(self).__name__}.act takes no state, so it can't have memory: take state=None, and pass it on",
            )
        history = self.env.properties.stack_size or 1
        shapes = [leaf.shape for leaf in leaves(self.policy.normalizer.structure)]
        if any(shape[:1] != (history,) for shape in shapes):  # another wrapper has rearranged the stack
            history = 1
        actions = self.policy.actions
        self._make_colored_noise(actions.box_size or actions.size + 1)  # the last decides when to act at random
        data = ReplayBufferDataManager(
            BatchedReplayBuffer(*[ReplayBuffer(config.buffer_size // count, history) for _ in range(count)]),
            self.env,
            self._act_from_state if config.memory else self.act,
            self.device,
            -(-config.learning_starts // self.peers.size),
            config.update_period,
            seed=seed,
            episodes_per_update=config.episodes_per_update,
            n_step=config.n_step,
            gamma=config.gamma,
            priority_alpha=config.priority_alpha,
            hindsight=config.hindsight,
            hindsight_share=config.hindsight_share,
            use_action_masks=config.use_action_masks,
            step_info_keys=config.step_info_keys,
            state_bytes=self.policy.state_bytes,
        )
        data.batch_size = config.batch_size
        return data

    def collect(self) -> int:
        # A graph has evaluation mode built in, and switching costs as much as running it.
        is_in_graph = self._compiler is not None and self._compiler.runs_only_graphs and self._acts_in_a_graph()
        with contextlib.nullcontext() if is_in_graph else self._collecting():
            return self.data.step_until_update(check=False) * self.peers.size

    def explore(self, features: Tree) -> Tensor:
        """The actions to collect with, in the network's units. To obey masks, take `action_mask` too."""
        raise NotImplementedError

    def act(self, obs: Tree, action_mask: Tensor | None = None, *, state: Tensor | None = None) -> Batch:
        """The data manager's `act_fn`."""
        masks = {} if action_mask is None else {"action_mask": action_mask}
        if masks:
            algo: type = type(self)
            require_mask_support(algo)
        if self.data.random_steps_left:
            with self._acting():  # the memory must follow these steps too
                state = None if state is None else self.acting_policy.recall(obs, state)[1]
            return _outputs(self.acting_policy, self.random_actions(**masks), state)
        return self._act_in_rollout(obs, masks, state) if self._acts_in_a_graph() else self._explored(obs, masks, state)

    def _act_from_state(self, obs: Tree, state: Tensor | None = None, action_mask: Tensor | None = None) -> Batch:
        masks = {} if action_mask is None else {"action_mask": action_mask}  # a subclass's act may take none
        return self.act(obs, state=self.acting_policy.state_or_zeros(state, obs), **masks)

    def _acts_in_a_graph(self) -> bool:
        is_frozen = self._warm_start_state is not None and self._warm_start_state["frozen"]
        return not (self.data.random_steps_left or is_frozen) and super()._acts_in_a_graph()

    @compilable
    def _act_in_rollout(self, obs: Tree, masks: Batch, state: Tensor | None) -> Batch:
        with self._acting():
            features, state = self.policy.recall(obs, state)
            return _outputs(self.policy, self.explore(features, **masks), state)

    def _explored(self, obs: Tree, masks: Batch, state: Tensor | None) -> Batch:
        policy = self.acting_policy
        with self._acting():
            features, state = policy.recall(obs, state)
            return _outputs(policy, with_detours(self, self.explore(features, **masks), **masks), state)

    def random_actions(self, action_mask: Tensor | None = None) -> Tensor:
        """A uniformly random action for each environment, in the network's units, of those that the mask allows."""
        actions, count = self.policy.actions, self.env.num_envs
        if actions.box_size and self._colored_noise is not None:
            return torch.erf(self._colored_noise.sample(self.generator) / 2**0.5)
        if actions.box_size:
            return torch.empty(count, actions.size, device=self.device).uniform_(-1, 1, generator=self.generator)
        if action_mask is None and self._colored_noise is None:
            return torch.randint(actions.size, (count,), device=self.device, generator=self.generator)
        return self.draw_choices(actions(torch.zeros(count, actions.size, device=self.device), action_mask))

    def draw_noise(self) -> Tensor:
        """Standard normal numbers, one for each environment and action element. Smooth in time under `noise_color`."""
        if self._colored_noise is not None:
            return self._colored_noise.sample(self.generator)
        noise = torch.empty(self.env.num_envs, self.policy.actions.size, device=self.device)
        return noise.normal_(generator=self.generator)

    def draw_choices(self, distribution: Categorical) -> Tensor:
        """A draw for each environment. Under `noise_color`, draws tend to repeat."""
        if self._colored_noise is None:
            return distribution.sample(self.generator)
        gumbel_noise = -(-torch.special.log_ndtr(self._colored_noise.sample(self.generator)[:, :-1])).log()
        choices: Tensor = (distribution.logits + gumbel_noise).argmax(1)
        return choices

    def sometimes_random(self, chosen: Tensor, chance: float, action_mask: Tensor | None = None) -> Tensor:
        """Each of the `chosen` actions, or by that `chance` a random one. Under `noise_color`, those come in runs."""
        if self._colored_noise is None:
            draw = torch.rand(len(chosen), device=self.device, generator=self.generator)
            random = self.random_actions() if action_mask is None else self.random_actions(action_mask)
        else:
            noise = self._colored_noise.sample(self.generator)
            draw, random = torch.special.ndtr(noise[:, -1]), self.policy.actions(noise[:, :-1], action_mask).mode()
        return torch.where(draw < chance, random, chosen)

    def batches(self) -> Iterator[Batch]:
        """The batches of one update, with observations normalised and actions in the network's units.

        `discount` is the factor on the value of `next_obs`: 0 where the episode terminated. With masks, batches have
        `action_mask` and `next_action_mask`. With memory, `obs` and `next_obs` are histories, which an encoder
        turns into a row of features for each transition.
        """
        policy, reward_scale = self.policy, self.reward_factor()
        if policy.normalizer.enabled:
            for obs in self.data.new_observations(reader="agent"):
                policy.normalizer.update(obs, self.peers)
        if self.data.collector.mask is not None:
            self._note_masks()
        for _ in range(self._gradient_steps_due()):
            batch = self._prepared(self._sample())
            if isinstance(reward_scale, Tensor) or reward_scale != 1:
                batch["reward"] = reward_scale * batch["reward"]
            self.updates += 1
            yield batch
        self._set_waiting_priorities()

    @compilable
    def _prepared(self, batch: Batch) -> Batch:
        policy, batch = self.policy, dict(batch)
        batch["obs"], batch["next_obs"] = policy.normalized(batch["obs"]), policy.normalized(batch["next_obs"])
        batch["action"] = policy.actions.from_env(batch["action"])
        if "discount" not in batch:
            batch["discount"] = self.config.gamma * (1 - batch["terminated"])
        return batch

    def require_room_to_learn(self) -> None:
        needed = self.config.batch_size * (2 * self._row_bytes() + 32 * self.data.n_step)
        require_memory(needed, "a batch", "lower batch_size, hidden or n_step")

    def _sample(self) -> Batch:
        config, reward_fn = self.config, self._reward_fn
        if config.memory:
            sizes = sequences_in_a_batch(config), config.sequence_length, config.burn_in
            beta = self.current(config.priority_beta)
            return self.data.sample_histories(*sizes, priority_beta=beta, reward_fn=reward_fn)
        shown = (
            0
            if self._attached_demos is None
            else min(round(config.demo_share * config.batch_size), config.batch_size - 1)
        )
        own = self.data.sample(
            config.batch_size - shown, priority_beta=self.current(config.priority_beta), reward_fn=reward_fn
        )
        return with_demo_transitions(self, own, shown, reward_fn) if shown else own

    def reward_factor(self) -> float | Tensor:
        """What the rewards of an update's batches are multiplied by.

        `auto` rests on the buffer alone, so it resumes exactly, and starts again when a new task empties that.
        """
        if (scale := self.config.reward_scale) != "auto":
            return float(scale)
        ring = self.data.buffer.ring
        if not (count := np.minimum(ring.counts - (ring.oldest - ring.history).clip(0), ring.length).sum()):
            return 1.0
        if self._reward_fn is None:
            squares = ring.fields["reward"] ** 2  # rows that were never written are 0
        else:
            rows = ring.uniform_rows(count := SCALE_SAMPLE, np.random.default_rng(0))
            squares = self.data.single_steps(rows, self._reward_fn)["reward"] ** 2
        size = max(math.sqrt(squares.sum() / count), math.sqrt(squares.max()) / LARGEST_SCALED_REWARD)
        return self.peers.size / (float(self.peers.sum(torch.tensor(size, device=self.device))) or self.peers.size)

    def skip_owed_updates(self) -> None:
        self._learned_until = self.data.steps

    def _gradient_steps_due(self) -> int:
        """How many gradient steps this update takes. The transitions so far then count as learned from."""
        new = self.data.steps - max(self._learned_until, self.data.learning_starts_at)
        self.skip_owed_updates()
        if self.acting_policy is not self.policy:
            return 1  # a background learner sets its own pace, and takes in new transitions between steps
        return self.config.gradient_steps or max(new, 1)

    def prioritize(self, batch: Batch, errors: Tensor) -> None:
        """Under prioritised replay, set the batch's priorities from TD errors of shape (critics, batch)."""
        if "index" in batch:
            sizes = errors.detach().abs().mean(0)[: len(batch["index"])]  # demos have none
            if self.config.memory:
                sizes = sequence_priorities(sizes, self.config.sequence_length)
            self._set_priorities(batch["index"], sizes)

    @after_the_graph
    def _set_priorities(self, index: Tensor, errors: Tensor) -> None:
        if self.data.collector.can_defer:  # reading them now would wait for the simulator's device
            vars(self).setdefault("_waiting_priorities", []).append((index, errors))
        else:
            self.data.update_priorities(index, errors)

    def _set_waiting_priorities(self) -> None:
        if waiting := vars(self).pop("_waiting_priorities", None):
            self.data.update_priorities(*concatenate(waiting))
