"""The environments on which `auto` is judged. Budgets, references and the draw were fixed before any tuning.

python -m benchmarks.suite_tasks    # prints the returns of random play, and which are set aside
"""

import importlib
import random
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np


@dataclass(frozen=True)
class Task:
    kind: str
    env: str
    steps: int
    random: float
    reference: float
    source: str
    episodes: int = 100
    args: dict = field(default_factory=dict)
    was_tuned_on: bool = False
    """Release 2's rules were made on it, so it can't be set aside."""

    def score(self, mean_return: float) -> float:
        return (mean_return - self.random) / (self.reference - self.random)


MOST, OPTIMUM = "the most possible", "optimum"  # benchmarks.optima works the second kind out
TASKS = {
    "cartpole": Task("discrete", "CartPole-v1", 50_000, 23.12, 500, MOST),
    "acrobot": Task("discrete", "Acrobot-v1", 100_000, -500, -77, "RL Zoo's DQN", was_tuned_on=True),
    "lunarlander": Task("discrete", "LunarLander-v3", 200_000, -205, 242, "RL Zoo's PPO at 1M", was_tuned_on=True),
    "pendulum": Task("continuous", "Pendulum-v1", 20_000, -1208, -157, "RL Zoo's SAC", 750),
    "double-pendulum": Task("continuous", "InvertedDoublePendulum-v5", 50_000, 43.52, 9360, MOST, 20),
    "reacher": Task("continuous", "Reacher-v5", 50_000, -42.47, -3.75, "Gymnasium's threshold"),
    "mountaincar": Task("sparse", "MountainCar-v0", 120_000, -200, -101, "RL Zoo's DQN", was_tuned_on=True),
    "lava-gap": Task("sparse", "MiniGrid-LavaGapS6-v0", 100_000, 0.01037, 0.947, OPTIMUM),
    "blackjack": Task("noisy rewards", "Blackjack-v1", 100_000, -0.3976, -0.043, OPTIMUM, 50_000),
    "frozenlake": Task("noisy rewards", "FrozenLake-v1", 100_000, 0.011, 0.744, OPTIMUM, 2000),
    "swimmer": Task("long horizon", "Swimmer-v5", 200_000, 2.374, 282, "RL Zoo's PPO at 1M", 10),
    "frozenlake8x8": Task("long horizon", "FrozenLake8x8-v1", 200_000, 0, 0.913, OPTIMUM, 1000),
    "position-only": Task("memory", "popgym-PositionOnlyCartPoleEasy-v0", 100_000, 0.1156, 1, MOST),
    "repeat-previous": Task("memory", "popgym-RepeatPreviousEasy-v0", 100_000, -0.4958, 1, MOST),
    "open-maze": Task("goals", "PointMaze_Open-v3", 30_000, 0.2, 1, MOST, args={"continuing_task": False}),
    "u-maze": Task("goals", "PointMaze_UMaze-v3", 100_000, 0.16, 1, MOST, args={"continuing_task": False}),
    "breakout": Task("pictures or grids", "MinAtar/Breakout-v1", 300_000, 0.46, 10, "MinAtar's DQN at 5M"),
    "door-key": Task("pictures or grids", "MiniGrid-DoorKey-5x5-v0", 100_000, 0.03709, 0.964, OPTIMUM),
    "spread": Task(
        "games", "simple_spread_v4", 360_000, -24.96, -19.8, "XuanCe's MAPPO at 1M", 200, {"continuous_actions": True}
    ),
    "tictactoe": Task("games", "classic/tictactoe_v3", 50_000, 0.0045, 0.96, OPTIMUM, 2000),
    "navigation": Task(
        "simulator", "navigation", 1_000_000, -0.8161, 4.36, OPTIMUM, 128, {"num_envs": 64, "max_steps": 100}
    ),
}
PROVIDERS = {"MiniGrid": "minigrid", "popgym": "popgym", "PointMaze": "gymnasium_robotics"}


def set_aside() -> list[str]:
    """A third: one environment, at random, from each of seven kinds that are drawn at random."""
    draw, kinds = random.Random(0), sorted({task.kind for task in TASKS.values()})
    return [
        draw.choice([name for name, task in TASKS.items() if task.kind == kind and not task.was_tuned_on])
        for kind in draw.sample(kinds, len(TASKS) // 3)
    ]


def make(name: str):
    task = TASKS[name]
    if name == "navigation":
        return importlib.import_module("vmas").make_env(task.env, **task.args)
    if name == "spread":
        return importlib.import_module(f"mpe2.{task.env}").parallel_env(**task.args)
    if name == "tictactoe":
        return importlib.import_module("rl.envs").SelfPlay(task.env)
    if name == "breakout" and task.env not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    for beginning, module in PROVIDERS.items():
        if task.env.startswith(beginning):
            importlib.import_module(module)
    return gym.make(task.env, **task.args)


def mean_return(name: str, actor) -> float:
    """Over episodes that no run trains on."""
    import rl

    env = make(name) if name == "navigation" else rl.envs.ensure_vec_env(lambda: make(name), num_envs=10)
    return float(rl.rl_evaluate(env, actor, TASKS[name].episodes, seed=10_000)["mean_reward"])


def random_return(name: str) -> float:
    import rl

    space = rl.envs.ensure_vec_env(lambda: make(name)).single_action_space
    space.seed(0)

    def act(obs, action_mask=None):
        rows = len(next(iter(obs.values())) if isinstance(obs, dict) else obs[0] if isinstance(obs, tuple) else obs)
        if action_mask is None:
            return np.stack([space.sample() for _ in range(rows)])
        return np.stack([space.sample(mask) for mask in np.asarray(action_mask, np.int8)])

    return mean_return(name, act)


if __name__ == "__main__":
    aside = set_aside()
    for name in TASKS:
        print(name, f"{random_return(name):.4g}", "set aside" * (name in aside), flush=True)
