"""What PPO and A2C have in common: an actor-critic that fills rollouts."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar, cast

from gymnasium import spaces
from torch import Tensor

from rl.agent.agent import Agent, AgentConfig
from rl.agent.checks import only_with
from rl.agent.compiled import compilable
from rl.common.added_inputs import STATE, added_part
from rl.common.machine import require_memory
from rl.common.settings import Count, Fraction, NonNegative, Positive, Schedule
from rl.common.spaces import action_kinds
from rl.common.tree import Batch, Tree
from rl.common.validation import require
from rl.data.rollout.manager import RolloutDataManager
from rl.nn.actor_critic import ActorCritic
from rl.nn.architecture import Architecture, MemoryConfig
from rl.nn.layers import evaluation_mode

WHOLE_ROLLOUT = 2**30


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AgentConfig, MemoryConfig):
    """The settings that PPO and A2C share. A `batch_size` in a subclass cuts rollouts into minibatches."""

    rollout_length: Count | None = 2048
    """Steps from each environment for each update. None plays whole episodes, and updates between them."""
    critic_lr: Positive | Schedule | None = None
    """The learning rate of the critic's own layers. None is lr."""
    lambda_: Fraction = 0.95
    """GAE's trade of bias (0) for variance (1)."""
    value_coef: NonNegative = 0.5
    """The weight of the value loss."""
    entropy_coef: NonNegative | Schedule = 0.0
    """The weight of the entropy bonus."""
    max_grad_norm: Positive | None = 0.5
    """Scale the gradient down to at most this norm."""
    norm_advantages: bool = True
    """Standardise the advantages over each rollout."""
    norm_rewards: bool = False
    """Scale rewards by the running spread of the discounted return."""
    norm_values: bool = False
    """Let the critic predict returns that are standardised by their running mean and variance."""
    central_critic: bool | Literal["observations"] = False
    """In a game, show the critic its state() too. Without one, or with observations, it sees every agent's."""
    log_std: float = 0.0
    """For Box actions, the log of the first standard deviation, where the bounds are -1 and 1."""
    noise_color: NonNegative = 0.0
    """Explore with noise that is smooth in time, whose power falls as 1 / frequency to this power: 1 is pink, 2 red."""
    step_info_keys: tuple[str, ...] = ()
    """Keys of each step's info that batches have under "info"."""
    keep_next_obs: bool = False
    """Give batches each step's true "next_obs"."""
    stagger_episodes: bool = False
    """End a simulator's first episodes at random steps, so that its lanes don't all time out together."""

    # Not a setting here. PPO declares it as one.
    desired_kl = cast(float | None, None)
    steps_to_gain_from_compiling: ClassVar[int] = 75_000

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.desired_kl is None or not (callable(self.lr) or callable(self.critic_lr)),
            "under desired_kl, lr is only where the rate starts: give it a number in place of the schedule",
        )

    def defaults_for_many_lanes(self, lanes: int) -> dict[str, Any]:
        """Short rollouts, in which the lanes are at all stages of their episodes."""
        unit = self.sequence_length if self.memory else 8
        return {"rollout_length": math.ceil(max(4096 / lanes, 24) / unit) * unit, "stagger_episodes": True}

    @property
    def batch_rows(self) -> int:
        rollout = (self.rollout_length or 0) * (self.num_envs or 1)
        return min(self.batch_size or rollout, rollout) or self.batch_size or 1

    def gradient_steps_in(self, steps: int) -> float:
        is_known = self.rollout_length or self.batch_size
        return float(steps * vars(self).get("epochs", 1) / self.batch_rows) if is_known else 0


ConfigT = TypeVar("ConfigT", bound=OnPolicyConfig)


