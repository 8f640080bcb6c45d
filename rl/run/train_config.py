"""The options of `rl.train`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl.agent.agent import AnyAgent
from rl.agent.defaults import FEW_LANES, for_lanes
from rl.common.limits import require_sizes
from rl.common.settings import Count, Positive, Settings
from rl.common.validation import import_extra, require
from rl.envs.vector.base import VecEnv
from rl.envs.vector.batched import BatchedVecEnv
from rl.eval.measures import BUILT_IN_METRICS, is_group_return

EVAL_PERIOD, EPISODES_BETWEEN_EVALUATIONS, SIMULATOR_EPISODES = 25_000, 5, 100


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """The options of `rl.train`, which are also flags and the keys of a config file's [train] table."""

    log_period: Count = 1000
    """Steps between rows of metrics.csv. With over 32 lanes, this default and eval_period's grow with them."""
    info_keys: tuple[str, ...] = ()
    """Keys of an episode's last info to log and evaluate, or sum:KEY for a key's sum over the episode."""
    metric: str = "return"
    """What chooses best/, and is compared and tuned: return, length, success_rate, an info key or sum:KEY."""
    minimize: bool = False
    """A lower metric is better."""
    tensorboard: bool = False
    """Write the metrics for TensorBoard too."""
    eval_period: Count | None = EVAL_PERIOD
    """Steps between evaluations. There is also one at the end. None turns them off."""
    eval_episodes: Count = 5
    """Episodes in each evaluation."""
    eval_deterministic: bool = True
    """Evaluate the policy's likeliest action, and not a sample."""
    video: bool = False
    """Record an episode at each evaluation."""
    target_reward: float | None = None
    """Stop once an evaluation's mean return reaches this."""
    checkpoint_period: Count | None = None
    """Steps between checkpoints. There is also one at the start and one at the end."""
    checkpoint_seconds: Positive | None = 300.0
    """The longest time between checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints stay."""
    save_buffer: bool = True
    """Put the replay buffer in checkpoints. Without it a resume is not exact."""
    background: bool = False
    """Learn on a thread beside the actor, which never waits for it."""
    max_lag: Count = 1
    """In the background, drop a rollout that began more than this many updates ago."""
    progress: bool = True
    """Show a progress bar and a summary on stderr."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(vars(self))
        require(self.eval_period or not self.asks_for_evaluation, "video and target_reward need an eval_period")
        require(
            not {"r", "l", "t"} & {*self.logged_keys}, "an info key r, l or t is also a column of the log: rename it"
        )
        require(all(key.removeprefix("sum:") for key in self.logged_keys), "an info key or a metric can't be empty")
        if self.tensorboard:
            import_extra("tensorboard", "tensorboard")

    @property
    def measure(self) -> str:
        """The metric as it applies to each group, since none is judged by another's return."""
        return "return" if is_group_return(self.metric) else self.metric

    @property
    def logged_keys(self) -> list[str]:
        return list(dict.fromkeys([*self.info_keys, *[self.measure] * (self.measure not in BUILT_IN_METRICS)]))

    @property
    def required_keys(self) -> list[str]:
        return self.logged_keys + ["is_success"] * (self.metric == "success_rate")

    @property
    def asks_for_evaluation(self) -> bool:
        return self.video or self.target_reward is not None or self.eval_period not in (None, TrainConfig.eval_period)


def options_for(agent: AnyAgent, given: Mapping[str, Any], has_eval_env: bool = False) -> TrainConfig:
    """The `given` options, with defaults for the rest that follow the lanes."""
    config, env = TrainConfig.from_dict(given), agent.env
    if agent.default_steps:  # its steps are gradient steps
        return config
    defaults = {"log_period": for_lanes(TrainConfig.log_period, env.num_envs)}
    if has_eval_env or env.source or env.is_simulator or config.asks_for_evaluation:
        defaults["eval_period"] = period = for_lanes(EVAL_PERIOD, env.num_envs)
        if not has_eval_env and is_evaluated_on_itself(env, config.eval_period if "eval_period" in given else period):
            # All lanes play then, so one evaluation costs an episode of each, and more episodes cost nothing.
            defaults["eval_period"] = max(period, EPISODES_BETWEEN_EVALUATIONS * (env.time_limit or 0) * env.num_envs)
            defaults["eval_episodes"] = max(config.eval_episodes, min(env.copies, SIMULATOR_EPISODES))
    return TrainConfig.from_dict(defaults | dict(given))


def is_evaluated_on_itself(env: VecEnv, period: int | None) -> bool:
    """Where a second one can't be made, or would be large and seldom used."""
    is_large = isinstance(env, BatchedVecEnv) and env.num_envs > FEW_LANES
    return env.is_simulator or (is_large and (period or 0) >= for_lanes(EVAL_PERIOD, env.num_envs))
