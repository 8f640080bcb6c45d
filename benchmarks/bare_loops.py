"""PPO and SAC on `Drifters` with no library around them, and a whole turn as one CUDA graph: a ceiling for our speed.

In a `mode`, "fused" puts the losses and acting through torch.compile. "tf32" and "bf16" set the precision.
"""

import copy
import itertools

import torch
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import logsigmoid, mse_loss

from benchmarks.contenders import wait_for
from benchmarks.environments import Drifters
from benchmarks.simulator_contenders import set_precision

OBSERVATIONS, ACTIONS, GAMMA = Drifters.OBSERVATIONS, Drifters.ACTIONS, 0.99


class Perceptron(nn.Sequential):
    def __init__(self, sizes, activation, is_narrow):
        layers = [each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), activation())]
        super().__init__(*layers[:-1])
        self.is_narrow = is_narrow

    def forward(self, *parts):
        with torch.autocast(parts[0].device.type, torch.bfloat16, self.is_narrow, cache_enabled=False):
            return super().forward(torch.cat(parts, -1) if parts[1:] else parts[0]).float().squeeze(-1)


class BareLoop(nn.Module):
    """A subclass has `build`, which returns the steps and gradient steps of a turn, and `turn`."""

    fusable = ()

    def __init__(self, mode, lanes, settings, threads=1, device="cuda"):
        super().__init__()
        torch.set_num_threads(threads)
        set_precision(mode)
        self.settings, self.device, self.is_narrow = settings, device, "bf16" in mode
        self.env, self.steps, self.gradient_steps = Drifters(lanes, device), 0, 0
        self.obs, self.steps_left = self.env.reset()[0], self.env.steps_left
        self.per_turn = self.build(lanes)
        for name in self.fusable if "fused" in mode else ():
            setattr(self, name, torch.compile(getattr(self, name)))
        self.play_turn = self.turn if device == "cpu" else self._captured().replay

    def network(self, inputs, outputs, activation):
        return Perceptron([inputs, *self.settings["hidden"], outputs], activation, self.is_narrow).to(self.device)

    def adam(self, parameters):
        return torch.optim.Adam(parameters, 3e-4, fused=True, capturable=self.device != "cpu")

    def play(self, action):
        """A captured graph starts from fixed addresses, so the simulator's state goes back to them."""
        env = self.env
        _, reward, terminated, truncated, info = env.step(action)
        env.state, env.steps_left = self.obs.copy_(env.state), self.steps_left.copy_(env.steps_left)
        return reward, GAMMA * ~terminated, ~(terminated | truncated), info["final_obs"]

    def train_until(self, steps):
        while self.steps < steps:
            self.play_turn()
            self.steps, self.gradient_steps = self.steps + self.per_turn[0], self.gradient_steps + self.per_turn[1]
        wait_for(self.device)

    def weight_shapes(self):
        return [each.shape for each in self.parameters() if each.requires_grad and each.ndim]

    def _captured(self):
        with torch.cuda.stream(torch.cuda.Stream()):  # optimisers make their state, and libraries their workspace
            for _ in range(2):
                self.turn()
        wait_for(self.device)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.turn()
        return graph


def descend(optimizer, loss, max_norm=None):
    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    if max_norm:
        nn.utils.clip_grad_norm_(parameters, max_norm)
    optimizer.step()


