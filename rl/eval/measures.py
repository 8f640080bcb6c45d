"""The user's own measures in an evaluation, and the names of what a run can be judged by."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from rl.data.collect.measures import SUM, as_number, keys_of, measure_of, value_in
from rl.envs.vector.base import Info, VecEnv
from rl.errors import UsageError

# Each has its name in an evaluation's result, and its column of the training episodes in metrics.csv.
BUILT_IN_METRICS = {
    "return": ("mean_reward", "episode_reward"),
    "length": ("mean_length", "episode_length"),
    "success_rate": ("success_rate", "success_rate"),
    "team_return": ("mean_team_reward", ""),
}


def info_keys_of(env: VecEnv, asked: Iterable[str] = ()) -> list[str]:
    """Those that the environment declares, and those `asked` for."""
    return list(dict.fromkeys([*env.metadata.get("info_keys", ()), *([asked] if isinstance(asked, str) else asked)]))


def info_results(infos: Sequence[Info], keys: Iterable[str]) -> dict[str, Any]:
    """Each episode's value of the `keys` that are numbers, or None where it has none, and their means."""
    numbers = {key: [as_number(measure_of(info, key)) for info in infos] for key in keys}
    values = {key: [each if math.isfinite(each) else None for each in column] for key, column in numbers.items()}
    known = {key: [each for each in column if each is not None] for key, column in values.items()}
    means = {key: fmean(column) for key, column in known.items() if column}
    return {"episode_info": {key: values[key] for key in means}, "mean_info": means} if means else {}


def missing_keys(env: VecEnv, keys: Iterable[str], infos: Sequence[Info]) -> list[str]:
    """Those that no episode's info has. A key that the environment declares may be rare."""
    declared = info_keys_of(env)
    undeclared = (key for key in keys if key not in declared and key.removeprefix(SUM) not in declared)
    return [key for key in undeclared if all(value_in(info, key) is None for info in infos)]


class MissingKey(UsageError):
    """An info key that was asked for never appeared."""

    @classmethod
    def of(cls, key: str, infos: Sequence[Info]) -> "MissingKey":
        found = sorted({name for info in infos for name in keys_of(info) if not name.startswith(SUM)})
        return cls(
            f"the info key {key.removeprefix(SUM)!r} never appeared {'in' if key.startswith(SUM) else 'at the end of'} "
            f"{len(infos)} episode{'s' * (len(infos) > 1)}, whose last infos have {', '.join(found) or 'no keys'}: "
            "choose another, or if it is only rare, list it in the environment's metadata['info_keys']"
        )


def evaluation_figures(result: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's means, as columns of metrics.csv."""
    figures = {evaluation_column(metric): result[key] for metric, (key, _) in BUILT_IN_METRICS.items() if key in result}
    for name, own in result.get("groups", {}).items():
        figures |= {f"{name}/{key}": value for key, value in evaluation_figures(own).items() if value is not None}
    return figures | {f"eval_info_{key}": mean for key, mean in result.get("mean_info", {}).items()}


def is_group_return(metric: str) -> bool:
    """Such a metric goes by the name of its column, as in prey/eval_reward."""
    return metric.endswith("/eval_reward")


def evaluation_column(metric: str) -> str:
    if is_group_return(metric):
        return metric
    return "eval_" + (
        BUILT_IN_METRICS[metric][0].removeprefix("mean_") if metric in BUILT_IN_METRICS else f"info_{metric}"
    )


def training_column(metric: str) -> str:
    return BUILT_IN_METRICS[metric][1] if metric in BUILT_IN_METRICS else f"info_{metric}"
