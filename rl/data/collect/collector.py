"""What the two collectors share. The data managers and evaluation all play through one."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from rl.common.spaces import zeros
from rl.common.tree import Batch, Tree, to_numpy, to_tensors
from rl.common.validation import require
from rl.data.collect.acting import ActFn, needs_state, parameters_of
from rl.data.collect.boundary import Boundary
from rl.data.collect.episodes import Episode
from rl.data.collect.measures import InfoSums
from rl.data.collect.timing import LatenessWatch, Stopwatch
from rl.data.step import Rows, Step
from rl.envs.vector.base import Ownership, VecEnv
from rl.envs.wrappers.actions import mask_misfit
from rl.envs.wrappers.layers import sb3_stack_size
from rl.errors import UsageError

CANT_STAGGER = (
    "stagger_episodes is for batched simulators whose step counters can be set, such as one with the attributes "
    "episode_length_buf and max_episode_length: turn it off"
)


class Collector:
    """Plays `env` with `act_fn`. An episode begins only when its first step is asked for, so an update can come first.

    In a game, each copy has a lane for each agent, and a lane stands for its whole game when it is started or stepped.
    """

    def __init__(
        self,
        env: VecEnv,
        act_fn: ActFn,
        device: torch.device,
        seed: int | None,
        *,
        masks: bool = True,
        info_keys: Sequence[str] = (),
    ) -> None:
        self.env, self.act_fn, self.device, self.info_keys = env, act_fn, device, tuple(info_keys)
        self.boundary = Boundary(env.single_observation_space, env.single_action_space, env.num_envs)
        self.is_live = bool(env.metadata.get("live"))
        self.stopwatch = Stopwatch()
        self.episodes: list[Episode] = []
        self.sums = InfoSums(env.num_envs)
        self.steps = 0
        self.action_counts: defaultdict[int, int] = defaultdict(int)  # for Discrete actions
        self.obs: Tree = zeros(env.single_observation_space, env.num_envs)
        self.state: Tree = None
        self.mask: Tree = None
        self.mask_is_observed = False
        """Whether the masks come from `obs["action_mask"]`, and not from the infos."""
        self.all_lanes, self.width = range(env.num_envs), len(env.properties.agents) or 1
        self.running: Any = [False] * env.num_envs
        """For each lane, whether it is in an episode."""
        self.idle_rewards: dict[int, float] = {}
        """What a game's latest step paid to lanes that did not act."""
        self.is_learned_from = False
        self.before_reset: Callable[[], None] | None = None  # slow work for when no episode is under way
        self.can_defer = False
        """Whether `step()` leaves its checks to `settle`, so that it never waits for a simulator's device."""
        self.has_failed_a_check = False
        self.traceable_step: Callable[..., Any] | None = None
        """Acting and the simulator's step as one function, where that may be plain torch."""
        self.step_in_one_graph: Callable[..., Any] | None = None
        """Set by an agent that compiles `traceable_step`. It returns None for a step that it leaves to this."""
        self.needs_state = needs_state(act_fn)
        self._token, self._held_at = Ownership.new_token(), -2
        self._rng = np.random.default_rng(seed)
        self._seeds: list[int | None] = [None if seed is None else seed + lane for lane in self.all_lanes]
        self._lateness = LatenessWatch(self.stopwatch) if self.is_live else None
        self._wants_masks = masks and "action_mask" in parameters_of(act_fn) and self.boundary.choices is not None
        self._has_stepped = False
        self._set_up()

    def _set_up(self) -> None:
        raise NotImplementedError

    def start(self, lanes: Sequence[int]) -> Sequence[int]:
        """Begin an episode in those of `lanes` that are between episodes. Returns the lanes that can step."""
        raise NotImplementedError

    def step(self, lanes: Sequence[int] | None = None, *, times: int = 1) -> Step:
        """Act in `lanes`. With None it is in all, and a simulator's step is left unchecked until `settle`.

        A compiled simulator takes `times` steps, and anything else takes one.
        """
        raise NotImplementedError

    def settle(self) -> None:
        """Check the steps that were left unchecked, and list their episodes."""

    def stagger_episodes(self) -> None:
        """Have each lane's first episode time out early, at a random step, so that the lanes' ends are spread out."""
        raise UsageError(CANT_STAGGER)

    def ask(self, obs: Tree, state: Tree, mask: Tree) -> Batch:
        """Call the act_fn on copies of its inputs, and copy its outputs."""
        raise NotImplementedError

    @property
    def lengths(self) -> list[int]:
        """The steps so far of each lane's episode."""
        raise NotImplementedError

    @property
    def starting(self) -> Sequence[int] | Rows:
        """The lanes whose next step is the first of an episode, as a list or as flags."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "running": list(map(bool, self.running)),
            "seeds": list(self._seeds),
            "rng": self._rng.bit_generator.state,
            "held": self.holds_env,
            "seconds": dict(self.stopwatch.seconds),
            "sums": {key: totals.copy() for key, totals in self.sums.totals.items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> bool:
        """Take the environments to where they were. Returns False if that can't be done."""
        self.steps, self._seeds, self.episodes = saved["steps"], list(saved["seeds"]), []
        self.stopwatch.seconds.update(saved["seconds"])
        self._rng.bit_generator.state = saved["rng"]
        if self.holds_env:
            self.release_env()
        is_exact = self._restore(saved)
        self.sums.totals = {key: to_numpy(totals) for key, totals in saved.get("sums", {}).items()}
        if not (is_exact or any(self.running)):
            self.sums.clear()
        return is_exact

    def _restore(self, saved: dict[str, Any]) -> bool:
        raise NotImplementedError

    @property
    def holds_env(self) -> bool:
        """False once something else, such as an evaluation, has reset the environments."""
        if self._held_at != (latest := Ownership.latest_claim):
            if not self.env.is_held_by(self._token):
                return False
            self._held_at = latest
        return True

    def release_env(self) -> None:
        """End the episodes under way as truncated. New ones start with the next step."""
        self.env.claim(Ownership.new_token())

    def lanes_of(self, copy: int) -> range:
        return range(copy * self.width, (copy + 1) * self.width)

    def is_over(self, copy: int) -> bool:
        return not any(self.running[copy * self.width : (copy + 1) * self.width])

    def copies_of(self, lanes: Iterable[int]) -> list[int]:
        return sorted({lane // self.width for lane in lanes})

    def tensors_of(self, tree: Tree) -> Tree:
        """Copies on the device."""
        return to_tensors(to_numpy(tree), self.device)

    def require_fitting_mask(self) -> None:
        """Refuse an `obs["action_mask"]` of the wrong size, unless a reset shows that the masks come another way."""
        env = self.env
        spaces = env.single_observation_space, env.single_action_space
        if self._wants_masks and (problem := mask_misfit(*spaces, env.properties.stack_size or sb3_stack_size(env))):
            require("action_mask" in next(iter(env.sample_starts(None))).info, problem)

    def _start_afresh(self, reason: str) -> None:
        self.env.claim(self._token)
        self.running[:] = [False] * self.env.num_envs
        self._draw_seeds()
        warnings.warn(f"the environment {reason}, so the resume is not exact: a new episode starts", stacklevel=3)

    def _take_over(self, scores: Iterable[tuple[float, int]]) -> None:
        """Another user has reset these environments, so the episodes under way ended there, as truncated."""
        self.env.claim(self._token)
        for lane, (reward, length) in enumerate(scores):
            if self.running[lane] and length:
                self.episodes.append(Episode(reward, length, {}, lane))
                self.sums.move_into(self.episodes[-1])
        self.sums.clear()
        self.running[:] = [False] * self.env.num_envs
        if self.steps:
            self._draw_seeds()  # or every evaluation's seed would lead to the same training episodes

    def _draw_seeds(self) -> None:
        first = int(self._rng.integers(2**31))
        self._seeds = [first + lane for lane in range(self.env.num_envs)]
