"""A simulator's own metrics, summed on its device until a log asks for them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from rl.common.tree import named_leaves


class SimulatorMetrics:
    def __init__(self) -> None:
        self.is_paused = False
        """True while an evaluation plays the simulator."""
        self._totals: defaultdict[str, Any] = defaultdict(float)
        self._counts: defaultdict[str, Any] = defaultdict(float)
        self._latest_log: list[Any] = []

    def add(self, values: Mapping[str, Any], weight: Tensor | None = None) -> None:
        """Take in the mean of each value. With a `weight` for each lane, it is over the lanes where that is true.

        One that is not finite is left out, as is the mean over no episodes that a step with no end may give.
        """
        if self.is_paused:
            return
        count = 1 if weight is None else weight.sum()
        for name, value in named_leaves(dict(values)).items():
            total: Any
            if isinstance(value, Tensor):
                value = value.detach().float()
                is_by_lane = weight is not None and weight.ndim > 0 and value.shape == weight.shape
                total = value.where(weight, 0).sum() if weight is not None and is_by_lane else value.mean() * count
                total, own_count = total.nan_to_num(0, 0, 0), total.isfinite() * count
            elif (isinstance(value, Real | np.bool_) or _is_numbers(value)) and math.isfinite(mean := np.mean(value)):
                total, own_count = float(mean) * count, count
            else:
                continue
            self._totals[name], self._counts[name] = self._totals[name] + total, self._counts[name] + own_count

    def add_log(self, info: Mapping[str, Any], terminated: Tensor, truncated: Tensor) -> None:
        """`info["log"]`. Isaac Lab leaves an old one there until the next reset, and that must not count again."""
        if isinstance(log := info.get("log"), Mapping):
            before = self._latest_log
            self.skip_log(info)
            is_old = list(map(id, before)) == list(map(id, self._latest_log))
            self.add(log, terminated.logical_or(truncated).any() if is_old else None)

    def skip_log(self, info: Mapping[str, Any]) -> None:
        """For the log of a reset of all lanes, which is about no episode."""
        if isinstance(log := info.get("log"), Mapping):
            self._latest_log = [log, *log.values()]

    def take(self) -> dict[str, tuple[float, int]]:
        """Each metric's total and count since the last call. This waits for the device."""
        found = {name: (float(total), int(self._counts[name])) for name, total in self._totals.items()}
        self._totals.clear()
        self._counts.clear()
        return {name: (total, count) for name, (total, count) in found.items() if count and math.isfinite(total)}


def _is_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 0 and value.dtype.kind in "biuf"
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, Real) for item in value)
