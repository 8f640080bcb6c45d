"""Builds the networks of an agent from its settings and from any parts that the user brings."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.common.cameras import without_cameras
from rl.common.grids import with_code_grids
from rl.common.open_settings import OpenSettings
from rl.common.settings import Count, Natural
from rl.common.spaces import Space, zeros
from rl.common.tree import Tree, to_tensors
from rl.common.validation import require, suggest
from rl.errors import UsageError
from rl.nn.actions import with_bounds
from rl.nn.encoders import CustomEncoder, has_image, make_encoder
from rl.nn.history import PreviousAction, RecurrentEncoder, memory_inputs
from rl.nn.layers import evaluation_mode, init_orthogonal, mlp
from rl.nn.memory import RecurrentCell, Sequences, check_memory, unroll_rows
from rl.nn.transformer import Transformer


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(OpenSettings):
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
    bfloat16: bool | Literal["auto"] = False
    """Run image convolutions in bfloat16. Weights stay float32. auto does so where the hardware can."""
    norm_obs: bool = False
    """Standardise observations, other than images, by their running mean and variance."""
    code_grids: bool | tuple[str, ...] = False
    """Take grids of whole numbers for codes, as Minigrid's are, and not for pixels: all, or those at these keys."""
    cameras: bool = True
    """Take a Box of a picture's shape for an image whatever its bounds, as a simulator's cameras and depth need."""
    critic_only: tuple[str, ...] = ()
    """Keys of a Dict observation that only the critic sees: by default, those named critic, privileged or teacher."""


@dataclass(frozen=True, kw_only=True)
class MemoryConfig(NetworkConfig):
    memory: Literal["lstm", "gru", "transformer", "custom"] | None = None
    """What remembers the episode's earlier steps. custom stands for Networks(memory=...)."""
    memory_size: Count = 64
    """The width of the memory."""
    memory_window: Count = 16
    """How many earlier steps each layer of the transformer attends to."""
    memory_layers: Count = 2
    """How many layers the transformer has."""
    previous_action: bool = False
    """Give the memory the previous action as an input."""
    sequence_length: Count = 16
    """With memory, how many steps in a row are learned from together. batch_size is a multiple of it."""


@dataclass(frozen=True, kw_only=True)
class HistoryConfig(MemoryConfig):
    """For algorithms that sample stored steps. Their memory is part of the encoder."""

    burn_in: Natural = 4
    """With memory, how many steps before each sequence bring its stored state up to date. They have no loss."""


@dataclass(frozen=True, kw_only=True)
class Networks:
    """Your own modules, in place of the default ones. Each is optional."""

    encoder: Callable[[Space], nn.Module] | nn.Module | None = None
    """Maps observations to (batch, features): a module to copy, or a function that makes one from their space."""
    actor: Callable[[int, int], nn.Module] | None = None
    """Makes the actor's head from its numbers of inputs and outputs. For DQN, this is the Q-network's head."""
    critic: Callable[[int, int], nn.Module] | None = None
    """Makes a critic's head likewise. A Q-function's inputs are the features, then the action."""
    memory: Callable[[int, int], nn.Module] | None = None
    """Makes a memory from its number of inputs and `memory_size`: a module with `state_size`, whose
    `forward(inputs, state)` gives a step's outputs and the next state."""


