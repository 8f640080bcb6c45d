"""Stopping and going on in a new process gives what never stopping gives."""

import dataclasses
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import pytest

import rl
from rl.envs import EnvRecipe
from rl.run.algorithms import ALGORITHMS, all_presets
from tests.run.support import (
    TINY_PPO,
    checkpoint_steps,
    episode_log,
    in_new_process,
    logs_without_times,
    metric_rows,
    run_command,
    same_weights,
    started,
    status_of,
    tiny,
    train,
    wait_until,
)

PRESETS = [
    (algo, env)
    for algo, tables in all_presets().items()
    for env in ("CartPole-v1", "Pendulum-v1")
    if any(env[:-1] in patterns for patterns in tables)
]


def go_on(folder, steps):
    warnings.simplefilter("error", UserWarning)
    agent = rl.load(folder)
    train(agent, steps, folder)
    agent.close()


def assert_exact_resume(make_agent, stop, total):
    unbroken, broken = make_agent(), make_agent()
    train(unbroken, total, "unbroken")
    train(broken, stop, "broken")
    collector = broken.data.collector
    assert any(running and trail.length for running, trail in zip(collector.running, collector.records, strict=True))
    assert not same_weights("broken", "unbroken")
    episodes_before = len(episode_log("broken"))
    unbroken.close()
    broken.close()

    assert in_new_process(go_on, "broken", total) == 0
    assert same_weights("broken", unbroken.policy)
    assert logs_without_times("broken") == logs_without_times("unbroken")
    assert len(episode_log("broken")) > episodes_before > 0


def short_episodes(algo, env=None):
    return EnvRecipe(id=env or tiny(algo).env.source.id, time_limit=13)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_each_algorithm(algo):
    assert_exact_resume(lambda: tiny(algo, short_episodes(algo), num_envs=2, norm_obs=True), 64, 112)


def test_with_workers():
    assert_exact_resume(lambda: tiny("ppo", short_episodes("ppo"), num_envs=3, workers=2), 72, 144)


@pytest.mark.parametrize(("algo", "env"), PRESETS)
def test_each_preset(algo, env):
    config = rl.preset(algo, env)
    if hasattr(config, "learning_starts"):
        config = dataclasses.replace(config, learning_starts=10 * (config.num_envs or 1))
    period = getattr(config, "rollout_length", None) or config.update_period
    stop = -(-max(2 * period, 17) // period) * period * (config.num_envs or 1)
    assert_exact_resume(lambda: ALGORITHMS[algo](short_episodes(algo, env), config, seed=1), stop, 2 * stop)


def test_a_checkpoint_without_its_buffer_says_so_and_trains_on():
    train(tiny("sac"), 20, "run", save_buffer=False)
    with pytest.warns(UserWarning, match="no replay buffer"):
        agent = rl.load("run")
    train(agent, 40, "run")
    assert len(agent.data.buffer) == 20


KILLED = [
    *("train", "sac", "Pendulum-v1", "--steps", 48, "--time-limit", 5, "--num-envs", 2, "--learning-starts", 24),
    *("--hidden", 8, "--batch-size", 8, "--gradient-steps", 1, "--checkpoint-period", 16, "--keep-checkpoints", 1),
    *("--log-period", 6, "--eval-period", 20, "--eval-episodes", 1, "--no-progress"),
]
TRACED = "checkpoint_format.py", "checkpointer.py", "atomic.py", "logs.py", "loop.py", "off_policy.py"


def has_draft(out):
    return any(Path(out).glob("checkpoints/.*.partial"))


def train_and_die(out, fatal_line):
    """Counts the lines run since the run's folder was made. Notes which were in a save (1), or its draft (2)."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(TRACED):
            return None
        if event == "line" and (lines or Path(out, "run.json").exists()):
            if len(lines) == fatal_line:
                os.kill(os.getpid(), signal.SIGKILL)
            is_saving = frame.f_code.co_name in ("write_checkpoint", "_move_into_place", "save", "sync")
            lines.append(int(is_saving) + (is_saving and has_draft(out)))
        return trace

    sys.settrace(trace)
    try:
        run_command(*KILLED, "--out", out)
    finally:
        Path("lines").write_text("".join(map(str, lines)))


def test_sigkill_at_twenty_moments(command):
    assert in_new_process(train_and_die, "unbroken", None) == 0
    lines, rng = Path("lines").read_text(), random.Random(0)
    counts = {"0": 10, "1": 5, "2": 5}
    moments = [n for kind in counts for n in rng.sample([n for n, c in enumerate(lines) if c == kind], counts[kind])]
    cut_saves = 0
    for moment in moments:
        out = f"killed{moment}"
        assert in_new_process(train_and_die, out, moment) == -signal.SIGKILL
        cut_saves += has_draft(out)
        assert "warning" not in command("resume", out).err
        assert same_weights(out, "unbroken") and logs_without_times(out) == logs_without_times("unbroken"), moment
        assert metric_rows(out)[-1]["steps"] == "48"
        assert os.listdir(Path(out, "checkpoints")) == ["0000000048"]
    assert cut_saves >= 5


def test_a_kill_inside_a_repeated_save_does_not_block_pruning():
    agent = tiny()
    train(agent, 8, "run", keep_checkpoints=1)
    Path("run/checkpoints/.0000000008.partial/policy").mkdir(parents=True)
    train(agent, 16, "run", keep_checkpoints=1)
    assert os.listdir("run/checkpoints") == ["0000000016"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_process_group_saves_and_exits_cleanly(command, number, workers):
    words = ["train", "ppo", "CartPole-v1", *TINY_PPO, "--lr", 1e-3, "--log-period", 16, "--time-limit", 11]
    with started(run_command, *words, "--steps", 10**9, "--workers", workers, "--out", "run", log="log") as process:
        wait_until(lambda: Path("run/metrics.csv").exists() and metric_rows("run"))
        os.killpg(process.pid, number)
        assert status_of(process) == 0
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
    said = Path("log").read_text()
    assert "go on with: rl resume run" in said and "Traceback" not in said
    stopped_at = checkpoint_steps("run")[-1]
    assert stopped_at == int(metric_rows("run")[-1]["steps"]) > 0

    command("resume", "run", "--steps", stopped_at + 32)
    command(*words, "--steps", stopped_at + 32, "--out", "unbroken")
    assert same_weights("run", "unbroken") and logs_without_times("run") == logs_without_times("unbroken")
