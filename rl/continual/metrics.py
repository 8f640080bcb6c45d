"""The measures of a sequence, as the COOM benchmark defines them (Tomilin et al., 2023)."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypeAlias

Scores: TypeAlias = Sequence[Sequence[Sequence[float]]]
"""`scores[k][i]` has the evaluations of task i, in order, while task k trained. There is one for each i <= k."""


def final_performance(scores: Scores) -> float:
    """The mean over the tasks of the last evaluation."""
    return fmean(evaluations[-1] for evaluations in scores[-1])


def average_performance(scores: Scores) -> float:
    """The mean over all pairs i <= k of task i's mean while task k trained. So early tasks count more."""
    return fmean(fmean(evaluations) for period in scores for evaluations in period)


def forgetting(scores: Scores) -> float | None:
    """How much the tasks but the last have lost since their own training ended, on average. It can be negative."""
    losses = [scores[task][task][-1] - scores[-1][task][-1] for task in range(len(scores) - 1)]
    return fmean(losses) if losses else None


def forward_transfer(in_sequence: Sequence[float], alone: Sequence[float], *, is_success: bool) -> float | None:
    """From each task's mean over its own training, with A and B their means: (A - B) / (1 - B).

    Returns have no ceiling, so for them it is A - B. None if learning alone left nothing to gain.
    """
    gain, room = fmean(in_sequence) - fmean(alone), 1 - fmean(alone) if is_success else 1.0
    return gain / room if room > 0 else None
