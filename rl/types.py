"""Annotations for an algorithm of your own. A config checks each field against its annotation when it is made."""

from rl._settings import Count, Fraction, Natural, NonNegative, Positive, PositiveFraction, Schedule
from rl._tree import Batch, Tree

__all__ = ["Batch", "Count", "Fraction", "Natural", "NonNegative", "Positive", "PositiveFraction", "Schedule", "Tree"]
