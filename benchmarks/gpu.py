"""Our speed on a CUDA GPU, in under ten minutes: beside rsl_rl, SB3, bare loops and the CPU.

python -m benchmarks.gpu [--only PATTERN] [--out FILE]

Every entry compiles at once, so it needs about 16 cores and 100 GB of memory. One that fails, or is not ready after
seven minutes, is reported, and the others are timed.
"""

import argparse
import json
import re
from pathlib import Path

import torch

from benchmarks.speed import RESULTS, SIMULATED, WORK, processor, robot_ppo
from benchmarks.turns import Entry, take_turns, unequal_work, with_range

WARM_UP_SECONDS, ROUNDS, SECONDS = 420, 3, 0.6
OURS = "eager", "compiled", "captured"
BARE = "benchmarks.bare_loops:Bare"


def entries(lanes, device):
    """(row, entry's name), and the entry."""
    ppo, on = robot_ppo(lanes) | {"lr": 3e-4, "stagger_episodes": False}, [1, device]
    sizes = 4 * 24 * lanes, 24 * lanes
    for mode in *OURS, "compiled tf32":
        yield (
            ("simulator PPO", f"ours {mode}"),
            Entry(SIMULATED + "ours", [mode, "ppo", "drifters", lanes, ppo, *on], *sizes),
        )
    for mode in "eager", "eager tf32", "compiled bf16":
        yield ("simulator PPO", f"rsl_rl {mode}"), Entry(SIMULATED + "RslRl", [mode, lanes, ppo, *on], *sizes)
    for mode in "captured", "captured tf32", "fused tf32", "fused bf16":
        yield ("simulator PPO", f"bare {mode}"), Entry(BARE + "PPO", [mode, lanes, ppo, *on], *sizes)

    sac = {"hidden": ppo["hidden"], "batch_size": 2 * lanes, "gradient_steps": 2, "learning_starts": lanes}
    sac, lanes = sac | {"update_period": 1, "n_step": 1, "buffer_size": 250 * lanes}, lanes // 4
    sizes = 24 * lanes, 4 * lanes
    for mode in OURS:
        yield (
            ("simulator SAC", f"ours {mode}"),
            Entry(SIMULATED + "ours", [mode, "sac", "drifters", lanes, sac, *on], *sizes),
        )
    for mode in "captured", "fused tf32", "fused bf16":
        yield ("simulator SAC", f"bare {mode}"), Entry(BARE + "SAC", [mode, lanes, sac, *on], *sizes)

    for row in "SAC Pendulum", "PPO CartPole, 8 envs", "PPO on images":
        work, maker = WORK[row], SIMULATED + "ours_on_gymnasium"
        job, sizes = [work.algo, work.env, work.settings], (work.warm_up, work.chunk)
        for mode in OURS:
            yield (row, f"ours {mode}"), Entry(maker, [mode, *job, *on], *sizes)
        yield (
            (row, "ours compiled, on the CPU"),
            Entry(maker, ["compiled", *job, 8 if "images" in row else 1, "cpu"], *sizes),
        )
        yield (row, "SB3"), Entry("benchmarks.contenders:make_contender", ["stable_baselines3", *job, 0, *on], *sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help='just the entries whose "row: name" matches this pattern')
    parser.add_argument("--lanes", type=int, default=4096)
    parser.add_argument("--device", default="cuda", help="cpu tries the benchmark itself, where there is no GPU")
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu.json")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    chosen = {key: each for key, each in entries(args.lanes, args.device) if re.search(args.only, ": ".join(key))}
    rows = {}
    for (row, name), result in take_turns(chosen, ROUNDS, SECONDS, deadline=WARM_UP_SECONDS).items():
        rows.setdefault(row, {})[name] = result
    machine = [processor(), torch.__version__, args.device == "cuda" and torch.cuda.get_device_name()]
    args.out.write_text(json.dumps({"machine": machine, "lanes": args.lanes, "rows": rows}, indent=1) + "\n")
    print("| Work | Entry | Steps a second | CPU seconds to start |\n|---|---|---|---|")
    for row, results in rows.items():
        for name, result in results.items():
            figure = result.get("error") or with_range(result["rates"], ",.0f")
            print(f"| {row} | {name} | {figure} | {result.get('start', 0):.0f} |")
        for problem in unequal_work(results):
            print(f"| {row} | NOT THE SAME WORK | {problem} | |")


if __name__ == "__main__":
    main()
