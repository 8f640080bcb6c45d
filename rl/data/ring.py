"""The arrays behind replay buffers. Each frame is stored once."""

import bisect
import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rl.common.machine import require_memory
from rl.common.tree import Array, Batch, Tree, leaves, put, take, tree_map, zeros_like_rows
from rl.common.validation import require
from rl.errors import UsageError

BOOKKEEPING_BYTES = 16  # the reward, the flag, and the row's episode and age
STACK_HINT = "obs_history_len needs observations that are stacks of that many frames, oldest first"
NO_STACK = "if a wrapper above the stack skips steps, give that wrapper the attribute stack_size = None"
PACKED_INFO = "packed_info"
OPTIONAL_FIELDS = {"action_mask": True, "next_action_mask": True, PACKED_INFO: 0}
"""What a transition may lack, as one that was added by hand or saved by an earlier version does, and its filler."""


class Ring:
    """One ring of rows for each lane, interleaved: lane `l`'s n-th transition is row `n % length * lanes + l`.

    A row holds the newest frame of its `next_obs`. Its `obs` is rebuilt from the rows before it, and from the
    episode's first frame, which is kept in a table of episodes. The ring is `history` rows longer than the
    buffer, so that the oldest transition still has its frames.
    """

    def __init__(self, sizes: list[int], history: int) -> None:
        self.lanes, self.length = len(sizes), max(sizes) + history
        self.rows = self.lanes * self.length
        self.require_room(0)
        self.sizes, self.history = np.array(sizes), history
        self.counts = np.zeros(self.lanes, np.int64)  # transitions ever added
        self.open_episodes = np.full(self.lanes, -1)
        self.fields: Batch = {}
        self.frames: Tree = None
        self.padding: Tree = None  # what precedes an episode's first frame in a stack; None repeats that frame
        self.age = np.zeros(self.rows, np.int32)  # steps since the episode began
        self.episode = np.zeros(self.rows, np.int32)
        self.first_frames: Tree = None
        self.episode_lengths = np.zeros(0, np.int32)
        self.free_episodes: list[int] = []
        self.first_stacks: dict[int, Tree] = {}  # for the few episodes whose beginning is not stored
        self.info_layouts: dict[str, int] = {}  # see infos.py
        self.writer: object = None  # who added the latest rows, if that was a data manager
        self.loads = 0
        self.has_fixed_types = False  # once they are those of an environment and its agent

    @property
    def filled(self) -> Array:
        filled: Array = np.minimum(self.counts, self.sizes)
        return filled

    def require_room(self, row_bytes: int) -> None:
        require_memory(self.rows * (row_bytes + BOOKKEEPING_BYTES), "the replay buffer", "lower buffer_size")

    def add(
        self,
        lanes: Sequence[int],
        obs: Tree,
        next_obs: Tree,
        fields: Batch,
        first: Sequence[int],
        ended: Sequence[int],
        resumed: Sequence[int] = (),
    ) -> None:
        """Store a transition for each of `lanes`, which are in order. Values have a row for each.

        `first` lists the lanes that begin an episode, `resumed` those that go on with one whose earlier steps are
        not the latest here, and `ended` those that end one.
        """
        frame = self._newest_frame(next_obs)
        if self.frames is None:
            self.require_room(sum(leaf[0].nbytes for leaf in leaves((frame, fields))))
            self.frames, self.fields = zeros_like_rows(frame, self.rows), zeros_like_rows(fields, self.rows)
            self.first_frames = zeros_like_rows(frame, 0)
        if fields.keys() != self.fields.keys():
            fields = self._with_same_keys(fields)
        if self.history > 1:
            slides = tree_map(lambda old, new: np.array_equal(old[:, 1:], new[:, :-1]), obs, next_obs)
            require(all(leaves(slides)), f"{STACK_HINT}, but next_obs is not obs moved on by one frame: {NO_STACK}")
        for lane in (*first, *resumed):
            self._open_episode(lane, take(obs, bisect.bisect_left(lanes, lane)), is_padded=lane not in resumed)
        counts = self.counts.tolist()
        where: Any = slice(None)
        if len(lanes) == self.lanes == counts.count(counts[0]):  # the usual case, in which slices will do
            start = counts[0] % self.length * self.lanes
            rows: Any = slice(start, start + self.lanes)
            overwritten = rows if counts[0] >= self.length else None
        else:
            where = np.array(lanes)
            rows = self.counts[where] % self.length * self.lanes + where
            overwritten = rows[self.counts[where] >= self.length]
        if overwritten is not None:
            old = self.episode[overwritten]
            for episode in old[self.age[overwritten] + 1 == self.episode_lengths[old]].tolist():
                self.free_episode(episode)
        self.episode[rows] = episodes = self.open_episodes[where]
        self.age[rows] = ages = self.episode_lengths[episodes]
        self.episode_lengths[episodes] = ages + 1
        if ended:
            self.open_episodes[list(ended)] = -1
        self.counts[where] += 1
        put(self.frames, rows, frame)
        put(self.fields, rows, fields)

    def continues(self, lane: int, obs: Tree) -> bool:
        """Whether `obs` is the latest `next_obs` of an episode under way in this lane."""
        if self.open_episodes[lane] < 0:
            return False
        latest = take(self.observations(self.rows_back(np.array([lane]), 0), after=True), 0)
        return all(leaves(tree_map(lambda stored, new: np.array_equal(stored, new.astype(stored.dtype)), latest, obs)))

    def convert(self, next_obs: Tree, fields: Batch, rule: Callable[[Array, Array], Array]) -> None:
        """Check the shapes of new rows, and replace each table by `rule(table, rows)`, which may change its type."""

        def converted(table: Array, new: Array) -> Array:
            if new.shape[1:] != table.shape[1:]:
                raise UsageError(f"the replay buffer holds values of shape {table.shape[1:]}, not {new.shape[1:]}")
            return rule(table, new)

        if self.frames is not None:
            fields = fields if fields.keys() == self.fields.keys() else self._with_same_keys(fields)
            frame, tables = self._newest_frame(next_obs), (self.frames, self.first_frames, self.fields)
            self.frames, self.first_frames, self.fields = tree_map(converted, tables, (frame, frame, fields))

    def serials(self, rows: Array) -> Array:
        """Numbers for the transitions now at `rows` that no later transition will have. `serial % rows` is the row."""
        position, lanes = np.divmod(rows, self.lanes)
        serials: Array = rows + (self.counts[lanes] - 1 - position) // self.length * self.rows
        return serials

    def shift(self, rows: Array, steps: Any) -> Array:
        """The rows that are `steps` later in the same lanes."""
        shifted: Array = (rows + steps * self.lanes) % self.rows
        return shifted

    def rows_back(self, lanes: Any, steps: Any) -> Array:
        """The rows that are `steps` before each lane's newest."""
        rows: Array = (self.counts[lanes] - 1 - steps) % self.length * self.lanes + lanes
        return rows

    def steps_after(self, rows: Array) -> Array:
        """How many later steps of the same episode are stored."""
        steps: Array = self.episode_lengths[self.episode[rows]] - 1 - self.age[rows]
        return steps

    def steps_before(self, rows: Array) -> Array:
        position, lanes = np.divmod(rows, self.lanes)
        newer = (self.counts[lanes] - 1 - position) % self.length
        steps: Array = np.minimum(self.age[rows], self.filled[lanes] - 1 - newer)
        return steps

    def uniform_rows(self, count: int, rng: np.random.Generator, lane: int | None = None) -> Array:
        if self.lanes == 1 and (added := self.counts.item()):
            stored = min(added, self.sizes.item())
            return (rng.integers(stored, size=count) + (added - stored)) % self.length
        filled = self.filled if lane is None else self.filled * (np.arange(self.lanes) == lane)
        ends = filled.cumsum()
        require(ends[-1], "the replay buffer is empty: collect some steps first")
        picks = rng.integers(ends[-1], size=count)
        lanes = ends.searchsorted(picks, side="right")
        return self.rows_back(lanes, ends[lanes] - 1 - picks)

    def gather(self, rows: Array, last_rows: Array | None = None) -> Batch:
        """The transitions at `rows`, with the next observation and mask of `last_rows` if those are given."""
        next_obs = self.observations(rows if last_rows is None else last_rows, after=True)
        fields = {key: _rows_of(table, rows) for key, table in self.fields.items() if key != PACKED_INFO}
        if last_rows is not None and "next_action_mask" in fields:
            fields["next_action_mask"] = _rows_of(self.fields["next_action_mask"], last_rows)
        return {"obs": self.observations(rows), **fields, "next_obs": next_obs}

    def observations(self, rows: Array, *, after: bool = False) -> Tree:
        if self.history == 1:
            if after:
                return _rows_of(self.frames, rows)
            frames = _rows_of(self.frames, rows - self.lanes)  # a negative row counts from the end, as it should
            if len(firsts := (self.age.take(rows) == 0).nonzero()[0]):
                put(frames, firsts, _rows_of(self.first_frames, self.episode[rows[firsts]]))
            return frames
        offsets = np.arange(after - self.history, after)
        stacks = _rows_of(self.frames, self.shift(rows[:, None], offsets))
        ages = self.age[rows][:, None] + offsets  # -1 is the episode's first frame
        early, earlier = (ages < 0).nonzero(), (ages < -1).nonzero()
        put(stacks, early, take(self.first_frames, self.episode[rows[early[0]]]))
        if self.padding is not None:
            put(stacks, earlier, self.padding)
        for place in zip(*earlier, strict=True) if self.first_stacks else ():
            if (stack := self.first_stacks.get(self.episode.item(rows[place[0]]))) is not None:
                put(stacks, place, take(stack, ages[place]))
        return stacks

    def state_dict(self) -> dict[str, Any]:
        used = slice(min(int(self.counts.max()), self.length) * self.lanes)
        per_row = {name: getattr(self, name) for name in PER_ROW if self.frames is not None}
        whole = {name: getattr(self, name) for name in _WHOLE}
        lent = tree_map(lambda array: _lend(array[used]), per_row)
        return {
            "sizes": self.sizes,
            **lent,
            **whole,
            "first_stacks": self.first_stacks,
            "info_layouts": list(self.info_layouts),
            "added": int(self.counts.sum()),
        }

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
        for name in _WHOLE:
            setattr(self, name, copy.deepcopy(state[name]))
        self.first_stacks = copy.deepcopy(state.get("first_stacks", {}))
        self.info_layouts = {layout: index + 1 for index, layout in enumerate(state.get("info_layouts", ()))}
        self.frames, self.fields, self.writer, self.loads = None, {}, None, self.loads + 1
        for name in PER_ROW if "frames" in state else ():
            setattr(self, name, tree_map(lambda saved: self._full_length(saved, "disposable" in state), state[name]))

    def _with_same_keys(self, fields: Batch) -> Batch:
        """Fill in the optional fields that either these new rows or the tables lack."""
        if odd := sorted((fields.keys() ^ self.fields.keys()) - OPTIONAL_FIELDS.keys()):
            raise UsageError(f"every transition in a buffer must have the same keys, but only some have {odd}")
        for key in sorted(fields.keys() - self.fields.keys()):
            self.fields[key] = _filled(key, fields[key], self.rows)
        lacking = self.fields.keys() - fields.keys()
        return fields | {key: _filled(key, self.fields[key], len(fields["reward"])) for key in lacking}

    def _open_episode(self, lane: int, obs: Tree, *, is_padded: bool) -> None:
        """Begin an episode at `obs`. A stack from the middle of a real episode is not padded."""
        if is_padded and self.history > 1:
            self._check_padding(obs)
        if not self.free_episodes:
            known = len(self.episode_lengths)
            extra = known // 4 + 16
            tables = self.first_frames, self.episode_lengths
            grown = tree_map(lambda table: np.concatenate([table, zeros_like_rows(table, extra)]), tables)
            self.first_frames, self.episode_lengths = grown
            self.free_episodes = list(range(known, known + extra))
        episode = self.open_episodes[lane] = self.free_episodes.pop()
        self.episode_lengths[episode] = 0
        self.set_start(episode, obs, is_padded=is_padded)

    def set_start(self, episode: int, obs: Tree, *, is_padded: bool) -> None:
        put(self.first_frames, episode, obs if self.history == 1 else take(obs, -1))
        if self.history > 1 and not is_padded:
            self.first_stacks[episode] = tree_map(np.array, obs)

    def free_episode(self, episode: int) -> None:
        self.free_episodes.append(episode)
        self.first_stacks.pop(episode, None)

    def _full_length(self, saved: Array, is_disposable: bool) -> Array:
        if is_disposable and len(saved) >= self.rows and saved.flags.writeable:
            return saved[: self.rows]  # a copy would need the buffer's memory twice over
        array: Array = zeros_like_rows(saved, self.rows)
        array[: len(saved)] = saved[: self.rows]
        return array

    def _newest_frame(self, obs: Tree) -> Tree:
        if self.history == 1:
            return obs
        require(all(leaf.shape[1:2] == (self.history,) for leaf in leaves(obs)), STACK_HINT)
        return take(obs, (slice(None), -1))

    def _check_padding(self, stack: Tree) -> None:
        def is_padded_with(frame: Tree) -> bool:
            return all(leaves(tree_map(lambda leaf, filler: (leaf[:-1] == filler).all(), stack, frame)))

        padding, agrees = self.padding, True
        if padding is None and not is_padded_with(take(stack, -1)):
            # Earlier episodes must read the same with this padding: it is their first frame.
            used = np.setdiff1d(np.arange(len(self.episode_lengths)), [*self.free_episodes, *self.first_stacks])
            padding = tree_map(np.array, take(stack, 0))
            agrees = all(
                leaves(tree_map(lambda table, filler: (table[used] == filler).all(), self.first_frames, padding))
            )
        require(
            agrees and (padding is None or is_padded_with(padding)), f"{STACK_HINT}, padded the same way at every reset"
        )
        self.padding = padding


def _rows_of(tables: Tree, rows: Array) -> Tree:
    if type(tables) is np.ndarray:
        return tables.take(rows, axis=0)
    if type(tables) is dict:
        return {key: _rows_of(table, rows) for key, table in tables.items()}
    return tuple(_rows_of(table, rows) for table in tables)


def _filled(key: str, example: Array, rows: int) -> Array:
    table: Array = zeros_like_rows(example, rows)
    if filler := OPTIONAL_FIELDS[key]:
        table[:] = filler
    return table


def _lend(view: Array) -> Array:
    view.flags.writeable = False
    return view


PER_ROW = "frames", "fields", "age", "episode"
_WHOLE = "counts", "open_episodes", "padding", "first_frames", "episode_lengths", "free_episodes"
