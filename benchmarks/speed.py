"""Steps a second of plain-rl and its peers, on the same work, in turns. Nothing else should be running.

python -m benchmarks.speed [--only TEXT] [--threads N] [--rltools PYTHON] [--before CHECKOUT]
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.turns import Entry, take_turns, unequal_work, with_range
from rl.common.processor import cpu_description

RESULTS = Path(__file__).parent / "results"
ROUNDS, SECONDS = 5, 0.8
PEERS = {"SB3": "stable_baselines3", "SBX": "sbx"}
SIMULATED = "benchmarks.simulator_contenders:"


class Work(NamedTuple):
    algo: str
    env: str
    settings: dict
    warm_up: int
    chunk: int
    peers: tuple = ("SB3", "SBX")


CARTPOLE_ZOO = {"num_envs": 8, "rollout_length": 32, "batch_size": 256, "epochs": 20}
CARTPOLE_ZOO |= {"gamma": 0.98, "lambda_": 0.8, "lr": 1e-3}
PENDULUM = {"learning_starts": 100, "lr": 1e-3}
IMAGES = {"num_envs": 8, "rollout_length": 128, "batch_size": 256, "epochs": 4, "hidden": [], "gamma": 0.5}
SMALL_SAC = PENDULUM | {"hidden": [64, 64], "batch_size": 100, "update_period": 1}
WORK = {
    "PPO CartPole, 1 env": Work("ppo", "CartPole-v1", {}, 6144, 2048),
    "PPO CartPole, 8 envs": Work("ppo", "CartPole-v1", CARTPOLE_ZOO, 4096, 2048),
    "SAC Pendulum": Work("sac", "Pendulum-v1", PENDULUM, 400, 50),
    "DDPG Pendulum": Work("ddpg", "Pendulum-v1", PENDULUM, 400, 50),
    "PPO on images": Work("ppo", "dot", IMAGES, 2048, 1024, ("SB3",)),
    "small SAC Pendulum": Work("sac", "Pendulum-v1", SMALL_SAC, 400, 100, ()),
}
CARTPOLE_LANES = {8: (32, 256, 20), 64: (32, 512, 4), 1024: (16, 4096, 4)}  # rollout length, batch size, epochs


def robot_ppo(lanes):
    """The settings that are usual for a legged robot."""
    return {"rollout_length": 24, "batch_size": 6 * lanes, "epochs": 5, "hidden": [512, 256, 128], "activation": "elu"}


def rows(args, scratch):
    """For each row, its entries by name."""
    cold = {"RL_CACHE_DIR": f"{scratch}/rl", "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor"} if args.cold else {}
    modes, threads = ("compiled", "eager"), args.threads
    for name, (algo, env, settings, warm_up, chunk, peers) in WORK.items():
        entries = {}
        for entry, library in {**dict(zip(modes, modes, strict=True)), **{peer: PEERS[peer] for peer in peers}}.items():
            job = "benchmarks.contenders:make_contender", [library, algo, env, settings, 0, threads], warm_up, chunk
            entries[entry] = Entry(*job, variables=cold)
            if args.before and entry in modes:
                entries[f"{entry} before"] = Entry(*job, variables={"PYTHONPATH": f"{scratch}/before"})
        if args.rltools and settings is SMALL_SAC:
            entries["RLtools"] = Entry("benchmarks.contenders:RLtools", [env, settings], warm_up, chunk, args.rltools)
        yield name, entries

    def on_simulator(env, lanes, settings, turns):
        sizes = turns * lanes * settings["rollout_length"], lanes * settings["rollout_length"]
        arguments = ["ppo", env, lanes, settings | {"stagger_episodes": False, "lr": 3e-4}, threads]
        return sizes, {mode: Entry(SIMULATED + "ours", [mode, *arguments], *sizes, variables=cold) for mode in modes}

    for lanes, values in CARTPOLE_LANES.items():
        settings = dict(zip(["rollout_length", "batch_size", "epochs"], values, strict=True))
        sizes, entries = on_simulator("cartpole", lanes, settings, 40)
        yield (
            f"PPO torch CartPole, {lanes} lanes",
            entries | {"Rejax": Entry(SIMULATED + "Rejax", [lanes, settings], *sizes)},
        )
    sizes, entries = on_simulator("drifters", 256, robot_ppo(256), 3)
    peer = Entry(SIMULATED + "RslRl", ["eager", 256, robot_ppo(256), threads], *sizes)
    yield "PPO with a robot's networks, 256 lanes", entries | {"rsl_rl": peer}


def print_row(name, results):
    print(f"\n{name}\n| Entry | Steps a second | Compiled, as a ratio | Eager, as a ratio | Start | Peak MB |")
    print("|---" * 6 + "|")
    for entry, result in results.items():
        ratios = [
            with_range([own / other for own, other in zip(results[ours]["rates"], result["rates"], strict=True)], ".2f")
            for ours in ("compiled", "eager")
        ]
        rate = f"{statistics.median(result['rates']):,.0f}"
        print("|", " | ".join([entry, rate, *ratios, f"{result['start']:.0f} s", str(result["mb"])]), "|", flush=True)


def processor():
    return re.findall(r"model name.*: (.*)", cpu_description())[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="just the rows whose names match this pattern")
    parser.add_argument("--threads", type=int, default=1, help="the cores that each entry may use")
    parser.add_argument("--cold", action="store_true", help="compile with empty caches, to time a first start")
    parser.add_argument(
        "--rltools", help="a Python that has rltools[mkl] and gymnasium, since it can't run beside torch"
    )
    parser.add_argument("--before", type=Path, help="another checkout of plain-rl, to run in turns with this one")
    args, file = parser.parse_args(), RESULTS / "speed.json"
    with tempfile.TemporaryDirectory() as scratch:
        if args.before:
            Path(scratch, "before").mkdir()
            Path(scratch, "before", "rl").symlink_to(args.before.absolute() / "rl")
        for name, entries in rows(args, scratch):
            if not re.search(args.only, name):
                continue
            results = take_turns(entries, ROUNDS, SECONDS, args.threads)
            errors = [f"{entry}: {result['error']}" for entry, result in results.items() if "error" in result]
            if problems := errors or list(unequal_work(results)):
                sys.exit(f"{name}: {'; '.join(problems)}")
            print_row(name, results)
            earlier = json.loads(file.read_text()) if file.exists() else {}
            setting = {"processor": processor(), "threads": args.threads, "cold": args.cold}
            file.write_text(json.dumps(earlier | {name: setting | {"entries": results}}, indent=1) + "\n")


if __name__ == "__main__":
    main()
