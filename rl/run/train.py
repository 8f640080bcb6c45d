"""The training loop, with progress, logs, evaluation and checkpoints."""

import contextlib
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rl.agent.agent import Agent, AnyAgent
from rl.agent.groups import groups_of
from rl.agent.state.saving import as_constructed
from rl.common.settings import Count, LinearSchedule, checked
from rl.common.validation import require
from rl.envs.ensure import EnvLike
from rl.eval.evaluate import write_result
from rl.eval.measures import BUILT_IN_METRICS, is_group_return
from rl.files.atomic import atomic_file
from rl.files.text import PathLike
from rl.nn.actions import has_bounds
from rl.run.background import require_background_works
from rl.run.evaluator import Evaluator
from rl.run.logging.progress import warn_of_unusable_gpu
from rl.run.loop import Loop, exited, waits_for_episodes
from rl.run.loop_position import has_work_left
from rl.run.run_folder import (
    CHOICES,
    EVALUATION_FILE,
    RUN_FILE,
    after_trials,
    discarded_if_it_fails_at_once,
    join_run,
    locked,
    own_run,
)
from rl.run.signals import StopSignals, Terminated
from rl.run.train_config import TrainConfig, is_evaluated_on_itself, options_for


def train(
    agent: AnyAgent,
    steps: int,
    out: PathLike | None = None,
    *,
    eval_env: EnvLike = None,
    on_metrics: Callable[[dict[str, float]], object] | None = None,
    **options: Any,
) -> dict[str, float]:
    """Collect and update until `agent.steps >= steps`, and return the last row of metrics.

    If `steps` is what `rl.auto` was given, the steps of its trials count toward it.
    `out` is the run's folder; without one, nothing is written. An agent loaded from a run goes on in it, with
    that run's `metric`, and its `keep_checkpoints` unless that is given. `rl train --help` lists the `options` last.
    Evaluation is on `eval_env`, or on new copies of the agent's environment if that came from an id or a factory
    and is not live. A simulator is evaluated on itself. Otherwise there is none.
    `on_metrics` is called with each row of metrics. If it raises, the run is saved and the exception passed on.
    Ctrl-C and SIGTERM save a checkpoint, then raise KeyboardInterrupt and SystemExit.
    """
    if isinstance(agent, Agent):
        steps = after_trials(steps, CHOICES.get(agent) or (own_run(Path(out), agent).get("auto") if out else None))
    return run_training(agent, steps, out, options, eval_env=eval_env, on_metrics=on_metrics, keeps_evaluation=True)


def run_training(
    agent: AnyAgent,
    steps: int,
    out: PathLike | None,
    options: dict[str, Any],
    *,
    eval_env: EnvLike = None,
    on_metrics: Callable[[dict[str, float]], object] | None = None,
    remark: str = "",
    make_evaluator: Callable[[TrainConfig], Evaluator | None] | None = None,
    notes: Mapping[str, Any] | None = None,
    keeps_evaluation: bool = False,
) -> dict[str, float]:
    """`remark` is shown with the progress, once nothing has been refused. `notes` go into run.json.

    `keeps_evaluation` stores the last one as the final one. The commands play further episodes for that.
    """
    require(isinstance(agent, Agent), f"train takes an agent, such as PPO(env), not {type(agent).__name__}")
    folder, steps = None if out is None else Path(out), checked("steps", steps, Count)
    earlier = own_run(folder, agent).get("train", {}) if folder else {}
    # The defaults would delete what the run was told to keep.
    kept = {name: earlier[name] for name in ("keep_checkpoints", "metric", "minimize") if name in earlier}
    config = options_for(agent, kept | options, eval_env is not None)
    _require_metric_fits(agent, config, TrainConfig.from_dict(kept), folder if earlier else None)
    require(on_metrics is None or callable(on_metrics), f"on_metrics must be a function of a row, not {on_metrics!r}")
    require(folder or not (config.tensorboard or config.video), "tensorboard and video need a folder: pass out")
    require_can_train(agent, config)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(StopSignals())
        if agent.device.type == "cuda":
            stack.enter_context(_deterministic_convolutions())
        if folder:
            as_constructed(agent)  # refuses state that can't be saved

        began_with_copies = agent.env.source is not None

        def evaluator_now() -> Evaluator | None:
            if make_evaluator:
                made = make_evaluator(config)
            else:  # after `set_env` to an object, evaluation goes on, on that object
                made = evaluator_for(agent, eval_env, folder, config, began_with_copies and agent.env.source is None)
            return made and stack.enter_context(contextlib.closing(made))

        unseen_keys = config.required_keys if agent.steps == 0 else []
        if (evaluator := evaluator_now()) and agent.steps == 0 and not agent.data.collector.is_live:
            try_before_training(evaluator, config)
            unseen_keys = []
        if folder and agent.peers.rank == 0:
            stack.enter_context(locked(folder))
            if not (folder / RUN_FILE).exists():
                stack.enter_context(discarded_if_it_fails_at_once(folder, agent))
        warn_of_unusable_gpu()
        if agent.peers.rank == 0:
            for problem in [*_futile_settings(agent, steps, folder), *(evaluator.problems() if evaluator else ())]:
                warnings.warn(problem, stacklevel=3)
            remark = "\n".join(filter(None, [remark, _rate_past_the_schedule(agent, steps), _action_range(agent)]))
            if remark and config.progress:
                print(remark, file=sys.stderr)
        loop = Loop(agent, steps, folder, config, evaluator, evaluator_now, on_metrics, signals, stack)
        loop.logger.unseen_keys = unseen_keys
        if folder and notes and agent.peers.rank == 0:
            join_run(folder, agent, **notes)
        stopped = loop.run()
        latest = loop.evaluator._latest if keeps_evaluation and loop.evaluator and not stopped else {}
        if loop.out and latest.get("steps") == agent.steps:
            with atomic_file(loop.out / EVALUATION_FILE) as partial:
                write_result(latest, partial)
    if loop.failure is not None:
        raise loop.failure
    if stopped:
        raise KeyboardInterrupt if signals.received == signal.SIGINT else Terminated(0)
    return loop.logger.latest


