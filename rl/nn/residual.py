"""FlashSAC's networks: residual blocks with batch norm, whose weights are held at a fixed norm."""

import torch
from torch import Tensor, nn

from rl.nn.layers import ACTIVATIONS

EXPANSION, MOMENTUM, RMS_EPSILON, LEAST_NORM = 4, 0.01, 1e-6, 1e-8


class ResidualBlock(nn.Module):
    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.width, self.layers = width, nn.Sequential()
        for inputs, outputs in (width, EXPANSION * width), (EXPANSION * width, width):
            self.layers.append(nn.Linear(inputs, outputs, bias=False))
            self.layers.append(nn.BatchNorm1d(outputs, momentum=MOMENTUM))
            self.layers.append(ACTIVATIONS[activation]())

    def forward(self, inputs: Tensor) -> Tensor:
        change: Tensor = self.layers(inputs)
        return inputs + change


class ResidualNetwork(nn.Module):
    """Batch norm on the raw input, a linear embedding, residual blocks, RMS norm, and a linear output."""

    def __init__(self, inputs: int, outputs: int, *, width: int, blocks: int, activation: str = "relu") -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm1d(inputs, momentum=MOMENTUM),
            nn.Linear(inputs, width, bias=False),
            *(ResidualBlock(width, activation) for _ in range(blocks)),
            nn.RMSNorm(width, RMS_EPSILON),
            nn.Linear(width, outputs),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        project_weights(self)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.layers(inputs)
        return outputs


@torch.no_grad()
def project_weights(network: nn.Module) -> None:
    """In each `ResidualNetwork` within `network`, bring every unit's incoming weights back to norm 1.

    A norm layer's scale and shift go back to the norm sqrt(width), as one vector. Frozen weights stay as they are.
    """
    layers = [layer for part in network.modules() if isinstance(part, ResidualNetwork) for layer in part.modules()]
    for layer in layers:
        if isinstance(layer, nn.Linear) and layer.weight.requires_grad:
            layer.weight.div_(layer.weight.norm(dim=1, keepdim=True).clamp(min=LEAST_NORM))
        elif isinstance(layer, nn.BatchNorm1d | nn.RMSNorm) and layer.weight.requires_grad:
            factor = (sum(part.square().mean() for part in layer.parameters()) + LEAST_NORM) ** -0.5
            for part in layer.parameters():
                part.mul_(factor)
