"""A multilayer perceptron that is one node of the autograd graph, since small layers are mostly overhead."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from rl.nn.linear import Linear, affine, is_plain, product

ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}
SIGMOID_FROM = 1024  # elements; from here on, tanh(x) = 2 sigmoid(2x) - 1 is faster than torch's tanh
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
MINUS_ONE = torch.tensor(-1.0, dtype=torch.float32, device="cpu")

_tanh_backward = torch.ops.aten.tanh_backward.default
_relu_backward = torch.ops.aten.threshold_backward.default


class MLP(nn.Sequential):
    """An `nn.Sequential`. It runs as one, too, once it has hooks or layers other than the plain ones."""

    _planned_for: list[Any] | None = None

    @classmethod
    def of(cls, inputs: int, hidden: Sequence[int], outputs: int, activation: str, layer_norm: bool) -> Self:
        sizes = [inputs, *hidden]
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise(sizes):
            layers += [Linear(before, after), *[nn.LayerNorm(after)] * layer_norm, ACTIVATIONS[activation]()]
        return cls(*layers, Linear(sizes[-1], outputs))

    def forward(self, input: Tensor) -> Tensor:
        plan = self._plan() if is_plain(input) else None
        if plan is None:
            output: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        elif torch.is_grad_enabled():
            output = _apply_fused(plan[0], input, *plan[1])
        else:
            output = _layer_outputs(plan[0], input, plan[1])[-1]
        return output

    def _plan(self) -> tuple[bool, list[Any]] | None:
        """Whether the activation is ReLU, and the weights and biases; or None if this can't be fused."""
        layers: list[Any] = list(self._modules.values())
        key = [*layers, *map(type, layers)]
        if key != self._planned_for:  # this runs at every step, so what follows from the layers is kept
            self._planned_for, self._relu = key, len(layers) == 1 or type(layers[1]) is nn.ReLU
            pattern = [Linear, nn.ReLU if self._relu else nn.Tanh] * (len(layers) // 2) + [Linear]
            self._is_fusible = key[len(layers) :] == pattern
            self._hooks = [vars(layer)[name] for layer in layers for name in HOOKS]
            self._weights = [layer._parameters for layer in layers[::2]]
        if not self._is_fusible or any(self._hooks):
            return None
        return self._relu, [parameter for layer in self._weights for parameter in layer.values()]


def _layer_outputs(relu: bool, inputs: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    outputs = []
    for index in range(0, len(parameters) - 2, 2):
        inputs = affine(inputs, parameters[index], parameters[index + 1], relu)
        if not relu:
            small = inputs.numel() < SIGMOID_FROM
            inputs = inputs.tanh_() if small else torch.add(MINUS_ONE, inputs.add_(inputs).sigmoid_(), alpha=2)
        outputs.append(inputs)
    outputs.append(affine(inputs, parameters[-2], parameters[-1]))
    return outputs


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, relu: bool, inputs: Tensor, *parameters: Tensor) -> Tensor:
        *ctx.hidden, output = _layer_outputs(relu, inputs, parameters)
        ctx.relu = relu
        ctx.save_for_backward(inputs, *parameters)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *parameters = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(ctx.relu, inputs, parameters, wanted, gradient)
        gradients: list[Tensor | None] = [None] * len(wanted)
        for layer in range(len(ctx.hidden), -1, -1):
            below = ctx.hidden[layer - 1] if layer else inputs
            if wanted[2 * layer + 1]:
                gradients[2 * layer + 1] = product(gradient.t(), below)
            if wanted[2 * layer + 2]:
                gradients[2 * layer + 2] = gradient.sum(0)
            if layer:
                gradient = product(gradient, parameters[2 * layer])
                gradient = _relu_backward(gradient, below, 0) if ctx.relu else _tanh_backward(gradient, below)
            elif wanted[0]:
                gradients[0] = product(gradient, parameters[0])
        return None, *gradients


# `Function.apply` without its Python prelude, which only serves `torch.func`.
_apply_fused: Any = super(torch.autograd.Function, _Fused).apply


def _differentiable_gradients(
    relu: bool, inputs: Tensor, parameters: list[Tensor], wanted: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """For a gradient penalty and the like: the same gradients, from ordinary operations."""
    # Aliases, so that the gradient stops here even where the inputs came from these same parameters.
    hidden, *weights = sources = [tensor.view_as(tensor) for tensor in (inputs, *parameters)]
    for index in range(0, len(weights), 2):
        hidden = (hidden.relu() if relu else hidden.tanh()) if index else hidden
        hidden = nn.functional.linear(hidden, weights[index], weights[index + 1])
    found = iter(torch.autograd.grad(hidden, list(itertools.compress(sources, wanted)), gradient, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]
