"""The options of `rl.train`."""

from dataclasses import dataclass

from rl.common.limits import require_sizes
from rl.common.settings import Count, Positive, Settings
from rl.common.validation import import_extra, require


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """The options of `rl.train`, which are also flags and the keys of a config file's [train] table."""

    log_period: Count = 1000
    """Steps between rows of metrics.csv."""
    info_keys: tuple[str, ...] = ()
    """Keys of an episode's last info to log, beside those that the environment declares."""
    tensorboard: bool = False
    """Write the metrics for TensorBoard too."""
    eval_period: Count | None = 25_000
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
        require(not {"r", "l", "t"} & {*self.info_keys}, "an info key r, l or t is also a column of the log: rename it")
        if self.tensorboard:
            import_extra("tensorboard", "tensorboard")

    @property
    def asks_for_evaluation(self) -> bool:
        return self.video or self.target_reward is not None or self.eval_period not in (None, TrainConfig.eval_period)
