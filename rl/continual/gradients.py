"""Brings a penalty's gradient to each parameter, whichever optimiser trains it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rl.continual.parts import optimized_by


@contextlib.contextmanager
def adding_gradient_of(penalty: Tensor, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Meanwhile each optimiser steps down the gradient of `penalty` too.

    It is added after clipping. Otherwise a stiff penalty would use up the whole norm, and the new head would not learn.
    """
    optimizers = list(optimizers)
    trained = dict.fromkeys(each for optimizer in optimizers for each in optimized_by(optimizer) if each.requires_grad)
    extra = dict(zip(trained, torch.autograd.grad(penalty, list(trained), allow_unused=True), strict=True))
    own: dict[Tensor, Tensor | None] = {}

    def add(optimizer: Optimizer, *_: Any) -> None:
        for parameter in optimized_by(optimizer):
            if (gradient := extra.get(parameter)) is not None:
                own[parameter] = parameter.grad
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def take_back(*_: Any) -> None:
        while own:
            parameter, gradient = own.popitem()
            parameter.grad = gradient

    hooks = [optimizer.register_step_pre_hook(add) for optimizer in optimizers]
    hooks += [optimizer.register_step_post_hook(take_back) for optimizer in optimizers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
