import numpy as np
import pytest

from rl.errors import UsageError
from rl.eval.statistics import bootstrap_interval, interquartile_mean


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
