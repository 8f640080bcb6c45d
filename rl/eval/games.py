"""Plays whole games of a multi-agent environment, and reports each agent's return and the team's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rl.data.collect.collector import Collector
from rl.data.collect.episodes import Episode, snapshot
from rl.envs.multi_agent.groups import Groups
from rl.envs.vector.base import Info
from rl.eval.seating import groups_in


@dataclass
class _Score:
    length: int = 0
    returns: dict[str, float] = field(default_factory=dict)  # an agent that comes back adds to its own
    last_infos: dict[str, Info] = field(default_factory=dict)
    infos: list[dict[str, Info]] = field(default_factory=list)


def play_games(
    collector: Collector,
    count: int,
    copies: int,
    save_info: bool,
    on_frame: Callable[[], None] | None,
    after_step: Callable[[int], None],
) -> dict[str, Any]:
    """Game i is played by copy i % `copies`. `after_step` gets the length of the longest game under way."""
    agents, scores = collector.env.properties.agents, [_Score() for _ in range(count)]
    next_game = {copy: copy for copy in range(min(copies, count))}
    while next_game:
        if on_frame and collector.is_over(0):
            collector.start([0])
            on_frame()
        collector.episodes = []
        step = collector.step([lane for copy in next_game for lane in collector.lanes_of(copy)])
        for lane, reward in [*collector.idle_rewards.items(), *((own.lane, own.reward) for own in collector.episodes)]:
            returns, agent = scores[next_game[lane // len(agents)]].returns, agents[lane % len(agents)]
            returns[agent] = returns.get(agent, 0.0) + reward
        for episode in collector.episodes:
            scores[next_game[episode.lane // len(agents)]].last_infos[agents[episode.lane % len(agents)]] = episode.info
        for copy, index in list(next_game.items()):
            scores[index].length += 1
            if save_info:
                named = zip(agents, collector.lanes_of(copy), strict=True)
                scores[index].infos.append({name: snapshot(step.infos[i]) for name, i in named if i in step.lanes})
            if collector.is_over(copy):
                next_game[copy] = index + copies
        next_game = {copy: index for copy, index in next_game.items() if index < count}
        after_step(max((scores[index].length for index in next_game.values()), default=0))
    result = _results(scores, agents, groups_in(collector))
    return {**result, "info": [score.infos for score in scores]} if save_info else result


def results_of_games(games: list[list[Episode]], agents: tuple[str, ...], groups: Groups) -> dict[str, Any]:
    """For games in which each agent has one episode."""
    scores = []
    for episodes in games:
        named = {agents[episode.lane % len(agents)]: episode for episode in episodes}
        returns, infos = ({name: getattr(own, key) for name, own in named.items()} for key in ("reward", "info"))
        scores.append(_Score(max(episode.length for episode in episodes), returns, infos))
    return _results(scores, agents, groups)


def _results(scores: list[_Score], agents: tuple[str, ...], groups: Groups) -> dict[str, Any]:
    """Groups may be opposing sides, so nothing is added up across them."""
    lengths = [score.length for score in scores]
    by_agent = {agent: [score.returns.get(agent) for score in scores] for agent in agents}
    result: dict[str, Any] = {"episode_lengths": lengths, "mean_length": fmean(lengths)}
    result |= (
        {"groups": {name: _of_team(scores, own) for name, own in groups.items()}}
        if groups
        else _of_team(scores, agents)
    )
    means = {agent: mean for agent, values in by_agent.items() if (mean := _mean(values)) is not None}
    return result | {"agent_rewards": by_agent, "mean_agent_rewards": means}


def _of_team(scores: list[_Score], agents: tuple[str, ...]) -> dict[str, Any]:
    """With None for a game that none of them took part in."""
    returns = [[score.returns[agent] for agent in agents if agent in score.returns] for score in scores]
    rewards, team = ([join(own) if own else None for own in returns] for join in (fmean, math.fsum))
    result: dict[str, Any] = {"episode_rewards": rewards, "mean_reward": _mean(rewards)}
    result |= {"team_rewards": team, "mean_team_reward": _mean(team)}
    infos = [score.last_infos[agent] for score in scores for agent in agents if agent in score.last_infos]
    if any("is_success" in info for info in infos):
        result["success_rate"] = fmean(float(info.get("is_success", 0)) for info in infos)
    return result


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
