"""Gives SB3 or sb3-contrib and us the same weights, batch and noise, and compares GAE, losses and gradients.

    python -m benchmarks.parity

SB3's own `train()` runs on the batch, and its gradients are read just before each optimiser step.
Deliberate differences, switched off or bridged here:

- We standardise advantages over the rollout, and SB3 over each minibatch. Here the two are the same batch.
- Our clipped value loss is the worse of the clipped and plain errors, as in OpenAI's PPO2; SB3's is the clipped
  error alone. It is off in both by default.
- Our Gaussian policy works in units where the action's bounds are -1 and 1; SB3's in the environment's.
  The environments here have those bounds.
- SB3 adds 1e-6 inside the log of the tanh correction, which is 0 here. Our exact form is stable in saturation.
- After its warm-up, our batch renormalisation is Ioffe's formula; sb3-contrib's adds its epsilon after the correction.
  CrossQ is compared within the warm-up.
"""

import contextlib
import sys
from unittest import mock

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import configure
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from rl.algos.crossq import CrossQ, CrossQConfig
from rl.algos.ddpg import DDPG, DDPGConfig
from rl.algos.ppo import PPO, PPOConfig
from rl.algos.sac import SAC, SACConfig
from rl.algos.tqc import TQC, TQCConfig
from rl.nn import evaluation_mode

TOLERANCE = 1e-5
BATCH = 256


def pendulum():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=50), np.float32(-1), np.float32(1))
    return gym.wrappers.TransformReward(env, lambda reward: reward / 10)


