"""Turns observation trees into flat features. The encoder follows from the space."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.common.cameras import has_pixel_bounds, is_camera
from rl.common.grids import CodeGrid, grid_layout
from rl.common.spaces import Space, choice_counts, space_tree
from rl.common.tree import Tree, leaves, tree_map
from rl.common.validation import require


def image_axes(space: Space) -> tuple[int, int] | None:
    """Where an image's height and width are in its shape, or None if the space is not an image.

    Images are Boxes of shape (H, W), (C, H, W) or (H, W, C), or the last two under a stack axis. They are
    uint8 and at least 5 pixels a side, or of another type, from 0 to at most 255, and at least 8 a side.
    A camera's pictures, whose bounds may be anything, are images too.
    """
    if not isinstance(space, spaces.Box) or isinstance(space, CodeGrid) or not 2 <= len(space.shape) <= 4:
        return None
    shape = space.shape
    channels_last = len(shape) > 2 and shape[-1] < shape[-3]
    height = len(shape) - (3 if channels_last else 2)
    side = min(shape[height], shape[height + 1])
    if space.dtype == np.uint8:
        return (height, height + 1) if side >= 5 else None
    return (height, height + 1) if is_camera(space) or (side >= 8 and has_pixel_bounds(space)) else None


def has_image(space: Space) -> bool:
    return any(image_axes(leaf) for leaf in leaves(space_tree(space)))


class Flatten(nn.Module):
    def forward(self, obs: Tensor) -> Tensor:
        # Always a copy: NumPy's memory has any alignment, and a matrix product's rounding can depend on that.
        flat = obs if obs.ndim == 2 else obs.reshape(obs.shape[0], -1)
        return flat.clone() if flat.dtype is torch.float32 else flat.float()


class OneHot(nn.Module):
    """One-hot codes for Discrete and MultiDiscrete values, side by side."""

    element: Tensor
    value: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        counts = choice_counts(space)
        values = [int(start) + np.arange(count) for start, count in zip(np.ravel(space.start), counts, strict=True)]
        self.register_buffer("element", torch.tensor(np.repeat(np.arange(len(counts)), counts)), persistent=False)
        self.register_buffer("value", torch.tensor(np.concatenate(values)), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        return (obs.reshape(obs.shape[0], -1).long()[:, self.element] == self.value).float()


class ImageEncoder(nn.Module):
    """The convolutions of Mnih et al. (2015), or two small ones below 36 pixels, then a dense layer.

    It takes a batch of raw images of `space`, with the channels first or last, and gives `features` numbers for each.
    """

    def __init__(self, space: Any, features: int = 512, layer_norm: bool = False, bfloat16: bool = False) -> None:
        super().__init__()
        require(image_axes(space), f"{space} is not a space of images: use make_encoder, which takes any space")
        self.layout = grid_layout(space.shape)
        _, height, width, _ = self.layout
        self.is_camera = is_camera(space)
        # A camera's whole numbers are depths in millimetres.
        self.scale = (1.0 if space.dtype.kind == "f" else 1e-3) if self.is_camera else _pixel_scale(space)
        self.dtype = torch.bfloat16 if bfloat16 else torch.float32
        plan = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
        if min(height, width) < 36:
            plan = [(16, 3, 1, 1), (32, 3, 2 if min(height, width) > 10 else 1, 1)]
        channels = self.layout[0] * self.layout[3]
        self.convolutions = nn.ModuleList()
        for outputs, kernel, stride, padding in plan:
            self.convolutions.append(nn.Conv2d(channels, outputs, kernel, stride, padding))
            height, width = [(side + 2 * padding - kernel) // stride + 1 for side in (height, width)]
            channels = outputs
        self.dense = nn.Sequential(nn.Linear(channels * height * width, features))
        if layer_norm:
            self.dense.append(nn.LayerNorm(features))
        self.dense.append(nn.ReLU())

    def forward(self, obs: Tensor) -> Tensor:
        """Features of shape (batch, features)."""
        planes, height, width, channels = self.layout
        # Convolutions are fastest with the channels last in memory, and reordering is cheapest while still uint8.
        pixels = torch.stack(obs.reshape(-1, planes, height * width * channels).unbind(1), dim=-1)
        pixels = pixels.view(-1, height, width, channels * planes).permute(0, 3, 1, 2)
        if self.dtype == torch.bfloat16 and not torch.compiler.is_exporting():
            with torch.autocast(obs.device.type, torch.bfloat16, cache_enabled=False):
                hidden = self._convolve(pixels.bfloat16())
        else:
            hidden = self._convolve(pixels.float())
        features: Tensor = self.dense(hidden.permute(0, 2, 3, 1).flatten(1).float())
        return features

    def _convolve(self, pixels: Tensor) -> Tensor:
        hidden = pixels.mul_(self.scale)
        if self.is_camera:  # nothing says how large its values are, and this leaves the small ones as they are
            hidden = hidden.sign() * hidden.abs().log1p()
        for convolution in self.convolutions:
            hidden = convolution(hidden).relu()
        return hidden


class CodeGridEncoder(nn.Module):
    """Embeds each cell of a grid from the one-hot codes of its channels, and convolves the result once.

    A space such as Minigrid's allows 256 codes and uses eleven. So a code is written in hexadecimal, with each digit
    one-hot: the first 16 codes are all equally unlike, and any 65,536 in a row are still told apart.
    """

    place_values: Tensor
    digits: Tensor

    def __init__(self, space: CodeGrid) -> None:
        super().__init__()
        self.layout = planes, height, width, channels = grid_layout(space.shape)
        codes = int(space.high.max()) - int(space.low.min()) + 1
        places = [16**power for power in range(4) if power == 0 or 16**power < codes]
        digits = torch.arange(16.0).repeat(len(places), 1)
        digits[1:, 0] = -1  # leading zeros get no input, which would be on in every cell and slow learning
        self.register_buffer("place_values", torch.tensor(places), persistent=False)
        self.register_buffer("digits", digits, persistent=False)
        self.embedding = nn.Linear(planes * channels * digits.numel(), 16)
        stride, padding = (2, (1 - height % 2, 1 - width % 2)) if min(height, width) >= 7 else (1, (1, 1))
        self.convolution = nn.Conv2d(16, 32, 3, stride, padding)

    def one_hot(self, obs: Tensor) -> Tensor:
        """Of shape (batch, height, width, inputs)."""
        planes, height, width, channels = self.layout
        cells = obs.reshape(-1, planes, height, width, channels).movedim(1, 3).long()
        digits = cells[..., None] % 16**4 // self.place_values % 16
        return (digits.float()[..., None] == self.digits).flatten(3).float()

    def forward(self, obs: Tensor) -> Tensor:
        embedded = 2 * self.embedding(self.one_hot(obs))  # few inputs are on, so the usual initial weights are small
        features: Tensor = self.convolution(embedded.permute(0, 3, 1, 2)).relu().flatten(1)
        return features


class TreeEncoder(nn.Module):
    """Encodes each leaf and joins the features."""

    def __init__(self, structure: Tree, encoders: list[nn.Module]) -> None:
        super().__init__()
        self.structure = structure
        self.parts = nn.ModuleList(encoders)

    def forward(self, obs: Tree) -> Tensor:
        parts = zip(self.parts, leaves(obs, self.structure), strict=True)
        return torch.cat([encoder(leaf) for encoder, leaf in parts], dim=1)


class CustomEncoder(nn.Module):
    """Hands a user's encoder float32 leaves in the space's own shapes: images from 0 to 1, choices one-hot."""

    def __init__(self, space: Space, encoder: nn.Module) -> None:
        super().__init__()
        self.structure = space_tree(space)
        self.scales = [
            _pixel_scale(leaf) if image_axes(leaf) and not is_camera(leaf) else 1 for leaf in leaves(self.structure)
        ]
        self.one_hots = nn.ModuleList(_one_hot_or(leaf, nn.Identity()) for leaf in leaves(self.structure))
        self.encoder = encoder

    def forward(self, obs: Tree) -> Tensor:
        steps = zip(self.one_hots, self.scales, leaves(obs, self.structure), strict=True)
        floats = (one_hot(leaf).float() * scale for one_hot, scale, leaf in steps)
        features: Tensor = self.encoder(tree_map(lambda _: next(floats), self.structure))
        return features


def make_encoder(
    space: Space, *, image_features: int = 512, layer_norm: bool = False, bfloat16: bool = False
) -> nn.Module:
    """The built-in encoder for any observation space: images are convolved, choices one-hot, and the rest flattened."""
    structure = space_tree(space)

    def encoder_of(leaf: Space) -> nn.Module:
        if image_axes(leaf):
            return ImageEncoder(leaf, image_features, layer_norm, bfloat16)
        return CodeGridEncoder(leaf) if isinstance(leaf, CodeGrid) else _one_hot_or(leaf, Flatten())

    encoders = [encoder_of(leaf) for leaf in leaves(structure)]
    return encoders[0] if structure is space else TreeEncoder(structure, encoders)


def _pixel_scale(space: spaces.Box) -> float:
    return 1 / max(float(space.high.max()), 1.0)


def _one_hot_or(space: Space, other: nn.Module) -> nn.Module:
    return OneHot(space) if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else other
