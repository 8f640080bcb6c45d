"""Starts an agent from the policy of another run, which may be of another algorithm."""

import dataclasses
import math
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from rl.agent.agent import Agent, AnyAgent
from rl.agent.checks import require_same_spaces
from rl.agent.warm_start import begin_warm_start
from rl.algos.dqn import DQN
from rl.common.settings import LinearSchedule, Natural, checked
from rl.common.tree import Tree, take, to_tensors
from rl.common.validation import require
from rl.eval.evaluate import playing
from rl.files.text import PathLike
from rl.nn.actor_critic import ActorCritic
from rl.nn.layers import evaluation_mode
from rl.nn.normalizers import RunningNorm
from rl.nn.offline_networks import ActorPolicy
from rl.nn.policies import DeterministicPolicy, GreedyPolicy, Policy, SquashedGaussianPolicy
from rl.nn.target import Target
from rl.nn.transfer import LEAST_LOG_STD, copy_actor, head_inputs
from rl.run.checkpoint.agents import Prepare, restore_policy
from rl.run.checkpoint.format import find_checkpoint

CRITIC_WARM_UP = 5000
MOST_TEMPERATURE = 0.01  # at SAC's usual 1, the entropy bonus would undo the policy
MOST_LR, TARGET_KL = 3e-4, 0.02
STATISTICS_WEIGHT = 1_000_000  # in observations, so that new ones move the normaliser slowly
REFIT_OBSERVATIONS, REFIT_STEPS, REFIT_BATCH = 2000, 500, 256


def init_from(
    agent: AnyAgent,
    run: PathLike | Policy,
    *,
    critic_warm_up: int = CRITIC_WARM_UP,
    keep_lr: bool = False,
    prepare: Prepare = None,
) -> str:
    """Give a new `agent` the policy of `run`, with its normaliser. Returns a sentence on what was taken.

    `run` is a run's folder, a checkpoint or a policy. The actor stays as it is for the first `critic_warm_up` steps
    of learning, and is eased in over as many again. A default `lr` is lowered to 3e-4, unless `keep_lr`.
    `prepare` is as for `rl.load_policy`.
    """
    require(isinstance(agent, Agent), f"init_from takes the agent and then the run, not {type(agent).__name__}")
    require(agent.steps == 0, "this agent has already trained: give init_from a new one")
    critic_warm_up = checked("critic_warm_up", critic_warm_up, Natural)
    if isinstance(run, Policy):
        source, name, origin = run, "the given policy", None
    else:
        checkpoint = find_checkpoint(run, only="policy")
        manifest = checkpoint.manifest
        # Code is not stored, so what was the user's own there is taken to be this agent's.
        algo = type(agent) if manifest["custom_policy"] and manifest["algo"] == agent.name else None
        networks = agent.networks if manifest["custom_networks"] else None
        source = restore_policy(checkpoint, agent.device, algo, networks, prepare=prepare)
        name, origin = f"{run} ({manifest['algo']})", os.path.abspath(checkpoint.folder)
    policy = agent.policy
    require(
        isinstance(policy, Policy) and isinstance(source, Policy),
        "a run with groups can't start from another, or start one: resume it, or let it play a group with --player",
    )
    require_same_spaces((source.observation_space, source.action_space), agent.env)
    remarks = [f"took the {copy_actor(policy, source, name)} of {name}"]
    policy.normalizer.unscale_constants()
    for norm in policy.normalizer.modules():
        if isinstance(norm, RunningNorm):
            norm.count.clamp_(min=STATISTICS_WEIGHT)
    if policy.actions.box_size:
        remarks += _adapt_continuous_actor(agent, source)
    remarks += _prepare_to_learn(agent)
    has_critic = not isinstance(policy, ActorPolicy | GreedyPolicy)  # one that steers the actor by its gradient
    begin_warm_start(agent, origin, critic_warm_up * has_critic)
    if critic_warm_up and has_critic:
        remarks.append(f"the critic is new, so it alone learns for {critic_warm_up:,} steps")
    config = agent.config
    if has_critic and _first_lr(config) > MOST_LR and not keep_lr:
        if config.lr == config.__dataclass_fields__["lr"].default:
            agent.config = dataclasses.replace(config, lr=MOST_LR)
            remarks.append(f"lowered lr to {MOST_LR}, to keep the actor's steps small")
        else:
            message = (
                f"your lr of {_first_lr(config):.2g} may undo the policy: lower it to {MOST_LR}, and set critic_lr"
            )
            warnings.warn(message, stacklevel=2)
    return "; ".join(remarks)


