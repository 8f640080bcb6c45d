"""Summaries of results over seeds that one lucky or failed run can't dominate."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rl.common.settings import Count, Natural, checked
from rl.common.validation import require

Tasks: TypeAlias = Sequence[NDArray[np.float64]]
"""For each task, the scores of its runs."""
MOST_EXACT = 60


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


def stratified_interval(tasks: Tasks, *, resamples: int = 50_000, seed: int = 0) -> tuple[float, float]:
    """A 95% interval for the interquartile mean of all scores, from resampling the runs within each task."""
    generator, estimates = np.random.default_rng(seed), []
    chunk = max(1, 1_000_000 // sum(map(len, tasks)))
    for done in range(0, resamples, chunk):
        picks = [generator.choice(scores, (min(chunk, resamples - done), len(scores))) for scores in tasks]
        estimates.append(interquartile_mean(np.hstack(picks), axis=1))
    return _middle_95(np.concatenate(estimates))


def probability_of_improvement(
    first: Tasks, second: Tasks, *, resamples: int = 2000, seed: int = 0
) -> tuple[float, tuple[float, float]]:
    """How often a run of `first` beats one of `second` on a task, with ties as half, and its 95% interval."""
    generator, shares, resampled = np.random.default_rng(seed), [], []
    for ours, theirs in zip(first, second, strict=True):
        wins = (1 + np.sign(np.subtract.outer(ours, theirs))) / 2
        left, right = (generator.multinomial(size, [1 / size] * size, resamples) / size for size in wins.shape)
        shares.append(wins.mean())
        resampled.append(((left @ wins) * right).sum(1))
    return float(np.mean(shares)), _middle_95(np.mean(resampled, axis=0))


def performance_profile(tasks: Tasks, levels: NDArray[np.float64]) -> NDArray[np.float64]:
    """The share of runs above each level, averaged over the tasks."""
    return np.asarray(np.mean([(scores[:, None] > levels).mean(0) for scores in tasks], axis=0))


def rank_test(first: Tasks, second: Tasks) -> float:
    """The two-sided p-value of the Mann-Whitney test, with the runs shuffled only within each task.

    Unlike a bootstrap interval it is right for a few runs. It is exact, also with ties, up to `MOST_EXACT` runs a task.
    """
    ranks = [_doubled_ranks(np.concatenate(pair)) for pair in zip(first, second, strict=True)]
    sizes = [(len(ours), len(theirs)) for ours, theirs in zip(first, second, strict=True)]
    expected = sum(n * (n + m + 1) for n, m in sizes)
    distance = abs(sum(int(own[:n].sum()) for own, (n, _) in zip(ranks, sizes, strict=True)) - expected)
    if max(map(len, ranks)) > MOST_EXACT:
        variance = sum(n * m / (n + m - 1) * own.var() for own, (n, m) in zip(ranks, sizes, strict=True))
        return math.erfc(max(distance - 1, 0) / math.sqrt(2 * variance)) if variance else 1.0
    chances = functools.reduce(np.convolve, [_subset_sums(own, n) for own, (n, _) in zip(ranks, sizes, strict=True)])
    return min(float(chances[abs(np.arange(len(chances)) - expected) >= distance].sum()), 1.0)


def _doubled_ranks(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """Doubled, so that the mean rank of equal values is a whole number."""
    ordered = np.sort(values)
    return np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right") + 1


def _subset_sums(ranks: NDArray[np.int64], size: int) -> NDArray[np.float64]:
    """The chance of each sum of `size` of the ranks, drawn at random."""
    ways = np.zeros((size + 1, ranks.sum() + 1))
    ways[0, 0] = 1
    for rank in ranks:
        ways[1:, rank:] += ways[:-1, :-rank].copy()
    return np.asarray(ways[size] / ways[size].sum())


def _middle_95(estimates: NDArray[np.float64]) -> tuple[float, float]:
    low, high = np.quantile(estimates, [0.025, 0.975])
    return float(low), float(high)
