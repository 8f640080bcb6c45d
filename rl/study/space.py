"""Which settings a search tries, and over which values."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl.common.settings import LinearSchedule, Schedule, checked, our_name, setting_to_json
from rl.common.validation import require, suggest
from rl.errors import UsageError

# By name, so that they serve every algorithm that has the setting. Each is around the value that the run would have.
TIMES_EITHER_WAY = {"lr": 10, "tau": 5, "noise_std": 3, "beta": 5}
DOUBLINGS_EITHER_WAY = {"rollout_length": 3, "batch_size": 2, "epochs": 1, "target_period": 2}
CHOICES: dict[str, list[Any]] = {
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "lambda_": [0.8, 0.9, 0.95, 0.98, 1.0],
    "entropy_coef": [0.0, 0.001, 0.01, 0.03],
    "clip_range": [0.1, 0.2, 0.3],
    "norm_rewards": [False, True],
    "n_step": [1, 3, 5],
    "target_entropy_share": [0.1, 0.3, 0.5, 0.7],
    "expectile": [0.6, 0.7, 0.8, 0.9],
}
MOST_EXTRA_STEPS = 1.1  # times those of another run, for a fair comparison


@dataclass(frozen=True)
class Range:
    """On a log scale if it spans a factor of 9 or more."""

    low: float
    high: float

    def distribution(self, distributions: Any) -> Any:
        kind = (
            distributions.IntDistribution
            if type(self.low) is type(self.high) is int
            else distributions.FloatDistribution
        )
        return kind(self.low, self.high, log=0 < 9 * self.low <= self.high * 1.01)

    def value(self, drawn: float, default: Any) -> Any:
        """Where the `default` is a schedule, this is its start, and it keeps its shape."""
        digits = 3 + int(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low)))  # as for 0.999..1
        number = drawn if type(drawn) is int else min(max(float(f"{drawn:.{digits}g}"), self.low), self.high)
        if not (schedule := _schedule_in(default)):
            return number
        end, after = (
            None if value is None else float(f"{value * number / schedule.start:.3g}")
            for value in (schedule.end, schedule.after)
        )
        return setting_to_json(LinearSchedule(number, end or 0.0, schedule.steps, after))

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


@dataclass(frozen=True)
class Choices:
    """Numbers are drawn by their place in the order, so that the search knows which are neighbours."""

    values: list[Any]

    def distribution(self, distributions: Any) -> Any:
        if all(type(value) in (int, float) for value in self.values):
            return distributions.IntDistribution(0, len(self.values) - 1)
        return distributions.CategoricalDistribution(range(len(self.values)))

    def value(self, drawn: int, default: Any) -> Any:
        return self.values[drawn]

    def __str__(self) -> str:
        return ",".join(" ".join(map(str, each)) if isinstance(each, list) else str(each) for each in self.values)


def default_space(config: Mapping[str, Any], lane_steps: float) -> dict[str, Range | Choices]:
    """For a run's stored config, and its budget for each lane."""

    def steps_taken(rollout_length: float) -> float:
        return math.ceil(lane_steps / rollout_length) * rollout_length

    space: dict[str, Range | Choices] = {}
    for name, stored in config.items():
        value = schedule.start if (schedule := _schedule_in(stored)) else stored
        if type(value) not in (int, float, bool):
            continue
        if name in TIMES_EITHER_WAY and value > 0 and (name != "tau" or value <= 0.2):  # else the target is a copy
            space[name] = Range(*(float(f"{value * TIMES_EITHER_WAY[name] ** power:.3g}") for power in (-1, 1)))
        elif name in DOUBLINGS_EITHER_WAY:
            reach = DOUBLINGS_EITHER_WAY[name]
            values = {max(round(value * 2.0**power), min(value, 2)) for power in range(-reach, reach + 1)}
            if name == "rollout_length":  # a run ends its last rollout, so a long one would win by taking more steps
                values = {each for each in values if steps_taken(each) <= MOST_EXTRA_STEPS * steps_taken(value)}
            space[name] = Choices(sorted(values))
        elif name in CHOICES and not schedule:
            space[name] = Choices(sorted({value, *CHOICES[name]}))
    return space


def given_space(search: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Range | Choices]:
    """Each value is `"LOW..HIGH"`, a list of choices, or those as text with commas. `kinds` are the settings' types."""
    space: dict[str, Range | Choices] = {}
    for key, given in search.items():
        name = "lambda_" if key == "lambda" else key.replace("-", "_")
        require(name in kinds, f"there is no setting {key!r} to search: {suggest(our_name(name, kinds), kinds)}")
        require(name not in space, f"{name} is searched twice, in two spellings: delete one")
        is_range = isinstance(given, str) and ".." in given
        parts = re.split(r"\.\.|,", given) if isinstance(given, str) else given
        usage = f"the search of {name} can't be {given!r}: write LOW..HIGH, or two or more choices, with decimal points"
        require(isinstance(parts, list) and (len(parts) == 2 if is_range else len(parts) > 1), usage)
        values = [setting_to_json(checked(name, part, kinds[name], parse=True)) for part in parts]
        are_numbers = all(type(value) in (int, float) for value in values)
        require(not is_range or (are_numbers and values[0] < values[1]), usage)
        space[name] = Range(*values) if is_range else Choices(sorted({*values}) if are_numbers else values)
    return space


def _schedule_in(stored: Any) -> LinearSchedule | None:
    try:
        schedule = checked("", stored, Schedule, parse=True)
    except UsageError:
        return None
    return schedule if isinstance(schedule, LinearSchedule) and schedule.start else None
