"""Trains the presets on several seeds, prints a table, and updates the results file and the docs' curves.

    python -m benchmarks.learning [NAME ...]

Finished runs under runs/learning are kept, so several of these can share the work. COOM's runs need
COOM_SCENARIOS.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import rl
from rl.envs import EnvRecipe, ensure_vec_env
from rl.run import tune_process
from rl.run.algorithms import ALGORITHMS, preset_steps

RUNS = Path("runs/learning")
RESULTS = Path("benchmarks/results/learning.json")
EVALUATION_SEED = 10_000  # training draws its environments' seeds from a hash of the run's


@dataclass(frozen=True)
class Task:
    algo: str
    env: str
    seeds: int = 3
    episodes: int = 100
    changes: dict = field(default_factory=dict)
    deterministic: bool = True
    steps: int | None = None  # None is the preset's
    first_seed: int = 0  # past any that an earlier preset or rule has met

    @property
    def seed_numbers(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)


HIDDEN = "benchmarks.environments:cartpole_without_velocities"
RECURRENT = {
    "num_envs": 16,
    "rollout_length": 64,
    "batch_size": 256,
    "epochs": 6,
    "gamma": 0.995,
    "lambda_": 0.97,
    "lr": "3e-3:0:150000",
    "hidden": [64],
    "norm_obs": True,
    "norm_rewards": True,
}
GRU = {"memory": "gru", "memory_size": 32, "sequence_length": 8}

TASKS = {
    "ppo-pendulum": Task("ppo", "Pendulum-v1", seeds=5),
    "ddpg-pendulum": Task("ddpg", "Pendulum-v1", seeds=5),
    "sac-pendulum": Task("sac", "Pendulum-v1", seeds=5),
    "ppo-acrobot": Task("ppo", "Acrobot-v1"),
    "ppo-gru-hidden-cartpole": Task("ppo", HIDDEN, changes=RECURRENT | GRU, steps=150_000),
    "ppo-plain-hidden-cartpole": Task("ppo", HIDDEN, changes=RECURRENT, steps=150_000),
    "sac-hindsight-pointmaze": Task("sac", "PointMaze_UMaze-v3"),
    "ppo-halfcheetah": Task("ppo", "HalfCheetah-v4", episodes=10),
    "ppo-hopper": Task("ppo", "Hopper-v4", seeds=10, episodes=10),
    "ppo-walker2d": Task("ppo", "Walker2d-v4", episodes=10),
    "sac-halfcheetah": Task("sac", "HalfCheetah-v4", episodes=10),
    "sb3-sac-halfcheetah": Task("sb3", "HalfCheetah-v4", episodes=10),
    "td3-halfcheetah": Task("td3", "HalfCheetah-v4", episodes=10),
    "ddpg-halfcheetah": Task("ddpg", "HalfCheetah-v4", episodes=10),
    "crossq-halfcheetah": Task("crossq", "HalfCheetah-v4", episodes=10, changes={"compile": True}),
    "crossq-walker2d": Task("crossq", "Walker2d-v4", episodes=10, changes={"compile": True}),
    "flashsac-halfcheetah": Task("flashsac", "HalfCheetah-v4", episodes=50, changes={"compile": True}),
    "flashsac-humanoid": Task("flashsac", "Humanoid-v4", episodes=50, changes={"compile": True}, first_seed=1),
    "auto-hopper": Task("auto", "Hopper-v5", seeds=6, first_seed=6, episodes=20, steps=300_000),
    "discrete-sac-run-and-gun": Task("discrete-sac", "COOM/run_and_gun-v0", episodes=30, deterministic=False),
    "ppo-run-and-gun": Task("ppo", "COOM/run_and_gun-v0", episodes=30, deterministic=False),
}


def run_one(name: str, seed: int, runs: Path, compile: bool) -> None:
    """Train on one thread, then evaluate the last policy on seeds that it did not train on."""
    tune_process(1)
    task, folder = TASKS[name], runs / name / f"seed{seed}"
    if task.algo == "sb3":
        from benchmarks import sb3_reference

        actor, steps = sb3_reference.trained_actor(seed, folder), sb3_reference.STEPS
    else:
        steps = task.steps or preset_steps(task.algo, task.env)
        if task.algo == "auto":
            agent = rl.auto(task.env, steps, seed=seed)
        else:
            config = rl.preset(task.algo, task.env, **{"compile": compile} | task.changes)
            agent = ALGORITHMS[task.algo](task.env, config, seed=seed)
        rl.train(agent, steps, folder, eval_period=None, save_buffer=False, keep_checkpoints=1, progress=False)
        agent.close()
        actor, steps = agent.policy, agent.steps
    episodes = rl.envs.read_episodes(folder)
    env = ensure_vec_env(EnvRecipe(id=task.env), num_envs=2 if "COOM" in task.env else 10)
    result = rl.rl_evaluate(
        env, actor, task.episodes, save_info=True, seed=EVALUATION_SEED, deterministic=task.deterministic
    )
    env.close()
    last_infos = [infos[-1] for infos in result["info"]]
    figures = {
        "steps": steps,
        "eval_return": result["mean_reward"],
        "train_return": float(episodes.rewards[-(100 if len(episodes) > 500 else 10) :].mean()),
        **{
            key: float(np.mean([info[key] for info in last_infos]))
            for key in ("success", "kills")
            if key in last_infos[0]
        },
        "seconds": float(episodes.times[-1]),
        "cpu_seconds": time.process_time(),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }
    (folder / "result.json").write_text(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--seed", type=int, help="run this one seed of one task, in this process")
    parser.add_argument("--report", action="store_true", help="only report the finished runs")
    parser.add_argument("--compile", action="store_true", help="compile, and only print each seed's return")
    args = parser.parse_args()
    runs = RUNS.with_name("learning-compiled") if args.compile else RUNS
    if args.seed is not None:
        return run_one(*args.names, args.seed, runs, args.compile)
    for name in [] if args.report else args.names or TASKS:
        for seed in TASKS[name].seed_numbers:
            if not (result := runs / name / f"seed{seed}" / "result.json").exists():
                flags = [name, "--seed", str(seed), *["--compile"] * args.compile]
                subprocess.run([sys.executable, "-m", "benchmarks.learning", *flags], check=True)
            if args.compile:
                print(f"{name}, seed {seed}: {json.loads(result.read_text())['eval_return']:.1f}", flush=True)
    if args.compile:
        return
    from benchmarks.learning_report import report

    report(TASKS, RUNS, RESULTS)


if __name__ == "__main__":
    main()
