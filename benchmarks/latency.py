"""Step intervals of a live game, in both of our modes and under SB3. Nothing else should be running.

    python -m benchmarks.latency

The games are toy tasks behind `FixedRate`. Our runs go through `rl.train`, with logs and checkpoints on.
An interval is the time between two steps of one episode.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.environments import FindTheDot
from rl.envs import FixedRate

RESULTS = Path(__file__).parent / "results" / "latency.json"
PLOT = Path("docs/images/latency.png")
MODES = "between episodes", "background", "SB3"
RATES, STEPS = {"ppo": 15, "ddpg": 50}, {"ppo": 600, "ddpg": 1500}
SETTINGS = {
    "ppo": {"rollout_length": 60, "batch_size": 30, "epochs": 4, "hidden": [], "gamma": 0.0, "lr": 2.5e-4},
    "ddpg": {"learning_starts": 200, "gamma": 0.9},
}
BETWEEN_EPISODES = {"ppo": {"rollout_length": None, "episodes_per_update": 2}, "ddpg": {"update_period": None}}


class Steering(gym.Env):
    """Keep a drifting point at 0."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 1)
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.position = np.clip(self.position + 0.3 * action + self.np_random.normal(0, 0.05), -1, 1)
        return self.position.astype(np.float32), 1 - abs(self.position.item()), False, False, {}


class Stamped(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.intervals, self.rewards = [], []

    def reset(self, **arguments):
        self.last = None
        return self.env.reset(**arguments)

    def step(self, action):
        now = time.perf_counter()
        if self.last is not None:
            self.intervals.append(now - self.last)
        self.last = now
        outcome = self.env.step(action)
        self.rewards.append(outcome[1])
        return outcome


def measure(algo, mode):
    game = FindTheDot(length=32) if algo == "ppo" else gym.wrappers.TimeLimit(Steering(), 110)
    stamped = Stamped(game)
    env = FixedRate(stamped, RATES[algo])
    if mode == "SB3":
        from benchmarks.contenders import Peer

        Peer("stable_baselines3", algo, lambda: env, SETTINGS[algo], 0, threads=1).train_until(STEPS[algo])
    else:
        import rl
        from benchmarks.contenders import Ours

        settings = SETTINGS[algo] | (BETWEEN_EPISODES[algo] if mode == "between episodes" else {})
        agent = Ours(algo, lambda: env, settings, 0, threads=1).agent
        with tempfile.TemporaryDirectory() as folder:
            rl.train(agent, STEPS[algo], folder, background=mode == "background", checkpoint_seconds=10, log_period=50)
    fifth = len(stamped.rewards) // 5
    rewards = [float(np.mean(part)) for part in (stamped.rewards[:fifth], stamped.rewards[-fifth:])]
    return {"periods": [interval * RATES[algo] for interval in stamped.intervals], "rewards": rewards}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    if child := parser.parse_args().child:
        return print(json.dumps(measure(*child)))
    from matplotlib.figure import Figure

    figure, results = Figure(figsize=(11, 5), layout="constrained"), {}
    print(
        "| Run | Within 1.2 periods | Longest, in periods | Reward a step, first and last fifth |\n" + "|---" * 4 + "|"
    )
    for row, algo in zip(figure.subplots(2, 3, sharey="row"), RATES, strict=True):
        for axes, mode in zip(row, MODES, strict=True):
            command = [sys.executable, "-m", "benchmarks.latency", "--child", algo, mode]
            run = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            periods, name = np.array(run["periods"]), f"{algo.upper()} at {RATES[algo]} Hz, {mode}"
            on_time, (first, last) = float((periods <= 1.2).mean()), run["rewards"]
            results[name] = {"within_1.2": on_time, "longest": float(periods.max()), "rewards": run["rewards"]}
            print(f"| {name} | {on_time:.1%} | {periods.max():.2f} | {first:.2f}, {last:.2f} |", flush=True)
            axes.plot(periods, linewidth=0.7)
            axes.axhline(1.2, color="grey", linestyle=":")
            axes.set(title=name, xlabel="step", ylabel="interval, in periods")
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    figure.savefig(PLOT, dpi=90)


if __name__ == "__main__":
    main()
