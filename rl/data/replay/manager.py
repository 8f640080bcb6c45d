"""Collects and samples transitions for off-policy algorithms."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np
import torch
from torch import Tensor

from rl.common.machine import Device, device_memory
from rl.common.settings import Count, Fraction, Natural, checked
from rl.common.spaces import choice_counts, nbytes
from rl.common.tree import CPU, Array, Batch, Tree, take, to_numpy, to_tensors, tree_map
from rl.common.validation import require
from rl.data.attributes import changeable
from rl.data.collect.acting import ActFn
from rl.data.collect.boundary import require_rows
from rl.data.manager import SAME_NUMBER, Collection, DataManager, RewardFn, checked_rewards
from rl.data.replay.buffer import BatchedReplayBuffer, ReplayBuffer
from rl.data.replay.hindsight import EXAMINED_ROWS, Hindsight, Strategy
from rl.data.replay.infos import pack, rows_for
from rl.data.replay.priorities import Priorities
from rl.data.replay.returns import RunningReturns
from rl.data.replay.ring import INTERNAL, PACKED_INFO, SPARE_ROWS, TEAMMATES, Ring
from rl.data.replay.windows import gather_history, gather_n_step, history_rows, sequence_rows
from rl.data.step import Step
from rl.data.table import cast, is_float, widened
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.envs.vector.history import with_history
from rl.errors import UsageError
from rl.nn.encoders import image_axes
from rl.nn.masks import joined_masks

RESERVED = {"obs", "next_obs", "reward", "terminated", "discount", "weight", "index", "row", *INTERNAL}
DEVICE_SHARE = 0.5  # of a GPU's memory, which a buffer may take
STATISTICS_BATCH = 1024
Reader: TypeAlias = Literal["user", "agent"]


class ReplayBufferDataManager(DataManager):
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
    n_step: int = changeable(Count)
    gamma: float = changeable(Fraction)
    _examined: Array  # for each lane, how many transitions hindsight has held against the environment's answers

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
        self._alpha: float = checked("priority_alpha", priority_alpha, Fraction)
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

    def sample(
        self,
        batch_size: int,
        *,
        priority_beta: float = 1.0,
        sequence_length: int | None = None,
        burn_in: int = 0,
        reward_fn: RewardFn | None = None,
    ) -> Batch:
        """Tensors `obs`, `action`, `reward`, `next_obs`, `terminated` (0.0 or 1.0) and the extras.

        Where `act_fn` got masks, there are also `action_mask` and `next_action_mask`. `reward_fn(batch)` gives the
        rewards of single steps, before any n-step sum.

        With a `sequence_length`, the shapes are (batch_size, burn_in + sequence_length, ...), and the sampled step
        is number `burn_in`. "mask" is true for the steps that are real. The others would lie outside the episode or
        the buffer, and repeat the nearest real one. `weight` and `index` are for whole sequences.
        """
        if not (batch_size >= 1 and priority_beta >= 0):
            raise UsageError(
                f"batch_size must be 1 or more and priority_beta 0 or more, not {batch_size} and {priority_beta}"
            )
        ring, (rows, extras) = self._current_ring(), self._draw(batch_size, priority_beta)
        if sequence_length is None and not burn_in:
            batch = self._transitions(rows, reward_fn)
        else:
            length, burn_in = checked("sequence_length", sequence_length, Count), checked("burn_in", burn_in, Natural)
            require(
                not self.hindsight, "hindsight gives each step a goal of its own: sample single steps, or turn it off"
            )
            require("mask" not in ring.fields, 'a batch of sequences has its own "mask": rename the one of act_fn')
            steps, extras["mask"] = sequence_rows(ring, rows, length, burn_in)
            batch = self._transitions(steps.reshape(-1), reward_fn)
            batch = tree_map(lambda leaf: leaf.reshape(*steps.shape, *leaf.shape[1:]), batch)
        return batch | to_tensors(extras, self.device) if extras else batch

    def sample_histories(
        self, count: int, length: int, burn_in: int, *, priority_beta: float = 1.0, reward_fn: RewardFn | None = None
    ) -> Batch:
        """As `sample(count * length)`, with the steps of `count` sequences end to end, for an encoder with memory.

        `obs` and `next_obs` are histories (see `rl.nn.history`), which begin up to `burn_in` steps before each sequence
        at the "state" that was stored there. A sequence that its episode cuts short repeats its steps.
        """
        ring, (rows, extras) = self._current_ring(), self._draw(count, priority_beta)
        window, steps, next_steps = history_rows(ring, rows, length, burn_in, self.n_step, self._rng)
        rows = ring.shift(window[:, :1], steps).reshape(-1)
        batch = self._transitions(rows, reward_fn)
        del batch["obs"], batch["next_obs"], batch["state"]
        if extras:
            each = ring.table.local(np.arange(count).repeat(length))
            extras = {"index": ring.serials(rows), "weight": ring.table.local(extras["weight"])[each]}
        history = to_tensors(gather_history(ring, window), self.device)
        extras |= {"obs": history | {"steps": steps}, "next_obs": history | {"steps": next_steps}}
        histories: Batch = to_tensors(extras, self.device)
        return batch | histories

    def single_steps(self, rows: Any, reward_fn: RewardFn | None = None) -> Batch:
        """These rows of the buffer's ring as they happened, with no n-step sum and no other goal."""
        batch = self._completed(self._buffer.ring.gather(rows), rows)
        return batch | {"reward": checked_rewards(reward_fn, batch)} if reward_fn else batch

    def _draw(self, count: int, priority_beta: float) -> tuple[Any, Batch]:
        """Rows of the ring, and under priorities their "index" and "weight"."""
        ring, extras = self._buffer.ring, {}
        drawn = 2 * count + SPARE_ROWS if ring.has_lost_rows else count
        if self._priorities is None or not len(self.buffer):
            rows = ring.uniform_rows(drawn, self._rng)
        else:
            self._admit_new_rows(self._priorities)
            rows, weights = self._priorities.sample(drawn, priority_beta, self._rng)
            extras = {"index": ring.serials(rows), "weight": weights}
        if not ring.has_lost_rows:
            return rows, extras
        if extras:  # those come in the order of their rows
            rows, extras = take((rows, extras), self._rng.permutation(drawn))
        places = ring.table.local(ring.places_of_whole_rows(rows, count))
        rows, extras = take(ring.table.local((rows, extras)), places)
        return rows, extras

    def _transitions(self, rows: Any, reward_fn: RewardFn | None) -> Batch:
        ring = self._buffer.ring
        if self.hindsight:
            new = ring.rows_since(self._examined)
            self.hindsight.examine(ring, new[ring.steps_after(new) >= 0] if ring.has_lost_rows else new)
            self._examined = ring.counts.copy()
        if self.n_step == 1 and not self.hindsight:
            return self.single_steps(rows, reward_fn)
        own = reward_fn and (lambda steps: checked_rewards(reward_fn, self._completed(steps, steps.pop("row"))))
        return self._completed(gather_n_step(ring, rows, self.n_step, self.gamma, self.hindsight, self._rng, own), rows)

    def update_priorities(self, index: Tensor, errors: Tensor) -> None:
        """Set the priorities of a batch's `index` from the size of its TD errors.

        Transitions that have left the buffer since the batch was drawn are skipped.
        """
        ring = self._current_ring()
        require(self._priorities, "this manager has no priorities: set priority_alpha above 0")
        assert self._priorities is not None
        serials, sizes = to_numpy(index).ravel(), to_numpy(errors).ravel()
        require(
            len(sizes) == len(serials), f"there are {len(sizes)} errors for {len(serials)} indices: give one for each"
        )
        number, lanes = np.divmod(serials, ring.lanes)
        require(
            serials.dtype.kind in "iu" and ((number >= 0) & (number < ring.counts[lanes])).all(),
            'index must be the "index" of a batch from this buffer',
        )
        is_stored = ring.is_stored(serials)
        self._priorities.update(serials[is_stored] % ring.rows, sizes[is_stored])

    def new_observations(self, *, reader: Reader = "user") -> Iterator[Tree]:
        """Batches of the observations that were stored since the last call, for running statistics.

        An agent's own normaliser is the `reader` "agent", so your calls take nothing from it.
        """
        ring = self._current_ring()
        rows, self._seen[reader] = ring.rows_since(self._seen[reader]), ring.counts.copy()
        for start in range(0, len(rows), STATISTICS_BATCH):
            yield to_tensors(ring.observations(rows[start : start + STATISTICS_BATCH]), self.device)

    def new_returns(self, reward_fn: RewardFn | None = None) -> Tensor:
        """At each step that was stored since the last call, the discounted sum of its episode's rewards so far."""
        ring = self._current_ring()

        def rewards_of(rows: Array) -> Any:
            if reward_fn is None:
                return to_tensors(ring.fields["reward"][ring.table.local(rows)], self.device)
            parts = np.split(rows, range(STATISTICS_BATCH, len(rows), STATISTICS_BATCH))
            return torch.cat([self.single_steps(part, reward_fn)["reward"] for part in parts])

        return self._returns.read(ring, rewards_of, self.gamma)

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

    def _completed(self, arrays: Batch, rows: Any) -> Batch:
        """As tensors on the device, with what follows from the rest."""
        if self.agents:
            rows = to_numpy(rows)
            arrays |= {"agent": rows % len(self.agents), "row": self._buffer.ring.serials(rows)}
        batch: Batch = to_tensors(arrays, self.device)
        if self.collector.mask_is_observed:  # also for transitions that were stored without theirs
            space = self.env.single_action_space
            for name, key in ("action_mask", "obs"), ("next_action_mask", "next_obs"):
                mask = joined_masks(space, batch[key]["action_mask"], self.device)
                parts = mask.split(choice_counts(space).tolist(), dim=1)
                batch[name] = mask | ~torch.stack([part.any(1, keepdim=True) for part in parts]).all(0)
        return batch

    def _joint_step(self, rows: Tensor) -> tuple[Batch, Tensor]:
        ring, own = self._current_ring(), to_numpy(rows)
        require(ring.is_stored(own).all(), "some of this batch has left the buffer since: sample another")
        serials = np.full((*own.shape, len(self.agents)), -1)
        if TEAMMATES in ring.fields:
            serials = to_numpy(ring.fields[TEAMMATES][ring.table.local(own % ring.rows)]) - 1
        np.put_along_axis(serials, own[..., None] % len(self.agents), own[..., None], axis=-1)
        active = (serials >= 0) & ring.is_stored(serials)
        flat = np.where(active, serials, own[..., None]).ravel() % ring.rows
        joint = self._completed(ring.gather(flat), flat)
        return tree_map(lambda leaf: leaf.reshape(*active.shape, *leaf.shape[1:]), joint), to_tensors(
            active, self.device
        )

    def _fits_on_device(self, ring: Ring) -> bool:
        """A simulator's episodes are not counted as they end, so each row has room for a first observation too."""
        obs, action = nbytes(self.env.single_observation_space), nbytes(self.env.single_action_space)
        row = self._row_bytes + action + obs * (self.env.properties.device not in (None, CPU))
        return (
            self.device != CPU and not self.hindsight and ring.rows * row <= DEVICE_SHARE * device_memory(self.device)
        )

    def _current_ring(self) -> Ring:
        ring = self._buffer.ring
        ring.has_lost_rows |= self.collector.has_failed_a_check
        if ring.loads != self._loads:  # the buffer's own `load_state_dict` has replaced every row
            self._forget_rows()
        return ring

    def _forget_rows(self) -> None:
        ring = self._buffer.ring
        self._priorities = Priorities(ring.rows, self._alpha) if self._alpha else None
        self._admitted, self._loads = np.zeros_like(ring.counts), ring.loads
        self._examined, self._returns = np.zeros_like(ring.counts), RunningReturns(ring.lanes, self.device)
        self._seen = {reader: np.zeros_like(ring.counts) for reader in get_args(Reader)}

    def _marks(self) -> dict[str, Any]:
        """The priorities, and for each lane how many transitions have got one and how many have been read."""
        self._current_ring()
        counts = {"admitted": self._admitted, "seen": self._seen["user"], "normalized": self._seen["agent"]}
        if self.hindsight:
            counts["examined"] = self._examined
        returns = {"returns": self._returns.state_dict()} if self._returns.counts.any() else {}
        return {"priorities": self._priorities and self._priorities.state_dict(), **to_numpy(counts), **returns}

    def _load_marks(self, marks: dict[str, Any]) -> None:
        self._forget_rows()
        self._seen = to_numpy({"user": marks["seen"], "agent": marks["normalized"]})
        # Older rows may be of an earlier environment, and would then seem to contradict this one.
        self._examined = to_numpy(marks.get("examined", self._buffer.ring.counts - EXAMINED_ROWS // self.nenv)).clip(0)
        if "returns" in marks:
            self._returns.load_state_dict(marks["returns"])
        if self._priorities and marks["priorities"]:
            self._priorities.load_state_dict(marks["priorities"])
            self._admitted = marks["admitted"].copy()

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

    def _admit_new_rows(self, priorities: Priorities) -> None:
        ring = self.buffer.ring
        if (ring.counts != self._admitted).any():
            rows = ring.rows_since(self._admitted)
            # A new row pushes out the one a buffer's length before it, which keeps its frame a little longer.
            priorities.admit(rows, evicted=ring.shift(rows, -ring.sizes[rows % ring.lanes]))
            if (overrun := np.flatnonzero(ring.counts - self._admitted > ring.sizes)).size:
                stale = [ring.rows_back(lane, np.arange(ring.sizes[lane], ring.length)) for lane in overrun]
                priorities.admit(rows[:0], evicted=np.concatenate(stale))
            self._admitted = ring.counts.copy()


def _in_the_new_type(column: Any, new: Any) -> Any:
    """Transitions that were added by hand take the environment's and the agent's types, where nothing is lost."""
    return cast(column, new) if is_float(new) or (cast(column, new) == column).all() else column
