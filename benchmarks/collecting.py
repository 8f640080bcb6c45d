"""What collecting costs beyond the policy and the environments, and how a torch simulator compares with a bare loop.

python -m benchmarks.collecting

Times are CPU time on one thread, and the best of several rounds that take turns, so a busy machine changes little.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from examples.torch_simulator import PointMasses
from rl.algos.ppo import PPO, PPOConfig
from rl.data import BatchedReplayBuffer, ReplayBuffer, ReplayBufferDataManager, RolloutDataManager

Work = Callable[[], object]


class Idle(gym.Env[Any, Any]):
    """CartPole's spaces and 200-step episodes, at almost no cost."""

    observation_space, action_space = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)
    obs, age = np.zeros(4, np.float32), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.age = 0
        return self.obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.age += 1
        return self.obs, 1.0, self.age == 200, False, {}


def best_microseconds(works: list[Work], rounds: int) -> list[float]:
    best = [float("inf")] * len(works)
    for _ in range(rounds):
        for index, work in enumerate(works):
            started = time.process_time()
            work()
            best[index] = min(best[index], (time.process_time() - started) * 1e6)
    return best


def repeated(work: Work, times: int) -> Work:
    return lambda: [work() is None for _ in range(times)]


def rollouts(env: Any, count: int, length: int) -> RolloutDataManager:
    """With an `act_fn` that costs nothing, and the values filled in afterwards as PPO does it."""
    outputs = {"action": torch.zeros(count, dtype=torch.int64)}
    return RolloutDataManager(
        env,
        lambda obs: outputs,
        "cpu",
        64,
        length,
        norm_advantages=True,
        seed=0,
        score_fn=lambda batch: {"value": batch["reward"], "log_prob": batch["reward"]},
        value_fn=lambda obs: obs[:, 0],
    )


def overheads(rounds: int) -> dict[str, float]:
    """Microseconds for each step of all the environments."""
    works: dict[str, tuple[Work, int]] = {}
    for count, length in (1, 2048), (8, 32), (8, 512), (16, 512):
        manager = rollouts([Idle] * count, count, length)
        works[f"rollouts of {length} steps, {count} idle environments"] = (
            repeated(manager.rollout, 2048 // length),
            2048,
        )
    for count in 16, 1024:
        manager = rollouts(gym.make_vec("CartPole-v1", count), count, 64)
        works[f"rollouts of 64 steps, {count} of the native CartPole, its time included"] = manager.rollout, 64
    filled = rollouts(Idle, 1, 2048)
    filled.rollout()
    works["advantages of 2,048 transitions"] = repeated(filled.compute_advantages, 20), 20
    works["a minibatch of 64"] = repeated(lambda: list(filled.sampler()), 20), 20 * 32
    for count in 1, 8:
        outputs = {"action": torch.zeros(count, dtype=torch.int64)}
        buffer = BatchedReplayBuffer(*[ReplayBuffer(1000) for _ in range(count)])
        replay = ReplayBufferDataManager(buffer, [Idle] * count, lambda obs, own=outputs: own, "cpu", seed=0)
        works[f"a replay step, {count} idle environments"] = repeated(replay.step_until_update, 1000), 1000
        works[f"sample(256), {count} environments"] = repeated(lambda data=replay: data.sample(256), 500), 500  # type: ignore[misc]
    totals = best_microseconds([work for work, _ in works.values()], rounds)
    return {name: total / times for (name, (_, times)), total in zip(works.items(), totals, strict=True)}


def simulator(rounds: int, count: int = 4096, length: int = 24) -> dict[str, float]:
    """Microseconds for each step of PPO's `collect()`, advantages included, and of a loop that stores nothing."""
    agent = PPO(PointMasses(count), PPOConfig(rollout_length=length, batch_size=count), seed=0)
    actor, critic = (
        nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
        for outputs in (2, 1)
    )
    env = PointMasses(count)
    env.reset(seed=0)

    @torch.no_grad()
    def bare_step() -> None:
        mean = actor(env.bodies)
        critic(env.bodies)
        env.step((mean + torch.randn_like(mean)).clamp(-1, 1))

    ours, bare = best_microseconds([repeated(agent.collect, 3), repeated(bare_step, 3 * length)], rounds)
    return {
        f"a step of {count:,} torch environments": ours / (3 * length),
        "the same in a bare loop of policy, value and environment": bare / (3 * length),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    ours, bare = (simulated := simulator(rounds)).values()
    for name, microseconds in (overheads(rounds) | simulated).items():
        print(f"{microseconds:10.1f} µs  {name}")
    print(f"{ours / bare:10.2f} times the bare loop")
