"""A transformer over a sliding window of the episode, as a memory (Dai et al., 2019)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

MOST_HEADS = 4


class WindowedAttention(nn.Module):
    """A pre-norm layer in which a step attends to itself and the `window` steps before it.

    Each distance has a learned key, which is added to that of the step there (Shaw et al., 2018).
    """

    def __init__(self, size: int, window: int) -> None:
        super().__init__()
        self.heads = math.gcd(size, MOST_HEADS)
        self.norm, self.query, self.key_and_value = nn.LayerNorm(size), nn.Linear(size, size), nn.Linear(size, 2 * size)
        self.distance_keys = nn.Parameter(torch.randn(self.heads, size // self.heads, window + 1))
        self.output = nn.Linear(size, size)
        self.mlp = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size))

    def forward(self, steps: Tensor, is_hidden: Tensor) -> Tensor:
        """`steps` are a window and then the new steps. `is_hidden` is (batch, new steps, all steps)."""
        _, time, length = is_hidden.shape
        normed = self.norm(steps)
        query = self._by_head(self.query(normed[:, -time:]))
        key, value = map(self._by_head, self.key_and_value(normed).chunk(2, dim=2))
        # Reading padded rows one place short moves each a step to the right, and leaves -inf outside its window.
        by_distance = functional.pad(query @ self.distance_keys, (0, time), value=-math.inf)
        by_distance = by_distance.flatten(2)[:, :, : time * length].unflatten(2, (time, length))
        scores = (query @ key.transpose(2, 3) + by_distance) / math.sqrt(query.shape[3])
        attended = scores.masked_fill(is_hidden[:, None], -math.inf).softmax(3) @ value
        hidden = steps[:, -time:] + self.output(attended.transpose(1, 2).flatten(2))
        outputs: Tensor = hidden + self.mlp(hidden)
        return outputs

    def _by_head(self, steps: Tensor) -> Tensor:
        return torch.unflatten(steps, 2, (self.heads, -1)).transpose(1, 2)


class Transformer(nn.Module):
    """Its state has, for each of the last `window` steps, each layer's input and a 1 if it was in this episode."""

    def __init__(self, inputs: int, size: int, window: int, layers: int) -> None:
        super().__init__()
        self.size, self.window, self.state_size = size, window, window * (layers * size + 1)
        self.embedding = nn.Linear(inputs + 1, size)
        self.layers = nn.ModuleList(WindowedAttention(size, window) for _ in range(layers))
        self.norm = nn.LayerNorm(size)

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, state = self.unroll(inputs[:, None], state, torch.zeros_like(state[:, :1], dtype=torch.bool))
        return outputs[:, 0], state

    def unroll(self, inputs: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        window = self.window
        *caches, was_there = torch.unflatten(state, 1, (window, -1)).split([self.size] * len(self.layers) + [1], dim=2)
        own = starts.long().cumsum(1)  # each step's episode, where the state's is 0
        episodes = torch.cat([(was_there[:, :, 0] > 0).long() - 1, own], dim=1)
        is_first = episodes[:, window - 1 : -1] != own  # distances alone don't tell which step began the episode
        hidden = self.embedding(torch.cat([inputs, is_first[:, :, None].to(inputs.dtype)], dim=2))
        is_hidden, kept = episodes[:, None] != own[:, :, None], []
        for layer, cache in zip(self.layers, caches, strict=True):
            steps = torch.cat([cache, hidden], dim=1)
            kept.append(steps[:, -window:])
            hidden = layer(steps, is_hidden)
        is_there = (episodes[:, -window:] == own[:, -1:])[:, :, None].to(state.dtype)
        return self.norm(hidden), (torch.cat([*kept, is_there], dim=2) * is_there).flatten(1)
