"""Scores `auto` on the suite, from 0 for random play to 1 for the reference.

    python -m benchmarks.suite               # the part that the rules were tuned on: one seed
    python -m benchmarks.suite --set-aside   # the rest: three seeds, beside release 2's auto and SB3's PPO

Each result is stored as it comes, so the command can be stopped and started again, or run twice side by side.
It needs the bench and mujoco extras, and box2d, minatar, minigrid, mpe2, popgym and vmas.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import rl
from benchmarks.suite_tasks import TASKS, make, mean_return, set_aside
from rl.run import tune_process

RESULTS = Path("benchmarks/results/suite")
FIGURE = Path("docs/images/auto.png")
LEARNERS = {"auto": "auto", "release-2": "Release 2's auto", "sb3": "SB3's PPO"}
RELEASE_2 = "67f8750"


def train_auto(name: str, seed: int) -> dict:
    env = make(name) if name == "navigation" else functools.partial(make, name)
    agent = rl.auto(env, TASKS[name].steps, seed=seed)
    rl.train(agent, TASKS[name].steps, eval_period=None, progress=False)
    memory = vars(agent.config).get("memory")
    return {"chose": agent.name + (f" with a {memory}" if memory else ""), "return": mean_return(name, agent.policy)}


def train_sb3(name: str, seed: int) -> dict:
    from stable_baselines3 import PPO

    env = make(name)
    is_grid = TASKS[name].env.startswith("MiniGrid")
    if is_grid:  # it takes no text, and its CNN no picture this small
        env = gym.wrappers.FlattenObservation(gym.wrappers.FilterObservation(env, ["image", "direction"]))
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    model, returns = PPO(policy, env, seed=seed).learn(TASKS[name].steps), []
    for episode in range(TASKS[name].episodes):
        (obs, _), total, is_over = env.reset(seed=10_000 + episode), 0.0, False
        while not is_over:
            action = model.predict(obs, deterministic=True)[0]
            obs, reward, terminated, truncated, _ = env.step(action if action.ndim else action.item())
            total, is_over = total + reward, terminated or truncated
        returns.append(total)
    return {"chose": "ppo", "return": float(np.mean(returns))}


def result_file(learner: str, name: str, seed: int) -> Path:
    return RESULTS / learner / f"{name}-{seed}.json"


def run_one(learner: str, name: str, seed: int) -> None:
    tune_process(1)
    torch.manual_seed(seed)
    result = (train_sb3 if learner == "sb3" else train_auto)(name, seed) | {"cpu_seconds": round(time.process_time())}
    result_file(learner, name, seed).parent.mkdir(parents=True, exist_ok=True)
    result_file(learner, name, seed).write_text(json.dumps(result) + "\n")


def run_in_a_process(learner: str, name: str, seed: int) -> None:
    with tempfile.TemporaryDirectory() as first:
        if learner == "release-2":
            archive = subprocess.run(["git", "archive", RELEASE_2, "rl"], capture_output=True, check=True).stdout
            subprocess.run(["tar", "-x", "-C", first], input=archive, check=True)
        command = [sys.executable, "-P", "-m", "benchmarks.suite", "--one", learner, name, str(seed)]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join([first, os.getcwd()])}, check=True)


def can_run(learner: str, name: str) -> bool:
    return learner != "sb3" or name not in ("spread", "navigation")  # it takes one agent only


def draw(scores: dict[str, dict[str, np.ndarray]]) -> None:
    """A dot for each run."""
    from matplotlib.figure import Figure

    names = list(scores["auto"])
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for offset, (learner, tasks) in zip((-0.25, 0, 0.25), scores.items(), strict=True):
        places = [names.index(name) + offset + np.linspace(-0.05, 0.05, len(runs)) for name, runs in tasks.items()]
        axes.scatter(np.concatenate(places), np.concatenate(list(tasks.values())), s=22, label=LEARNERS[learner])
    axes.hlines([0, 1], -0.5, len(names) - 0.5, "grey", linewidth=0.6, zorder=0)
    axes.vlines(np.arange(len(names) - 1) + 0.5, 0, 1, "0.9", transform=axes.get_xaxis_transform(), zorder=0)
    axes.set_xticks(range(len(names)), [f"{name}\n({TASKS[name].kind})" for name in names], fontsize=9)
    axes.set(xlim=(-0.5, len(names) - 0.5), ylabel="0 is random play, 1 the reference")
    figure.legend(loc="outside upper center", ncols=len(scores), frameon=False)
    figure.savefig(FIGURE, dpi=100)


def report(learners: list[str], names: list[str], seeds: range) -> dict[str, dict[str, np.ndarray]]:
    from rl.eval.statistics import interquartile_mean, stratified_interval

    headings = ["Environment", "Steps", "Random", "Reference", "It chose", "Minutes", *map(LEARNERS.get, learners)]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    scores = {learner: {} for learner in learners}
    for name in names:
        task, cells = TASKS[name], []
        for learner in learners:
            files = [result_file(learner, name, seed) for seed in seeds if can_run(learner, name)]
            runs = [json.loads(file.read_text()) for file in files]
            if learner == "auto":
                cells.append(", ".join(sorted({run["chose"] for run in runs})))
                cells.append(f"{np.mean([run['cpu_seconds'] for run in runs]) / 60:.1f}")
            if runs:
                scores[learner][name] = np.array([task.score(run["return"]) for run in runs])
            cells.append("; ".join(f"{score:z.2f}" for score in scores[learner].get(name, ())) or "can't run it")
        reference = f"{task.reference:,} ({task.source})"
        print(f"| {task.env} | {task.steps:,} | {task.random:,} | {reference} | {' | '.join(cells)} |")
    for learner, tasks in scores.items():
        every, (low, high) = np.concatenate(list(tasks.values())), stratified_interval(list(tasks.values()))
        print(f"{LEARNERS[learner]}: IQM {interquartile_mean(every):.2f} ({low:.2f} to {high:.2f}), ", end="")
        print(f"{(every < 0.5).sum()} of {len(every)} runs under 0.5")
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set-aside", action="store_true", help="never tune on what this shows")
    parser.add_argument("--one", nargs=3, metavar=("LEARNER", "TASK", "SEED"), help="only this run, in this process")
    args = parser.parse_args()
    if args.one:
        return run_one(*args.one[:2], int(args.one[2]))
    names = [name for name in TASKS if (name in set_aside()) == args.set_aside]
    learners, seeds = (list(LEARNERS), range(3)) if args.set_aside else (["auto"], range(1))
    for learner in learners:
        for name in names:
            for seed in seeds:
                if can_run(learner, name) and not result_file(learner, name, seed).exists():
                    run_in_a_process(learner, name, seed)
    scores = report(learners, names, seeds)
    if args.set_aside:
        draw(scores)


if __name__ == "__main__":
    main()
