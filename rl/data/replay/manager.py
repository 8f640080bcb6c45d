"""Collects and stores transitions for off-policy algorithms."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from rl.common.machine import Device, device_memory
from rl.common.settings import Count, Fraction, Natural, checked
from rl.common.spaces import nbytes
from rl.common.tree import CPU, Batch, take, to_numpy
from rl.common.validation import require
from rl.data.attributes import changeable
from rl.data.collect.acting import ActFn
from rl.data.collect.boundary import require_rows
from rl.data.manager import SAME_NUMBER, Collection
from rl.data.replay.buffer import BatchedReplayBuffer, ReplayBuffer
from rl.data.replay.hindsight import Hindsight, Strategy
from rl.data.replay.infos import pack, rows_for
from rl.data.replay.ring import INTERNAL, PACKED_INFO, TEAMMATES, Ring
from rl.data.replay.sampling import ReplaySampling
from rl.data.step import Step
from rl.data.table import cast, is_float, widened
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.envs.vector.history import with_history
from rl.nn.encoders import image_axes

RESERVED = {"obs", "next_obs", "reward", "terminated", "discount", "weight", "index", "row", *INTERNAL}
DEVICE_SHARE = 0.5  # of a GPU's memory, which a buffer may take


class ReplayBufferDataManager(ReplaySampling):
    """Steps the environments into `buffer`, and samples from it.

    `act_fn` is as for `RolloutDataManager`, with no need for "value". With `update_period=None`, each
    collection is `episodes_per_update` whole episodes for each environment. A buffer's `obs_history_len`
    stacks the observations, unless the environment already does.

    With `n_step` above 1, `reward` is the discounted sum of up to that many, and batches have `discount`, the
    factor on the value of `next_obs`. With a `priority_alpha` above 0 they have `weight` and `index`: pass the
    errors to `update_priorities`. `hindsight` gives a `hindsight_share` of each batch a goal that was reached.
    Batches have the `step_info_keys` under "info", and in a game "agent" and "row". `seed` fixes the environments and
    the sampling. The buffer moves to `device`, unless it would take over half of that, or hindsight reads it.
    `state_bytes` is the size of one lane's recurrent state, which counts toward that.
    """

    period_name = "update_period"
    learning_starts: int = changeable(Natural)
    update_period: int | None = changeable(Count | None)
    batch_size: int = changeable(Count)  # an agent's

    def __init__(
        self,
        buffer: ReplayBuffer | BatchedReplayBuffer,
        env: EnvLike,
        act_fn: ActFn,
        device: Device,
        learning_starts: int = 1000,
        update_period: int | None = 1,
        *,
        seed: int | None = None,
        episodes_per_update: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        priority_alpha: float = 0.0,
        hindsight: Strategy | None = None,
        hindsight_share: float = 0.8,
        use_action_masks: bool = True,
        step_info_keys: Sequence[str] = (),
        state_bytes: int = 0,
    ) -> None:
        self.learning_starts, self.update_period, self.n_step, self.gamma = (
            learning_starts,
            update_period,
            n_step,
            gamma,
        )
        require(update_period is None or episodes_per_update == 1, "episodes_per_update needs update_period=None")
        self._alpha = checked("priority_alpha", priority_alpha, Fraction)
        buffer = buffer if isinstance(buffer, BatchedReplayBuffer) else BatchedReplayBuffer(buffer)
        env, self._history, self._identity = ensure_vec_env(env), buffer.obs_history_len, object()
        space = env.single_observation_space
        looks_stacked = (image_axes(space) or [0])[0] > 0 and (space.shape or (0,))[0] == self._history
        if self._history not in (1, env.properties.stack_size) and not looks_stacked:
            env = with_history(env, self._history)
        super().__init__(env, act_fn, device, seed, use_action_masks, episodes_per_update, step_info_keys)
        self._row_bytes = nbytes(env.single_observation_space) // self._history + state_bytes
        buffer.ring.require_room(self._row_bytes + nbytes(env.single_action_space))
        strategy = checked("hindsight", hindsight, Strategy | None)
        self.hindsight = (
            Hindsight(env, strategy, checked("hindsight_share", hindsight_share, Fraction)) if strategy else None
        )
        self.buffer = buffer
        self._rng = np.random.default_rng(None if seed is None else [seed, 1])
        self._faulty: Any = None  # the lanes whose latest step had a NaN
        self._random_since = self._filling_since = 0  # the steps at which each kind of warm-up began

    @property
    def buffer(self) -> BatchedReplayBuffer:
        """Where the transitions go. Another may take its place."""
        return self._buffer

    @buffer.setter
    def buffer(self, buffer: ReplayBuffer | BatchedReplayBuffer) -> None:
        buffer = buffer if isinstance(buffer, BatchedReplayBuffer) else BatchedReplayBuffer(buffer)
        require(
            buffer.n == self.nenv,
            f"there are {self.nenv} environments and {buffer.n} replay buffers: "
            "pass a BatchedReplayBuffer with one ReplayBuffer for each environment",
        )
        require(buffer.obs_history_len == self._history, f"the new buffer needs obs_history_len={self._history}")
        self._buffer = buffer
        buffer.ring.move_to(self.device if self._fits_on_device(buffer.ring) else CPU)
        self._forget_rows()

    @property
    def random_steps_left(self) -> int:
        """How many more transitions should be played with random actions."""
        return max(self._random_since + self.learning_starts - self.steps, 0)

    @property
    def learning_starts_at(self) -> int:
        """The value of `steps` at which learning starts, or starts again after the buffer was dropped."""
        return self._filling_since + self.learning_starts

    @property
    def warm_up_left(self) -> int:
        return max(self.learning_starts_at - self.steps, 0)

    @warm_up_left.setter
    def warm_up_left(self, count: int) -> None:
        self._filling_since = self.steps + checked("warm_up_left", count, Natural) - self.learning_starts

    @property
    def period(self) -> int | None:
        return self.update_period

    @property
    def stored_bytes(self) -> int:
        return self.buffer.ring.rows * self._row_bytes

    def some_steps(self, count: int) -> Batch:
        fields = self.buffer.ring.fields
        return {key: take(fields[key], slice(count)) for key in ("action", "reward") if key in fields}

    def room_when_loading(self) -> dict[str, int]:
        return {"replay/buffer/frames": self.buffer.ring.rows}

    def step_until_update(self, *, check: bool = True) -> int:
        """Take `update_period` steps, and at first go on until `learning_starts`. Returns the transitions taken.

        Without `check` this doesn't wait for a simulator's device, and a NaN is reported when `episodes` is next read.
        """
        taken = self._collect()
        if check:
            self.collector.settle()
        return taken

    def absorb(self, item: Step) -> None:
        ring, lanes = self._buffer.ring, item.lanes
        began: Any = item.began
        ended: Any = item.ended
        lost: Any = None
        if not item.has_final_obs and ended is not None:
            lost, ring.has_lost_rows = item.truncated & ~item.terminated, True
        if not item.is_checked:  # its error comes later, and no NaN may reach the buffer meanwhile
            item, faulty = item.without_faults()
            began, self._faulty = began if self._faulty is None else began | self._faulty, faulty
            ended, lost = ended | faulty, faulty if lost is None else lost | faulty
        fields = {**item.outputs, "reward": item.reward, "terminated": cast(item.terminated, item.reward)}
        if item.next_mask is not None:
            fields.setdefault("next_action_mask", item.next_mask)
        if self.hindsight:
            fields[PACKED_INFO] = rows_for(ring, item.infos)
        if self.agents:  # the serial of each agent's transition in this step, plus one
            serials = np.zeros(self.nenv, np.int64)
            serials[lanes] = ring.counts[lanes] * self.nenv + lanes + 1
            fields[TEAMMATES] = serials.reshape(-1, len(self.agents)).repeat(len(self.agents), axis=0)
        if ring.writer is not self._identity:
            began = self._take_up_writing(item, fields, began)
        obs, next_obs = item.obs, item.next_obs
        if len(lanes) < self.nenv:
            obs, next_obs, fields = take((obs, next_obs, fields), list(lanes))
            began, ended, lost = (None if flags is None else flags[list(lanes)] for flags in (began, ended, lost))
        ring.add(lanes, obs, next_obs, fields, began, ended, lost)
        ring.writer = self._identity

    def continue_from(self, old: Self, keep_buffer: bool, warm_up: bool = False) -> None:
        super().continue_from(old, keep_buffer, warm_up)
        self._random_since = self.steps if warm_up else old._random_since
        self._filling_since = old._filling_since if keep_buffer and not warm_up else self.steps
        if keep_buffer:
            require(
                (old.nenv, old.buffer.obs_history_len) == (self.nenv, self.buffer.obs_history_len),
                f"the replay buffer is laid out for {old.nenv} environments and their frame stack: "
                "pass the same again, or keep_buffer=False",
            )
            self.buffer = old.buffer
            self._load_marks(old._marks() | {"examined": old.buffer.ring.counts})  # they are of another environment

    def state_dict(self) -> dict[str, Any]:
        self.collector.settle()
        stored = {**self._marks(), "buffer": self.buffer.state_dict(), "filling_since": self._filling_since}
        own = {"rng": self._rng.bit_generator.state, "random_since": self._random_since, "replay": stored}
        if self.hindsight:
            own["hindsight"] = self.hindsight.outcomes.state_dict()
        return {**super().state_dict(), **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """This manager's own settings hold. A smaller buffer keeps the newest transitions.

        Without the "replay" part the buffer stays as it is, and learning waits until it has `learning_starts`.
        The arrays of a state that says it is "disposable", as one from a file does, are taken over without a copy.
        """
        if stored := state.get("replay"):
            self._load_buffer(
                stored | {"buffer": stored["buffer"] | {"disposable": True}} if "disposable" in state else stored
            )
        elif "disposable" in state:
            warnings.warn("the checkpoint has no replay buffer, so the resume is not exact: it refills", stacklevel=2)
        super().load_state_dict(state)
        if self.hindsight:
            self.hindsight.outcomes.load_state_dict(state.get("hindsight", {}))
        self._rng.bit_generator.state, self.buffer.ring.writer = state["rng"], None
        self.buffer.ring.has_fixed_types |= bool(stored and self.steps)
        self._random_since = state["random_since"]
        self._filling_since = stored["filling_since"] if stored else max(self.steps - len(self.buffer), 0)

    def _play(self, collection: Collection) -> Iterator[Step]:
        collector, period = self.collector, self.update_period
        while not collection.is_complete:
            step = collector.step() if period else self._step_of_episodes(collection)
            if self.hindsight:  # now, because the environment may reuse its info
                infos = {lane: pack(step.infos[lane]) for lane in step.lanes}
                step.infos = [infos.get(lane) for lane in collector.all_lanes]
            collection.taken += 1
            self.steps += len(step.lanes)
            has_enough = collection.taken >= period if period else not collection.episodes_left
            collection.is_complete = has_enough and self.steps >= self._filling_since + self.learning_starts
            yield step

    def _take_up_writing(self, item: Step, fields: Batch, began: Any) -> Any:
        """At first, and after a load or another's `add`. Returns the lanes that don't go on from their latest row."""
        clashes = sorted((RESERVED | ({"agent"} if self.agents else set())) & item.outputs.keys())
        require(not clashes, f"act_fn may not return {clashes}: rename them")
        require_rows(item.outputs, self.nenv)
        ring, began = self.buffer.ring, np.zeros(self.nenv, bool) if began is None else to_numpy(began)
        ring.convert(item.next_obs, fields, widened if ring.has_fixed_types else _in_the_new_type)
        ring.has_fixed_types = True
        for lane in item.lanes:
            began[lane] = began[lane] or not ring.continues(lane, take(item.obs, lane))
        return began

    def _fits_on_device(self, ring: Ring) -> bool:
        """A simulator's episodes are not counted as they end, so each row has room for a first observation too."""
        obs, action = nbytes(self.env.single_observation_space), nbytes(self.env.single_action_space)
        row = self._row_bytes + action + obs * (self.env.properties.device not in (None, CPU))
        return (
            self.device != CPU and not self.hindsight and ring.rows * row <= DEVICE_SHARE * device_memory(self.device)
        )

    def _load_buffer(self, stored: dict[str, Any]) -> None:
        ring, saved = self.buffer.ring, stored["buffer"]
        lanes = len(saved["sizes"])
        require(lanes == self.nenv, f"this state is of {lanes} environments, not {self.nenv}: {SAME_NUMBER}")
        if np.array_equal(saved["sizes"], ring.sizes):
            ring.load_state_dict(saved)
        else:
            sources, rows = ring.load_resized(saved)
            if priorities := stored["priorities"]:
                weights, known = np.zeros(ring.rows), sources < len(priorities["weights"])
                weights[rows[known]] = priorities["weights"][sources[known]]
                stored = stored | {"priorities": priorities | {"weights": weights}}
        self._load_marks(stored)


def _in_the_new_type(column: Any, new: Any) -> Any:
    """Transitions that were added by hand take the environment's and the agent's types, where nothing is lost."""
    return cast(column, new) if is_float(new) or (cast(column, new) == column).all() else column