class OnPolicyAgent(Agent[ConfigT, ActorCritic]):
    """Has `policy`, `optimizer`, and rollouts in `data`. A subclass adds `name`, `config_class` and `update`."""

    action_spaces = spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box
    saved_attributes = ("optimizer",)
    data: RolloutDataManager

    @classmethod
    def make_policy(cls, architecture: Architecture, config: ConfigT) -> ActorCritic:
        policy = ActorCritic(
            architecture,
            log_std=config.log_std,
            use_action_masks=config.use_action_masks,
            norm_values=config.norm_values,
        )
        policy.keeps_distributions = config.desired_kl is not None
        return policy

    def build(self, architecture: Architecture) -> None:
        only_with(self.config, added_part(architecture.observation_space, STATE), "several agents", "central_critic")
        kinds = action_kinds(architecture.action_space)
        only_with(self.config, spaces.Box in kinds, "Box actions", "log_std")
        only_with(self.config, kinds == {spaces.Box}, "Box actions", "noise_color")
        self.optimizer = self.make_optimizer(self.policy.parameters(), eps=1e-5)

    def make_data(self, seed: int) -> RolloutDataManager:
        config = self.config
        only_with(config, self.policy.value_norm is not None, "a policy that is made with it", "norm_values")
        sequence_length = config.sequence_length if config.memory else 1
        self._make_colored_noise(self.policy.actions.size)
        data = RolloutDataManager(
            self.env,
            self.act,
            self.device,
            config.batch_size or WHOLE_ROLLOUT * sequence_length,
            config.rollout_length,
            config.gamma,
            config.lambda_,
            config.norm_advantages,
            seed=seed,
            episodes_per_update=config.episodes_per_update,
            norm_rewards=config.norm_rewards,
            sequence_length=sequence_length,
            use_action_masks=config.use_action_masks,
            score_fn=self._score,
            value_fn=self._value,
            peers=self.peers,
            step_info_keys=config.step_info_keys,
            keep_next_obs=config.keep_next_obs,
            reward_fn=self._own_rewards,
            stagger_episodes=config.stagger_episodes,
            value_norm=self.policy.value_norm,
        )
        if config.compile and data.collector.traceable_step:  # in that graph the critic costs next to nothing
            self.policy.scores_while_acting = True
        return data

    def collect(self) -> int:
        with self._collecting():
            return self.data.rollout() * self.peers.size

    def act(self, obs: Tree, state: Tensor | None = None, action_mask: Tensor | None = None) -> Batch:
        """The data manager's `act_fn`."""
        noise = () if self._colored_noise is None else (self._colored_noise.sample(self.generator),)
        with self._acting():
            if self._acts_in_a_graph():
                return self._act_in_rollout(obs, state, action_mask, *noise)
            return self.acting_policy.act(obs, state, action_mask, self.generator, *noise)

    def finish_update(self, **extra: float) -> dict[str, float]:
        """Report the metrics. Statistics change only now, so the update saw observations as the actor did."""
        rollout = self.data.storage.batch
        self.policy.normalizer.update(rollout["obs"], self.peers)
        if "action_mask" in rollout:
            self._note_masks()
        if (variance := rollout["value_target"].var(correction=0).item()) > 0:
            unexplained = (rollout["value_target"] - rollout["value"]).var(correction=0).item()
            extra["explained_variance"] = 1 - unexplained / variance
        return self.report(**extra)

    def require_room_to_learn(self) -> None:
        needed = (self.data.period or 1) * self.data.nenv * (self._row_bytes() + self.policy.state_bytes)
        sizes = "the memory's sizes" if self.config.memory else "hidden"
        require_memory(needed, "a rollout", f"lower rollout_length, num_envs or {sizes}")

    @compilable
    def _act_in_rollout(self, obs: Tree, state: Tensor | None, action_mask: Tensor | None, *noise: Tensor) -> Batch:
        return self.policy.act(obs, state, action_mask, self.generator, *noise)

    def _own_rewards(self, batch: Batch) -> Tensor:
        return self.compute_rewards(batch)

    def _value(self, obs: Tree, state: Tensor | None = None) -> Tensor:
        with self._acting():
            return self.acting_policy.value(obs, state)

    def _score(self, rollout: Batch) -> Batch:
        with evaluation_mode(self.policy):
            return self.policy.scores(self.policy.evaluate(rollout))
