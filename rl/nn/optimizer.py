"""Adam on one flat vector, and the other tools of a gradient step."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from rl.common.validation import require
from rl.nn.peers import ALONE, Peers

Network = TypeVar("Network", bound=nn.Module)
BETAS = 0.9, 0.999


class Adam:
    """Adam with gradient clipping. The parameters become views of one vector, so a step is a few operations.

    Move the parameters to their device first, and give each parameter to one optimiser only.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float | Callable[[], float],
        *,
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
        peers: Peers = ALONE,
    ) -> None:
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        require(self.parameters, "there is nothing to optimise: the network has no trainable parameters")
        kinds = {f"{parameter.dtype} on {parameter.device}" for parameter in self.parameters}
        require(len(kinds) == 1, f"an optimiser's parameters must be alike, not {' and '.join(sorted(kinds))}")
        self.lr, self.eps, self.max_grad_norm, self.peers = lr, eps, max_grad_norm, peers
        size = sum(parameter.numel() for parameter in self.parameters)
        self.weights, self._gradient, self._mean, self._square = [self.parameters[0].new_zeros(size) for _ in range(4)]
        self._step = self.weights.new_zeros((), dtype=torch.float32)
        # As tensors, since torch converts a Python number anew in each operation.
        self._one, self._tiny, self._limit = self._step.new_tensor([1.0, 1e-6, max_grad_norm or 1.0])
        for parameter, view in zip(self.parameters, self._views(self.weights), strict=True):
            parameter.data = view.copy_(peers.from_first(parameter.detach()))
        self._addresses = list(map(Tensor.data_ptr, self.parameters))
        self.gradients = self._views(self._gradient)
        """Each parameter's gradient in the last step, before clipping."""
        self._fused = hasattr(torch, "_fused_adam_") and self.weights.device.type in ("cpu", "cuda")

    def minimize(self, loss: Tensor) -> None:
        """Take one step down the gradient of `loss`."""
        if list(map(Tensor.data_ptr, self.parameters)) != self._addresses:
            raise RuntimeError("the network was moved or given to another optimiser: move a copy.deepcopy of it")
        torch._foreach_copy_(self.gradients, torch.autograd.grad(loss, self.parameters, materialize_grads=True))
        gradient = self._gradient
        if self.peers.size > 1:
            self.peers.sum(gradient).div_(self.peers.size)
        if self.max_grad_norm is not None:
            norm = torch.linalg.vector_norm(gradient)
            gradient = gradient / norm.add_(self._tiny).div_(self._limit).clamp_min_(self._one)
        self._step.add_(self._one)
        self._apply(gradient, self.lr() if callable(self.lr) else self.lr)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Spare autograd the gradients of these parameters meanwhile."""
        for parameter in self.parameters:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in self.parameters:
                parameter.requires_grad = True

    def reset(self) -> None:
        """Forget the moments, as if no step had been taken."""
        torch._foreach_zero_([self._mean, self._square, self._step])

    def state_dict(self) -> dict[str, Any]:
        """The step count and each parameter's moments."""
        return {"step": self._step, "mean": self._views(self._mean), "square": self._views(self._square)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Copy in a `state_dict`. The learning rate stays as it is."""
        own = self.state_dict()
        own["step"].copy_(state["step"])
        for view, saved in zip(own["mean"] + own["square"], state["mean"] + state["square"], strict=True):
            view.copy_(saved)

    def _apply(self, gradient: Tensor, lr: float) -> None:
        if self._fused:
            tensors: Any = [self.weights], [gradient], [self._mean], [self._square], [], [self._step]
            torch._fused_adam_(
                *tensors,
                lr=lr,
                beta1=BETAS[0],
                beta2=BETAS[1],
                weight_decay=0.0,
                eps=self.eps,
                amsgrad=False,
                maximize=False,
            )
            return
        self._mean.lerp_(gradient, 1 - BETAS[0])
        self._square.lerp_(gradient.square(), 1 - BETAS[1])
        spread = (self._square / (1 - BETAS[1] ** self._step)).sqrt() + self.eps
        self.weights -= lr * self._mean / (1 - BETAS[0] ** self._step) / spread

    def _views(self, flat: Tensor) -> list[Tensor]:
        """A view for each parameter, in that parameter's memory layout."""
        views, offset = [], 0
        for parameter in self.parameters:
            views.append(flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride(), offset))
            offset += parameter.numel()
        return views


class Target(Generic[Network]):
    """A slowly following copy of a network, as `.network`."""

    def __init__(self, source: Network) -> None:
        self.network = copy.deepcopy(source).requires_grad_(False).eval()
        self._own: list[Tensor] = list(self.network.parameters())
        self._followed: list[Tensor] = list(source.parameters())
        saved = source.state_dict()
        pairs = zip(self.network.buffers(), source.named_buffers(), strict=True)
        self._buffers = [(own, buffer) for own, (name, buffer) in pairs if name in saved]

    @torch.no_grad()
    def update(self, tau: float) -> None:
        """target <- (1 - tau) * target + tau * source"""
        torch._foreach_lerp_(self._own, self._followed, tau)
        for own, buffer in self._buffers:
            own.copy_(buffer)

    def state_dict(self) -> dict[str, Any]:
        """The copy's weights."""
        return self.network.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a `state_dict`."""
        self.network.load_state_dict(state)
