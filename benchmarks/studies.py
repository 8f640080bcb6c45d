"""CPU time of `rl compare` on many runs, and of resuming a run with a million episodes. Imports are not counted.

python -m benchmarks.studies
"""

import contextlib
import json
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.data.collect.episodes import Episode
from rl.run import Checkpointer, Logger
from rl.study import write_report

SEEDS, ROWS, EPISODES = 10, 1000, 1_000_000


@contextlib.contextmanager
def measured(name: str) -> Iterator[None]:
    began, memory = time.process_time(), psutil.Process().memory_info().rss
    yield
    grown = (psutil.Process().memory_info().rss - memory) / 1e6
    print(f"{name}: {time.process_time() - began:.2f} s, and memory grew by {grown:.0f} MB", flush=True)


def small_agent() -> PPO:
    return PPO("CartPole-v1", PPOConfig(rollout_length=64, epochs=1), seed=0)


def copies_of(template: Path, folder: Path, count: int) -> None:
    """Groups of ten seeds, with made-up scores and as many rows of metrics as a run of a million steps."""
    run, noise = json.loads((template / "run.json").read_text()), random.Random(0)
    header, *_, row = (template / "metrics.csv").read_text().splitlines()
    rows = [f"{1000 * step},{step}," + row.split(",", 2)[2] for step in range(1, ROWS + 1)]
    for index in range(count):
        copy = shutil.copytree(template, folder / str(index))
        own = {"id": str(index), "seed": index % SEEDS, "config": run["config"] | {"epochs": 1 + index // SEEDS}}
        (copy / "run.json").write_text(json.dumps(run | own))
        (copy / "metrics.csv").write_text("\n".join([header, *rows, ""]))
        (copy / "evaluation.json").write_text(json.dumps({"steps": 1000 * ROWS, "mean_reward": noise.gauss(index, 50)}))


def main(folder: Path) -> None:
    rl.train(small_agent(), 64, folder / "template", progress=False)
    for count in 50, 500:
        copies_of(folder / "template", folder / str(count), count)
        with measured(f"compare, {count} runs"):
            comparison = rl.compare(folder / str(count))
        with measured(f"report, {count} runs"):
            write_report(comparison, folder / "report.html")

    agent = small_agent()
    with contextlib.closing(Logger(agent, folder / "long")) as logger:
        agent.episodes[:] = [Episode(1.0, 1, {}, 0)] * EPISODES
        logger.add({})
        agent.episodes.clear()
        Checkpointer(agent, folder / "long").save()
    with measured(f"resume, {EPISODES:,} episodes"):
        Logger(rl.load(folder / "long"), folder / "long").close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
