"""A thousand point masses in one torch program, which PPO steers to their targets. No step leaves the device.

From the command: rl train ppo examples.torch_simulator:PointMasses
"""

from typing import Any

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

import rl
from rl.algos.ppo import PPO, PPOConfig

TIME_LIMIT = 50


class PointMasses(VectorEnv[Tensor, Tensor, Tensor]):
    """Each observes its offset from its target and its velocity. An action pushes it, and distance is the cost."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Box(-float("inf"), float("inf"), (4,))
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs: int = 1024, device: str = "cpu") -> None:
        self.num_envs, self.device = num_envs, torch.device(device)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.generator = torch.Generator(device)
        self.generator.seed()
        self.bodies = torch.zeros(num_envs, 4, device=device)
        self.ages = torch.zeros(num_envs, dtype=torch.int64, device=device)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.bodies, self.ages = self.new_bodies(), torch.zeros_like(self.ages)
        return self.bodies, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        velocity = 0.8 * self.bodies[:, 2:] + 0.2 * actions
        offset = self.bodies[:, :2] + 0.2 * velocity
        final_obs, distance = torch.cat([offset, velocity], dim=1), offset.norm(dim=1)
        terminated, truncated = distance < 0.1, self.ages + 1 >= TIME_LIMIT
        # Masks take the place of `if`, which would wait for the device.
        ended = terminated | truncated
        self.bodies = torch.where(ended[:, None], self.new_bodies(), final_obs)
        self.ages = (self.ages + 1).masked_fill(ended, 0)
        return self.bodies, -distance, terminated, truncated, {"final_obs": final_obs, "is_success": terminated}

    def new_bodies(self) -> Tensor:
        offset = 2 * torch.rand(self.num_envs, 2, generator=self.generator, device=self.device) - 1
        return torch.cat([offset, torch.zeros_like(offset)], dim=1)

    # With these two, a run resumes exactly.
    def state_dict(self) -> dict[str, Tensor]:
        return {"bodies": self.bodies, "ages": self.ages, "generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.bodies, self.ages = state["bodies"].to(self.device), state["ages"].to(self.device)
        self.generator.set_state(state["generator"].cpu())


def main(steps: int = 200_000, num_envs: int = 1024, device: str = "cpu") -> float:
    """The share of episodes in which the trained policy reaches its target."""
    config = PPOConfig(rollout_length=16, batch_size=2048, epochs=4, lr=3e-3, gamma=0.9, hidden=(32, 32))
    agent = PPO(PointMasses(num_envs, device), config, seed=0, device=device)
    while agent.steps < steps:
        agent.collect()
        agent.update()
    result = rl.rl_evaluate(PointMasses(200, device), agent.policy, 200, seed=1)
    assert result is not None
    return float(result["success_rate"])


if __name__ == "__main__":
    print(f"targets reached: {main():.0%}")
