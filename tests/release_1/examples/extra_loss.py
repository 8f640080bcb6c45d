"""PPO with one more loss term, which keeps the logits small."""

import torch

import rl
from rl.algos.ppo import PPO
from rl.nn import Evaluation


class CalmPPO(PPO):
    def loss(self, batch: dict[str, torch.Tensor], evaluation: Evaluation) -> torch.Tensor:
        penalty = evaluation.distribution.logits.square().mean()
        self.record(logit_penalty=penalty)  # becomes a metric, and a column of metrics.csv
        return super().loss(batch, evaluation) + 0.01 * penalty


def main(steps: int = 20_000) -> dict[str, float]:
    return rl.train(CalmPPO("CartPole-v1", rl.preset("ppo", "CartPole-v1"), seed=0), steps)


if __name__ == "__main__":
    metrics = main()
    print(f"mean return {metrics['eval_reward']:.0f}, penalty {metrics['logit_penalty']:.2f}")
