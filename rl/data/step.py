"""What a collector hands to storage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch import Tensor

from rl.common.tree import Array, Batch, Tree, leaves, tree_map

Rows: TypeAlias = Array | Tensor


@dataclass(slots=True)
class Step:
    """One step of a vector environment. Every array or tensor has a row for each lane, and `lanes` took part."""

    lanes: Sequence[int]
    obs: Tree
    outputs: Batch
    """What `act_fn` returned, with the `state` and the `action_mask` that it was given, and any requested `info`."""
    reward: Rows
    terminated: Rows
    truncated: Rows
    next_obs: Tree
    """The true one, also where an episode ended."""
    infos: Any
    """Each lane's whole info, by index."""
    began: Rows | None = None
    """The lanes for which this is an episode's first step. None where there is known to be none, as for `ended`."""
    ended: Rows | None = None
    next_state: Tree = None
    next_mask: Rows | None = None
    """It allows everything where an episode ended with no mask."""
    is_checked: bool = True
    """False while it is on a simulator's device, where reading a value would wait. `Collector.settle` checks it."""
    has_final_obs: bool = True
    """If not, a simulator has reset too soon, and `next_obs` is `obs` where an episode ended."""
    times: int = 1
    """If more were asked for, it may be that many steps of all lanes, with their rows end to end and no `began`."""

    def without_faults(self) -> tuple["Step", Tensor]:
        """For one that is not checked yet: a copy with zeros for what is not finite, and the lanes that had any."""
        parts: Any = self.reward, self.obs, self.outputs, self.next_obs
        reward, *others = [leaf for leaf in leaves(parts) if leaf.is_floating_point()]
        total = sum((leaf.reshape(len(leaf), -1).sum(1).to(reward.device) for leaf in others), reward)
        reward, obs, outputs, next_obs = tree_map(
            lambda x: x.nan_to_num(0, 0, 0) if x.is_floating_point() else x, parts
        )
        return replace(self, reward=reward, obs=obs, outputs=outputs, next_obs=next_obs), ~total.isfinite()
