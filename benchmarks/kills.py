"""Kills `rl train` and `rl resume` at random moments, and compares each resumed run with an unbroken one.

    python -m benchmarks.kills --kills 200 --compiled 0.25

Each run is a fork of this process, which has imported torch and done nothing else, so this needs POSIX. Flags that
this command doesn't know go to `rl train`. The status is 1 if any run differs.
"""

import argparse
import csv
import importlib
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from safetensors.numpy import load_file

from rl.cli import main as rl_main
from rl.run import loop
from rl.run.algorithms import ALGORITHMS

STEPS, LOG_PERIOD, MOST_KILLS_OF_A_RUN = 600, 25, 3
COMMON = (
    f"--steps {STEPS} --log-period {LOG_PERIOD} --checkpoint-period 70 --checkpoint-seconds 0.1 --keep-checkpoints 2 "
    "--eval-period 130 --eval-episodes 2 --time-limit 17 --num-envs 2 --hidden 16 16 --norm-obs --lr 1e-3 --no-progress"
)
REPLAY = "--learning-starts 150 --buffer-size 300 --batch-size 16 --update-period 4 --gradient-steps 2"
SETTINGS = {
    "ppo": "CartPole-v1 --rollout-length 20 --batch-size 16 --epochs 2 --norm-rewards",
    "a2c": "Pendulum-v1 --rollout-length none --memory gru",
    "ddpg": f"Pendulum-v1 {REPLAY}",
    "td3": f"Pendulum-v1 {REPLAY} --n-step 3",
    "sac": f"Pendulum-v1 {REPLAY}",
    "tqc": f"Pendulum-v1 {REPLAY} --quantiles 5",
    "crossq": f"Pendulum-v1 {REPLAY} --noise-color 1",
    "flashsac": f"Pendulum-v1 {REPLAY} --anneal-steps 400",
    "discrete-sac": f"CartPole-v1 {REPLAY} --workers 2",
    "dqn": f"CartPole-v1 {REPLAY} --priority-alpha 0.6",
}
TIMES = "t", "seconds", "steps_per_second", "time_environment", "time_acting", "time_updating", "time_logging"


def start(words: list[str], log: Path) -> multiprocessing.process.BaseProcess:
    def run() -> None:
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        loop.LONG_SECONDS = 0.01  # so that these small runs also save in mid-warm-up, mid-rollout and mid-evaluation
        sys.exit(rl_main(words))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def finish(words: list[str], log: Path) -> int | None:
    process = start(words, log)
    process.join()
    return process.exitcode


def kill_at_random(process: multiprocessing.process.BaseProcess, out: Path, rng: random.Random) -> bool:
    """Most moments follow the run's progress, or a compiler's start-up would take them all."""
    if rng.random() < 0.2:
        process.join(rng.uniform(0, 0.2))
    else:
        step = rng.uniform(saved_steps(out), STEPS)
        while process.is_alive() and saved_steps(out) < step:
            time.sleep(0.002)
        process.join(rng.uniform(0, 0.1))
    process.kill()
    process.join()
    return process.exitcode == -signal.SIGKILL


def saved_steps(out: Path) -> int:
    return max((int(path.name) for path in out.glob("checkpoints/[0-9]*") if path.name.isdecimal()), default=0)


def outcome(out: Path) -> dict[str, object]:
    """The last and the best checkpoints' tensors, and the logs apart from their times."""
    found: dict[str, object] = {}
    for name, folder in ("last", out / f"checkpoints/{saved_steps(out):010d}"), ("best", out / "best"):
        for part, entry in json.loads((folder / "checkpoint.json").read_text())["files"].items():
            found[f"{name} {part}"] = {key: value.tobytes() for key, value in load_file(folder / entry["name"]).items()}
    for name in "metrics.csv", "monitor.csv":
        lines = [line for line in (out / name).read_text().splitlines() if not line.startswith("#")]
        found[name] = [{key: value for key, value in row.items() if key not in TIMES} for row in csv.DictReader(lines)]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--compiled", type=float, default=0.0, help="the share of runs with --compile")
    parser.add_argument("--algos", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--seed", type=int, default=0)
    args, extra = parser.parse_known_args()
    importlib.import_module("torch._dynamo")  # torch's optimisers load it on first use, which takes seconds
    rng, root = random.Random(args.seed), Path(tempfile.mkdtemp(prefix="kills-"))
    unbroken: dict[str, dict[str, object]] = {}
    kills, runs, failures = Counter[str](), 0, 0
    for number, algo in enumerate(itertools.cycle(args.algos)):
        if kills.total() >= args.kills:
            break
        is_compiled = rng.random() < args.compiled
        name = algo + " compiled" * is_compiled
        train = ["train", algo, *f"{SETTINGS[algo]} {COMMON}".split(), *["--compile"] * is_compiled, *extra, "--out"]
        if name not in unbroken:
            if finish([*train, str(root / name)], root / f"{name}.log"):
                sys.exit(f"the unbroken run failed: see {root / name}.log")
            unbroken[name] = outcome(root / name)
        out, log = root / str(number), root / f"{number}.log"
        for attempt in reversed(range(min(rng.randint(1, MOST_KILLS_OF_A_RUN), args.kills - kills.total()) + 1)):
            # Before run.json exists there is no run, and the first command is simply given again.
            words = ["resume", str(out)] if (out / "run.json").exists() else [*train, str(out)]
            if attempt:
                kills[name] += kill_at_random(start(words, log), out, rng)
            else:
                status = finish(words, log)
        different = ["status"] if status else [key for key, got in outcome(out).items() if got != unbroken[name][key]]
        different += [line for line in log.read_text().splitlines() if line.startswith(("rl: error", "Traceback"))]
        runs, failures = runs + 1, failures + bool(different)
        if different:
            print(f"{out} ({name}) differs in: {', '.join(different)}", flush=True)
    print(", ".join(f"{name} {count}" for name, count in sorted(kills.items())))
    print(f"{kills.total()} kills of {runs} runs: {failures} differ from the unbroken run")
    if not failures:
        shutil.rmtree(root)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
