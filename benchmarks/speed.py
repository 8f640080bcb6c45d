"""Runs plain-rl, SB3 and SBX in turns, in fresh processes. Nothing else should be running.

    python -m benchmarks.speed [throughput] [solve]

Each library runs every round at every thread count, and is reported at the count with its best median: on a shared
host, one short trial often picks the wrong count. Each row starts with empty compiler caches.
"""

import argparse
import functools
import itertools
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from dataclasses import dataclass
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
ROUNDS = 3
SOLVE_SEEDS = range(5)  # the presets were tuned on seeds from 100 up


@dataclass(frozen=True)
class Work:
    algo: str
    env: str
    settings: dict
    warm_up: int  # steps before the clock starts, in which SBX and we compile
    steps: int
    libraries: tuple = ("compiled", "eager", "stable_baselines3", "sbx")
    products: int = 0  # of 256x256x256, in a gradient step


CARTPOLE_ZOO = {
    "num_envs": 8,
    "rollout_length": 32,
    "batch_size": 256,
    "epochs": 20,
    "gamma": 0.98,
    "lambda_": 0.8,
    "lr": 1e-3,
}
# Quick to learn, so that a short run shows whether learning works. None of these changes the work of a step.
PENDULUM = {"learning_starts": 200, "lr": 2e-3, "tau": 0.05, "gamma": 0.98}
IMAGES = {"num_envs": 8, "rollout_length": 128, "batch_size": 256, "epochs": 4, "hidden": [], "gamma": 0.5}

WORK = {
    "PPO CartPole, 1 env": Work("ppo", "CartPole-v1", {}, 2048, 14_336),
    "PPO CartPole, 8 envs": Work("ppo", "CartPole-v1", CARTPOLE_ZOO, 512, 20_480),
    "SAC Pendulum": Work("sac", "Pendulum-v1", PENDULUM | {"temperature": 0.2}, 220, 2400, products=16),
    "DDPG Pendulum": Work("ddpg", "Pendulum-v1", PENDULUM, 220, 2400, products=10),
    "PPO on images": Work("ppo", "dot", IMAGES, 1024, 2048, ("compiled", "eager", "stable_baselines3")),
}


@dataclass(frozen=True)
class Goal:
    algo: str
    env: str
    solved: float
    zoo: dict
    zoo_native: dict
    check_period: int
    limit: int


PENDULUM_ZOO = {"num_envs": 4, "rollout_length": 1024, "gamma": 0.9, "lr": 1e-3}
GOALS = {
    "PPO CartPole": Goal("ppo", "CartPole-v1", 475, CARTPOLE_ZOO, {}, 1024, 100_000),
    "PPO Pendulum": Goal(
        "ppo", "Pendulum-v1", -200, PENDULUM_ZOO, {"use_sde": True, "sde_sample_freq": 4}, 4096, 100_000
    ),
    "SAC Pendulum": Goal("sac", "Pendulum-v1", -200, {"lr": 1e-3, "learning_starts": 100}, {}, 200, 20_000),
}


def env_factory(name):
    import gymnasium

    from benchmarks.environments import FindTheDot

    return FindTheDot if name == "dot" else functools.partial(gymnasium.make, name)


def make_contender(library, algo, env, settings, seed, threads, native=None):
    from benchmarks.contenders import Ours, Peer

    if library in ("compiled", "eager"):
        return Ours(algo, env_factory(env), settings | {"compile": library == "compiled"}, seed, threads)
    return Peer(library, algo, env_factory(env), settings, seed, threads, native)


def timed(contender, steps):
    started = time.perf_counter()
    contender.train_until(steps)
    return time.perf_counter() - started


def measure_throughput(name, library, threads, seed):
    started = time.perf_counter()
    if library == "sbx":  # XLA sizes its thread pool by the cores that it may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    from benchmarks.contenders import mean_return

    warnings.filterwarnings("error", ".* is not compiled")
    work = WORK[name]
    contender = make_contender(library, work.algo, work.env, work.settings, seed, threads)
    contender.train_until(work.warm_up)
    ready, before, updates = time.perf_counter() - started, contender.steps, contender.gradient_steps
    seconds = timed(contender, before + work.steps)
    return {
        "rate": (contender.steps - before) / seconds,
        "mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
        "ready": ready,
        "gradient_steps": contender.gradient_steps - updates,
        "weights": sum(map(math.prod, contender.weight_shapes())),
        "layers": sorted(math.prod(shape) for shape in contender.weight_shapes() if sorted([1, *shape])[-2] > 2),
        "return": mean_return(contender, env_factory(work.env)),
    }


def measure_solving(name, entry, seed, threads):
    """Seconds of training until an evaluation reaches the goal. Infinite if none does."""
    import rl
    from benchmarks.contenders import mean_return

    goal = GOALS[name]
    settings, native = (goal.zoo, goal.zoo_native) if entry == "zoo" else (rl.preset(goal.algo, goal.env).to_dict(), {})
    library = "eager" if entry == "ours" else "stable_baselines3"
    contender, seconds = make_contender(library, goal.algo, goal.env, settings, seed, threads, native), 0.0
    while contender.steps < goal.limit:
        seconds += timed(contender, contender.steps + goal.check_period)
        if mean_return(contender, env_factory(goal.env)) >= goal.solved:
            return {"seconds": seconds, "steps": contender.steps}
    return {"seconds": float("inf"), "steps": contender.steps}


