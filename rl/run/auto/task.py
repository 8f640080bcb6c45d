"""What `auto` knows of an environment."""

from dataclasses import dataclass

from rl.common.grids import CodeGrids
from rl.common.spaces import Space
from rl.run.auto.survey import Survey

COSTLY_STEP_SECONDS = 0.005  # about two gradient steps


@dataclass(frozen=True, kw_only=True)
class Task:
    observations: Space
    actions: Space
    code_grids: CodeGrids
    stacked_frames: int
    has_goals: bool
    agents: int
    fixed_copies: int | None
    """How many environments there are, if that can't be chosen."""
    seen: Survey | None
    """None for a live game, which is not played before the run."""

    @property
    def is_costly(self) -> bool:
        return self.seen is None or self.seen.step_seconds >= COSTLY_STEP_SECONDS

    @property
    def is_sparse(self) -> bool:
        """Whether random play gives next to no hint of which way to go."""
        seen = self.seen
        return seen is not None and seen.informative_share < 0.02 and len(set(seen.returns)) <= 3

    @property
    def is_dense(self) -> bool:
        """Whether most steps give a hint."""
        return self.seen is not None and self.seen.informative_share > 0.5

    @property
    def has_outliers(self) -> bool:
        return self.seen is not None and self.seen.largest_reward > 6 * self.seen.typical_reward

    @property
    def is_uneventful(self) -> bool:
        """Whether random play seems to get nowhere: no reward stands out, and all episodes last as long."""
        return self.seen is not None and len(set(self.seen.lengths)) <= 1 and not self.has_outliers

    def description(self) -> str:
        if (seen := self.seen) is None:
            return "it is a live game, so nothing was played"
        length = f"have a length of about {seen.length:,}" if seen.lengths else f"don't end in {seen.length:,} steps"
        rewards = "always the same"
        if seen.informative_share:
            rewards = f"{'sparse' if self.is_sparse else 'dense'} and up to {seen.largest_reward:.3g} in size"
        cost = f"; a step takes {seen.step_seconds * 1e3:.2g} ms" * bool(seen.step_seconds)
        return f"random episodes {length}; rewards are {rewards}{cost}" + "; it has action masks" * seen.has_masks
