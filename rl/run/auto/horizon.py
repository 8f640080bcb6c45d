"""Signs in the data that the usual discount is too short-sighted. Each function takes the rewards of whole episodes."""

import numpy as np

from rl.common.tree import Array

USUAL_GAMMA, USUAL_HORIZON = 0.99, 100
FEWEST_EPISODES = 6


def discount_misleads(episodes: list[Array]) -> bool:
    """Whether the episodes with the higher discounted returns have the lower returns, as when saving pays late."""
    totals = np.array([rewards.sum() for rewards in episodes])
    discounted = np.array([rewards @ USUAL_GAMMA ** np.arange(len(rewards)) for rewards in episodes])
    if len(episodes) < FEWEST_EPISODES or not (totals.std() and discounted.std()):
        return False
    return bool(np.corrcoef(totals, discounted)[0, 1] < -2 / len(episodes) ** 0.5)


def gains_fade(learned: list[Array], random: list[Array]) -> bool:
    """Whether a policy beats random play within the horizon and hardly after it, as when it uses up a resource."""
    rates = [
        np.array([(r[:USUAL_HORIZON].mean(), r[USUAL_HORIZON:].mean()) for r in side if len(r) >= 2 * USUAL_HORIZON])
        for side in (learned, random)
    ]
    if min(map(len, rates)) < 3 or 2 * len(rates[0]) < len(learned):
        return False
    early, late = rates[0].mean(0) - rates[1].mean(0)
    early_error = sum(side[:, 0].var(ddof=1) / len(side) for side in rates) ** 0.5
    return bool(early > 2 * early_error and late < early / 4)
