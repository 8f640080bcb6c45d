"""Dense layers, on the faster of torch's two matrix products for the CPU."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS = {"tanh": nn.Tanh, "relu": functools.partial(nn.ReLU, inplace=True), "elu": nn.ELU}

# Below this many multiplications, the cost of calling oneDNN outweighs its speed.
ONEDNN_FROM = 4_000_000


class Linear(nn.Linear):
    """`nn.Linear`. The kernel follows from the shapes and the CPU, never from timing, so runs repeat."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._parameters["weight"], self._parameters["bias"]
        assert weight is not None
        if not torch.compiler.is_compiling() and input.numel() * self.out_features >= ONEDNN_FROM:
            is_plain = input.is_cpu and input.ndim == 2 and input.dtype == weight.dtype == torch.float32
            if is_plain and has_onednn() and not torch.is_autocast_enabled("cpu"):
                output: Tensor = _OneDnnLinear.apply(input, weight, bias)
                return output
        return functional.linear(input, weight, bias)


def mlp(inputs: int, hidden: Sequence[int], outputs: int, activation: str, layer_norm: bool) -> nn.Sequential:
    sizes = [inputs, *hidden]
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(sizes):
        layers += [Linear(before, after), *[nn.LayerNorm(after)] * layer_norm, ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, Linear(sizes[-1], outputs))


def init_orthogonal(module: nn.Module, last_gain: float = 2**0.5) -> None:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    with torch.no_grad():
        for layer in layers:
            gain = last_gain if layer is layers[-1] else 2**0.5
            layer.weight.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
            if layer.bias is not None:
                layer.bias.zero_()


@functools.cache
def has_onednn() -> bool:
    """Whether torch's private oneDNN product is there and right, on a CPU where it is known to pay."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    left = torch.linspace(-1, 1, 12, dtype=torch.float32, device="cpu").view(3, 4)
    right = left.square()
    try:
        return torch.allclose(_product(left, right, left[:, 0].clone()), left @ right.T + left[:, 0], atol=1e-5) and (
            torch.allclose(_product(left.T, right.T), left.T @ right, atol=1e-5)
        )
    except (AttributeError, RuntimeError, TypeError):
        return False


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`, with no gradient."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
    return output


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        # A gradient of this gradient needs the differentiable product.
        product: Any = functional.linear if torch.is_grad_enabled() else _product
        wanted = ctx.needs_input_grad
        return (
            product(gradient, weight.T) if wanted[0] else None,
            product(gradient.T, inputs.T) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )
