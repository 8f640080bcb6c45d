"""Ranks groups by their scores, and says in words how sure that is."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rl.eval.statistics import (
    Tasks,
    as_text,
    interquartile_mean,
    probability_of_improvement,
    rank_test,
    stratified_interval,
)

SIGNIFICANCE = 0.05
MOST_FOR_ALL_PAIRS, MOST_NAMED = 5, 3  # groups
FEWEST_FOR_AN_INTERVAL = 5  # runs; with fewer, a bootstrap's is much too narrow


@dataclass(frozen=True)
class Standing:
    name: str
    runs: int
    iqm: float
    interval: tuple[float, float] | None
    """None for one run an environment."""

    @property
    def interval_text(self) -> str:
        return " to ".join(map(as_text, self.interval)) if self.interval else ""


@dataclass(frozen=True)
class Pair:
    first: str
    second: str
    probability: float
    """That a run of the first beats one of the second."""
    interval: tuple[float, float]
    p_value: float
    """Multiplied by the number of pairs of groups."""
    outcome: str
    """One of: better, worse, can't tell, too few seeds."""


@dataclass(frozen=True)
class Ranking:
    """Best first. Over several environments, scores are scaled so that each one's worst run has 0, and its best 1."""

    environments: list[str]
    groups: list[Standing]
    pairs: list[Pair]
    """All of them, or with many groups, those of the first."""
    verdict: str

    @property
    def title(self) -> str:
        count = len(self.environments)
        return (
            self.environments[0] if count == 1 else f"All {count} environments, scaled from 0 (worst run) to 1 (best)"
        )

    def tables(self) -> list[list[list[str]]]:
        groups = [[own.name, str(own.runs), as_text(own.iqm), own.interval_text] for own in self.groups]
        pairs = []
        for own in self.pairs:
            interval = (
                "" if own.outcome == "too few seeds" else "{:.0%} to {:.0%}".format(*own.interval)
            )  # or it looks sure
            pairs.append(
                [own.first, own.second, f"{own.probability:.0%}", interval, f"{own.outcome} (p = {own.p_value:.2g})"]
            )
        tables = [[["group", "runs", "IQM", "95% interval"], *groups]]
        return tables + [[["group", "beats", "probability", "95% interval", "verdict"], *pairs]] * bool(pairs)


def scaled(scores: Mapping[str, Tasks], minimize: bool) -> dict[str, Tasks]:
    """Each environment's worst run becomes 0, and its best 1."""
    pooled = [np.concatenate(own) for own in zip(*scores.values(), strict=True)]
    ends = [(own.max(), own.min()) if minimize else (own.min(), own.max()) for own in pooled]
    return {
        name: [
            (own - worst) / (best - worst) if best != worst else np.ones_like(own)
            for own, (worst, best) in zip(tasks, ends, strict=True)
        ]
        for name, tasks in scores.items()
    }


def rank(scores: Mapping[str, Tasks], environments: Sequence[str], metric: str, minimize: bool) -> Ranking:
    """Each group has an array of scores for each of the environments."""
    if len(environments) > 1:
        scores, minimize = scaled(scores, minimize), False
    sign, standings = -1 if minimize else 1, []
    for name, tasks in scores.items():
        pooled = np.concatenate(tasks)
        interval = stratified_interval(tasks) if len(pooled) > len(tasks) else None
        standings.append(Standing(name, len(pooled), float(interquartile_mean(pooled)), interval))
    standings.sort(key=lambda own: -sign * own.iqm)
    names = [own.name for own in standings]
    everyone = list(itertools.combinations(names, 2))  # all count, since the data chose which group is first
    shown = everyone if len(names) <= MOST_FOR_ALL_PAIRS else everyone[: len(names) - 1]
    signed = {name: [sign * own for own in tasks] for name, tasks in scores.items()}
    pairs = [_pair(first, second, signed, len(everyone)) for first, second in shown]
    verdict = _verdict(standings, pairs[: len(names) - 1], len(environments), metric)
    return Ranking(list(environments), standings, pairs, verdict)


def _pair(first: str, second: str, scores: Mapping[str, Tasks], tests: int) -> Pair:
    ours, theirs = scores[first], scores[second]
    probability, interval = probability_of_improvement(ours, theirs)
    p_value = min(tests * rank_test(ours, theirs), 1.0)
    if not _can_tell([(len(a), len(b)) for a, b in zip(ours, theirs, strict=True)], tests):
        outcome = "too few seeds"
    else:
        outcome = "can't tell" if p_value > SIGNIFICANCE else "better" if probability > 0.5 else "worse"
    return Pair(first, second, probability, interval, p_value, outcome)


def _can_tell(sizes: Sequence[tuple[int, int]], tests: int) -> bool:
    """Whether it would be significant if every run of one group beat every run of the other."""
    return math.prod(math.comb(n + m, n) for n, m in sizes) >= 2 * tests / SIGNIFICANCE


def _verdict(standings: Sequence[Standing], pairs: Sequence[Pair], envs: int, metric: str) -> str:
    """`pairs` are those of the first group."""
    first = standings[0]
    if not pairs:
        spread = f" (95% interval {first.interval_text})"
        if first.runs < FEWEST_FOR_AN_INTERVAL:
            spread = ", which are too few for a reliable interval"
        source = f"the interquartile mean of {first.runs} runs{spread}" if first.runs > 1 else "from one run"
        return f"{first.name}: {metric} {as_text(first.iqm)}, {source}."
    others = {
        outcome: [pair.second for pair in pairs if pair.outcome == outcome] for outcome in {p.outcome for p in pairs}
    }
    sentences = []
    if better := others.get("better"):
        odds = f": one of its runs beats one of the other's with probability {pairs[0].probability:.0%}"
        sentences.append(f"{first.name} is better than {_listed(better)}{odds * (len(pairs) == 1)}.")
    if worse := others.get("worse"):
        sentences.append(
            f"{first.name} has the best interquartile mean, but most of its runs lose to {_listed(worse)}."
        )
    if close := others.get("can't tell"):
        sentences.append(
            f"{first.name} comes first, but these seeds can't tell it from {_listed(close)}: that may be chance, "
            "and more seeds could settle it."
        )
    if few := others.get("too few seeds"):
        needed = next(n for n in itertools.count(1) if _can_tell([(n, n)] * envs, math.comb(len(standings), 2)))
        sentences.append(
            f"There are too few seeds to tell {first.name} from {_listed(few)}: even the clearest difference takes "
            f"{needed} in each group{' on each environment' * (envs > 1)}."
        )
    return " ".join(sentences)


def _listed(names: Sequence[str]) -> str:
    if len(names) > MOST_NAMED:
        return f"{len(names)} other groups"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
