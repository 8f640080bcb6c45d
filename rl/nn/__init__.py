"""Encoders, action heads, policies, normalisers and the optimiser."""

from rl.nn.actor_critic import Evaluation
from rl.nn.architecture import Networks
from rl.nn.optimizer import Adam
from rl.nn.peers import Peers
from rl.nn.policies import Policy, PolicyOutput

__all__ = ["Adam", "Evaluation", "Networks", "Peers", "Policy", "PolicyOutput"]
