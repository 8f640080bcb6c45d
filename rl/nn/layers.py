"""The perceptron, its initialisation, and evaluation mode."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from torch import nn

from rl.common.validation import require, suggest

ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, activation: str = "relu", layer_norm: bool = False
) -> nn.Sequential:
    """A multilayer perceptron, with an optional layer norm before each activation and none after the last layer."""
    require(activation in ACTIVATIONS, f"unknown activation {activation!r}: {suggest(str(activation), ACTIVATIONS)}")
    sizes, network = [inputs, *hidden], nn.Sequential()
    for before, after in itertools.pairwise(sizes):
        network.append(nn.Linear(before, after))
        if layer_norm:
            network.append(nn.LayerNorm(after))
        network.append(ACTIVATIONS[activation]())
    return network.append(nn.Linear(sizes[-1], outputs))


def init_orthogonal(module: nn.Module, last_gain: float = 2**0.5) -> None:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else 2**0.5)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


@contextlib.contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Turn off dropout and the like meanwhile. Parts that were in evaluation mode already stay so."""
    training = [module for module in network.modules() if module.training]
    own_switches = [module for module in training if type(module).train is not nn.Module.train]
    resting = [part for module in own_switches for part in module.modules() if not part.training]
    for module in own_switches:
        module.train(False)
    _set_training(training, False)
    try:
        yield
    finally:
        for module in own_switches:
            module.train(True)
        _set_training(resting, False)
        _set_training(training, True)


def _set_training(modules: list[nn.Module], mode: bool) -> None:
    for module in modules:
        if "training" in (members := vars(module)):
            members["training"] = mode  # assigning an attribute of a module is ten times slower
        else:
            module.training = mode
