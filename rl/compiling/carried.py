"""Tensors that a step replaces with new ones, as `self.position = self.position + velocity` does.

Each run takes them from their places, and puts the new ones there.
"""

from typing import Any

from torch import Tensor

from rl.compiling.graph import NotCompilable
from rl.compiling.watch import Item


class Carried:
    """`places` have the tensors from before the recorded step."""

    def __init__(self, places: list[Item], held: list[Tensor]) -> None:
        self.places = [(holder, key) for holder, key, _ in places]
        read = set(map(id, held))
        firsts = {id(old): (holder, key, old) for holder, key, old in reversed(places) if id(old) in read}
        self.inputs = [old for *_, old in firsts.values()]
        self._read_places = [(holder, key) for holder, key, _ in firsts.values()]
        self._others = {storage_of(tensor): -1 for tensor in held if id(tensor) not in firsts}

    def values(self) -> list[Any]:
        return [holder.get(key) for holder, key in self.places]

    def read(self) -> list[Tensor]:
        """The graph's inputs."""
        return [holder[key] for holder, key in self._read_places]

    def layouts(self) -> list[Any]:
        """All about the present tensors but their values, with which of them are the same or share memory."""
        same: dict[int, int] = {}
        return [
            type(each) is Tensor
            and (each.shape, each.stride(), each.dtype, each.is_cpu, each.requires_grad, same.setdefault(id(each), i))
            for i, each in enumerate(self.values())
        ]

    def sharing(self) -> list[int]:
        """For a graph that writes in place: which of the present tensors share memory, and with what."""
        storages = dict(self._others)
        return [storages.setdefault(storage_of(each), i) for i, each in enumerate(self.values())]


def require_no_lost_sharing(changes: list[tuple[Tensor, Tensor]], held: list[Tensor], written: set[int]) -> None:
    """A graph's outputs are copies, so a later write in place would no longer show in both of two tensors."""
    for old, new in changes:
        sharers = [(before, after) for before, after in changes if storage_of(after) == storage_of(new)]
        is_held = any(storage_of(each) == storage_of(new) for each in held)
        is_shared = is_held or any(after is not new for _, after in sharers)
        if is_shared and (storage_of(old) in written or (is_held and storage_of(new) in written)):
            raise NotCompilable("it keeps a view of a tensor that it also changes in place: clone that")


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
