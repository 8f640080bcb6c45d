"""A factor on a learning rate that falls along a cosine."""

import math

from rl.agent.core import AnyCore
from rl.compiling.numbers import changing
from rl.compiling.program import outside_the_graph


@outside_the_graph
def cosine_to_half(agent: AnyCore, steps: float) -> float:
    """From 1 to 1/2 over the first `steps` steps that the agent's schedules count. Then it stays."""
    factor: float = changing(lambda: (3 + math.cos(math.pi * min((agent.steps - agent.schedule_start) / steps, 1))) / 4)
    return factor