class Branch(nn.Module):
    """An actor or a critic: its own encoder if none is shared, its memory if it has one, and its head."""

    def __init__(self, encoder: nn.Module | None, memory: nn.Module | None, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.memory, self.head = encoder, memory, head

    def encode(self, features: Tree) -> Tensor:
        """The policy's features, after any encoder of this branch's own."""
        encoded: Tensor = features if self.encoder is None else self.encoder(features)
        return encoded

    def forward(
        self,
        features: Tree,
        action: Tensor | None = None,
        *,
        state: Tensor | None = None,
        sequences: Sequences | None = None,
    ) -> Any:
        """The head's output. With memory, that and the memory's next state. No `state` is an episode's start."""
        inputs = self.encode(features)
        if self.memory is not None:
            state = inputs.new_zeros(len(inputs), cast(int, self.memory.state_size)) if state is None else state
            given = memory_inputs(self.memory, inputs, state)
            inputs, state = self.memory(*given) if sequences is None else unroll_rows(self.memory, *given, sequences)
        output = self.head(inputs if action is None else torch.cat([inputs, action], dim=1))
        return output if self.memory is None else (output, state)


class Architecture:
    """Makes an agent's networks from its config and its `Networks`. An encoder gives `features` numbers.

    `actor_space` is the observation space without the `critic_only` keys. `encoder_space` is the observation space
    with its grids of codes marked as such. `action_space` has any `action_range` as its missing bounds.
    """

    def __init__(
        self, observation_space: Space, action_space: Space, config: NetworkConfig, networks: Networks
    ) -> None:
        self.observation_space = observation_space
        self.action_space = with_bounds(action_space, vars(config).get("action_range"))
        self.config, self.networks = config, networks
        require(
            not config.code_grids or networks.encoder is None,
            "code_grids applies to the built-in encoder, which this agent doesn't have: turn it off",
        )
        self.encoder_space = encoder_space(observation_space, config)
        require(
            config.bfloat16 is not True or has_image_encoder(observation_space, config, networks),
            "bfloat16 applies to the built-in image encoder, which this agent doesn't have: turn it off",
        )
        self.actor_space = _without_keys(observation_space, config.critic_only)
        self.memory = config if isinstance(config, MemoryConfig) and config.memory else None
        """The config, if it asks for memory."""
        self.previous_action = (
            PreviousAction(self.action_space) if self.memory and self.memory.previous_action else None
        )
        self._state_sizes: set[Any] = set()
        probe, self.features = self._features_of(self.encoder_space)
        self.memory_of_encoders = probe.memory if isinstance(probe, RecurrentEncoder) else None
        """One like those that the encoders end in, if they do."""
        self.encoder_learns = any(True for _ in probe.parameters())
        self.is_shared = not config.critic_only and (config.share_encoder or not self.encoder_learns)
        self.roles: set[str] = set()
        """Of "actor" and "critic", those that a branch has been made for."""

    def shared_encoder(self, orthogonal: bool = False) -> nn.Module:
        """What observations pass through before they reach the branches."""
        return self._features_of(self.encoder_space, orthogonal)[0] if self.is_shared else nn.Identity()

    def branch(
        self,
        role: Literal["actor", "critic"],
        outputs: int,
        *,
        action_inputs: int = 0,
        remembers: bool = False,
        orthogonal_gain: float | None = None,
    ) -> Branch:
        """A module that maps the policy's features, and then `action_inputs` more numbers, to `outputs` numbers.

        One that `remembers` gets a memory of its own, if the config asks for memory.
        """
        self.roles.add(role)
        config = self.config
        space = _without_keys(self.encoder_space, config.critic_only if role == "actor" else ())
        encoder, features = None, self.features
        if not self.is_shared:
            encoder, features = self._features_of(space, orthogonal_gain is not None, acts=role == "actor")
        memory = self.memory if remembers else None
        inputs = (memory.memory_size if memory else features) + action_inputs
        if make_head := self.networks.actor if role == "actor" else self.networks.critic:
            head = make_head(inputs, outputs)
        else:
            head = mlp(inputs, config.hidden, outputs, config.activation, config.layer_norm)
            if orthogonal_gain is not None:
                init_orthogonal(head, orthogonal_gain)
        return Branch(encoder, self._new_memory(memory, features) if memory else None, head)

    def _features_of(self, space: Space, orthogonal: bool = False, acts: bool = True) -> tuple[nn.Module, int]:
        """A new encoder, with any memory that is part of it, and its number of features."""
        encoder = self._new_encoder(space, orthogonal)
        features = _count_features(encoder, space)
        if not isinstance(self.memory, HistoryConfig):
            return encoder, features
        memory = self._new_memory(self.memory, features)
        return RecurrentEncoder(encoder, memory, self.previous_action, acts), self.memory.memory_size

    def _new_memory(self, config: MemoryConfig, features: int) -> nn.Module:
        sizes = features + (self.previous_action.size if self.previous_action else 0), config.memory_size
        if self.networks.memory is not None:
            check_memory(memory := self.networks.memory(*sizes), *sizes)
            self._state_sizes.add(memory.state_size)
            require(
                len(self._state_sizes) == 1,
                "the actor sees less than a critic does, and their memories need the same state_size: "
                "let it follow from memory_size alone, and not from the number of inputs",
            )
            return memory
        if config.memory == "transformer":
            return Transformer(*sizes, config.memory_window, config.memory_layers)
        require(config.memory in ("lstm", "gru"), "a custom memory is code: give it in Python, as Networks(memory=...)")
        return RecurrentCell(*sizes, str(config.memory))

    def _new_encoder(self, space: Space, orthogonal: bool = False) -> nn.Module:
        config, custom = self.config, self.networks.encoder
        if custom is not None:
            require(
                not (config.critic_only and isinstance(custom, nn.Module)),
                "with critic_only, the actor and the critic see different spaces: give the encoder as a function, "
                "or set critic_only to ()",
            )
            # A copy, or loading a policy with the same `Networks` would overwrite an agent that is training.
            own = CustomEncoder(space, copy.deepcopy(custom) if isinstance(custom, nn.Module) else custom(space))
            _count_features(own, space)  # lazy layers get their shapes before an optimiser sees them
            return own
        encoder = make_encoder(
            space, image_features=config.image_features, layer_norm=config.layer_norm, bfloat16=config.bfloat16 is True
        )
        if orthogonal:
            init_orthogonal(encoder)
        return encoder


def encoder_space(observation_space: Space, config: NetworkConfig) -> Space:
    """With the parts marked that are no pictures, though they look so."""
    space = with_code_grids(observation_space, config.code_grids)
    return space if config.cameras else without_cameras(space)


def has_image_encoder(observation_space: Space, config: NetworkConfig, networks: Networks) -> bool:
    return networks.encoder is None and has_image(encoder_space(observation_space, config))


def _count_features(encoder: nn.Module, space: Space) -> int:
    with torch.no_grad(), evaluation_mode(encoder):
        features = encoder.cpu()(to_tensors(zeros(space, 2)))
    require(
        isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2,
        "an encoder must return one tensor of shape (batch, features)",
    )
    return int(features.shape[1])


def _without_keys(space: Space, keys: tuple[str, ...]) -> Space:
    if not keys:
        return space
    if not isinstance(space, spaces.Dict):
        raise UsageError(f"critic_only names keys of a Dict observation, but the observations are {space}")
    for key in keys:
        require(key in space.spaces, f"critic_only: the observation has no key {key!r}: {suggest(key, space.spaces)}")
    kept = {key: part for key, part in space.spaces.items() if key not in keys}
    require(kept, "critic_only leaves the actor nothing to see: take a key out of it")
    return spaces.Dict(kept)
