"""The training loop, with progress, logs, evaluation and checkpoints."""

import contextlib
import signal
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl.algos.agent import Agent
from rl.common.settings import Count, LinearSchedule, Positive, Settings, checked
from rl.common.validation import import_extra, require
from rl.envs.ensure import EnvLike
from rl.envs.vector import Ownership
from rl.errors import DivergenceError, EnvError
from rl.files.text import PathLike
from rl.run.algorithms import AnyAgent
from rl.run.background import BackgroundLearner
from rl.run.checkpoint_format import CHECKPOINTS, numbered_checkpoints
from rl.run.checkpoints import Checkpointer
from rl.run.evaluator import Evaluator
from rl.run.live import EpisodeStepper
from rl.run.logs import Logger
from rl.run.progress import ProgressBar, warn_of_unusable_gpu
from rl.run.run_folder import RUN_FILE, discarded_if_it_fails_at_once, join_run, locked, own_run
from rl.run.signals import StopSignals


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
        require(self.eval_period or not self.asks_for_evaluation, "video and target_reward need an eval_period")
        require(not {"r", "l", "t"} & {*self.info_keys}, "an info key r, l or t is also a column of the log: rename it")
        if self.tensorboard:
            import_extra("tensorboard", "tensorboard")

    @property
    def asks_for_evaluation(self) -> bool:
        return self.video or self.target_reward is not None or self.eval_period not in (None, TrainConfig.eval_period)


def train(
    agent: AnyAgent, steps: int, out: PathLike | None = None, *, eval_env: EnvLike = None, **options: Any
) -> dict[str, float]:
    """Collect and update until `agent.steps >= steps`, and return the last row of metrics.

    `out` is the run's folder; without one, nothing is written. An agent loaded from a run goes on in it, with
    that run's `keep_checkpoints` unless it is given again. `rl train --help` lists the `options` last.
    Evaluation is on `eval_env`, or on new copies of the agent's environment if that came from an id or a factory
    and is not live; otherwise there is none.
    Ctrl-C and SIGTERM save a checkpoint, then raise KeyboardInterrupt and SystemExit.
    """
    require(isinstance(agent, Agent), f"train takes an agent, such as PPO(env), not {type(agent).__name__}")
    folder, steps = None if out is None else Path(out), checked("steps", steps, Count)
    earlier = own_run(folder, agent).get("train", {}) if folder else {}
    if "keep_checkpoints" in earlier:  # the default would delete what the run was told to keep
        options.setdefault("keep_checkpoints", earlier["keep_checkpoints"])
    config = TrainConfig.from_dict(options)
    if agent.steps >= steps and agent.peers.rank == 0:
        warnings.warn(f"the agent has already taken {agent.steps:,} steps: give a larger total", stacklevel=2)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(StopSignals())
        loop = _Loop(agent, steps, folder, eval_env, config, stack)
        stopped = loop.run(signals)
    if stopped:
        raise KeyboardInterrupt if signals.received == signal.SIGINT else SystemExit(0)
    return loop.logger.latest


def _warn_of_spent_lr(agent: AnyAgent, steps: int) -> None:
    lr = agent.config.lr
    if isinstance(lr, LinearSchedule) and lr.end == 0 and steps > 1.05 * lr.steps and agent.peers.rank == 0:
        warnings.warn(
            f"lr is 0 from step {lr.steps:,} on, so the rest of the {steps:,} steps teach nothing: "
            f"give a longer schedule, as in --lr {lr.start:g}:0:{steps}",
            stacklevel=4,
        )


