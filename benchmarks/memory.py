"""Trains the presets that have memory, each beside the same agent with none, and prints a table.

    python -m benchmarks.memory [NAME ...]

It needs popgym, and a C++ compiler for SAC. The runs in benchmarks/results/memory.json are kept, so delete that
to measure again.
"""

import argparse
import json
import time
from pathlib import Path

import gymnasium as gym

import rl
from rl.envs import ensure_vec_env
from rl.run import tune_process
from rl.run.algorithms import ALGORITHMS, preset_steps

RESULTS = Path("benchmarks/results/memory.json")
SEEDS, EPISODES, EVALUATION_SEED = 3, 100, 10_000
FIRST_SEEDS = {"ppo-cartpole": 3}  # seeds 0 to 2 have had a say in this preset's length
PENDULUM = "benchmarks.memory:velocity_only_pendulum"
CARTPOLE, PREVIOUS, FIRST = (
    f"popgym-{name}Easy-v0" for name in ("PositionOnlyCartPole", "RepeatPrevious", "RepeatFirst")
)
TRANSFORMER_STEPS = 30_720  # it needs fewer than the presets give a GRU
TASKS = {
    "sac-pendulum": ("sac", PENDULUM, ["gru"]),
    "dqn-cartpole": ("dqn", CARTPOLE, ["gru"]),
    "ppo-cartpole": ("ppo", CARTPOLE, ["gru"]),
    "ppo-repeat-previous": ("ppo", PREVIOUS, ["gru", "transformer"]),
    "ppo-repeat-first": ("ppo", FIRST, ["gru", "transformer"]),
}


def velocity_only_pendulum() -> gym.Env:
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: obs[2:], gym.spaces.Box(-8, 8, (1,)))


def measure(algo: str, env: str, memory: str | None, seed: int) -> dict:
    """Train on one thread, then evaluate the last policy on seeds that it did not train on."""
    started, config = time.process_time(), rl.preset(algo, env, memory=memory, compile=(algo, memory) == ("sac", "gru"))
    agent = ALGORITHMS[algo](env, config, seed=seed)
    while agent.steps < (TRANSFORMER_STEPS if memory == "transformer" else preset_steps(algo, env)):
        agent.collect()
        agent.update()
    seconds = time.process_time() - started
    result = rl.rl_evaluate(ensure_vec_env(env, num_envs=20), agent.policy, EPISODES, seed=EVALUATION_SEED)
    return {"steps": agent.steps, "eval_return": round(result["mean_reward"], 4), "cpu_seconds": round(seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(TASKS)}; all by default")
    tune_process(1)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in parser.parse_args().names or TASKS:
        (algo, env, memories), first = TASKS[name], FIRST_SEEDS.get(name, 0)
        for memory in [*memories, None]:
            runs = results.setdefault(name, {}).setdefault(memory or "none", {})
            for seed in range(first, first + SEEDS):
                if str(seed) not in runs:
                    runs[str(seed)] = measure(algo, env, memory, seed)
                    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
            returns = "; ".join(f"{run['eval_return']:.4g}" for run in runs.values())
            seconds = max(run["cpu_seconds"] for run in runs.values())
            print(
                f"| {name} | {memory or 'none'} | {runs[str(first)]['steps']:,} | {returns} | {seconds:.0f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
