"""Win rates in the example boss fight, played live through the screen: random play, a script, and PPO.

    python -m benchmarks.boss_fight [--steps N] [--episodes N]

Needs Xvfb and Tesseract. It runs in real time: 8,000 steps are 10 minutes of fighting.
"""

import argparse
import json
import os
import platform
import tempfile
import time
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np

import rl
import rl.envs.screen
from examples.boss_fight.script import PROFILE, scripted_action
from examples.boss_fight.stage import running_host, virtual_desktop
from rl.algos.ppo import PPO
from rl.run import tune_process


def summarise(last_infos, rewards, lengths):
    return {
        "episodes": len(last_infos),
        "win_rate": float(np.mean([info["is_success"] for info in last_infos])),
        "outcomes": dict(Counter(str(info["outcome"]) for info in last_infos)),
        "mean_reward": float(np.mean(rewards)),
        "mean_length": float(np.mean(lengths)),
        "missed_deadlines": int(sum(info["missed_deadlines"] for info in last_infos)),
    }


def play(env, choose, episodes):
    last_infos, rewards, lengths = [], [0.0] * episodes, [0] * episodes
    for episode in range(episodes):
        obs, info = env.reset()
        while "outcome" not in info:
            obs, reward, _, _, info = env.step(choose(obs))
            rewards[episode] += reward
            lengths[episode] += 1
        last_infos.append(info)
    return summarise(last_infos, rewards, lengths)


def train_and_play(env, steps, episodes, seed, run):
    tune_process(1)  # the game needs the other core
    agent = PPO(env, rl.preset("ppo", "ScreenGame-v0"), seed=seed)
    began = time.perf_counter()
    rl.train(agent, steps, out=run)
    training = {"seed": seed, "steps": agent.steps, "training_seconds": round(time.perf_counter() - began)}
    result = rl.rl_evaluate(env, agent.policy, episodes, save_info=True, deterministic=False)
    last_infos = [infos[-1] for infos in result["info"]]
    return training | summarise(last_infos, result["episode_rewards"], result["episode_lengths"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8000, help="PPO's training steps; 0 leaves PPO out")
    parser.add_argument("--episodes", type=int, default=20, help="fights to measure each player on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run", type=Path, help="where to keep PPO's run folder")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "boss_fight.json")
    args = parser.parse_args()
    results = {"machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPU cores"}
    args.out.parent.mkdir(parents=True, exist_ok=True)

    def report(player, result):
        results[player] = result
        print(player, json.dumps(result), flush=True)
        args.out.write_text(json.dumps(results, indent=2) + "\n")

    with (
        virtual_desktop(),
        running_host(PROFILE) as (_, url),
        gym.make("ScreenGame-v0", profile=str(PROFILE), host=url) as env,
        tempfile.TemporaryDirectory() as scratch,
    ):
        env.action_space.seed(args.seed)
        report("random", play(env, lambda _: env.action_space.sample(), args.episodes))
        report("script", play(env, scripted_action, args.episodes))
        if args.steps:
            run = args.run or Path(scratch) / "run"
            report("ppo", train_and_play(env, args.steps, args.episodes, args.seed, run))


if __name__ == "__main__":
    main()
