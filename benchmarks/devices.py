"""Runs the same work on the CPU and on a CUDA GPU, in turns, and SB3 on the GPU. Nothing else should be running.

python -m benchmarks.devices [--only TEXT]
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import re
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.contenders import Ours, Peer
from benchmarks.speed import RESULTS, ROUNDS, WORK, env_factory
from rl.common.processor import cpu_description
from rl.run import best_threads

SECONDS = 1.0
ENTRIES = "cpu eager", "cpu compiled", "cuda eager", "cuda compiled", "cuda SB3"


def widened(work, units):
    return dataclasses.replace(work, settings=work.settings | {"hidden": [units, units], "lr": 3e-4})


ROWS = {
    "PPO CartPole, 8 envs": WORK["PPO CartPole, 8 envs"],
    **{f"SAC Pendulum, {units}x{units}": widened(WORK["SAC Pendulum"], units) for units in (64, 256, 512)},
    "PPO on images": WORK["PPO on images"],
}


def warmed_up(name, entry):
    """The contender, and the threads that `rl train` would give it."""
    warnings.filterwarnings("error", ".* is not compiled")
    work, (device, kind) = ROWS[name], entry.split()
    arguments = work.algo, env_factory(work.env), work.settings | {"compile": kind == "compiled"}, 0, 1
    contender = Peer("stable_baselines3", *arguments, device=device) if kind == "SB3" else Ours(*arguments, device)
    torch.set_num_threads(threads := 1 if kind == "SB3" else best_threads(contender.agent))
    torch.backends.cudnn.deterministic = kind != "SB3"
    contender.train_until(2 * work.warm_up)
    return contender, threads


def fill_cache(name, entry):
    warmed_up(name, entry)


def rate_of(contender, threads, chunk):
    torch.set_num_threads(threads)
    torch.backends.cudnn.deterministic = isinstance(contender, Ours)  # as `rl train` has it
    before, started = contender.steps, time.perf_counter()
    while time.perf_counter() - started < SECONDS:
        contender.train_until(contender.steps + chunk)
    torch.cuda.synchronize()
    return (contender.steps - before) / (time.perf_counter() - started)


def measure(name):
    contenders = {entry: warmed_up(name, entry) for entry in ENTRIES}
    results = {entry: {"threads": threads, "rates": []} for entry, (_, threads) in contenders.items()}
    for _, entry in itertools.product(range(ROUNDS), ENTRIES):
        results[entry]["rates"].append(rate_of(*contenders[entry], chunk=50))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="just the rows whose names have this text")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    names = [name for name in ROWS if only in name]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:  # compiling takes the longest
        for job in [
            pool.submit(fill_cache, name, f"{device} compiled") for name in names for device in ("cpu", "cuda")
        ]:
            job.result()
    file, machine = (
        RESULTS / "devices.json",
        [torch.cuda.get_device_name(), *re.findall(r"model name.*: (.*)", cpu_description()), torch.__version__],
    )
    results = json.loads(file.read_text()) if file.exists() else {}
    print("| Steps a second |", " | ".join(ENTRIES), "|\n" + "|---" * (1 + len(ENTRIES)) + "|")
    for name in names:
        results[name] = {"machine": machine, **measure(name)}
        file.write_text(json.dumps(results, indent=1) + "\n")
        rates = [results[name][entry]["rates"] for entry in ENTRIES]
        cells = [f"{statistics.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})" for each in rates]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
