"""A profile's rules, such as `boss <= 0.005 and not loading`. They are parsed, never run as code."""

import operator
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rl.common.validation import require, suggest
from rl.errors import UsageError

# A bar reads as the share that is filled; a text reads as whether it is on the screen.
Readings = Mapping[str, float | bool]

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CLAUSE = re.compile(r"(not )?(\w+)(?: ?([<>]=?) ?([0-9]+\.?[0-9]*|\.[0-9]+))?")


@dataclass(frozen=True)
class _Clause:
    name: str
    negated: bool
    comparison: str | None
    level: float

    def holds(self, readings: Readings) -> bool:
        value = readings[self.name]
        result = _COMPARISONS[self.comparison](value, self.level) if self.comparison else value
        return bool(result) != self.negated


@dataclass(frozen=True)
class Condition:
    """Holds when every clause of any one alternative does."""

    source: str
    alternatives: tuple[tuple[_Clause, ...], ...]

    def holds(self, readings: Readings, newer_bars: Readings | None = None) -> bool:
        """Each alternative is judged on one frame: on `newer_bars` if it needs no text, else on `readings`.

        Mixing the two would take a boss bar that has just vanished, beside a name read earlier, for a win.
        """
        for clauses in self.alternatives:
            seen = newer_bars if newer_bars and all(clause.comparison for clause in clauses) else readings
            if all(clause.holds(seen) for clause in clauses):
                return True
        return False


ALWAYS = Condition("always", ((),))
NEVER = Condition("never", ())


def parse_condition(source: str, bars: Collection[str], texts: Collection[str]) -> Condition:
    source = " ".join(source.split())
    alternatives = tuple(
        tuple(_parse_clause(clause, bars, texts) for clause in alternative.split(" and "))
        for alternative in source.split(" or ")
    )
    return Condition(source, alternatives)


def _parse_clause(clause: str, bars: Collection[str], texts: Collection[str]) -> _Clause:
    match = _CLAUSE.fullmatch(clause)
    if not match:
        raise UsageError(
            f"can't read {clause!r}: write `TEXT`, `not TEXT` or `BAR < 0.5` (also <=, >, >=), joined by `and` or `or`"
        )
    negation, name, comparison, level = match.groups()
    if name in bars:
        require(comparison, f"{name} is a bar: compare it, as in `{name} < 0.5`")
        require(float(level) <= 1, f"{level} is more than a full bar: give a share from 0 to 1")
    elif name in texts:
        require(not comparison, f"{name} is a text: write `{name}` or `not {name}`")
    else:
        known = [*bars, *texts]
        raise UsageError(f"no bar or text is named {name!r}: {suggest(name, known) if known else 'add one'}")
    return _Clause(name, bool(negation), comparison, float(level or 0))
