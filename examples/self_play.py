"""Self-play at PettingZoo's tic-tac-toe: the opponent is an earlier copy of the agent. Needs the pettingzoo extra."""

import functools
import tempfile

from pettingzoo.classic.tictactoe import tictactoe

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.envs import SelfPlay
from rl.nn import Policy


def make_game(opponent: Policy | None = None) -> SelfPlay:
    """With no `opponent`, the other side plays at random. Both obey the game's `obs["action_mask"]`."""
    return SelfPlay(tictactoe.env(), opponent)


def main(generations: int = 6, steps: int = 4000) -> float:
    """Returns wins minus losses, for each game against random play."""
    agent = PPO(make_game, PPOConfig(num_envs=16, rollout_length=32, batch_size=128, epochs=4, lr=3e-3), seed=0)
    for _ in range(generations):
        with tempfile.TemporaryDirectory() as folder:
            rl.save(agent, folder)
            agent.set_env(functools.partial(make_game, rl.load_policy(folder)))
        rl.train(agent, agent.steps + steps, progress=False)
    return rl.rl_evaluate(make_game, agent.policy, 200, seed=0)["mean_reward"]


if __name__ == "__main__":
    print(f"against random play: {main():+.2f} a game")
