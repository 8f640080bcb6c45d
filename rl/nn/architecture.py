"""Builds the networks of an agent from its settings and from any parts that the user brings."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from rl.common.settings import Count, Settings
from rl.common.spaces import Space, zeros
from rl.common.tree import Tree, to_tensors
from rl.common.validation import require
from rl.nn.encoders import CustomEncoder, default_encoder, has_image
from rl.nn.linear import init_orthogonal
from rl.nn.memory import Memory
from rl.nn.mlp import MLP


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(Settings):
    hidden: tuple[Count, ...] = (64, 64)
    """The sizes of the actor's and the critic's hidden layers."""
    activation: Literal["tanh", "relu", "elu"] = "tanh"
    """What follows each hidden layer."""
    layer_norm: bool = False
    """Put a layer norm before each activation of a dense layer."""
    share_encoder: bool = True
    """Let actor and critic use one encoder. Off-policy algorithms then train it on the critic's loss alone."""
    image_features: Count = 512
    """The size of the dense layer that ends an image encoder."""
    bfloat16: bool = False
    """Run the image encoder's convolutions in bfloat16. Weights stay float32."""
    norm_obs: bool = False
    """Standardise observations, other than images, by their running mean and variance."""


@dataclass(frozen=True, kw_only=True)
class Networks:
    """Your own modules, in place of the default ones. Each is optional."""

    encoder: Callable[[Space], nn.Module] | nn.Module | None = None
    """Maps observations to (batch, features): a module to copy, or a function that makes one from their space."""
    actor: Callable[[int, int], nn.Module] | None = None
    """Makes the actor's head from its numbers of inputs and outputs. For DQN, this is the Q-network's head."""
    critic: Callable[[int, int], nn.Module] | None = None
    """Makes a critic's head likewise. A Q-function's inputs are the features, then the action."""


@contextlib.contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Turn off dropout and the like meanwhile. Parts that were in evaluation mode already stay so."""
    training = [module for module in network.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


class Tower(nn.Module):
    """An actor or a critic: its own encoder if none is shared, its memory if it has one, and its head."""

    def __init__(self, encoder: nn.Module | None, memory: Memory | None, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.memory, self.head = encoder, memory, head

    def encode(self, features: Tree) -> Tensor:
        encoded: Tensor = features if self.encoder is None else self.encoder(features)
        return encoded

    def forward(self, features: Tree, action: Tensor | None = None) -> Tensor:
        inputs = self.encode(features)
        output: Tensor = self.head(inputs if action is None else torch.cat([inputs, action], dim=1))
        return output


class Architecture:
    """Makes an agent's networks from its config and its `Networks`. An encoder gives `features` numbers."""

    def __init__(
        self, observation_space: Space, action_space: Space, config: NetworkConfig, networks: Networks
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.config, self.networks = config, networks
        require(
            not config.bfloat16 or (has_image(observation_space) and networks.encoder is None),
            "bfloat16 applies to the built-in image encoder, which this agent doesn't have: turn it off",
        )
        probe = self._new_encoder()
        self.features = self._count_features(probe)
        self.encoder_learns = any(True for _ in probe.parameters())
        self.is_shared = config.share_encoder or not self.encoder_learns

    def shared_encoder(self, orthogonal: bool = False) -> nn.Module:
        """What observations pass through before they reach the towers."""
        return self._new_encoder(orthogonal) if self.is_shared else nn.Identity()

    def tower(
        self,
        role: Literal["actor", "critic"],
        outputs: int,
        *,
        action_inputs: int = 0,
        memory: tuple[str, int] | None = None,
        orthogonal_gain: float | None = None,
    ) -> Tower:
        """A module that maps the policy's features, and then `action_inputs` more numbers, to `outputs` numbers."""
        config = self.config
        encoder = None if self.is_shared else self._new_encoder(orthogonal_gain is not None)
        inputs = (memory[1] if memory else self.features) + action_inputs
        if make_head := getattr(self.networks, role):
            head = make_head(inputs, outputs)
        else:
            head = MLP.of(inputs, config.hidden, outputs, config.activation, config.layer_norm)
            if orthogonal_gain is not None:
                init_orthogonal(head, orthogonal_gain)
        return Tower(encoder, Memory(memory[0], self.features, memory[1]) if memory else None, head)

    def _count_features(self, encoder: nn.Module) -> int:
        with torch.no_grad(), evaluation_mode(encoder):
            features = encoder.cpu()(to_tensors(zeros(self.observation_space, 2)))
        require(
            isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2,
            "an encoder must return one tensor of shape (batch, features)",
        )
        return int(features.shape[1])

    def _new_encoder(self, orthogonal: bool = False) -> nn.Module:
        space, config, custom = self.observation_space, self.config, self.networks.encoder
        if custom is not None:
            # A copy, or loading a policy with the same `Networks` would overwrite an agent that is training.
            own = CustomEncoder(space, copy.deepcopy(custom) if isinstance(custom, nn.Module) else custom(space))
            self._count_features(own)  # lazy layers get their shapes before an optimiser sees them
            return own
        encoder = default_encoder(space, config.image_features, config.layer_norm, config.bfloat16)
        if orthogonal:
            init_orthogonal(encoder)
        return encoder
