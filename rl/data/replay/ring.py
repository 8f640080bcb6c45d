"""The storage behind replay buffers. Each frame is stored once, and everything else is arithmetic on indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.common.machine import require_memory
from rl.common.tree import CPU, Array, Batch, Tree, leaves, put, take, to_numpy, to_tensors, tree_map
from rl.common.validation import require
from rl.data.table import Table, TypeRule, cast, rows_of, where_rows
from rl.errors import UsageError

BOOKKEEPING_BYTES = 16  # the reward, the flag, and the row's episode and age
STACK_HINT = "obs_history_len needs observations that are stacks of that many frames, oldest first"
NO_STACK = "if a wrapper above the stack skips steps, give that wrapper the attribute stack_size = None"
FRAMES, AGE, EPISODE, PACKED_INFO, TEAMMATES = "_frames", "_age", "_episode", "packed_info", "teammates"
INTERNAL = {FRAMES, AGE, EPISODE, PACKED_INFO, TEAMMATES}
OPTIONAL_FIELDS = {"action_mask": True, "next_action_mask": True, PACKED_INFO: 0, TEAMMATES: 0}
"""What a transition may lack, as one that was added by hand or saved by an earlier version does, and its filler."""
NOTHING_WHOLE = "nearly every step so far is a time-out with no final observation: make the episodes longer"
SPARE_ROWS = 32  # drawn beside twice a batch, where some rows are lost
COPIED_ROWS = 4096  # at a time, so that no third buffer is needed


class Ring:
    """A `Table` in which each lane writes round and round: its n-th transition is row `n % length * lanes + lane`.

    A row holds the newest frame of its `next_obs`. Its `obs` is rebuilt from the rows before it, and from its episode's
    first observation, which a second, shorter table holds. The ring is `history` rows longer than the buffer, so that
    the oldest transition still has its frames. Rows are chosen on the host, and read where the tables are.
    """

    def __init__(self, sizes: Sequence[int], history: int, device: torch.device = CPU) -> None:
        self.lanes, self.length = len(sizes), max(sizes) + history
        self.rows = self.lanes * self.length
        self.require_room(0)
        self.sizes, self.history = np.array(sizes), history
        self.counts = np.zeros(self.lanes, np.int64)  # transitions ever added
        self.oldest = np.zeros(self.lanes, np.int64)  # those before this were lost while the buffer was smaller
        self.table, self.episodes = Table(self.length, self.lanes, device), Table(1, self.lanes, device)
        # For each lane: its latest episode's number, and the age of its next step, which is 0 after an end.
        self.latest, self.next_age = self.table.local((np.full(self.lanes, -1), np.zeros(self.lanes, np.int32)))
        self.info_layouts: dict[str, int] = {}  # see infos.py
        self.writer: object = None  # who added the latest rows, if that was a data manager
        self.loads = 0
        self.has_fixed_types = False  # once they are those of an environment and its agent
        self.has_lost_rows = False  # which are stored, and must not be sampled
        self._every_lane = self.table.local(np.arange(self.lanes))

    @property
    def fields(self) -> Batch:
        """The columns, by row."""
        return self.table.flat

    @property
    def filled(self) -> Array:
        filled: Array = np.minimum(self.counts - self.oldest, self.sizes)
        return filled

    def require_room(self, row_bytes: int) -> None:
        require_memory(self.rows * (row_bytes + BOOKKEEPING_BYTES), "the replay buffer", "lower buffer_size")

    def move_to(self, device: torch.device) -> None:
        if device != self.table.device:
            self.table, self.episodes = (each.resized(each.time, device) for each in (self.table, self.episodes))
            self.latest, self.next_age, self._every_lane = self.table.local(
                (self.latest, self.next_age, self._every_lane)
            )

    def add(
        self, lanes: Sequence[int], obs: Tree, next_obs: Tree, fields: Batch, began: Any, ended: Any, lost: Any = None
    ) -> None:
        """Store a transition for each of `lanes`. Values have a row for each, and flags are None if none is set.

        A `lost` one ends its episode, and is left out of that episode's length. Not writing it would take a look at the
        flags, and so a wait for a simulator's device.
        """
        table, local = self.table, self.table.local
        frame = self._newest_frame(next_obs)
        if not table.arrays:
            if table.is_on_host:
                self.require_room(sum(leaf[0].nbytes for leaf in leaves((frame, fields))))
        elif len(fields) + 3 != len(table.arrays) or not fields.keys() <= table.arrays.keys():
            fields = self._with_same_keys(fields)
        if self.history > 1 and table.is_on_host and lost is None:
            slides = tree_map(lambda old, new: np.array_equal(old[:, 1:], new[:, :-1]), local(obs), local(next_obs))
            require(all(leaves(slides)), f"{STACK_HINT}, but next_obs is not obs moved on by one frame: {NO_STACK}")
        counts = self.counts.tolist()
        chosen: Any = slice(None)
        if len(lanes) == self.lanes == counts.count(counts[0]):  # the usual case, in which slices will do
            index: Any = counts[0] % self.length
            own = chosen
        else:
            chosen = np.array(lanes)
            own = local(chosen)
            index = local(self.counts[chosen] % self.length), own
        if began is not None:
            self._begin(own, began, obs)
        age, episode = self.next_age[own] + 0, self.latest[own]
        table.write(index, {**fields, FRAMES: frame, AGE: age, EPISODE: episode})
        age += 1
        self.episodes.arrays["length"][episode % self.episodes.time, self._every_lane[own]] = (
            age if lost is None else age - cast(local(lost), age)
        )
        self.next_age[own] = age if ended is None else age * ~local(ended)
        self.counts[chosen] += 1

    def continues(self, lane: int, obs: Tree) -> bool:
        """Whether `obs` is the latest `next_obs` of an episode under way in this lane."""
        if not self.next_age[lane]:
            return False
        latest = take(self.observations(self.rows_back(np.array([lane]), 0), after=True), 0)
        return all(
            leaves(
                tree_map(lambda stored, new: bool((stored == cast(new, stored)).all()), latest, self.table.local(obs))
            )
        )

    def convert(self, obs: Tree, fields: Batch, rule: TypeRule) -> None:
        """Check the shapes of new rows, and let `rule` decide the type of each column that they differ from."""
        if self.table.arrays:
            self.episodes.fit("obs", obs, rule)
            for key, rows in (self._with_same_keys(fields) | {FRAMES: self._newest_frame(obs)}).items():
                self.table.fit(key, rows, rule)

    def serials(self, rows: Any) -> Array:
        """Numbers for the transitions now at `rows` that no later transition will have. `serial % rows` is the row."""
        counts = self.table.local(self.counts) if isinstance(rows, Tensor) else self.counts
        serials: Array = rows + (counts[rows % self.lanes] - 1 - rows // self.lanes) // self.length * self.rows
        return serials

    def is_stored(self, serials: Array) -> Array:
        number, lanes = np.divmod(serials, self.lanes)
        is_stored: Array = number >= (self.counts - self.filled)[lanes]
        return is_stored

    def shift(self, rows: Any, steps: Any) -> Any:
        """The rows that are `steps` later in the same lanes."""
        return (rows + steps * self.lanes) % self.rows

    def rows_back(self, lanes: Any, steps: Any) -> Array:
        """The rows that are `steps` before each lane's newest."""
        rows: Array = (self.counts[lanes] - 1 - steps) % self.length * self.lanes + lanes
        return rows

    def rows_since(self, counts: Array) -> Array:
        """Those that are stored of the transitions after each lane's first `counts`."""
        new = np.minimum(self.counts - counts, self.filled)
        lanes = np.repeat(np.arange(self.lanes), new)
        return self.rows_back(lanes, new.cumsum()[lanes] - 1 - np.arange(len(lanes)))

    def steps_after(self, rows: Any) -> Any:
        """How many later steps of the same episode are stored. It is -1 for a lost row."""
        return self.episodes.flat["length"][self._slots(rows)] - 1 - self.fields[AGE][rows]

    def steps_before(self, rows: Any) -> Any:
        rows, counts, filled = self.table.local((rows, self.counts, self.filled))
        position, lanes = rows // self.lanes, rows % self.lanes
        return self.fields[AGE][rows].clip(max=filled[lanes] - 1 - (counts[lanes] - 1 - position) % self.length)

    def places_of_whole_rows(self, rows: Array, count: int) -> Tensor:
        """Where the first `count` of `rows` are that are not lost. If there are too few, some come again."""
        ranks = to_tensors(self.steps_after(self.table.local(rows)) >= 0, self.table.device).cumsum(0)
        require(not self.table.is_on_host or ranks.numpy()[-1], NOTHING_WHOLE)
        wanted = torch.arange(count, device=ranks.device) % ranks[-1].clamp(min=1) + 1
        return torch.searchsorted(ranks, wanted).clamp(max=len(rows) - 1)

    def is_under_way(self, rows: Any) -> Any:
        """Whether each row's episode has yet to end."""
        lanes = rows % self.lanes
        return (self.fields[EPISODE][rows] == self.latest[lanes]) & (self.next_age[lanes] > 0)

    def uniform_rows(self, count: int, rng: np.random.Generator, lane: int | None = None) -> Array:
        if self.lanes == 1 and (added := self.counts.item()):
            stored = min(added - self.oldest.item(), self.sizes.item())
            return (rng.integers(stored, size=count) + (added - stored)) % self.length
        filled = self.filled if lane is None else self.filled * (np.arange(self.lanes) == lane)
        ends = filled.cumsum()
        require(ends[-1], "the replay buffer is empty: collect some steps first")
        picks = rng.integers(ends[-1], size=count)
        lanes = picks // filled[0] if (filled == filled[0]).all() else ends.searchsorted(picks, side="right")
        return self.rows_back(lanes, ends[lanes] - 1 - picks)

    def gather(self, rows: Any, last_rows: Any = None) -> Batch:
        """The transitions at `rows`, with the next observation and mask of `last_rows` if those are given."""
        rows = rows if self.table.is_on_host else self.table.local(rows)
        next_obs = self.observations(rows if last_rows is None else last_rows, after=True)
        fields = {key: rows_of(column, rows) for key, column in self.fields.items() if key not in INTERNAL}
        if last_rows is not None and "next_action_mask" in fields:
            fields["next_action_mask"] = rows_of(self.fields["next_action_mask"], last_rows)
        return {"obs": self.observations(rows), **fields, "next_obs": next_obs}

    def observations(self, rows: Any, *, after: bool = False) -> Tree:
        fields, firsts, is_on_host = self.fields, self.episodes.flat["obs"], self.table.is_on_host
        rows = rows if is_on_host else self.table.local(rows)
        if self.history == 1:
            if after:
                return rows_of(fields[FRAMES], rows)
            frames = rows_of(fields[FRAMES], rows - self.lanes)  # a negative row counts from the end, as it should
            is_early = rows_of(fields[AGE], rows) == 0
            if not is_on_host:
                return where_rows(is_early, rows_of(firsts, self._slots(rows)), frames)
            if len(early := is_early.nonzero()[0]):
                put(frames, early, rows_of(firsts, self._slots(rows[early])))
            return frames
        offsets = self.table.local(np.arange(after - self.history, after))
        stacks = rows_of(fields[FRAMES], self.shift(rows[:, None], offsets))
        ages = fields[AGE][rows][:, None] + offsets  # -1 is the newest frame of the episode's first observation
        if not is_on_host:
            return where_rows(ages < 0, take(firsts, (self._slots(rows)[:, None], ages.clip(max=-1))), stacks)
        early = (ages < 0).nonzero()
        put(stacks, early, take(firsts, (self._slots(rows[early[0]]), ages[early])))
        return stacks

    def state_dict(self) -> dict[str, Any]:
        used = slice(min(int(self.counts.max()), self.length) * self.lanes)
        state = {"sizes": self.sizes, "counts": self.counts, "oldest": self.oldest, "added": int(self.counts.sum())}
        state |= {"latest": self.latest, "next_age": self.next_age, "info_layouts": list(self.info_layouts)}
        state["has_lost_rows"] = self.has_lost_rows
        if self.fields:
            fields = tree_map(lambda column: _lend(column[used]), self.fields)
            state |= {"frames": fields.pop(FRAMES), "fields": fields, "episodes": dict(self.episodes.flat)}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The frames are copied, unless the state says that it is "disposable", as one read from a file is."""
        require(
            np.array_equal(state["sizes"], self.sizes),
            f"the saved replay buffer has another size ({sum(state['sizes']):,}) than this one ({self.sizes.sum():,}): "
            "make one with that buffer_size, or load the data manager's state, which fits it to the new size",
        )
        require(
            state.get("added") in (None, state["counts"].sum()),
            "the replay buffer has changed since this state_dict(), which shares its arrays: deepcopy it at once",
        )
        self._load_all_but_rows(state)
        for key, rows in (state["fields"] | {FRAMES: state["frames"]}).items() if "frames" in state else ():
            self.table.load(key, rows, may_keep="disposable" in state)

    def load_resized(self, state: dict[str, Any]) -> tuple[Array, Array]:
        """Keep the newest transitions of a ring of another size. Returns their rows there and here."""
        old = Ring(state["sizes"].tolist(), self.history)
        old.load_state_dict(state)
        self._load_all_but_rows(state)
        self.oldest = old.counts - np.minimum(old.filled, self.sizes)
        for lane in range(self.lanes):
            numbers = np.arange(max(self.oldest[lane] - self.history, 0), self.counts[lane])
            for start in range(0, len(numbers), COPIED_ROWS):
                part = numbers[start : start + COPIED_ROWS]
                self.table.write(
                    (self.table.local(part % self.length), lane), take(old.table.arrays, (part % old.length, lane))
                )
        return old.rows_since(self.oldest), self.rows_since(self.oldest)

    def _load_all_but_rows(self, state: dict[str, Any]) -> None:
        device, episodes = self.table.device, state.get("episodes", {})
        self.counts, self.oldest = np.array(state["counts"]), np.array(state["oldest"])
        self.table = Table(self.length, self.lanes, device)
        self.episodes = Table(len(episodes["length"]) // self.lanes if episodes else 1, self.lanes, device)
        for key, rows in episodes.items():
            self.episodes.load(key, rows)
        self.latest, self.next_age = self.table.local(to_numpy((state["latest"], state["next_age"])))
        self.info_layouts = {layout: index + 1 for index, layout in enumerate(state["info_layouts"])}
        self.writer, self.loads, self.has_lost_rows = None, self.loads + 1, state["has_lost_rows"]

    def _slots(self, rows: Any) -> Any:
        """The rows of `episodes` that these rows' episodes have."""
        return self.fields[EPISODE][rows] % self.episodes.time * self.lanes + rows % self.lanes

    def _begin(self, own: Any, began: Any, obs: Tree) -> None:
        """Give the lanes that `began` a new episode. On a simulator's device, that is done without looking."""
        is_hidden = isinstance(began, Tensor) and began.device != CPU and not self.table.is_on_host
        began, lanes = self.table.local(began), self._every_lane[own]
        if not self.episodes.arrays:
            self.episodes.fit("obs", obs)
            self.episodes.fit("length", self.next_age)
        if is_hidden or self.episodes.time >= self.length:
            self._make_room_for_episodes(self.length)
        elif not began.any():
            return
        elif self.table.arrays:  # a lane needs a place for each episode that its stored rows are of
            firsts = self.fields[EPISODE][self.table.local(self.rows_back(np.arange(self.lanes), self.filled - 1))]
            self._make_room_for_episodes(int(((self.latest - firsts) * self.table.local(self.filled > 0)).max()) + 2)
        self.latest[own] += began
        self.next_age[own] *= ~began
        index = self.latest[own] % self.episodes.time, lanes
        if self.table.is_on_host:
            self.episodes.write(take(index, began), {"obs": take(self.table.local(obs), began)})
        else:
            obs = self.episodes.fit("obs", obs)
            self.episodes.write(index, {"obs": where_rows(began, obs, take(self.episodes.arrays["obs"], index))})

    def _make_room_for_episodes(self, count: int) -> None:
        if count > (old := self.episodes).time:
            self.episodes = Table(min(count + count // 4 + 8, self.length), self.lanes, old.device)
            numbers = (self.latest - old.local(np.arange(old.time))[:, None]).reshape(-1)
            lanes = old.local(np.tile(np.arange(self.lanes), old.time))
            self.episodes.write((numbers % self.episodes.time, lanes), take(old.arrays, (numbers % old.time, lanes)))

    def _with_same_keys(self, fields: Batch) -> Batch:
        """Fill in the optional fields that either these new rows or the table lack."""
        known, count = self.table.arrays.keys() - {FRAMES, AGE, EPISODE}, len(fields["reward"])
        if odd := sorted((fields.keys() ^ known) - OPTIONAL_FIELDS.keys()):
            fix = ": load it with the same step_info_keys, or start with an empty buffer" * ("info" in odd)
            raise UsageError(f"every transition in a buffer must have the same keys, but only some have {odd}{fix}")
        for key in sorted(fields.keys() - known):
            self.table.fit(key, fields[key])
            if filler := OPTIONAL_FIELDS[key]:
                self.table.arrays[key][:] = filler
        lacking = {key: self.fields[key] for key in known - fields.keys()}
        return fields | {
            key: cast(self.table.local(np.full((count, *column.shape[1:]), OPTIONAL_FIELDS[key])), column)
            for key, column in lacking.items()
        }

    def _newest_frame(self, obs: Tree) -> Tree:
        if self.history == 1:
            return obs
        require(all(leaf.shape[1:2] == (self.history,) for leaf in leaves(obs)), STACK_HINT)
        return take(obs, (slice(None), -1))


def _lend(view: Any) -> Any:
    if isinstance(view, np.ndarray):
        view.flags.writeable = False
    return view
