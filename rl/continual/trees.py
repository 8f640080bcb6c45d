"""Batches nest in dicts and tuples, as observations do."""

from collections.abc import Callable
from typing import Any

import torch

from rl.types import Tree


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    return tuple(map_leaves(function, branch) for branch in tree) if isinstance(tree, tuple) else function(tree)


def rows_of(tree: Tree, index: Any) -> Tree:
    return map_leaves(lambda leaf: leaf[index], tree)


def on_device(tree: Tree, device: torch.device) -> Tree:
    def convert(leaf: Any) -> torch.Tensor:
        tensor = torch.as_tensor(leaf)
        if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch has almost no operations on these
            tensor = tensor.long()
        return (tensor.float() if device.type == "mps" and tensor.is_floating_point() else tensor).to(device)

    return map_leaves(convert, tree)