def gentle_settings(algo: type[AnyAgent], config: Any) -> dict[str, Any]:
    """The changes that fit `config` to a good policy. Rates that are tuned for learning from nothing would undo it."""
    changes: dict[str, Any] = {"target_kl": TARGET_KL} if vars(config).get("target_kl", 0) is None else {}
    if algo.default_steps or _first_lr(config) <= MOST_LR:
        return changes
    lr = config.lr
    changes["lr"] = (
        LinearSchedule(MOST_LR, min(lr.end, MOST_LR), lr.steps, lr.after and min(lr.after, MOST_LR))
        if isinstance(lr, LinearSchedule)
        else MOST_LR
    )
    if vars(config).get("critic_lr", 0) is None and not issubclass(algo, DQN):
        changes["critic_lr"] = lr
    return changes


def _first_lr(config: Any) -> float:
    return float(config.lr(1) if callable(config.lr) else config.lr)


def _is_squashed(policy: Policy) -> bool:
    return isinstance(policy, SquashedGaussianPolicy | DeterministicPolicy)


def _adapt_continuous_actor(agent: AnyAgent, source: Policy) -> list[str]:
    remarks, policy = [], agent.policy
    log_std = dict(policy.named_parameters()).get("actions.log_std")
    if log_std is not None and isinstance(policy, ActorCritic):
        if _is_squashed(source):
            log_std.data.fill_(LEAST_LOG_STD)
        elif (log_std < LEAST_LOG_STD).any():
            log_std.data.clamp_(min=LEAST_LOG_STD)
            remarks.append(f"raised its spread to {math.exp(LEAST_LOG_STD):.2f}, so that it explores")
    if _is_squashed(source) != _is_squashed(policy):
        with evaluation_mode(policy):
            error = _refit(agent, source)
        remarks.append(
            f"refitted its head on {REFIT_OBSERVATIONS:,} steps of its own play, as only one of the two ends in tanh "
            f"(mean error {error:.3f}, where the bounds are -1 and 1)"
        )
    return remarks


def _refit(agent: AnyAgent, source: Policy) -> float:
    """Regress the actor's head on the source's actions. Returns the mean absolute error that is left."""
    policy, size = agent.policy, agent.policy.actions.size
    steps = _steps_of(source, agent)
    with torch.no_grad():
        inputs = torch.cat([head_inputs(policy, *step) for step in steps])
        wanted = torch.cat([source.actions.from_env(source(*step).action) for step in steps]).to(agent.device)
        spreads = policy.actor.head(inputs)[:, size:]

    def errors(rows: Any) -> Tensor:
        output = policy.actor.head(inputs[rows])
        action = output[:, :size].tanh() if _is_squashed(policy) else output[:, :size]
        return torch.cat([action - wanted[rows], output[:, size:] - spreads[rows]], dim=1)

    optimizer, generator = torch.optim.Adam(policy.actor.head.parameters()), torch.Generator().manual_seed(agent.seed)
    for step in range(REFIT_STEPS):
        optimizer.param_groups[0]["lr"] = 1e-3 * min(step / 50, 1 - step / REFIT_STEPS)
        errors(torch.randint(len(inputs), (REFIT_BATCH,), generator=generator)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    agent.peers.share_weights(list(policy.actor.head.parameters()))
    with torch.no_grad():
        return errors(slice(None))[:, :size].abs().mean().item()


def _steps_of(source: Policy, agent: AnyAgent) -> list[Tree]:
    """Batches of observations, each in a tuple with any states."""
    batches: list[Tree] = []
    with playing(agent.env, source, agent.device, agent.seed, deterministic=False) as collector:
        while collector.steps < REFIT_OBSERVATIONS:
            step = collector.step(collector.all_lanes)
            inputs = (step.obs, step.outputs["state"]) if source.state_shape else (step.obs,)
            batches.append(to_tensors(take(inputs, list(step.lanes)), agent.device))
    return batches


def _prepare_to_learn(agent: AnyAgent) -> list[str]:
    remarks = []
    for part in vars(agent).values():
        if isinstance(part, Target):
            part.update(1.0)
    log_temperature = vars(agent).get("log_temperature")
    is_learned = vars(agent.config).get("learn_temperature")
    if is_learned and log_temperature is not None and log_temperature > math.log(MOST_TEMPERATURE):
        log_temperature.data.fill_(math.log(MOST_TEMPERATURE))
        remarks.append(f"the temperature starts at {MOST_TEMPERATURE}")
    return remarks
