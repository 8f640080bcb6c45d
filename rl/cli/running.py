"""What `rl train` and `rl resume` share, once they know what to run."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TextIO

import torch

from rl.agent.agent import AgentConfig, AnyAgent
from rl.cli import arguments, players
from rl.cli.quoting import command_line, path_argument
from rl.cli.summary import summary
from rl.common.spaces import Space
from rl.errors import EnvError
from rl.eval.evaluate import evaluate_unless_endless, write_result
from rl.files.atomic import atomic_file
from rl.run.checkpoint.description import describe
from rl.run.devices import choose_device
from rl.run.evaluator import EVALUATION_SEED
from rl.run.run_folder import EVALUATION_FILE
from rl.run.signals import STOPPED, Terminated
from rl.run.train import run_training
from rl.run.train_config import TrainConfig

FINAL_EPISODES, FINAL_LIVE_EPISODES = 20, 3


def device_of(
    asked: str,
    config: AgentConfig,
    look_at_env: Callable[[], tuple[Space, torch.device | None]],
    *,
    background: bool = False,
) -> tuple[str, str]:
    """`asked`, unless it is auto, and a line that explains the choice."""
    if asked != "auto":
        return asked, ""
    device, reason = choose_device(config, look_at_env, background=background)
    return device, f"--device auto chose {device}: {reason}"


def run_agent(
    agent: AnyAgent,
    steps: int,
    out: Path,
    options: Mapping[str, Any],
    threads: int,
    results: TextIO,
    remark: str = "",
    **notes: Any,
) -> int:
    torch.set_num_threads(threads)
    is_first, is_live = agent.peers.rank == 0, agent.data.collector.is_live
    try:
        row = run_training(agent, steps, out, dict(options), remark=remark, notes=notes)
    except (KeyboardInterrupt, Terminated):
        if is_first:
            words = ["rl", "resume", path_argument(out), *arguments.flags_for_own_code(describe(agent), to_train=True)]
            words += players.script_flags(agent)
            print(f"stopped; go on with: {command_line(words)}", file=sys.stderr)
        return STOPPED
    if not is_first:
        return 0
    config, line = TrainConfig.from_dict(options), f"{out}: {agent.steps:,} steps"
    # The loop has just evaluated, or else its episodes show whether they end.
    sign = "eval_reward" if config.eval_period and not is_live else "episode_reward"
    was_endless = row and not any(column.rpartition("/")[2] == sign for column in row)
    result = None
    if agent.env.properties.has_time_limit or is_live or not was_endless:
        result = evaluate_unless_endless(
            agent.env,
            agent.policy,
            FINAL_LIVE_EPISODES if is_live else FINAL_EPISODES,
            info_keys=config.logged_keys,
            seed=2 * EVALUATION_SEED,
            deterministic=config.eval_deterministic,
        )
    if result:
        with atomic_file(out / EVALUATION_FILE) as partial:
            write_result({"steps": agent.steps, "deterministic": config.eval_deterministic, **result}, partial)
    print(line + (f"; {summary(result)}" if result else ""), file=results)
    if result is None and config.eval_period:
        raise EnvError(
            f"{out} is saved, but its policy's episodes don't end, so it has no score: train with --time-limit"
        )
    return 0
