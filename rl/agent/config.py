"""The settings that every algorithm has."""

from dataclasses import dataclass
from typing import ClassVar, cast

from rl.common.settings import Count, Decay, Fraction, Natural, NonNegative, Positive, Schedule
from rl.nn.architecture import NetworkConfig


@dataclass(frozen=True, kw_only=True)
class AgentConfig(NetworkConfig):
    """The settings of every algorithm."""

    num_envs: Count | None = None
    """How many environments, or copies of a multi-agent one, to make. None is one, or as many as were given."""
    workers: Natural = 0
    """How many processes share the environments. 0 steps them in this one."""
    lr: Positive | Schedule = 3e-4
    """Adam's learning rate: a number, or a function of `agent.steps`."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """Adam's decay rates for the mean and the mean square of the gradient."""
    weight_decay: NonNegative = 0.0
    """Adam's L2 penalty on the networks' parameters, as in torch.optim.Adam."""
    gamma: Fraction = 0.99
    """The discount on future rewards."""
    max_grad_norm: Positive | None = None
    """Scale the gradient down to at most this norm."""
    episodes_per_update: Count = 1
    """When updating between episodes: how many each environment plays first."""
    use_action_masks: bool = True
    """Obey the environment's action masks. An algorithm that can't refuses such an environment unless this is off."""
    agent_ids: bool = False
    """In a game, tell each agent which of those that share its policy it is."""
    groups: tuple[str, ...] = ()
    """In a game, a policy for each of these, as in hunters=wolf_*+dog. Agents whose spaces differ get that anyway."""
    frozen_groups: tuple[str, ...] = ()
    """Groups that play with their policies as they are, and learn nothing."""
    demos_from_other_env: bool = False
    """Accept demos recorded under another id, with other arguments, or with rewards clipped where ours aren't."""
    compile: bool = False
    """Compile acting and learning. It takes a C++ compiler, and about a minute the first time."""

    # Not a setting here. An algorithm that learns from minibatches declares it as one.
    batch_size = cast(int | None, None)
    # The gradient steps that win back the half minute that compiling takes.
    steps_to_gain_from_compiling: ClassVar[int] = 15_000

    @property
    def batch_rows(self) -> int:
        return self.batch_size or 1

    def gradient_steps_in(self, steps: int) -> float:
        """About how many a run of `steps` takes, or 0 if that can't be told."""
        return 0
