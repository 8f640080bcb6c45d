"""The training loop, with progress, logs, evaluation and checkpoints."""

import contextlib
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl._settings import Count, Positive, Settings, checked
from rl._support import import_extra, require
from rl._text import PathLike
from rl.algos.off_policy import OffPolicyAgent
from rl.envs.ensure import EnvLike
from rl.envs.vector import Lease
from rl.errors import EnvError
from rl.run.algorithms import AnyAgent
from rl.run.background import BackgroundLearner
from rl.run.checkpoints import Checkpointer
from rl.run.evaluator import Evaluator
from rl.run.logs import Logger
from rl.run.progress import ProgressBar, warn_of_unusable_gpu
from rl.run.run_folder import locked, start_or_continue
from rl.run.signals import StopSignals


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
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
    target_return: float | None = None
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


def train(
    agent: AnyAgent, steps: int, out: PathLike | None = None, *, eval_env: EnvLike = None, **options: Any
) -> dict[str, float]:
    """Collect and update until `agent.steps >= steps`, and return the last row of metrics.

    `out` is the run's folder; without one, nothing is written. An agent loaded from a run goes on in it.
    `options` are the fields of `TrainConfig`. Evaluation is on `eval_env`, or on new copies of the agent's
    environment if that came from an id or a factory and is not live; otherwise there is none.
    Ctrl-C and SIGTERM save a checkpoint, then raise KeyboardInterrupt and SystemExit.
    """
    config, steps = TrainConfig.from_dict(options), checked("steps", steps, Count)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(StopSignals())
        loop = _Loop(agent, steps, None if out is None else Path(out), eval_env, config, stack)
        stopped = loop.run(signals)
    if stopped:
        raise KeyboardInterrupt if signals.received == signal.SIGINT else SystemExit(0)
    return loop.logger.latest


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
        self.agent, self.steps, self.config = agent, steps, config
        self.stopwatch = agent.data.collector.stopwatch
        is_first, is_live = agent.peers.rank == 0, agent.data.collector.is_live
        # An on-policy update in the foreground has just stalled the episode, or else it came after one.
        self.waits_for_episodes = is_live and (config.background or isinstance(agent, OffPolicyAgent))
        if self.waits_for_episodes and agent.env.num_envs > 1:
            period = getattr(agent.config, "update_period", None) or getattr(agent.config, "rollout_length", None)
            require(
                not period, "several live environments pause together only if update_period or rollout_length is None"
            )
        require(out or not (config.tensorboard or config.video), "tensorboard and video need a folder: pass out")
        require(not config.background or agent.peers.size == 1, "ranks must update together: turn off background")
        if config.tensorboard:
            import_extra("tensorboard", "tensorboard")
        warn_of_unusable_gpu()
        self.evaluator = self._make_evaluator(eval_env, out, stack)
        if out and is_first:
            stack.enter_context(locked(out))
            start_or_continue(out, agent, steps, config.to_dict())
        agent.peers.barrier()
        self.logger = Logger(
            agent,
            out if is_first else None,
            period=config.log_period,
            info_keys=config.info_keys,
            tensorboard=config.tensorboard,
        )
        stack.callback(self.logger.close)
        self.checkpointer = out and Checkpointer(
            agent,
            out,
            period=config.checkpoint_period,
            seconds=config.checkpoint_seconds,
            keep=config.keep_checkpoints,
            buffer=config.save_buffer,
        )
        self.bar = (
            stack.enter_context(contextlib.closing(ProgressBar(agent, steps))) if config.progress and is_first else None
        )
        self.background: BackgroundLearner | None = None
        self.reached_target = False

    def run(self, signals: StopSignals) -> bool:
        """Train, and save at the end. Returns whether a signal stopped it."""
        agent = self.agent
        if agent.steps == 0:
            self._save()
        try:
            with contextlib.ExitStack() as stack:
                if self.config.background:
                    self.background = stack.enter_context(BackgroundLearner(agent, max_lag=self.config.max_lag))
                while not (stopped := agent.peers.any(signals.received is not None)) and not self._is_finished():
                    self._step()
        except EnvError:
            if agent.peers.size == 1:
                agent.env.claim(Lease.new_token())  # the episodes under way can't go on
                self.logger.add({})
                self._save()
            raise
        with self.stopwatch.measure("logging"):
            if not stopped and self.evaluator and self.evaluator.evaluated_steps < agent.steps:
                self._evaluate(self.evaluator)
            self.logger.write()
            self._save()
        if self.bar:
            self.bar.show(self.logger.latest)
        return stopped

    def _is_finished(self) -> bool:
        return self.reached_target or (self.agent.steps >= self.steps and self._may_pause())

    def _may_pause(self) -> bool:
        return not self.waits_for_episodes or self.agent.between_episodes

    def _step(self) -> None:
        learner = self.background or self.agent
        learner.collect()
        started = time.perf_counter()
        metrics = learner.update()
        updated = time.perf_counter()
        self.stopwatch.seconds["updating"] += updated - started
        self.logger.add(metrics)
        self.agent.episodes.clear()
        if self._may_pause():
            self._do_what_is_due()
        if self.bar:
            self.bar.show(self.logger.latest)
        self.stopwatch.seconds["logging"] += time.perf_counter() - updated

    def _do_what_is_due(self) -> None:
        paused = self.background.paused if self.background else contextlib.nullcontext
        if self.evaluator and self.evaluator.is_due:
            with paused():
                self._evaluate(self.evaluator)
        elif self.logger.is_due:
            self.logger.write()
        if self.checkpointer and self.checkpointer.is_due:
            with paused():
                self._save()

    def _evaluate(self, evaluator: Evaluator) -> None:
        reached = False
        if self.agent.peers.rank == 0:
            result = evaluator.evaluate()
            self.logger.write(**result)
            if self.checkpointer:
                self.checkpointer.save_if_best(result["eval_reward"])
            reached = self.config.target_return is not None and result["eval_reward"] >= self.config.target_return
        evaluator.evaluated_steps = self.agent.steps
        self.reached_target = self.agent.peers.any(reached)

    def _save(self) -> None:
        if self.checkpointer:
            self.logger.flush()
            self.checkpointer.save()

    def _make_evaluator(self, env: EnvLike, out: Path | None, stack: contextlib.ExitStack) -> Evaluator | None:
        agent, config = self.agent, self.config
        is_wanted = config.video or config.target_return is not None
        require(config.eval_period or not (is_wanted or env), "video, target_return and eval_env need an eval_period")
        if env is None and agent.data.collector.is_live:
            env = agent.env if is_wanted else None  # a game has only one
        elif env is None:
            env = agent.env.source
        require(env is not None or not is_wanted, "video and target_return need evaluation: pass eval_env")
        if env is None or config.eval_period is None:
            return None
        evaluator = Evaluator(
            agent,
            env,
            period=config.eval_period,
            episodes=config.eval_episodes,
            deterministic=config.eval_deterministic,
            videos=out / "videos" if out and config.video else None,
        )
        return stack.enter_context(contextlib.closing(evaluator))
