"""An evaluation in one line, and one more for each group."""

import statistics
from collections.abc import Mapping
from typing import Any

from rl.eval.statistics import as_text


def summary(result: Mapping[str, Any]) -> str:
    if "groups" not in result:
        return _of_one_policy(result)
    count = len(result["episode_lengths"])
    lines = [f"{count} game{'s' * (count > 1)}, mean length {result['mean_length']:.1f}"]
    for name, own in result["groups"].items():
        lines.append(f"  {name}: {'never played' if own['mean_reward'] is None else _of_one_policy(own)}")
    return "\n".join(lines)


def _of_one_policy(result: Mapping[str, Any]) -> str:
    rewards = [reward for reward in result["episode_rewards"] if reward is not None]
    parts = [
        f"mean return {as_text(result['mean_reward'])} +/- {as_text(statistics.pstdev(rewards))} "
        f"over {len(rewards)} episode{'s' * (len(rewards) > 1)}"
    ]
    if "mean_length" in result:
        parts.append(f"mean length {result['mean_length']:.1f}")
    if "team_rewards" in result:
        returns = result.get("mean_agent_rewards", {})
        parts[0] = parts[0].replace("mean return", "mean return per agent")
        parts.append(f"team return {as_text(result['mean_team_reward'])}")
        each = [f"{agent} {as_text(value)}" for agent, value in returns.items()]
        parts += each if len(each) <= 10 else ["each agent's with --json"]
    if "success_rate" in result:
        parts.append(f"success rate {result['success_rate']:.0%}")
    for key, mean in result.get("mean_info", {}).items():
        parts.append(f"{key} {mean:{'.4g' if abs(mean) < 1000 else '.0f'}}")
    return ", ".join(parts)
