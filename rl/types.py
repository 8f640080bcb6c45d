"""Annotations for an algorithm of your own. A config checks each field against its annotation when it is made."""

from rl.common.settings import Count, Decay, Fraction, Natural, NonNegative, Positive, PositiveFraction, Schedule
from rl.common.tree import Batch, Tree

__all__ = [
    "Batch",
    "Count",
    "Decay",
    "Fraction",
    "Natural",
    "NonNegative",
    "Positive",
    "PositiveFraction",
    "Schedule",
    "Tree",
]
