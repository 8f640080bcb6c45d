"""What the two data managers have in common."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rl.common.machine import Device, resolve_device
from rl.common.settings import Count, Natural, checked
from rl.common.tree import Batch, to_tensors, tree_map
from rl.common.validation import require
from rl.data.attributes import changeable, fixed
from rl.data.collect.acting import ActFn
from rl.data.collect.choice import collector_class
from rl.data.collect.episodes import Episode
from rl.data.step import Step
from rl.data.table import where_rows
from rl.envs.vector.base import VecEnv
from rl.errors import UsageError

SAME_NUMBER = "load it with the same num_envs, then use set_env"
RewardFn: TypeAlias = Callable[[Batch], Tensor]
NEW_MANAGER = "use agent.set_env, or make a new data manager"


@dataclass(slots=True)
class Collection:
    """How far one call of `collect()` has come."""

    plan: tuple[int | None, int]  # the period and the episodes for each update that it was begun with
    taken: int = 0  # steps of the vector environment
    episodes_left: dict[int, int] = field(default_factory=dict)  # for each lane that still has some to play
    storage: Any = None  # of a rollout
    is_complete: bool = False


class DataManager:
    """Collecting has an acting side, `experience`, and a learning side, `absorb`, which may be two threads."""

    period_name: ClassVar[str]
    """The setting that `period` is."""
    env: VecEnv = fixed(NEW_MANAGER)
    nenv: int = fixed(NEW_MANAGER)
    device: torch.device = fixed("load the agent on the other device, or make a new data manager")
    episodes_per_update: int = changeable(Count)

    def __init__(
        self,
        env: VecEnv,
        act_fn: ActFn,
        device: Device,
        seed: int | None,
        use_action_masks: bool,
        episodes: int,
        step_info_keys: Sequence[str] = (),
    ) -> None:
        require(callable(act_fn), f"act_fn must be a function, not {act_fn!r}")
        self.env, self.nenv, self.device = env, env.num_envs, resolve_device(device)
        self.episodes_per_update = episodes
        seed = checked("seed", seed, Natural | None)
        keys = checked("step_info_keys", step_info_keys, tuple[str, ...])
        self.collector = collector_class(env)(env, act_fn, self.device, seed, masks=use_action_masks, info_keys=keys)
        self.collector.is_learned_from = True
        self.agents = env.properties.agents
        """In a game, the names of the agents. A batch's "agent" is an index into them."""
        self.on_change: Callable[[str, Any], None] | None = None
        """Told of each setting that is changed here, so that an agent can keep its config true."""
        self.collector.require_fitting_mask()
        self.steps = 0
        """How many transitions have been collected."""
        self.between_steps: Callable[[], None] | None = None
        """Called between two steps of a collection. If it raises or saves, the next collection finishes this one."""
        self._paused: Collection | None = None
        self._left_as: Any = None  # the environments' `footprint` after the latest collection

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that ended in the latest collection."""
        self.collector.settle()
        return self.collector.episodes

    @property
    def starting(self) -> Any:
        """The lanes whose next step is the first of an episode: a list, or with a batched environment flags."""
        return self.collector.starting

    def starting_flags(self) -> Tensor:
        """`starting`, always as flags on the device."""
        if isinstance(starting := self.starting, Tensor):
            return starting
        flags: Tensor = to_tensors(np.array([lane in starting for lane in range(self.nenv)]), self.device)
        return flags

    @property
    def period(self) -> int | None:
        """Steps of each environment between updates, or None where updates come between episodes."""
        raise NotImplementedError

    @property
    def warm_up_left(self) -> int:
        """How many more transitions must be collected before learning starts."""
        return 0

    @property
    def stored_bytes(self) -> int:
        """What its observations take once it is full, beyond one collection."""
        return 0

    def some_steps(self, count: int) -> Batch:
        """Up to `count` of the stored actions and rewards, for a look at them. Empty if there are none."""
        return {}

    def forget_statistics(self) -> None:
        """Start any running scale of the rewards anew."""

    def room_when_loading(self) -> dict[str, int]:
        """By their place in a `state_dict`, the rows to read arrays into, so that they need no copy."""
        return {}

    def experience(self) -> Iterator[Any]:
        """Play one collection. After each step, yields what there is to `absorb`, or None."""
        return self._play(self._next_collection())

    def absorb(self, item: Any) -> None:
        """Store what `experience` yielded, for learning."""
        raise NotImplementedError

    def continue_from(self, old: Self, keep_buffer: bool, warm_up: bool = False) -> None:
        """Go on from the manager of the agent's previous environment.

        With `warm_up`, a replay manager plays another `learning_starts` random steps before learning goes on.
        """
        self.steps = self.collector.steps = old.steps
        self.between_steps = old.between_steps
        self.collector.stopwatch.seconds.update(old.collector.stopwatch.seconds)

    def state_dict(self) -> dict[str, Any]:
        """All that an exact resume needs, the environments' latest episodes included."""
        state = {"steps": self.steps, "collector": self.collector.state_dict()}
        if paused := self._paused:
            state["paused"] = {
                "plan": paused.plan,
                "taken": paused.taken,
                "episodes_left": dict(paused.episodes_left),
                "storage": None if paused.storage is None else paused.storage.state_dict(),
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a `state_dict`, and bring the environments to where they were."""
        saved = len(state["collector"]["running"])
        require(saved == self.nenv, f"this state is of {saved} environments, not {self.nenv}: {SAME_NUMBER}")
        self.steps, self._paused, self._left_as = state["steps"], None, None
        goes_on = self.collector.load_state_dict(state["collector"])
        if goes_on and (paused := state.get("paused")):
            storage = paused["storage"] and self._storage_from(paused["storage"])
            self._paused = Collection(tuple(paused["plan"]), paused["taken"], dict(paused["episodes_left"]), storage)

    def joint_step(self, batch: Batch) -> Batch:
        """In a game, what all the agents did in the step of each row of `batch`, with the shape (rows, agents, ...).

        "active" says which of them took part. The values of the others are zeros.
        """
        require(self.agents, "joint_step is for games with several agents")
        require("row" in batch, 'joint_step needs the "row" of a batch from this data manager')
        joint, active = self._joint_step(batch["row"])
        return {**where_rows(active, joint, tree_map(torch.zeros_like, joint)), "active": active}

    def _joint_step(self, rows: Tensor) -> tuple[Batch, Tensor]:
        raise NotImplementedError

    def _storage_from(self, state: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _play(self, collection: Collection) -> Iterator[Any]:
        """As `experience`. Marks the collection as complete before its last item."""
        raise NotImplementedError

    def _next_collection(self) -> Collection:
        left_as, self._left_as = self._left_as, None
        if left_as and left_as != self.env.footprint():  # its owner has played it, so its episode can't go on
            self.collector.release_env()
        paused, self._paused = self._paused, None
        plan = self.period, self.episodes_per_update
        require(plan[0] is None or plan[1] == 1, "episodes_per_update needs rollout_length or update_period to be None")
        return paused if paused and paused.plan == plan else Collection(plan)

    def _collect(self) -> int:
        before, self.collector.episodes = self.steps, []
        collection = self._next_collection()
        for item in self._play(collection):
            if item is not None:
                self.absorb(item)
            if self.between_steps is not None and not collection.is_complete:
                self._paused = collection
                self.between_steps()
                self._paused = None
        self._left_as = self.env.footprint()
        return self.steps - before

    def _step_of_episodes(self, collection: Collection) -> Step:
        """A step of the lanes that have not played their `episodes_per_update` yet."""
        left = collection.episodes_left = collection.episodes_left or dict.fromkeys(
            self.collector.all_lanes, self.episodes_per_update
        )
        step = self.collector.step(self.collector.all_lanes if len(left) == self.nenv else list(left))
        over = [] if step.ended is None else filter(self.collector.is_over, self.collector.copies_of(step.lanes))
        for lane in [lane for index in over for lane in self.collector.lanes_of(index)]:
            left[lane] -= 1
            if not left[lane]:
                del left[lane]
        return step


def checked_rewards(reward_fn: RewardFn, batch: Batch) -> Tensor:
    with torch.no_grad():
        reward = reward_fn({**batch, "reward": batch["reward"].clone()})
    if not isinstance(reward, Tensor) or reward.shape != batch["reward"].shape:
        given = tuple(reward.shape) if isinstance(reward, Tensor) else type(reward).__name__
        raise UsageError(
            f"the rewards of your own must be a tensor of shape {tuple(batch['reward'].shape)}, not {given}"
        )
    return reward.float()