def measure_products(count, threads):
    """Seconds for `count` products of 256x256x256, with the faster of torch's two kernels."""
    import torch

    torch.set_num_threads(threads)
    left, right = torch.randn(2, 256, 256)
    kernels = [lambda: left @ right]
    if torch.backends.mkldnn.is_available():
        kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], ""))
    return count * min(statistics.median(timeit.repeat(kernel, number=100, repeat=21)) / 100 for kernel in kernels)


def in_fresh_process(function, *arguments, variables=None):
    command = [sys.executable, "-m", "benchmarks.speed", "--child", json.dumps([function.__name__, *arguments])]
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | (variables or {}))
    if finished.returncode:
        sys.exit(finished.stderr)
    return json.loads(finished.stdout.splitlines()[-1])


def fastest_count(runs_by_count):
    return max(runs_by_count, key=lambda count: statistics.median(run["rate"] for run in runs_by_count[count]))


def throughput(only):
    results = {}
    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    for name, work in WORK.items():
        if only not in name:
            continue
        runs = {library: {count: [] for count in counts} for library in work.libraries}
        with tempfile.TemporaryDirectory() as cache:
            caches = {"RL_CACHE_DIR": f"{cache}/rl", "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
            for seed, count, library in itertools.product(range(ROUNDS), counts, runs):
                run = in_fresh_process(measure_throughput, name, library, count, seed, variables=caches)
                runs[library][count].append(run)
        every_run = [run for by_count in runs.values() for rounds in by_count.values() for run in rounds]
        for key in "gradient_steps", "weights", "layers":
            if len({str(run[key]) for run in every_run}) > 1:
                sys.exit(f"{name}: the libraries differ in their {key}: {[run[key] for run in every_run]}")
        threads = {library: fastest_count(by_count) for library, by_count in runs.items()}
        products = work.products and in_fresh_process(measure_products, work.products, threads["compiled"])
        results[name] = {"threads": threads, "products": products, "runs": runs}
        print_row(name, results[name])
    return results


def print_row(name, result):
    runs, threads = result["runs"], result["threads"]
    best = {library: runs[library][count] for library, count in threads.items()}
    medians = {
        library: {key: statistics.median(run[key] for run in rounds) for key in ("rate", "mb", "return")}
        for library, rounds in best.items()
    }
    print(f"\n{name}\n| Library | Threads | Steps a second | Compiled, as a ratio | Eager, as a ratio ", end="")
    print("| First start | Later start | Peak MB | Return |\n" + "|---" * 9 + "|")
    for library, rounds in best.items():
        ratios = []
        for ours in "compiled", "eager":
            low, ratio, high = sorted(
                own["rate"] / other["rate"] for own, other in zip(best[ours], rounds, strict=True)
            )
            ratios.append(f"{ratio:.2f} ({low:.2f} to {high:.2f})")
        rate, mb, score = medians[library].values()
        starts = f"{runs[library][1][0]['ready']:.1f} s | {rounds[-1]['ready']:.1f} s"
        print(
            "", library, threads[library], f"{rate:,.0f}", *ratios, starts, f"{mb:.0f}", f"{score:.0f}", "", sep=" | "
        )
    saved = 1 / medians["eager"]["rate"] - 1 / medians["compiled"]["rate"]
    cost = runs["compiled"][1][0]["ready"] - runs["eager"][1][0]["ready"]
    print(
        f"A first start pays from {cost / saved:,.0f} steps on." if saved > 0 else "Compiling doesn't pay.", flush=True
    )
    if result["products"]:
        step = 1 / medians["compiled"]["rate"]
        print(f"The products take {result['products'] * 1e3:.2f} ms of a step's {step * 1e3:.2f} ms.", flush=True)


def solve(only):
    """Networks of 64 units run on one thread. SB3's SAC of 256 gets its best count from the throughput table."""
    results, measured = {}, json.loads((RESULTS / "speed_throughput.json").read_text())
    print("| Goal | Entry | Median seconds | Median steps | Ours is sooner by |\n" + "|---" * 5 + "|")
    for name in (name for name in GOALS if only in name):
        results[name] = runs = {"ours": [], "zoo": [], "sb3 with our preset": []}
        for seed in SOLVE_SEEDS:
            for entry, found in runs.items():
                threads = measured[name]["threads"]["stable_baselines3"] if entry == "zoo" and name in measured else 1
                found.append(in_fresh_process(measure_solving, name, entry, seed, threads))
        seconds = {entry: statistics.median(run["seconds"] for run in found) for entry, found in runs.items()}
        for entry, found in runs.items():
            steps = statistics.median(run["steps"] for run in found)
            print(
                f"| {name} | {entry} | {seconds[entry]:.2f} | {steps:,} | {seconds[entry] / seconds['ours']:.1f} |",
                flush=True,
            )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="throughput or solve; both by default")
    parser.add_argument("--only", default="", help="just the rows whose names have this text")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        name, *arguments = json.loads(args.child)
        return print(json.dumps(globals()[name](*arguments)))
    for part in args.parts or ["throughput", "solve"]:
        results = {"throughput": throughput, "solve": solve}[part](args.only)
        file = RESULTS / f"speed_{part}.json"
        earlier = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(json.dumps(earlier | results, indent=1) + "\n")


if __name__ == "__main__":
    main()
