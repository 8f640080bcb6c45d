"""Trains the DDPG preset on a real TORCS server, then drives without noise.

    python -m benchmarks.torcs_lap --command "PROGRAM ARGUMENTS..." [--port 3001]

The command must start a server that races one SCR car on the track of your choice.
"""

import argparse
import json
import time

import rl
from rl.algos.ddpg import DDPG
from rl.envs import EnvRecipe
from rl.run import tune_process
from rl.run.algorithms import preset_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", required=True)
    parser.add_argument("--port", type=int, default=3001)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    tune_process(1)
    for seed in args.seeds:
        env = EnvRecipe(id="Torcs-v0", args={"command": args.command, "port": args.port})
        agent, started = DDPG(env, rl.preset("ddpg", "Torcs-v0"), seed=seed), time.perf_counter()
        rl.train(agent, preset_steps("ddpg", "Torcs-v0"), progress=False)
        trained = {"seed": seed, "steps": agent.steps, "seconds": round(time.perf_counter() - started)}
        info = rl.rl_evaluate(agent.env, agent.policy, 1, save_info=True)["info"][0][-1]
        agent.close()
        print(json.dumps(trained | {key: info.get(key) for key in ("distance", "laps", "lap_time")}), flush=True)


if __name__ == "__main__":
    main()
