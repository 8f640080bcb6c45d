"""Dense layers, on the faster of torch's two matrix products for the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Below this many multiplications, the cost of calling oneDNN outweighs its speed.
ONEDNN_FROM = 4_000_000
THIN = 16  # the default product is several times slower when its result has fewer columns than this


class Linear(nn.Linear):
    """`nn.Linear`. The kernel follows from the shapes and the CPU, never from timing, so runs repeat."""

    def forward(self, input: Tensor) -> Tensor:
        if is_plain(input) and _pays(input, self.out_features):
            output: Tensor = _OneDnnLinear.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call]
            return output
        return functional.linear(input, self.weight, self.bias)


def is_plain(inputs: Tensor) -> bool:
    """Whether this is an ordinary float32 batch on the CPU, outside export, autocast and `torch.func`."""
    return (
        inputs.is_cpu
        and inputs.ndim == 2
        and inputs.dtype is torch.float32
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


def affine(inputs: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`inputs @ weight.T + bias`, and perhaps its ReLU. Outside autograd only."""
    if _pays(inputs, weight.shape[0]):
        return _onednn(inputs, weight, bias, "relu" if relu else "none")
    output = functional.linear(inputs, weight, bias)
    return output.relu_() if relu else output


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. Outside autograd only."""
    columns = right.shape[1]
    if 1 < columns < THIN:
        return right.t().mm(left.t()).t()
    return _onednn(left, right.t(), None, "none") if _pays(left, columns) else left.mm(right)


def init_orthogonal(module: nn.Module, last_gain: float = 2**0.5) -> None:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    with torch.no_grad():
        for layer in layers:
            gain = last_gain if layer is layers[-1] else 2**0.5
            layer.weight.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
            if layer.bias is not None:
                layer.bias.zero_()


def _pays(inputs: Tensor, outputs: int) -> bool:
    return inputs.numel() * outputs >= ONEDNN_FROM and has_onednn()


@functools.cache
def has_onednn() -> bool:
    """Whether torch's private oneDNN product is there and right, on a CPU where it is known to pay."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    left = torch.linspace(-1, 1, 12, dtype=torch.float32, device="cpu").view(3, 4)
    right, bias = left.square(), left[:, 0].clone()
    try:
        found = _onednn(left, right, bias, "relu"), _onednn(left.T, right.T, None, "none")
    except (AttributeError, RuntimeError, TypeError):
        return False
    expected = (left @ right.T + bias).relu(), left.T @ right
    return all(torch.allclose(*pair, atol=1e-5) for pair in zip(found, expected, strict=True))


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, activation, [], "")
    return output


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return affine(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        multiply: Any = torch.mm if torch.is_grad_enabled() else product  # for a gradient of this gradient
        wanted = ctx.needs_input_grad
        return (
            multiply(gradient, weight) if wanted[0] else None,
            multiply(gradient.t(), inputs) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )
