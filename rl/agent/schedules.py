"""The value now of a setting that may be a schedule."""

import functools
import math
from collections.abc import Callable
from typing import Any

from rl.agent.core import AnyCore
from rl.common.schedule_values import held_to_range
from rl.common.settings import Schedule, schedule_bounds
from rl.common.validation import require
from rl.compiling.numbers import Number, changing, constant, lifted, this_thread

_bounds: Callable[[type, str], tuple[float, float]] = functools.cache(schedule_bounds)


def current_value(agent: AnyCore, setting: float | Schedule) -> float:
    if isinstance(setting, Number):  # an attribute that is being recorded already
        return setting
    if not callable(setting):
        value: float = constant(setting)
    elif this_thread.recording is None or (_names_of(agent, setting) and this_thread.recording.can_run_first(setting)):
        value = changing(lambda: _held(agent, setting, setting(agent.steps - agent.schedule_start)))
    else:  # it may read the step's own values, so it is recorded with the step
        steps = changing(lambda: agent.steps - agent.schedule_start)
        value = lifted(functools.partial(_held, agent, setting))(setting(steps))
    return value


def _names_of(agent: AnyCore, schedule: Schedule) -> list[str]:
    return [name for name, setting in vars(agent.config).items() if setting is schedule]


def _held(agent: AnyCore, schedule: Schedule, value: Any) -> float:
    if type(value) is float and 0 <= value <= 1:  # which is in every range
        return value
    names = _names_of(agent, schedule)
    if not names:
        return held_to_range(getattr(schedule, "__name__", "self.current"), value, -math.inf, math.inf)
    held, *others = {held_to_range(name, value, *_bounds(type(agent.config), name)) for name in names}
    require(not others, f"{' and '.join(names)} have one schedule but different ranges: give each its own function")
    return held
