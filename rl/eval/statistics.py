"""Summaries of results over seeds that one lucky or failed run can't dominate."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rl.common.settings import Count, Natural, checked
from rl.common.validation import require


def as_text(value: float) -> str:
    """With two decimals, or three significant digits where those would hide a small value."""
    return f"{value:z.2f}" if abs(value) >= 0.1 or value == 0 else f"{value:.3g}"


def interquartile_mean(values: ArrayLike, *, axis: int = 0) -> Any:
    """The mean along `axis` without the lowest and highest quarter, rounded down: under four, the mean."""
    ordered = np.sort(_samples(values, axis), axis=0)
    trim = len(ordered) // 4
    return ordered[trim : len(ordered) - trim].mean(axis=0)


def bootstrap_interval(
    values: ArrayLike, *, axis: int = 0, confidence: float = 0.95, resamples: int = 2000, seed: int = 0
) -> tuple[Any, Any]:
    """The low and high end of a percentile bootstrap interval for the interquartile mean along `axis`.

    With only a few runs it is narrower than the real uncertainty.
    """
    require(0 < confidence < 1, f"confidence must be between 0 and 1, such as 0.95, not {confidence}")
    resamples, seed = checked("resamples", resamples, Count), checked("seed", seed, Natural)
    samples = _samples(values, axis)
    generator = np.random.default_rng(seed)
    count = len(samples)
    chunk = max(1, 1_000_000 // max(1, samples.size))  # bounds the memory
    estimates = []
    for done in range(0, resamples, chunk):
        picks = generator.integers(count, size=(min(chunk, resamples - done), count))
        estimates.append(interquartile_mean(samples[picks], axis=1))
    tail = (1 - confidence) / 2
    low, high = np.quantile(np.concatenate(estimates), [tail, 1 - tail], axis=0)
    return low, high


def _samples(values: ArrayLike, axis: int) -> NDArray[np.float64]:
    samples = np.moveaxis(np.atleast_1d(np.asarray(values, dtype=np.float64)), axis, 0)
    require(len(samples), "there are no values to summarise: give at least one")
    require(np.isfinite(samples).all(), "a value to summarise is NaN or infinite: leave that run out or repeat it")
    return samples