class _Loop:
    def __init__(
        self,
        agent: AnyAgent,
        steps: int,
        out: Path | None,
        eval_env: EnvLike,
        config: TrainConfig,
        stack: contextlib.ExitStack,
    ) -> None:
        self.agent, self.steps, self.out, self.config = agent, steps, out, config
        is_first = agent.peers.rank == 0
        # Ranks wait for each other at every update, so they can't wait for their own episodes too.
        self.waits_for_episodes = agent.data.collector.is_live and agent.peers.size == 1
        has_period = agent.data.period is not None
        require(
            not (self.waits_for_episodes and has_period and agent.env.num_envs > 1),
            "several live environments pause together only if update_period or rollout_length is None",
        )
        self.learner: Any = EpisodeStepper(agent) if self.waits_for_episodes and has_period else agent
        require(out or not (config.tensorboard or config.video), "tensorboard and video need a folder: pass out")
        require(not config.background or agent.peers.size == 1, "ranks must update together: turn off background")
        warn_of_unusable_gpu()
        _warn_of_spent_lr(agent, steps)
        self.evaluator = self._make_evaluator(eval_env, out, stack)
        if out and is_first:
            stack.enter_context(locked(out))
            if not (out / RUN_FILE).exists():
                stack.enter_context(discarded_if_it_fails_at_once(out, agent))
            join_run(out, agent, train=config.to_dict(), **({"steps": steps} if steps > agent.steps else {}))
        agent.peers.barrier()
        self.logger = Logger(
            agent, out, period=config.log_period, info_keys=config.info_keys, tensorboard=config.tensorboard
        )
        stack.callback(self.logger.close)
        self.checkpointer = out and Checkpointer(
            agent,
            out,
            period=config.checkpoint_period,
            seconds=config.checkpoint_seconds,
            keep=config.keep_checkpoints,
            save_buffer=config.save_buffer,
        )
        self.bar = (
            stack.enter_context(contextlib.closing(ProgressBar(agent, steps))) if config.progress and is_first else None
        )
        self.needs_first_checkpoint = out and not numbered_checkpoints(out / CHECKPOINTS)
        self.is_collecting = self.reached_target = False

    def run(self, signals: StopSignals) -> bool:
        """Train, and save at the end. Returns whether a signal stopped it."""
        agent = self.agent
        if self.needs_first_checkpoint:
            self._save()
        try:
            with contextlib.ExitStack() as stack:
                if self.config.background:
                    self.learner = stack.enter_context(BackgroundLearner(agent, max_lag=self.config.max_lag))
                while not (stopped := agent.peers.any(signals.received is not None)) and not self._is_finished():
                    self._step()
        except Exception as error:
            if (self.is_collecting or isinstance(error, EnvError)) and not isinstance(error, DivergenceError):
                self._save_what_was_learned()
            raise
        self.logger.write()
        self._save()
        if self.reached_target and self.out and agent.peers.rank == 0:
            join_run(self.out, agent, steps=agent.steps)  # so that `rl resume` takes it as finished
        if self.bar:
            self.bar.show(self.logger.latest)
        return stopped

    def _save_what_was_learned(self) -> None:
        """After an environment failed. Other ranks may be anywhere, so they keep to their last checkpoint."""
        agent = self.agent
        if self.checkpointer and agent.steps > self.checkpointer.saved_steps and agent.peers.size == 1:
            if self.is_collecting:
                agent.env.claim(Ownership.new_token())  # the episodes under way can't go on
            self.logger.add({})
            self._save()

    def _is_finished(self) -> bool:
        return self.reached_target or (self.agent.steps >= self.steps and self._may_pause())

    def _may_pause(self) -> bool:
        return not self.waits_for_episodes or self.agent.between_episodes

    def _step(self) -> None:
        self.is_collecting = True
        self.learner.collect()
        self.is_collecting = False
        self.logger.add(self.learner.update())
        self.agent.episodes.clear()
        if self._may_pause():
            self._do_what_is_due()
        if self.bar:
            self.bar.show(self.logger.latest)

    def _do_what_is_due(self) -> None:
        paused = self.learner.paused if self.config.background else contextlib.nullcontext
        if self.evaluator and (self.evaluator.is_due or self._is_finished()):
            with paused():
                self._evaluate(self.evaluator)
        elif self.logger.is_due:
            self.logger.write()
        if self.checkpointer and self.checkpointer.is_due:
            with paused():
                self._save()

    def _evaluate(self, evaluator: Evaluator) -> None:
        reached = False
        if self.agent.peers.rank == 0 and (result := evaluator.evaluate()):
            self.logger.write(**result)
            if self.checkpointer:
                self.checkpointer.save_if_best(result["eval_reward"])
            reached = self.config.target_reward is not None and result["eval_reward"] >= self.config.target_reward
        evaluator.evaluated_steps = self.agent.steps
        self.reached_target = self.agent.peers.any(reached)

    def _save(self) -> None:
        if self.checkpointer:
            self.checkpointer.save()

    def _make_evaluator(self, env: EnvLike, out: Path | None, stack: contextlib.ExitStack) -> Evaluator | None:
        agent, config = self.agent, self.config
        require(config.eval_period or env is None, "eval_env needs an eval_period")
        if env is None and agent.data.collector.is_live:
            env = agent.env if config.asks_for_evaluation else None  # a game has only one
        elif env is None:
            env = agent.env.source
        require(
            env is not None or not config.asks_for_evaluation,
            "an environment object can't be copied for evaluation: pass eval_env",
        )
        if env is None or config.eval_period is None:
            return None
        evaluator = Evaluator(
            agent,
            env,
            period=config.eval_period,
            episodes=config.eval_episodes,
            deterministic=config.eval_deterministic,
            video_folder=out / "videos" if out and config.video else None,
        )
        return stack.enter_context(contextlib.closing(evaluator))
