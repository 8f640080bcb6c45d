"""The loop of `rl.train`: when to log, evaluate, save and stop."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from rl.agent.agent import AnyAgent
from rl.agent.groups import groups_of
from rl.agent.off_policy import OffPolicyAgent
from rl.agent.on_policy import OnPolicyAgent
from rl.common.validation import require
from rl.data.collect.episodes import Episode
from rl.errors import DivergenceError, EnvError
from rl.eval.measures import evaluation_column
from rl.run.background import BackgroundLearner
from rl.run.checkpoint.checkpointer import Checkpointer
from rl.run.checkpoint.format import CHECKPOINTS, numbered_checkpoints
from rl.run.evaluator import Evaluator
from rl.run.live import EpisodeStepper
from rl.run.logging.advice import advisors_for
from rl.run.logging.logs import Logger
from rl.run.logging.progress import ProgressBar, ticking
from rl.run.loop_position import LoopPosition, keep_last_evaluation
from rl.run.run_folder import Bookmark, join_run, own_run, require_in_place
from rl.run.signals import Overdue, StopSignals
from rl.run.train_config import TrainConfig

LONG_SECONDS = 2.0  # a shorter phase is left to finish


class _Pause(BaseException):
    """Leaves a collection or an evaluation between two of its steps."""


class Loop:
    def __init__(
        self,
        agent: AnyAgent,
        steps: int,
        out: Path | None,
        config: TrainConfig,
        evaluator: Evaluator | None,
        make_evaluator: Callable[[], Evaluator | None],
        on_metrics: Callable[[dict[str, float]], object] | None,
        signals: StopSignals,
        stack: contextlib.ExitStack,
    ) -> None:
        self.agent, self.steps, self.out, self.config = agent, steps, out and out.absolute(), config
        self.evaluator, self.on_metrics, self.signals = evaluator, on_metrics, signals
        self.make_evaluator, self.learner = make_evaluator, cast(Any, agent)
        self._fit_learner_to_env()
        is_first = agent.peers.rank == 0
        bookmark: Bookmark = {}
        self.needs_first_checkpoint = False
        if out and is_first:
            is_in_same_env = own_run(out, agent).get("set_env_count", 0) == agent.set_env_count
            bookmark = join_run(out, agent, train=config.to_dict(), **({"steps": steps} if steps > agent.steps else {}))
            self.needs_first_checkpoint = not (is_in_same_env and numbered_checkpoints(out / CHECKPOINTS))
        self.needs_first_checkpoint = agent.peers.any(self.needs_first_checkpoint)
        self.position = LoopPosition(agent, bookmark, steps, evaluates=evaluator is not None)
        if out and self.position.reopens_finished_run:
            keep_last_evaluation(out)
        if evaluator:
            evaluator.evaluated_steps = self.position.evaluated_steps
        self.logger = Logger(
            agent, out, period=config.log_period, info_keys=config.logged_keys, tensorboard=config.tensorboard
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
        self.advisors = advisors_for(agent)
        self.bar = None
        if config.progress and is_first:
            self.bar = stack.enter_context(contextlib.closing(ProgressBar(agent, steps, config.measure)))
        self.failure: BaseException | None = None
        """What `on_metrics` raised, or an info key's absence."""
        self.is_collecting = self.reached_target = self.was_slow = False
        self.logged_episodes: list[Episode] = []  # of a paused collection
        self.phase_began = self.last_safe_time = time.monotonic()

    def run(self) -> bool:
        """Train, and save at the end. Returns whether it was stopped early."""
        if self.needs_first_checkpoint:
            self._save()
        try:
            with ticking(self.bar, self.signals):
                stopped = self._train() or not self._evaluate_at_the_end()
        except Overdue:
            if self.is_collecting and self.waits_for_episodes:
                self._save_what_was_learned()
            else:
                message = "the update or step under way was too long to wait for, and is left unfinished"
                warnings.warn(message + ": the run goes on from its last checkpoint" * bool(self.out), stacklevel=4)
            return True
        except Exception as error:
            if (self.is_collecting or isinstance(error, EnvError)) and not isinstance(error, DivergenceError):
                self._save_what_was_learned()
            raise
        self.position.mark_closing_row()
        self._write_row()
        self.failure = self.failure or (None if stopped else self.logger.missing_key(is_last=True))
        self.position.mark_end(has_finished=not stopped)
        self._save()
        if not stopped:
            self.position.keep_closing_row()
        if self.bar:
            self.bar.show(self.logger.latest)
        return stopped

    def _train(self) -> bool:
        agent = self.agent
        with self.signals.interruptible(True), contextlib.ExitStack() as stack:
            before = agent.data.between_steps
            stack.callback(lambda: setattr(agent.data, "between_steps", before))  # `set_env` makes new data
            agent.data.between_steps = self._between_steps
            if self.config.background:
                self.learner = stack.enter_context(BackgroundLearner(agent, max_lag=self.config.max_lag))
            if self.position.is_resumed and self._may_pause():
                self._do_what_is_due()
            while not (stopped := agent.peers.any(self._is_asked_to_stop())) and not self._is_finished():
                self._step()
        return stopped

    def _step(self) -> None:
        agent, held = self.agent, self.logged_episodes
        if not self.position.is_paused:
            self.phase_began = time.monotonic()
        self.is_collecting, self.position.is_paused = True, False
        try:
            self.learner.collect()
        except _Pause:
            self.position.is_paused = True
        except SystemExit as stop:
            raise exited(stop) from stop
        self.is_collecting = False
        if self.position.is_paused:
            self.logger.add({})
            held += agent.episodes
        else:
            agent.episodes[:0] = held  # the update sees all of the collection's episodes
            metrics = self.learner.update()
            del agent.episodes[: len(held)], held[:]
            self.logger.add(metrics)
        for advisor in self.advisors:
            advisor.add()
        self.failure = self.failure or self.logger.missing_key()
        agent.episodes.clear()
        self._follow_changes()  # a subclass may make them in its update
        self._note_safe_time()
        if self._may_pause():
            self._do_what_is_due()
        if self.bar:
            self.bar.show(self.logger.latest)

    def _between_steps(self) -> None:
        agent = self.agent
        now = self._note_safe_time()
        if agent.peers.size > 1:  # the ranks could not agree to pause at the same step
            return
        if agent.data.warm_up_left and agent.steps >= self.steps and self._may_pause():
            raise _Pause
        if now - self.phase_began < LONG_SECONDS:
            return
        if self.signals.received:
            raise _Pause
        # Going on calls `collect()` again, which a user's own may not expect.
        may_save = self._may_pause() and (agent.data.warm_up_left or not has_own_collect(agent))
        if may_save and self.checkpointer and (self.was_slow or self.checkpointer._is_due_by_time):
            raise _Pause

    def _note_safe_time(self) -> float:
        """The agent is whole now. After a long phase it is saved, as a signal may cut the next one short."""
        now = time.monotonic()
        if (waited := now - self.last_safe_time) > LONG_SECONDS and self.checkpointer:
            self.was_slow |= waited > 10 * self.checkpointer._seconds_to_save
        self.last_safe_time = now
        return now

    def _is_asked_to_stop(self) -> bool:
        return self.signals.received is not None or self.failure is not None

    def _is_finished(self) -> bool:
        is_whole = not self.position.is_paused or self.agent.data.warm_up_left > 0
        return self.reached_target or (self.agent.steps >= self.steps and is_whole and self._may_pause())

    def _may_pause(self) -> bool:
        return not self.waits_for_episodes or self.agent.between_episodes

    def _owes_last_evaluation(self) -> bool:
        return self.evaluator is not None and self._is_finished() and self.position.evaluated_steps != self.agent.steps

    def _learner_held(self) -> contextlib.AbstractContextManager[None]:
        return self.learner.paused() if isinstance(self.learner, BackgroundLearner) else contextlib.nullcontext()

    def _fit_learner_to_env(self) -> None:
        agent = self.agent
        self.waits_for_episodes, self.followed = waits_for_episodes(agent), (agent.set_env_count, agent.data.period)
        if not isinstance(self.learner, BackgroundLearner):
            self.learner = EpisodeStepper(agent) if self.waits_for_episodes and agent.data.period else agent

    def _follow_changes(self) -> None:
        """After `set_env`, or a new period."""
        agent, has_new_env = self.agent, self.agent.set_env_count != self.followed[0]
        if has_new_env or agent.data.period != self.followed[1]:
            self._fit_learner_to_env()
        if has_new_env:
            self.logger.follow_env()
            if self.evaluator:
                self.evaluator.close()
            self.evaluator, self.advisors = self.make_evaluator(), advisors_for(agent)
            if self.evaluator:
                self.evaluator.evaluated_steps = self.position.evaluated_steps

    def _do_what_is_due(self) -> None:
        if not self.position.is_paused:
            if self.evaluator and self.evaluator.is_due:
                with self._learner_held():
                    self._evaluate(self.evaluator, is_last=False)
            elif self.logger.is_due and not self._owes_last_evaluation():
                self._write_row()
        if self.checkpointer:
            is_due = self.checkpointer.is_due
            if is_due or self.agent.peers.any(self.was_slow):
                with self._learner_held():
                    self._save(is_interim=not is_due)

    def _evaluate_at_the_end(self) -> bool:
        """Returns False if a signal cut it short."""
        if self.evaluator and self._owes_last_evaluation():
            with self.signals.interruptible(True):
                return self._evaluate(self.evaluator, is_last=True)
        return True

    def _evaluate(self, evaluator: Evaluator, is_last: bool) -> bool:
        agent, result, was_cut = self.agent, None, False
        try:
            if agent.peers.rank == 0:
                evaluator._between_steps = self._watch_evaluation()
                result = evaluator.evaluate()
        except (_Pause, Overdue):
            was_cut = True
        except SystemExit as stop:
            raise exited(stop) from stop
        if agent.peers.any(was_cut):
            return False
        if is_last:
            self.position.mark_closing_row()
        self.position.evaluated_steps = evaluator.evaluated_steps = agent.steps
        target, figures = self.config.target_reward, result or {}
        # Each group that learns is judged by its own columns.
        sides = {name: f"{name}/" for name in cast(Any, agent.data).learners} if groups_of(agent) else {"": ""}
        reached = target is not None and all(
            figures.get(f"{own}eval_reward", -math.inf) >= target for own in sides.values()
        )
        with self.signals.interruptible(False):
            column = evaluation_column(self.config.measure)
            for name, own in sides.items():
                if (score := figures.get(own + column, figures.get(column))) is not None and self.checkpointer:
                    self.checkpointer.save_if_best(-score if self.config.minimize else score, name)
            self._write_row(**figures)
            if reached and self.out:
                join_run(self.out, agent, steps=agent.steps)  # so that `rl resume` takes it as finished
        self.reached_target = agent.peers.any(reached)
        self.last_safe_time = time.monotonic()
        return True

    def _watch_evaluation(self) -> Callable[[], None]:
        if self.out:
            require_in_place(self.out, self.agent)  # a video would make the folder anew
        began = time.monotonic()
        modes = {module: module.training for module in self.agent.policy.modules()}
        is_whole = not (self.waits_for_episodes or (self.evaluator and self.evaluator.hands_back))
        saver = self.checkpointer if self.agent.peers.size == 1 and is_whole else None

        def between_steps() -> None:
            if time.monotonic() - began < LONG_SECONDS:
                return
            if self.signals.received:
                raise _Pause
            if self.out:
                require_in_place(self.out)
            if saver and saver._is_due_by_time:
                for module, training in modes.items():  # a checkpoint holds the modes
                    module.training = training
                self._save()
                for module in modes:
                    module.training = False

        return between_steps

    def _write_row(self, **extra: float) -> None:
        before = self.logger.latest
        with self.signals.interruptible(False):
            self.logger.write(**extra)
            for advisor in self.advisors if self.logger.latest is not before else ():
                advisor.look(self.logger.latest)
            is_wanted = self.logger.latest is not before and self.agent.peers.rank == 0 and self.failure is None
            if self.on_metrics and is_wanted:
                try:
                    self._call_back(self.on_metrics)
                except BaseException as error:
                    self.failure = error

    def _call_back(self, on_metrics: Callable[[dict[str, float]], object]) -> None:
        agent = self.agent
        before = agent.set_env_count, agent.config
        with self._learner_held(), agent.data.collector.stopwatch.measure("logging"):
            on_metrics(dict(self.logger.latest))
        require(
            agent.peers.size == 1 or (agent.set_env_count, agent.config) == before,
            "on_metrics runs in rank 0 alone, so set_env or a new config there would miss the other ranks: "
            "make the change in every rank, between two calls of rl.train",
        )
        self._follow_changes()

    def _save(self, is_interim: bool = False) -> None:
        if self.checkpointer:
            self.position.write_down()
            with self.signals.interruptible(False):
                self.checkpointer._save_interim() if is_interim else self.checkpointer.save()
        self.was_slow, self.last_safe_time = False, time.monotonic()

    def _save_what_was_learned(self) -> None:
        """After an environment failed. Other ranks may be anywhere, so they keep to their last checkpoint."""
        agent = self.agent
        if self.checkpointer and agent.steps > self.checkpointer.saved_steps and agent.peers.size == 1:
            if self.is_collecting:
                agent.data.collector.release_env()  # the episodes under way can't go on
            self.logger.add({})
            self._save()


def waits_for_episodes(agent: AnyAgent) -> bool:
    """Whether the loop pauses only between a live game's episodes. Ranks can't, as they wait for each other."""
    waits = agent.data.collector.is_live and agent.peers.size == 1
    require(
        not (waits and agent.data.period and agent.env.num_envs > 1),
        "several live environments pause together only if update_period or rollout_length is None",
    )
    return waits


def has_own_collect(agent: AnyAgent) -> bool:
    is_ours = groups_of(agent) or type(agent).collect in (OnPolicyAgent.collect, OffPolicyAgent.collect)
    return "collect" in vars(agent) or not is_ours


def exited(stop: SystemExit) -> EnvError:
    code = "" if stop.code is None else repr(stop.code)
    return EnvError(f"the environment called sys.exit({code}): make it end the episode, or raise an error")
