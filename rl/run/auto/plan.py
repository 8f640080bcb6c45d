"""What `auto` decides: first an approach, and then the settings that follow from it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rl.agent.agent import AnyAgent
from rl.common.settings import LinearSchedule, setting_to_json
from rl.run.auto.history import HistoryGain


@dataclass(frozen=True, kw_only=True)
class Approach:
    """The answers to the questions that tests and trials settle."""

    history: HistoryGain = field(default_factory=HistoryGain)
    has_memory: bool = False
    horizon: Literal["short", "usual", "long"] = "usual"
    horizon_reason: str = ""
    other_family: bool = False
    """Replay where the rules say PPO, or the reverse."""

    @property
    def has_noisy_rewards(self) -> bool:
        return self.history.reward_noise > 0.5 and not self.has_memory


@dataclass
class Plan:
    algo: type[AnyAgent]
    steps: int
    given: dict[str, Any]
    """The user's settings. They are not in `settings`, which fit them."""
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        """The user's value, or the chosen one, or else the default."""
        return (self.settings | self.given).get(name, self.algo.config_class.__dataclass_fields__[name].default)

    @property
    def label(self) -> str:
        return f"{self.algo.name} with gamma {self['gamma']:g}" + " and memory" * bool(self["memory"])

    def stored_settings(self) -> dict[str, Any]:
        return {name: setting_to_json(value) for name, value in self.settings.items()}

    def set(self, reason: str = "", **settings: Any) -> None:
        """Choose those that the user hasn't. The `reason` is for the first."""
        self.settings |= {name: value for name, value in settings.items() if name not in self.given}
        if reason and next(iter(settings)) not in self.given:
            self.reasons.append(reason)

    def falling(self, start: float, end: float, share: float = 1.0) -> LinearSchedule:
        """A schedule over that `share` of the run."""
        return LinearSchedule(start, end, max(round(share * self.steps), 1))

    def fading(self, start: float) -> LinearSchedule:
        """A rate that ends at 0, so that the last policy has settled. A longer run goes on at a tenth of it."""
        return LinearSchedule(start, 0.0, self.steps, float(f"{start / 10:g}"))
