"""Some of torch's operations, in the forms that Inductor makes the fastest code for.

The form follows from the shapes alone. A choice by timing would make a resume inexact.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, lowering, mkldnn_ir
from torch._inductor.inductor_prims import force_stride_order

from rl.common.processor import cpu_description

THIN = 8
ONEDNN_FROM = 2_000_000  # multiplications; below this, the cost of calling oneDNN outweighs its speed
# Not allow_stack_allocation: with it, each run overwrites the outputs of the one before.
OPTIONS = {"cpp.enable_floating_point_contract_flag": "fast", "force_pointwise_cat": True}


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    (rows, inner), columns = left.shape, right.shape[1]
    if 0 < inner <= THIN:
        right = _stored(right.contiguous())
        result = sum((left[:, k, None] * right[k] for k in range(1, inner)), left[:, :1] * right[0])
    elif rows <= THIN and right.is_contiguous():
        result = (left[:, :, None] * right).sum(1)
    elif columns <= THIN and left.t().is_contiguous():
        result = (right.t()[:, :, None] * left.t()).sum(1).t()
    elif min(rows, columns) <= THIN and rows * inner * columns < ONEDNN_FROM:
        result = (left[:, None, :] * _stored(right.t().contiguous())).sum(2)
    elif left.dtype == torch.float32 and rows * inner * columns >= ONEDNN_FROM and _prefers_onednn():
        result = onednn_linear(left, right.t())
    else:
        result = left.mm(right)
    return result if bias is None else result + bias


def affine(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(bias, left, right, **scales) if scales else product(left, right, bias)


def _prefers_onednn() -> bool:
    """torch's default is MKL, which on AMD's CPUs leaves AVX-512 unused, and takes twice as long."""
    is_amd = "AuthenticAMD" in cpu_description()
    return is_amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@torch.library.custom_op("plain_rl::onednn_linear", mutates_args=())
def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return inputs @ weight.t()


onednn_linear.register_fake(lambda inputs, weight: inputs.new_empty(len(inputs), len(weight)))


@lowering.register_lowering(torch.ops.plain_rl.onednn_linear.default)
def _call_onednn(inputs: Any, weight: Any) -> Any:
    """Inductor's own way there takes only constant weights."""
    inputs, weight = ir.ExternKernel.require_contiguous(inputs), ir.ExternKernel.require_stride1(weight)
    layout = ir.FixedLayout(inputs.get_device(), inputs.get_dtype(), [inputs.get_size()[0], weight.get_size()[0]])
    call = mkldnn_ir.LinearUnary(layout, [inputs, weight], [None, "none", [-1], ""])
    return ir.TensorBox.create(mkldnn_ir._create_output_node(call))


def tanh(x: Tensor) -> Tensor:
    """A minimax ratio of polynomials, which needs no call of exp. It is within 7e-7 of the true value, relatively."""
    if x.dtype != torch.float32:
        return x.tanh()
    s = x * x
    above = 1 + s * (0.133839805 + s * (3.49899634e-3 + s * (2.0661267e-5 + s * 1.34198283e-8)))
    below = 1 + s * (0.46717302 + s * (2.58902074e-2 + s * (3.29103881e-4 + s * 7.80473195e-7)))
    return _stored(torch.where(s > 7.5**2, torch.where(x > 0, 1.0, -1.0), x * above / below))


def scatter_add(base: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """The gradient of picking one choice in each row, as a comparison and not as a call of its own."""
    dim %= base.ndim
    if not index.shape == values.shape == (*base.shape[:dim], 1, *base.shape[dim + 1 :]):
        return base.scatter_add(dim, index, values)
    choices = torch.arange(base.shape[dim], device=base.device).view(-1, *[1] * (base.ndim - dim - 1))
    return base + torch.where(choices == index, values, 0)


def _stored(tensor: Tensor) -> Tensor:
    """Computed once, where Inductor would compute it again in each loop that uses it."""
    stored: Tensor = force_stride_order(tensor, tensor.stride())
    return stored


def _for_each(operation: Callable[..., Any]) -> Callable[..., Any]:
    def apply(tensors: list[Tensor], other: Any, **options: Any) -> None:
        others = other if isinstance(other, list | tuple) else [other] * len(tensors)
        for tensor, its_other in zip(tensors, others, strict=True):
            operation(tensor, its_other, **options)

    return apply


ON_ANY_DEVICE: dict[str, Callable[..., Any]] = {
    "aten.scatter_add.default": scatter_add,
    "aten.scatter_add_.default": lambda base, *rest: base.copy_(scatter_add(base, *rest)),
    "aten._foreach_norm.Scalar": lambda tensors, *a, **k: [torch.linalg.vector_norm(each, *a, **k) for each in tensors],
    "aten._foreach_mul_.Tensor": lambda tensors, factor: _for_each(Tensor.mul_)(tensors, _stored(factor)),
    "aten._foreach_add_.Scalar": _for_each(Tensor.add_),
    "aten.unbind_copy.int": lambda tensor, dim=0: _stored(tensor).unbind(dim),
}
ON_THE_CPU: dict[str, Callable[..., Any]] = {
    **ON_ANY_DEVICE,
    "aten.mm.default": product,
    "aten.addmm.default": affine,
    "aten.tanh.default": tanh,
}
