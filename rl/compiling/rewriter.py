"""Replaces the calls that would leave the graph by ones that stay in it, and refuses the rest."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rl.compiling.graph import NotCompilable, define_sum_over_ranks, instances, substitute
from rl.compiling.numbers import DEPENDS_ON_A_TENSOR, Number, call_with_numbers, constant
from rl.compiling.recorder import Recorder, unrecorded

aten = torch.ops.aten
READS_VALUES = {
    *("__bool__", "__float__", "__int__", "__index__", "__complex__", "__contains__", "__repr__", "__format__"),
    *("__array__", "__dlpack__", "numpy", "tolist"),
}
MAKES_A_TENSOR = {"tensor", "as_tensor", "asarray", "new_tensor"}
RUNS_BACKWARD = Tensor.backward, torch.autograd.backward, torch.autograd.grad


class Rewriter(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._rewrite(function, types, args, kwargs or {})
        except NotCompilable as problem:
            self._recorder.problem = problem
            raise

    def _rewrite(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__bool__" and _is_validating():
            self._recorder.validities.append(args[0])  # torch.distributions' check, which is made after each run
            return True
        if name in READS_VALUES:
            raise NotCompilable(DEPENDS_ON_A_TENSOR)
        if function is Tensor.item:
            with unrecorded():
                value = args[0].item()
            tensor = args[0].detach().reshape(())
            return Number(value, tensor=tensor.to(torch.float64 if isinstance(value, float) else torch.long, copy=True))
        if name == "__set__" and function.__self__.__name__ == "data":
            return self._recorder.assign_data(*args)
        if function in RUNS_BACKWARD and hasattr(torch.overrides, "redispatch_function"):
            with self:  # for hooks and custom backward passes
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if name in MAKES_A_TENSOR and _holds_changing_values(
            args[name == "new_tensor"] if args else kwargs.get("data")
        ):
            return _stacked(function, args, kwargs)
        if function is functional.one_hot and (classes := kwargs.get("num_classes", (*args, -1)[1])) > 0:
            return (args[0][..., None] == torch.arange(int(classes), device=args[0].device)).long()
        if function is torch.normal and len(instances(args, Tensor)) == 2 and kwargs.keys() <= {"generator"}:
            mean, std = torch.broadcast_tensors(args[0].detach(), args[1].detach())
            return mean + std * mean.new_empty(mean.shape).normal_(**kwargs)
        if name in ("_fused_adam_", "_fused_adamw_") and kwargs.get("grad_scale") is None:
            return _adam(*args, **kwargs, decoupled=name == "_fused_adamw_")
        if function is torch.distributed.all_reduce:
            if kwargs.get("op") != torch.distributed.ReduceOp.SUM or kwargs.get("group") or kwargs.get("async_op"):
                raise NotCompilable("it calls torch.distributed for more than a sum over all ranks")
            define_sum_over_ranks()
            args[0].copy_(torch.ops.plain_rl.sum_over_ranks(args[0]))
            return None
        if instances((args, kwargs), Number):
            return call_with_numbers(function, args, kwargs)
        return function(*args, **kwargs)


def _is_validating() -> bool:
    caller = sys._getframe(3)
    is_check = caller.f_code.co_name in ("__init__", "_validate_sample")
    return is_check and caller.f_globals["__name__"] == "torch.distributions.distribution"


def _holds_changing_values(data: Any) -> bool:
    return not isinstance(data, Tensor) and bool(instances(data, (Tensor, Number)))


def _stacked(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """torch.tensor([a, b]) would read the values of a and b, and make a constant of them."""
    with unrecorded():
        plain_args, plain_kwargs = substitute((args, kwargs), Number, lambda number: number.value)
        like = function(*plain_args, **plain_kwargs)

    def stack(data: Any) -> Tensor:
        if isinstance(data, list | tuple):
            return torch.stack([stack(item) for item in data])
        tensor = data.as_tensor() if type(data) is Number else torch.as_tensor(data)
        return tensor.detach().reshape(()).to(like.device, like.dtype, copy=True)

    return stack(args[function.__name__ == "new_tensor"] if args else kwargs["data"]).requires_grad_(like.requires_grad)


def _adam(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    largest_squares: list[Tensor],
    steps: list[Tensor],
    *,
    lr: Any,
    decoupled: bool,
    **options: Any,
) -> None:
    """torch's fused Adam, written out so that the compiler can fuse it with the rest."""
    beta1, beta2, decay = options["beta1"], options["beta2"], options["weight_decay"]
    rate = constant(lr) if type(lr) is float else lr  # as an input, so that runs at any rate share a graph
    step = torch.stack(steps).double()
    step_sizes = aten.unbind_copy.int((rate / (1 - beta1**step)).float())
    corrections = aten.unbind_copy.int((1 - beta2**step).rsqrt().float())
    for index, (parameter, gradient, mean, square) in enumerate(
        zip(parameters, gradients, means, squares, strict=True)
    ):
        gradient = -gradient if options["maximize"] else gradient
        if decay and decoupled:
            parameter.mul_(1 - rate * decay)
        elif decay:
            gradient = gradient + decay * parameter
        mean.copy_(beta1 * mean + (1 - beta1) * gradient)
        square.copy_(beta2 * square + (1 - beta2) * gradient * gradient)
        if options["amsgrad"]:
            square = largest_squares[index].copy_(torch.maximum(largest_squares[index], square))
        parameter.sub_(step_sizes[index] * mean / (square.sqrt() * corrections[index] + options["eps"]))