class BarePPO(BareLoop):
    fusable = "act", "loss"

    def build(self, lanes):
        self.actor, self.critic = (self.network(OBSERVATIONS, outputs, nn.ELU) for outputs in (ACTIONS, 1))
        self.log_std = nn.Parameter(torch.zeros(ACTIONS, device=self.device))
        self.optimizer, self.rows = self.adam(self.parameters()), lanes * self.settings["rollout_length"]
        return self.rows, self.settings["epochs"] * self.rows // self.settings["batch_size"]

    def policy(self, obs):
        return Normal(self.actor(obs), self.log_std.exp(), validate_args=False)

    def act(self, obs):
        policy = self.policy(obs)
        action = policy.rsample()
        return obs.clone(), action, policy.log_prob(action).sum(1)

    def loss(self, obs, action, log_prob, advantage, target):
        ratio = (self.policy(obs).log_prob(action).sum(1) - log_prob).exp()
        gain = (ratio * advantage).minimum(ratio.clamp(0.8, 1.2) * advantage)
        return mse_loss(self.critic(obs), target) / 2 - gain.mean()

    @torch.no_grad()
    def rollout(self):
        rows = []
        for _ in range(self.settings["rollout_length"]):
            chosen = self.act(self.obs)
            rows.append(chosen + self.play(chosen[1].clamp(-1, 1)))
        *chosen, reward, discount, goes_on, next_obs = (torch.stack(column) for column in zip(*rows, strict=True))
        value = self.critic(chosen[0])
        gae = reward + discount * self.critic(next_obs) - value
        for time in range(len(gae) - 1, 0, -1):
            gae[time - 1] += 0.95 * GAMMA * goes_on[time - 1] * gae[time]
        return [column.flatten(0, 1) for column in (*chosen, (gae - gae.mean()) / gae.std(), gae + value)]

    def turn(self):
        columns = self.rollout()
        for _ in range(self.settings["epochs"]):
            order = torch.rand(self.rows, device=self.device).argsort()  # randperm can't be captured
            for rows in order.split(self.settings["batch_size"]):
                descend(self.optimizer, self.loss(*[column[rows] for column in columns]), 0.5)


class BareSAC(BareLoop):
    fusable = "act", "critic_loss", "actor_loss"
    CAPACITY = 1000  # steps of each lane

    def build(self, lanes):
        self.actor = self.network(OBSERVATIONS, 2 * ACTIONS, nn.ReLU)
        self.critics = nn.ModuleList(self.network(OBSERVATIONS + ACTIONS, 1, nn.ReLU) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.zeros((), device=self.device))
        self.critic_optimizer = self.adam(self.critics.parameters())
        self.actor_optimizer = self.adam([self.log_temperature, *self.actor.parameters()])
        shapes = (OBSERVATIONS,), (ACTIONS,), (), (), (OBSERVATIONS,)
        self.replay = [torch.zeros(self.CAPACITY, lanes, *shape, device=self.device) for shape in shapes]
        self.written = torch.zeros(1, dtype=torch.int64, device=self.device)
        return lanes, self.settings["gradient_steps"]

    def draw(self, obs):
        mean, log_std = self.actor(obs).chunk(2, 1)
        policy = Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        raw = policy.rsample()
        log_slope = 1.3863 + logsigmoid(2 * raw) + logsigmoid(-2 * raw)  # of tanh
        return raw.tanh(), (policy.log_prob(raw) - log_slope).sum(1)

    def act(self, obs):
        return self.draw(obs)[0]

    def soft_value(self, critics, obs):
        action, log_prob = self.draw(obs)
        lowest = torch.minimum(*[critic(obs, action) for critic in critics])
        return lowest - self.log_temperature.detach().exp() * log_prob, log_prob

    def critic_loss(self, obs, action, reward, discount, next_obs):
        with torch.no_grad():
            target = reward + discount * self.soft_value(self.targets, next_obs)[0]
        return sum(mse_loss(critic(obs, action), target) for critic in self.critics) / 2

    def actor_loss(self, obs):
        value, log_prob = self.soft_value(self.critics, obs)
        return self.log_temperature * (ACTIONS - log_prob.detach().mean()) - value.mean()

    def turn(self):
        with torch.no_grad():
            obs, action = self.obs.clone(), self.act(self.obs)
            reward, discount, _, next_obs = self.play(action)
            for column, rows in zip(self.replay, (obs, action, reward, discount, next_obs), strict=True):
                column[self.written % self.CAPACITY] = rows
            self.written += 1
        stored = self.written.clamp(max=self.CAPACITY) * len(obs)
        for _ in range(self.settings["gradient_steps"]):
            rows = (torch.rand(self.settings["batch_size"], dtype=torch.float64, device=self.device) * stored).long()
            batch = [column.flatten(0, 1)[rows] for column in self.replay]
            descend(self.critic_optimizer, self.critic_loss(*batch))
            descend(self.actor_optimizer, self.actor_loss(batch[0]))
            with torch.no_grad():
                torch._foreach_lerp_([*self.targets.parameters()], [*self.critics.parameters()], 0.005)