def difference(ours, theirs):
    """The largest absolute difference, relative to the largest value where that is over 1."""
    ours, theirs = (torch.as_tensor(value).detach().double().flatten() for value in (ours, theirs))
    return ((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1)).item()


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def copy_weights(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        other.data.copy_(own.view_as(other))


def spy_on_gradients(optimizer, parameters):
    """A list that gets the gradients of `parameters` in place of each step of the optimiser."""
    seen = []
    optimizer.step = lambda: seen.append(flat([parameter.grad for parameter in parameters]))
    return seen


def our_gradient(loss, parameters):
    return flat(torch.autograd.grad(loss, list(parameters), retain_graph=True))


def compare_ppo(make_env):
    config = PPOConfig(rollout_length=BATCH, batch_size=BATCH, entropy_coef=0.01, norm_advantages=False)
    agent = PPO(make_env, config, seed=0)
    model = sb3.PPO("MlpPolicy", make_env(), n_steps=BATCH, batch_size=BATCH, n_epochs=1, ent_coef=0.01)
    model.normalize_advantage, model.max_grad_norm = False, float("inf")
    model.set_logger(configure(None, []))
    agent.collect()
    batch, policy, buffer = agent.data.storage.batch, model.policy, model.rollout_buffer

    # SB3 bootstraps a time-out by adding to the reward.
    ended = batch["terminated"] | batch["truncated"]
    timed_out = batch["truncated"] & ~batch["terminated"]
    rewards = batch["reward"] + config.gamma * batch["next_value"] * timed_out
    for t in range(BATCH):
        row = [batch["obs"][t].numpy(), batch["action"][t].numpy(), rewards[t].numpy(), ended[t - 1].numpy() or t == 0]
        buffer.add(*row, batch["value"][t], batch["log_prob"][t])
    buffer.compute_returns_and_advantage(batch["next_value"][-1:], ended[-1:].numpy())
    found = {"GAE": difference(batch["advantage"], buffer.advantages)}

    for _ in range(5):  # away from the acting policy, so that some ratios are clipped
        agent.update()
    ours = [*agent.policy.actions.parameters(), *agent.policy.actor.parameters(), *agent.policy.critic.parameters()]
    parts = policy.mlp_extractor.policy_net, policy.action_net, policy.mlp_extractor.value_net, policy.value_net
    theirs = [policy.log_std] if hasattr(policy, "log_std") else []
    theirs += [parameter for part in parts for parameter in part.parameters()]
    copy_weights(ours, theirs)
    gradients = spy_on_gradients(policy.optimizer, theirs)
    model.train()
    loss = agent.loss(batch, agent.policy.evaluate(batch))
    assert model.logger.name_to_value["train/clip_fraction"] > 0 or make_env is pendulum
    found["loss"] = difference(loss, model.logger.name_to_value["train/loss"])
    return found | {"gradients": difference(our_gradient(loss, ours), gradients[0])}


@contextlib.contextmanager
def fixed_noise(noise):
    with (
        mock.patch("rl.nn.distributions.normal_like", lambda *_: noise.clone()),
        mock.patch("torch.distributions.normal._standard_normal", lambda *_, **__: noise.clone()),
    ):
        yield


def compare_off_policy(agent, model):
    model.set_logger(configure(None, []))
    for _ in range(20):  # so that the targets differ from the trained networks
        agent.collect()
        agent.update()
    batch = next(agent.batches())
    batch["terminated"][::7], batch["discount"][::7] = 1.0, 0.0
    columns = batch["terminated"][:, None], batch["reward"][:, None]
    model.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(
        batch["obs"], batch["action"], batch["next_obs"], *columns
    )

    actor, their_actor = list(agent.policy.actor.parameters()), list(model.actor.parameters())
    copy_weights(agent.critics.parameters(), model.critic.parameters())
    if isinstance(agent, CrossQ):
        copy_weights(agent.critics.buffers(), model.critic.buffers())
        copy_weights(agent.policy.actor.buffers(), model.actor.buffers())
    else:
        copy_weights(agent.target_critics.network.parameters(), model.critic_target.parameters())
    if isinstance(agent, SAC | CrossQ):  # our last layer is SB3's two, for the mean and the log of the spread
        *trunk, weight, bias = actor
        copy_weights([*trunk, weight[:1], bias[:1], weight[1:], bias[1:]], their_actor)
        their_actor[-3], their_actor[-2] = their_actor[-2], their_actor[-3]
        model.actor.action_dist.epsilon = 0.0
        model.log_ent_coef.data.fill_(agent.log_temperature.item())
        temperature_gradients = spy_on_gradients(model.ent_coef_optimizer, [model.log_ent_coef])
    else:
        copy_weights(actor, their_actor)
        copy_weights(agent.target_actor.network.parameters(), model.actor_target.parameters())
    critic_gradients = spy_on_gradients(model.critic.optimizer, list(model.critic.parameters()))
    actor_gradients = spy_on_gradients(model.actor.optimizer, their_actor)

    with fixed_noise(torch.randn(BATCH, 1, generator=torch.Generator().manual_seed(0))):
        model.train(gradient_steps=1, batch_size=BATCH)
        critic_loss = agent.critic_loss(batch, batch["obs"])
        with evaluation_mode(agent.critics):
            actor_loss = agent.actor_loss(batch, batch["obs"])
    logged = model.logger.name_to_value
    found = {
        "critic loss": difference(critic_loss, logged["train/critic_loss"]),
        "critic gradients": difference(our_gradient(critic_loss, agent.critics.parameters()), critic_gradients[0]),
        "actor loss": difference(actor_loss, logged["train/actor_loss"] + logged.get("train/ent_coef_loss", 0)),
        "actor gradients": difference(our_gradient(actor_loss, actor), actor_gradients[0]),
    }
    if isinstance(agent, SAC | CrossQ):
        ours = our_gradient(actor_loss, [agent.log_temperature])
        found["temperature gradient"] = difference(ours, temperature_gradients[0])
    return found


def main():
    torch.set_num_threads(1)
    results = {
        "PPO, Discrete": compare_ppo(lambda: gym.make("CartPole-v1", max_episode_steps=20)),
        "PPO, Box": compare_ppo(pendulum),
        "DDPG": compare_off_policy(
            DDPG(pendulum, DDPGConfig(), seed=0),
            sb3.DDPG("MlpPolicy", pendulum(), policy_kwargs={"net_arch": [256, 256]}),
        ),
        "SAC": compare_off_policy(SAC(pendulum, SACConfig(), seed=0), sb3.SAC("MlpPolicy", pendulum())),
        "TQC": compare_off_policy(TQC(pendulum, TQCConfig(), seed=0), sb3_contrib.TQC("MlpPolicy", pendulum())),
        "CrossQ": compare_off_policy(
            CrossQ(pendulum, CrossQConfig(), seed=0),
            sb3_contrib.CrossQ("MlpPolicy", pendulum(), policy_delay=1, policy_kwargs={"net_arch": [256, 256]}),
        ),
    }
    print("| Algorithm | Largest differences |\n|---|---|")
    for name, found in results.items():
        print(f"| {name} | {', '.join(f'{what} {size:.0e}' for what, size in found.items())} |")
    return int(not all(size <= TOLERANCE for found in results.values() for size in found.values()))


if __name__ == "__main__":
    sys.exit(main())
