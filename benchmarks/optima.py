"""The best expected returns of the suite's environments that can be solved exactly.

python -m benchmarks.optima
"""

import copy
import functools
from collections import deque

import numpy as np

from benchmarks.suite_tasks import TASKS, make


def from_table(name: str) -> float:
    """By dynamic programming, backwards from the time limit."""
    env = make(name)
    table = env.unwrapped.P
    values = np.zeros(len(table))
    for _ in range(env.spec.max_episode_steps):
        values = np.array(
            [
                max(sum(p * (r + values[to] * (not ends)) for p, to, r, ends in outcomes) for outcomes in row.values())
                for row in table.values()
            ]
        )
    return float(values @ env.unwrapped.initial_state_distrib)


def blackjack() -> float:
    """An endless deck, where a natural wins unless the dealer has one too."""
    cards = [*range(1, 11), 10, 10, 10]

    def total(hard, has_ace):
        return hard + 10 if has_ace and hard <= 11 else hard

    @functools.cache
    def stick(mine, hard, has_ace):
        if (dealer := total(hard, has_ace)) < 17:
            return np.mean([stick(mine, hard + card, has_ace or card == 1) for card in cards])
        return 1 if dealer > 21 else np.sign(mine - dealer)

    @functools.cache
    def best(hard, has_ace, shown):
        if hard > 21:
            return -1
        hit = np.mean([best(hard + card, has_ace or card == 1, shown) for card in cards])
        return max(hit, stick(total(hard, has_ace), shown, shown == 1))

    def dealt(first, second, shown):
        if {first, second} == {1, 10}:
            return np.mean([{shown, card} != {1, 10} for card in cards])
        return best(first + second, 1 in (first, second), shown)

    return float(np.mean([dealt(first, second, shown) for first in cards for second in cards for shown in cards]))


def tictactoe() -> float:
    """From either seat, against random moves."""
    lines = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]

    @functools.cache
    def value(mine, theirs, is_my_turn):
        free = set(range(9)) - mine - theirs
        if (result := any(line <= mine for line in lines) - any(line <= theirs for line in lines)) or not free:
            return result
        if is_my_turn:
            return max(value(mine | {cell}, theirs, False) for cell in free)
        return np.mean([value(mine, theirs | {cell}, True) for cell in free])

    return float(np.mean([value(frozenset(), frozenset(), is_first) for is_first in (True, False)]))


def shortest_paths(name: str, layouts: int = 30) -> float:
    """Minigrid pays more for fewer steps, so breadth-first search finds the best return."""

    def search(world):
        queue, seen = deque([world]), {world.hash()}
        while True:
            before = queue.popleft()
            for action in 0, 1, 2, 3, 5:  # turn, turn, walk, pick up, open
                world = copy.deepcopy(before)
                _, reward, terminated, *_ = world.step(action)
                if reward:
                    return reward
                if not terminated and world.hash() not in seen:
                    seen.add(world.hash())
                    queue.append(world)

    world, returns = make(name).unwrapped, []
    world.observation_space = world.action_space = None  # slow to copy
    for seed in range(layouts):
        world.reset(seed=seed)
        returns.append(search(world))
    return float(np.mean(returns))


def navigation(worlds: int = 4096) -> float:
    """Every agent is paid for all the distance that any of them closes."""
    import vmas

    env = vmas.make_env(TASKS["navigation"].env, worlds, seed=0)
    return float(sum((agent.state.pos - agent.goal.state.pos).norm(dim=1) for agent in env.agents).mean())


if __name__ == "__main__":
    optima = {name: from_table(name) for name in ("frozenlake", "frozenlake8x8")}
    optima |= {name: shortest_paths(name) for name in ("lava-gap", "door-key")}
    print(optima | {"blackjack": blackjack(), "tictactoe": tictactoe(), "navigation": navigation()})
