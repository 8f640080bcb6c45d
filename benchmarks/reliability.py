"""How many of 50 seeds each CartPole and Pendulum preset solves.

    python -m benchmarks.reliability [ALGO-ENV ...]

The runs are compiled, and share one process. Each result is stored as it comes, so the command can be stopped and
started again. A preset that has changed starts afresh.
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import rl
from rl.envs import ensure_vec_env
from rl.run import tune_process
from rl.run.algorithms import ALGORITHMS, preset_steps

RESULTS = Path("benchmarks/results/reliability.json")
SOLVED = {"CartPole-v1": 475, "Pendulum-v1": -200}
PRESETS = {
    **{f"{algo}-cartpole": (algo, "CartPole-v1") for algo in ("ppo", "a2c", "dqn", "discrete-sac")},
    **{f"{algo}-pendulum": (algo, "Pendulum-v1") for algo in ("ppo", "sac", "ddpg", "td3")},
}
FIRST_SEED, EPISODES, EVALUATION_SEED = 2000, 100, 10_000
# A preset that was retuned after a failure is judged on seeds that it has not met.
RETUNED_FIRST_SEED = {
    **dict.fromkeys(["a2c-cartpole", "ddpg-pendulum", "td3-pendulum"], 3000),
    "ppo-pendulum": 4000,
    **dict.fromkeys(["dqn-cartpole", "discrete-sac-cartpole"], 5000),
}


def final_return(algo: str, env_id: str, seed: int) -> float:
    with contextlib.closing(ALGORITHMS[algo](env_id, rl.preset(algo, env_id, compile=True), seed=seed)) as agent:
        while agent.steps < preset_steps(algo, env_id):
            agent.collect()
            agent.update()
    with contextlib.closing(ensure_vec_env(env_id, num_envs=EPISODES)) as env:
        return rl.rl_evaluate(env, agent.policy, EPISODES, seed=EVALUATION_SEED)["mean_reward"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ALGO-ENV", help=f"any of {', '.join(PRESETS)}; all by default")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, help="tune a preset on other seeds than these")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    tune_process(1)
    results, failures = json.loads(args.out.read_text()) if args.out.exists() else {}, 0
    print("| Preset | Solved | Mean return | Lowest |\n|---|---|---|---|")
    for name in args.names or PRESETS:
        algo, env_id = PRESETS[name]
        defaults = ALGORITHMS[algo].config_class().to_dict()
        tuned = {key: value for key, value in rl.preset(algo, env_id).to_dict().items() if value != defaults[key]}
        tuned["steps"] = preset_steps(algo, env_id)
        if results.get(name, {}).get("preset") != tuned:
            results[name] = {"preset": tuned, "returns": {}}
        first = RETUNED_FIRST_SEED.get(name, FIRST_SEED) if args.first_seed is None else args.first_seed
        returns, seeds = results[name]["returns"], range(first, first + args.seeds)
        for seed in seeds:
            if str(seed) not in returns:
                returns[str(seed)] = round(final_return(algo, env_id, seed), 1)
                args.out.write_text(json.dumps(results, indent=1) + "\n")
        values = [returns[str(seed)] for seed in seeds]
        solved = sum(value >= SOLVED[env_id] for value in values)
        failures += len(values) - solved
        print(f"| {name} | {solved} of {len(values)} | {sum(values) / len(values):.1f} | {min(values)} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