def try_before_training(evaluator: Evaluator, config: TrainConfig) -> None:
    try:
        result = evaluator.try_at_random(config.required_keys)
    except SystemExit as stop:
        raise exited(stop) from stop
    found = [key for own in (result, *result.get("groups", {}).values()) for key in own.get("mean_info", ())]
    is_known = config.measure in (*BUILT_IN_METRICS, *found, *evaluator.declared_keys)
    require(is_known or not result, f"the metric {config.metric!r} is not one finite number: choose another info key")


def _require_metric_fits(agent: AnyAgent, config: TrainConfig, earlier: TrainConfig, folder: Path | None) -> None:
    require(config.metric != "team_return" or agent.env.properties.agents, "team_return is for several agents' games")
    returns = [f"{name}/eval_reward" for name in groups_of(agent)]
    require(
        config.metric in returns or not is_group_return(config.metric),
        f"the metric {config.metric!r} is of no group of this run: choose {' or '.join(returns) or 'return'}",
    )
    require(
        not (folder and (folder / "best").exists())
        or (config.measure, config.minimize) == (earlier.measure, earlier.minimize),
        f"{folder}/best has the {'lowest' if earlier.minimize else 'highest'} {earlier.metric}: to choose by another "
        "metric, move it away first",
    )


def require_can_train(agent: AnyAgent, config: TrainConfig) -> None:
    waits_for_episodes(agent)
    if config.background:
        require_background_works(agent)
    agent.require_room_to_learn()


def _futile_settings(agent: AnyAgent, steps: int, folder: Path | None) -> Iterator[str]:
    data, lr = agent.data, agent.config.lr
    if agent.steps >= steps:
        if not (folder and has_work_left(folder, agent, steps)):
            yield f"the agent has already taken {agent.steps:,} steps: give a larger total"
        return
    warm_up = data.warm_up_left * agent.peers.size
    if agent.steps + warm_up >= steps:
        yield (
            f"this run would never learn, because its {steps:,} steps end within the warm-up, which lasts until step "
            f"{agent.steps + warm_up:,}: lower learning_starts, or give more steps"
        )
    elif (collection := (data.period or 0) * data.nenv * agent.peers.size) > steps:
        yield (
            f"this run would never learn in its {steps:,} steps, because an update comes only every {collection:,}, "
            f"so it goes on until then: lower {data.period_name} or num_envs, or give more steps"
        )
    scheduled = steps - agent.schedule_start
    if isinstance(lr, LinearSchedule) and scheduled > 1.05 * lr.steps and lr(scheduled) == 0:
        yield (
            f"lr is 0 from step {lr.steps:,} on, so the rest of the {scheduled:,} steps teach nothing: "
            f"give a longer schedule, as in --lr {lr.start:g}:0:{scheduled}"
        )


def _rate_past_the_schedule(agent: AnyAgent, steps: int) -> str:
    lr = agent.config.lr
    if isinstance(lr, LinearSchedule) and lr.after and agent.steps < steps and steps - agent.schedule_start > lr.steps:
        return f"lr's schedule ends at step {agent.schedule_start + lr.steps:,}, and after that lr is {lr.after:g}"
    return ""


def _action_range(agent: AnyAgent) -> str:
    reach = vars(agent.config).get("action_range")
    if reach is None or has_bounds(agent.env.single_action_space):
        return ""
    return f"the actions have no bounds, so {agent.name} takes them from {-reach:g} to {reach:g}: see action_range"


@contextlib.contextmanager
def _deterministic_convolutions() -> Iterator[None]:
    """cuDNN otherwise picks kernels whose sums differ from run to run, and a resume would not be exact."""
    cudnn = torch.backends.cudnn
    before, cudnn.deterministic = cudnn.deterministic, True
    try:
        yield
    finally:
        cudnn.deterministic = before


def evaluator_for(
    agent: AnyAgent, env: EnvLike, out: Path | None, config: TrainConfig, must_borrow: bool = False
) -> Evaluator | None:
    require(config.eval_period or env is None, "eval_env needs an eval_period")
    is_live = agent.data.collector.is_live
    borrows = env is None and not is_live and (must_borrow or is_evaluated_on_itself(agent.env, config.eval_period))
    if borrows or (env is None and is_live):
        env = agent.env if borrows or config.asks_for_evaluation else None  # a game has only one
    elif env is None:
        env = agent.env.source
    require(
        env is not None or not config.asks_for_evaluation,
        "an environment object can't be copied for evaluation: pass eval_env",
    )
    if env is None or config.eval_period is None:
        return None
    return Evaluator(
        agent,
        env,
        period=config.eval_period,
        episodes=config.eval_episodes,
        deterministic=config.eval_deterministic,
        video_folder=out.absolute() / "videos" if out and config.video else None,
        hands_back=borrows,
        info_keys=config.logged_keys,
    )
