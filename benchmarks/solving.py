"""Seconds from a process's start until CartPole and Pendulum are solved. Nothing else should be running.

python -m benchmarks.solving [--only TEXT] [--seeds N]
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

RESULTS = Path(__file__).parent / "results" / "solving.json"
ENTRIES = "ours", "SB3 with the zoo's settings", "SB3 with our preset"


class Goal(NamedTuple):
    algo: str
    env: str
    solved: float
    check_period: int
    limit: int
    zoo: dict
    zoo_native: dict = {}


GOALS = {
    "PPO CartPole": Goal(
        *("ppo", "CartPole-v1", 475, 1024, 100_000),
        {
            "num_envs": 8,
            "rollout_length": 32,
            "batch_size": 256,
            "epochs": 20,
            "gamma": 0.98,
            "lambda_": 0.8,
            "lr": 1e-3,
        },
    ),
    "PPO Pendulum": Goal(
        *("ppo", "Pendulum-v1", -200, 4096, 100_000),
        {"num_envs": 4, "rollout_length": 1024, "gamma": 0.9, "lr": 1e-3},
        {"use_sde": True, "sde_sample_freq": 4},
    ),
    "SAC Pendulum": Goal("sac", "Pendulum-v1", -200, 200, 20_000, {"lr": 1e-3, "learning_starts": 100}),
}


def solve(name, entry, seed, started):
    """The clock stops for each evaluation. The seconds are infinite if none reaches the goal."""
    import rl
    from benchmarks.contenders import env_factory, make_contender, mean_return

    goal, is_zoo = GOALS[name], "zoo" in entry
    settings, native = (goal.zoo, goal.zoo_native) if is_zoo else (rl.preset(goal.algo, goal.env).to_dict(), {})
    library = "eager" if entry == "ours" else "stable_baselines3"
    contender = make_contender(library, goal.algo, goal.env, settings, seed, native=native)
    start = seconds = time.time() - started
    while contender.steps < goal.limit:
        began = time.time()
        contender.train_until(contender.steps + goal.check_period)
        seconds += time.time() - began
        if mean_return(contender, env_factory(goal.env)) >= goal.solved:
            return {"seconds": seconds, "start": start, "steps": contender.steps}
    return {"seconds": math.inf, "start": start, "steps": contender.steps}


def in_fresh_process(*job):
    command = [sys.executable, "-m", "benchmarks.solving", "--child", json.dumps([*job, time.time()])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="just the goals whose names have this text")
    parser.add_argument("--seeds", type=int, default=3, help="from 0; the presets were tuned on seeds from 100 up")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return print(json.dumps(solve(*json.loads(args.child))))
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    print("| Goal | Entry | Median seconds | Of which the start | Median steps |\n" + "|---" * 5 + "|")
    for name in (name for name in GOALS if args.only in name):
        rounds = [{entry: in_fresh_process(name, entry, seed) for entry in ENTRIES} for seed in range(args.seeds)]
        results[name] = {entry: [each[entry] for each in rounds] for entry in ENTRIES}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        for entry, runs in results[name].items():
            seconds, start, steps = (statistics.median(run[key] for run in runs) for key in runs[0])
            print(f"| {name} | {entry} | {seconds:.1f} | {start:.1f} | {steps:,} |", flush=True)


if __name__ == "__main__":
    main()
