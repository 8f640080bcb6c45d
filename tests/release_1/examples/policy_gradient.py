"""A whole policy-gradient algorithm with a baseline, on the data manager alone."""

import torch
from torch import nn
from torch.distributions import Categorical

from rl.data import RolloutDataManager
from rl.envs import ensure_vec_env
from rl.eval import rl_evaluate


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))


def main(steps: int = 60_000) -> float:
    torch.manual_seed(0)
    actor, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-2)

    def act(obs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"action": Categorical(logits=actor(obs)).sample(), "value": critic(obs)}

    env = ensure_vec_env("CartPole-v1", num_envs=16)
    data = RolloutDataManager(
        env, act, "cpu", batch_size=512, rollout_length=32, lambda_=1.0, norm_advantages=True, norm_rewards=True, seed=0
    )

    while data.steps < steps:
        data.rollout()
        for batch in data.sampler():
            log_prob = Categorical(logits=actor(batch["obs"])).log_prob(batch["action"])
            actor_loss = -(log_prob * batch["advantage"]).mean()
            critic_loss = (critic(batch["obs"]).squeeze(1) - batch["value_target"]).square().mean()
            optimizer.zero_grad()
            (actor_loss + critic_loss).backward()
            optimizer.step()

    return rl_evaluate(env, lambda obs: actor(obs).argmax(1), 10, seed=100)["mean_reward"]


if __name__ == "__main__":
    print(f"mean return {main():.0f}")
