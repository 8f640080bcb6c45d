"""The arrays behind replay buffers. Each frame is stored once."""

import copy
from typing import Any

import numpy as np

from rl.common.machine import require_memory
from rl.common.tree import Array, Batch, Tree, leaves, put, take, tree_map, zeros_like_rows
from rl.common.validation import require

BOOKKEEPING_BYTES = 16  # the reward, the flag, and the row's episode and age
STACK_HINT = "obs_history_len needs observations that are stacks of that many frames, oldest first"
NO_STACK = "if a wrapper above the stack skips steps, give that wrapper the attribute stack_size = None"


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

    @property
    def filled(self) -> Array:
        filled: Array = np.minimum(self.counts, self.sizes)
        return filled

    def require_room(self, row_bytes: int) -> None:
        require_memory(self.rows * (row_bytes + BOOKKEEPING_BYTES), "the replay buffer", "lower buffer_size")

    def add(self, lanes: Array, obs: Tree, next_obs: Tree, fields: Batch, first: Array, ended: Array) -> Array:
        """Store a transition for each of `lanes`, and return their rows. Values have a row for each."""
        frame = self._newest_frame(next_obs)
        if self.frames is None:
            self.require_room(sum(leaf[0].nbytes for leaf in leaves((frame, fields))))
            self.frames, self.fields = zeros_like_rows(frame, self.rows), zeros_like_rows(fields, self.rows)
            self.first_frames = zeros_like_rows(frame, 0)
        require(fields.keys() == self.fields.keys(), "every transition in a buffer must have the same keys")
        if self.history > 1:
            slides = tree_map(lambda old, new: np.array_equal(old[:, 1:], new[:, :-1]), obs, next_obs)
            require(all(leaves(slides)), f"{STACK_HINT}, but next_obs is not obs moved on by one frame: {NO_STACK}")
        counts = self.counts[lanes]
        rows: Array = counts % self.length * self.lanes + lanes
        for index in (first | (self.open_episodes[lanes] < 0)).nonzero()[0]:
            self.open_episodes[lanes[index]] = self._open_episode(take(obs, index))
        if counts.max() >= self.length:
            overwritten = rows[counts >= self.length]
            episodes = self.episode[overwritten]
            self.free_episodes += episodes[self.age[overwritten] + 1 == self.episode_lengths[episodes]].tolist()
        self.episode[rows] = episodes = self.open_episodes[lanes]
        self.age[rows] = self.episode_lengths[episodes]
        self.episode_lengths[episodes] += 1
        self.open_episodes[lanes[ended]] = -1
        self.counts[lanes] = counts + 1
        put(self.frames, rows, frame)
        put(self.fields, rows, fields)
        return rows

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
        filled = self.filled if lane is None else self.filled * (np.arange(self.lanes) == lane)
        ends = filled.cumsum()
        require(ends[-1], "the replay buffer is empty: collect some steps first")
        picks = rng.integers(ends[-1], size=count)
        lanes = ends.searchsorted(picks, side="right")
        return self.rows_back(lanes, ends[lanes] - 1 - picks)

    def gather(self, rows: Array, last_rows: Array | None = None) -> Batch:
        """The transitions at `rows`, with the `next_obs` of `last_rows` if those are given."""
        batch = tree_map(lambda array: array.take(rows, axis=0), self.fields)
        next_obs = self.observations(rows if last_rows is None else last_rows, after=True)
        return {"obs": self.observations(rows), **batch, "next_obs": next_obs}

    def observations(self, rows: Array, *, after: bool = False) -> Tree:
        if after and self.history == 1:
            return tree_map(lambda array: array.take(rows, axis=0), self.frames)
        offsets = np.arange(after - self.history, after)
        sources = self.shift(rows[:, None], offsets)
        stacks = tree_map(lambda array: array.take(sources, axis=0), self.frames)
        ages = self.age[rows][:, None] + offsets  # -1 is the episode's first frame
        early = (ages < 0).nonzero()
        put(stacks, early, take(self.first_frames, self.episode[rows[early[0]]]))
        if self.padding is not None:
            put(stacks, (ages < -1).nonzero(), self.padding)
        return stacks if self.history > 1 else take(stacks, (slice(None), 0))

    def state_dict(self) -> dict[str, Any]:
        used = slice(min(int(self.counts.max()), self.length) * self.lanes)
        per_row = {name: getattr(self, name) for name in _PER_ROW if self.frames is not None}
        whole = {name: getattr(self, name) for name in _WHOLE}
        return {"sizes": self.sizes, **tree_map(lambda array: _lend(array[used]), per_row), **whole}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(np.array_equal(state["sizes"], self.sizes), "the saved replay buffer has another size than this one")
        for name in _WHOLE:
            setattr(self, name, copy.deepcopy(state[name]))
        for name in _PER_ROW if "frames" in state else ():
            setattr(self, name, tree_map(self._full_length, state[name]))

    def _full_length(self, saved: Array) -> Array:
        if len(saved) == self.rows and saved.flags.writeable:
            return saved  # a copy would need the buffer's memory twice over
        array: Array = zeros_like_rows(saved, self.rows)
        array[: len(saved)] = saved
        return array

    def _newest_frame(self, obs: Tree) -> Tree:
        if self.history == 1:
            return obs
        require(all(leaf.shape[1:2] == (self.history,) for leaf in leaves(obs)), STACK_HINT)
        return take(obs, (slice(None), -1))

    def _open_episode(self, obs: Tree) -> int:
        if self.history > 1:
            self._check_padding(obs)
            obs = take(obs, -1)
        if not self.free_episodes:
            known = len(self.episode_lengths)
            extra = known // 4 + 16
            tables = self.first_frames, self.episode_lengths
            grown = tree_map(lambda table: np.concatenate([table, zeros_like_rows(table, extra)]), tables)
            self.first_frames, self.episode_lengths = grown
            self.free_episodes = list(range(known, known + extra))
        episode = self.free_episodes.pop()
        put(self.first_frames, episode, obs)
        self.episode_lengths[episode] = 0
        return episode

    def _check_padding(self, stack: Tree) -> None:
        def is_padded_with(frame: Tree) -> bool:
            return all(leaves(tree_map(lambda leaf, filler: (leaf[:-1] == filler).all(), stack, frame)))

        if self.padding is None and not is_padded_with(take(stack, -1)):
            # Earlier episodes must read the same with this padding: it is their first frame.
            used = np.setdiff1d(np.arange(len(self.episode_lengths)), self.free_episodes)
            self.padding = tree_map(np.array, take(stack, 0))
            agree = tree_map(lambda table, filler: (table[used] == filler).all(), self.first_frames, self.padding)
            require(all(leaves(agree)), f"{STACK_HINT}, padded the same way at every reset")
        require(
            self.padding is None or is_padded_with(self.padding), f"{STACK_HINT}, padded the same way at every reset"
        )


def _lend(view: Array) -> Array:
    """Read-only, so that a ring which loads it makes its own copy."""
    view.flags.writeable = False
    return view


_PER_ROW = "frames", "fields", "age", "episode"
_WHOLE = "counts", "open_episodes", "padding", "first_frames", "episode_lengths", "free_episodes"
