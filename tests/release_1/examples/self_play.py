"""Self-play at tic-tac-toe: the opponent inside the environment is an earlier copy of the agent."""

import functools
import tempfile

import gymnasium as gym
import numpy as np
import torch

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.nn import Policy

LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])


class TicTacToe(gym.Env):
    """The agent's marks are 1 and the opponent's -1. With no `opponent`, the other side plays at random."""

    observation_space = gym.spaces.Box(-1, 1, (9,), np.int8)
    action_space = gym.spaces.Discrete(9)

    def __init__(self, opponent: Policy | None = None):
        self.opponent = opponent

    def action_masks(self):
        return self.board == 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros(9, np.int8)
        self.generator = torch.Generator().manual_seed(int(self.np_random.integers(2**31)))
        if self.np_random.random() < 0.5:
            self.board[self.reply()] = -1
        return self.board, {}

    def step(self, action):
        self.board[action] = 1
        if not self.winner() and self.action_masks().any():
            self.board[self.reply()] = -1
        return self.board, float(self.winner()), bool(self.winner()) or self.board.all(), False, {}

    def reply(self):
        mask = self.action_masks()
        if self.opponent is None:
            return self.np_random.choice(np.flatnonzero(mask))
        return self.opponent.predict(-self.board, action_mask=mask, deterministic=False, generator=self.generator)[0]

    def winner(self):
        sums = self.board[LINES].sum(1)
        return int(3 in sums) - int(-3 in sums)


def main(generations: int = 6, steps: int = 4000) -> float:
    """Returns wins minus losses, for each game against random play."""
    agent = PPO(TicTacToe, PPOConfig(num_envs=16, rollout_length=32, batch_size=128, epochs=4, lr=3e-3), seed=0)
    for _ in range(generations):
        with tempfile.TemporaryDirectory() as folder:
            rl.save(agent, folder)
            agent.set_env(functools.partial(TicTacToe, rl.load_policy(folder)))
        rl.train(agent, agent.steps + steps, progress=False)
    return rl.rl_evaluate(TicTacToe, agent.policy, 200, seed=0)["mean_reward"]


if __name__ == "__main__":
    print(f"against random play: {main():+.2f} a game")
