"""What the presets learn in three of MPE2's games. It needs mpe2, and goes on where it was stopped.

python -m benchmarks.teams [ROW ...] [--work FOLDER]
"""

import argparse
import functools
import importlib.metadata
import json
import platform
import statistics
import time
from pathlib import Path

import torch

import rl
from benchmarks.demonstrations import command
from rl.algos.ppo import PPO
from rl.envs import EnvRecipe

SEEDS, GAMES, EVALUATION_SEED = (0, 1, 2), 200, 10_000  # the presets were tuned on seed 100
SPREAD_SEEDS = 1, 2, 3  # its length was chosen on seed 0
RESULTS = Path(__file__).parent / "results" / "teams.json"
SPREAD, LISTENER, TAG = "mpe/simple_spread_v4", "mpe/simple_speaker_listener_v4", "mpe/simple_tag_v4"


def mute(obs):
    """A speaker that always says the same."""
    return torch.zeros(len(obs), dtype=torch.int64)


def trained(env, out, seed, flags=""):
    """The last policy, and what it took. The time is that of this call alone."""
    began = time.process_time()
    quiet = "--resume --no-progress --eval-period none --threads 1 --no-compile"
    command("train", "ppo", env, "--out", out, "--seed", seed, flags=f"{flags} {quiet}")
    steps = json.loads((out / "run.json").read_text())["steps"]
    return rl.load_policy(out), {"steps": steps, "cpu_seconds": round(time.process_time() - began)}


def returns(env, policy, deterministic=True):
    """The mean return of an agent, or for each group that of one of its agents."""
    result = rl.rl_evaluate([env] * 20, policy, GAMES, seed=EVALUATION_SEED, deterministic=deterministic)
    return {name: round(own["mean_reward"], 2) for name, own in result.get("groups", {"return": result}).items()}


def spread(out, seed, flags=""):
    policy, cost = trained(SPREAD, out, seed, f"--env-arg continuous_actions=true --log-std -0.5 {flags}")
    return returns(EnvRecipe(SPREAD, args={"continuous_actions": True}), policy) | cost


def listener(out, seed, is_mute=False):
    policy, cost = trained(LISTENER, out, seed, "--player speaker=benchmarks.teams:mute" * is_mute)
    return returns(LISTENER, policy | ({"speaker": mute} if is_mute else {})) | cost


def tag(out, seed):
    """Actions are sampled, since an untrained policy's likeliest action would make it worse than it is."""
    policy, figures = trained(TAG, out, seed)
    first = PPO(TAG, rl.preset("ppo", TAG), seed=seed).policy
    matches = {"trained": policy} | {f"untrained {name}": policy | {name: first[name]} for name in policy}
    for match, players in matches.items():
        figures |= {f"{match}: {name}": value for name, value in returns(TAG, players, False).items()}
    return figures


ROWS = {
    "mappo": spread,
    "independent": functools.partial(spread, flags="--no-central-critic"),
    "listener": listener,
    "mute": functools.partial(listener, is_mute=True),
    "tag": tag,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--work", type=Path, default=Path("runs/teams"))
    args = parser.parse_args()

    def stored():
        return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}

    for name in args.rows:
        for seed in SPREAD_SEEDS if name in ("mappo", "independent") else SEEDS:
            if str(seed) in stored().get(name, {}):
                continue
            figures, results = ROWS[name](args.work / name / f"seed{seed}", seed), stored()
            row = results.setdefault(name, {})
            row.pop("mean", None)
            row[str(seed)] = figures
            row["mean"] = {key: round(statistics.fmean(each[key] for each in row.values()), 2) for key in figures}
            versions = {package: importlib.metadata.version(package) for package in ("torch", "mpe2")}
            results["machine"] = {"processor": platform.machine(), **versions}
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
            print(name, seed, figures, flush=True)


if __name__ == "__main__":
    main()
