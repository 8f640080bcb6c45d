"""Policies, critics, distributions and the optimiser."""

from rl.common.tree import detach
from rl.nn.actor_critic import Evaluation
from rl.nn.architecture import Architecture, Networks
from rl.nn.distributions import Categorical, Gaussian, SquashedGaussian
from rl.nn.noise import ActionNoise
from rl.nn.optimizer import Adam, Target
from rl.nn.peers import Peers
from rl.nn.policies import (
    CategoricalPolicy,
    Critics,
    DeterministicPolicy,
    GreedyPolicy,
    Policy,
    PolicyOutput,
    SquashedGaussianPolicy,
)

__all__ = [
    "ActionNoise",
    "Adam",
    "Architecture",
    "Categorical",
    "CategoricalPolicy",
    "Critics",
    "DeterministicPolicy",
    "Evaluation",
    "Gaussian",
    "GreedyPolicy",
    "Networks",
    "Peers",
    "Policy",
    "PolicyOutput",
    "SquashedGaussian",
    "SquashedGaussianPolicy",
    "Target",
    "detach",
]
