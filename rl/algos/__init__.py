"""What algorithms are built on. Import each algorithm from its own module, such as `rl.algos.ppo`."""

from rl.agent.agent import Agent, AgentConfig
from rl.agent.checks import only_with
from rl.agent.compiled import compilable
from rl.agent.demos import demo_log_prob, with_demo_rows
from rl.agent.off_policy import OffPolicyAgent, OffPolicyConfig, td_loss
from rl.agent.offline import OfflineAgent, OfflineConfig
from rl.agent.on_policy import OnPolicyAgent, OnPolicyConfig
from rl.agent.return_scale import ReturnScale

__all__ = [
    "Agent",
    "AgentConfig",
    "OffPolicyAgent",
    "OffPolicyConfig",
    "OfflineAgent",
    "OfflineConfig",
    "OnPolicyAgent",
    "OnPolicyConfig",
    "ReturnScale",
    "compilable",
    "demo_log_prob",
    "only_with",
    "td_loss",
    "with_demo_rows",
]
