import numpy as np
import pytest

from rl.errors import UsageError
from rl.eval.statistics import (
    bootstrap_interval,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
    rank_test,
    stratified_interval,
)


def test_interquartile_mean_drops_the_outer_quarters():
    assert interquartile_mean([1000, 3, 4, -50, 5, 8, 0, 9]) == 5
    assert interquartile_mean([1, 2, 6]) == 3
    assert interquartile_mean([[0, 1, 3, 99], [7, 5, -9, 8]], axis=1).tolist() == [2, 6]


def test_the_interval_is_seeded_and_as_wide_as_theory_says():
    values = np.random.default_rng(0).normal(size=900)
    low, high = bootstrap_interval(values)
    assert low < interquartile_mean(values) < high
    # For normal data the interquartile mean has a standard error of 1.093 / sqrt(n).
    assert high - low == pytest.approx(2 * 1.96 * 1.093 / 30, rel=0.15)
    assert bootstrap_interval(values) == (low, high) != bootstrap_interval(values, seed=1)


def test_each_column_has_its_own_interval():
    low, high = bootstrap_interval([[0, 5], [10, 5]])
    assert (low.tolist(), high.tolist()) == ([0, 5], [10, 5])


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([], {}, "no values"),
        ([1, np.nan], {}, "NaN"),
        ([1], {"confidence": 95}, "between 0 and 1"),
        ([1, np.inf], {}, "infinite"),
        ([1], {"resamples": 0.5}, "whole number"),
    ],
)
def test_bad_input(values, options, message):
    with pytest.raises(UsageError, match=message):
        bootstrap_interval(values, **options)


OURS = np.round(np.sin(np.arange(30.0).reshape(10, 3) * 1.7) + np.array([0, 0.5, 1]), 1)
THEIRS = np.round(np.cos(np.arange(24.0).reshape(8, 3) * 2.3) * 0.8 + np.array([0, 0.2, 0.5]), 1)


def test_the_figures_of_rliable():
    """From rliable 1.2.0 on these runs and tasks. Intervals agree as far as two random resamplings do."""
    assert interquartile_mean(OURS.ravel()) == pytest.approx(0.48125)
    assert stratified_interval(list(OURS.T)) == pytest.approx((0.15, 0.8125), abs=0.01)
    probability, interval = probability_of_improvement(list(OURS.T), list(THEIRS.T))
    assert probability == pytest.approx(0.6020833333) and interval == pytest.approx((0.4521, 0.7521), abs=0.015)
    assert performance_profile(list(OURS.T), np.array([0, 0.5, 1])) == pytest.approx([19 / 30, 13 / 30, 8 / 30])


def test_the_rank_test_with_ties_and_tasks():
    """The first two are SciPy's: every permutation, and the normal approximation."""
    assert rank_test([OURS[:6, 2]], [THEIRS[:6, 2]]) == pytest.approx(0.9069264069)
    assert rank_test([np.tile(OURS.ravel(), 2)], [THEIRS.ravel()]) == pytest.approx(0.2280610528)
    high, low = [np.array([3.0, 4]), np.array([30.0, 40])], [np.array([1.0, 2]), np.array([10.0, 20])]
    assert rank_test(high, low) == pytest.approx(2 / 36)
