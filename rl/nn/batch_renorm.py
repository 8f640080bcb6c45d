"""Batch renormalisation (Ioffe, 2017)."""

import torch
from torch import Tensor, nn

MOMENTUM, EPSILON, MAX_SCALE, MAX_SHIFT = 0.01, 1e-3, 3.0, 5.0


class BatchRenorm(nn.Module):
    """Batch norm whose output is corrected toward what the running statistics would give, after `warm_up` batches."""

    running_mean: Tensor
    running_var: Tensor
    batches: Tensor

    def __init__(self, size: int, warm_up: int = 100_000) -> None:
        super().__init__()
        self.warm_up = warm_up
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, inputs: Tensor) -> Tensor:
        """Takes (batch, size)."""
        running_std = (self.running_var + EPSILON).sqrt()
        if not self.training:
            return (inputs - self.running_mean) * (self.weight / running_std) + self.bias
        mean = inputs.mean(0)
        var = (inputs - mean).square().sum(0) / (len(inputs) - 1)
        std = (var + EPSILON).sqrt()
        with torch.no_grad():
            is_warm = self.batches > self.warm_up
            r = torch.where(is_warm, (std / running_std).clamp(1 / MAX_SCALE, MAX_SCALE), 1.0)
            d = torch.where(is_warm, ((mean - self.running_mean) / running_std).clamp(-MAX_SHIFT, MAX_SHIFT), 0.0)
            self.running_mean.lerp_(mean, MOMENTUM)
            self.running_var.lerp_(var, MOMENTUM)
            self.batches += 1
        # weight * ((x - mean) / std * r + d) + bias, with the work for each feature done once
        return (inputs - mean) * (self.weight * r / std) + (self.weight * d + self.bias)
