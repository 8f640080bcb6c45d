"""Turns an agent's episodes and metrics into rows of a run's logs."""

import contextlib
import math
import time
import warnings
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rl.agent.defaults import for_lanes
from rl.agent.groups import groups_of
from rl.common.settings import Count, checked
from rl.common.validation import import_extra, require
from rl.data.collect.episodes import Episode
from rl.data.collect.measures import as_number, measure_of
from rl.envs.recipe import EnvRecipe
from rl.envs.wrappers.monitor import EpisodeLog
from rl.eval.measures import MissingKey, info_keys_of, missing_keys
from rl.files.csv_log import CsvLog
from rl.files.text import PathLike
from rl.run.algorithms import AnyAgent
from rl.run.run_folder import OPEN_LOGGERS, join_run, moment_of, require_in_place

ORDER = "steps", "seconds"
RECENT_EPISODES = 20
MOST_LOGGED_ACTIONS = 32
SATURATED, SATURATED_STEPS = 0.95, 3000


class Logger:
    """Writes `monitor.csv` and `metrics.csv` in the folder `out`, or with None, only keeps the figures.

    Call `add` after each update, and `write` when a row `is_due`, every `period` steps. The logs of a loaded
    agent are cut back to where it was saved. A folder that holds another agent's run is refused.
    """

    def __init__(
        self,
        agent: AnyAgent,
        out: PathLike | None,
        *,
        period: int = 1000,
        info_keys: Iterable[str] = (),
        tensorboard: bool = False,
    ) -> None:
        self._agent, self._period = agent, checked("period", period, Count)
        self._info_keys = info_keys_of(agent.env, info_keys)
        self.unseen_keys: list[str] = []
        """Info keys for `missing_key` to watch for."""
        self._infos_without: list[dict[str, Any]] = []
        count = for_lanes(RECENT_EPISODES, agent.env.num_envs)
        named = {name: own.env.properties.agents for name, own in groups_of(agent).items()}
        # By an agent's place in the game. Without groups, all are in the one that has no name.
        self._groups = [name for each in agent.env.properties.agents for name in named if each in named[name]] or [""]
        require(
            not named or "group" not in self._info_keys, "the info key group is also a column of the log: rename it"
        )
        self._recent = {name: deque[dict[str, float]](maxlen=count) for name in self._groups}
        self._set_env_count = agent.set_env_count
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._written_steps = self._unsaturated_steps = self._timed_steps = agent.steps
        self._written_time = time.perf_counter()
        self._earlier_seconds = sum(self._seconds.values()) - self._written_time
        self._warned = False
        self._episodes: EpisodeLog | None = None
        self._metrics: CsvLog | None = None
        self._board: Any = None
        self.latest: dict[str, float] = {}
        """The last row."""
        self.follow_env()
        if out is not None and agent.peers.rank == 0:
            self._open(Path(out).absolute(), tensorboard)

    @property
    def is_due(self) -> bool:
        """Whether it is time to `write`."""
        return bool(self._agent.steps // self._period > self._written_steps // self._period)

    def add(self, metrics: Mapping[str, float]) -> None:
        """Take in the episodes of the agent's latest `collect()`, and the metrics of its update."""
        started, seconds = time.perf_counter(), self._seconds
        # Every other phase times itself, so a user's own loop needs no stopwatch.
        seconds["updating"] += self._earlier_seconds + started - sum(seconds.values())
        if self._set_env_count != self._agent.set_env_count:
            self._set_env_count = self._agent.set_env_count
            for recent in self._recent.values():
                recent.clear()
            self.follow_env()
        for episode in self._agent.episodes:
            found = {key: value for key in self._info_keys if (value := measure_of(episode.info, key)) is not None}
            group = self._groups[episode.lane % len(self._groups)]
            self._recent[group].append(self._figures_of(episode, found))
            if self._episodes:
                self._episodes.write(
                    episode.reward, episode.length, {**episode.info, **found} | ({"group": group} if group else {})
                )
            if self.unseen_keys:
                self.unseen_keys = missing_keys(self._agent.env, self.unseen_keys, [episode.info])
                self._infos_without.append(episode.info)
        for name, value in metrics.items():
            self._sums[name] += float(value)
            self._counts[name] += 1
        seconds["logging"] += time.perf_counter() - started

    def follow_env(self) -> None:
        """Have the agent's collector add up the keys that are sums."""
        collector = self._agent.data.collector
        collector.sums.track(self._info_keys, np.logical_and(collector.running, collector.lengths))

    def missing_key(self, is_last: bool = False) -> MissingKey | None:
        """The error for one of the `unseen_keys`, once enough episodes have ended without it."""
        is_known = self.unseen_keys and len(self._infos_without) >= (1 if is_last else RECENT_EPISODES)
        return MissingKey.of(self.unseen_keys[0], self._infos_without) if is_known else None

    def write(self, **extra: float) -> None:
        """Write a row: the means of the metrics since the last one, the recent episodes, and the time's shares."""
        steps, now = self._agent.steps, time.perf_counter()
        if steps == self._written_steps and not extra:
            return
        self._take_simulator_metrics()
        row = {"steps": steps, "seconds": round(self._earlier_seconds + now, 3), **self._episode_means()}
        row |= {name: total / self._counts[name] for name, total in self._sums.items()} | extra
        row["steps_per_second"] = (steps - self._timed_steps) / (now - self._written_time)
        row |= {f"time_{phase}": share for phase, share in time_shares(self._agent).items()} | self._action_shares()
        self._sums.clear()
        self._counts.clear()
        self.latest, self._written_time = row, now
        self._written_steps = self._timed_steps = steps
        self._watch_saturation(row)
        if self._metrics:
            require_in_place(self._folder, self._agent)
            self._metrics.append(
                {name: value if type(value) is int else float(f"{value:.7g}") for name, value in row.items()}
            )
        if self._board:
            for name, value in row.items():
                self._board.add_scalar(name, value, steps)
        self.flush()
        self._seconds["logging"] += time.perf_counter() - now

    def flush(self) -> None:
        """Hand every row to the operating system."""
        if self._episodes and self._metrics:
            self._episodes.flush()
            self._metrics.flush()
            self._bookmark.update(episode_rows=self._episodes.rows, metric_rows=self._metrics.rows)
            # People sort and delete rows, so a count alone would cut the logs at the wrong place.
            self._bookmark.update(latest_episode=self._episodes.latest, latest_metrics=self._metrics.latest)
            self._bookmark.update(episode_mark=self._episodes.mark, metric_mark=self._metrics.mark)

    def close(self) -> None:
        """Flush, and close the files."""
        with contextlib.ExitStack() as stack:
            for log in filter(None, [self._episodes, self._metrics, self._board]):
                stack.callback(log.close)
            stack.callback(OPEN_LOGGERS.get(self._agent, weakref.WeakSet()).discard, self)
            self._update_bookmark()
        self._episodes = self._metrics = self._board = None

    @property
    def _seconds(self) -> dict[str, float]:
        seconds: dict[str, float] = self._agent.data.collector.stopwatch.seconds
        return seconds

    def _open(self, folder: Path, tensorboard: bool) -> None:
        agent = self._agent
        self._folder = folder
        self._bookmark = bookmark = join_run(folder, agent)
        if bookmark.get("figures", {}).get("at") == moment_of(agent):
            self._take_figures(bookmark["figures"])
        if tensorboard:
            import_extra("tensorboard", "tensorboard")
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=self._written_steps + 1)
        self._episodes = EpisodeLog(
            folder / "monitor.csv",
            env_id=agent.env.source.id if isinstance(agent.env.source, EnvRecipe) else None,
            info_keys=["group"] * bool(self._groups[0]) + self._info_keys,
            keep=bookmark["episode_rows"],
            until=bookmark.get("latest_episode", ()),
            mark=bookmark.get("episode_mark"),
        )
        until = bookmark.get("latest_metrics", [self._written_steps])  # formats 1 and 2 have only the counts
        self._metrics = CsvLog(
            folder / "metrics.csv",
            columns=ORDER,
            order=ORDER,
            keep=bookmark["metric_rows"],
            until=until,
            mark=bookmark.get("metric_mark"),
        )
        OPEN_LOGGERS.setdefault(agent, weakref.WeakSet()).add(self)

    def _update_bookmark(self) -> None:
        """Note all that the coming rows depend on, so that a resume writes the same ones."""
        if self._metrics:
            self.flush()
            self._take_simulator_metrics()
            self._bookmark["figures"] = {
                "at": moment_of(self._agent),
                "written_steps": self._written_steps,
                "recent": list(self._recent.get("", ())),
                "recent_of_groups": {name: list(recent) for name, recent in self._recent.items() if name},
                # As text, because JSON has no infinity.
                "sums": {name: [repr(total), self._counts[name]] for name, total in self._sums.items()},
                "actions": [[int(action), int(count)] for action, count in self._action_counts.items()],
            }

    def _take_simulator_metrics(self) -> None:
        for name, (total, count) in self._agent.env.metrics.take().items():
            column = f"env/{name.lstrip('/')}"
            self._sums[column] += total
            self._counts[column] += count

    def _take_figures(self, figures: Mapping[str, Any]) -> None:
        self._written_steps = figures["written_steps"]
        for name, recent in self._recent.items():
            recent.extend(figures["recent_of_groups"][name] if name else figures["recent"])
        for name, (total, count) in figures["sums"].items():
            self._sums[name], self._counts[name] = float(total), count
        self._action_counts.clear()
        self._action_counts.update(dict(figures["actions"]))

    @property
    def _action_counts(self) -> dict[int, int]:
        return self._agent.data.collector.action_counts

    def _figures_of(self, episode: Episode, measures: Mapping[str, Any]) -> dict[str, float]:
        values = {"episode_reward": episode.reward, "episode_length": episode.length}
        values |= {f"info_{key}": value for key, value in measures.items()}
        values["success_rate"] = episode.info.get("is_success", math.nan)
        return {name: number for name, value in values.items() if math.isfinite(number := as_number(value))}

    def _episode_means(self) -> dict[str, float]:
        names = "episode_reward", "episode_length", *(f"info_{key}" for key in self._info_keys)
        columns: dict[str, list[float]] = {}
        for group, recent in self._recent.items():
            prefix = group and f"{group}/"
            columns |= {prefix + name: [figures[name] for figures in recent if name in figures] for name in names}
            if any("success_rate" in figures for figures in recent):
                columns[f"{prefix}success_rate"] = [figures.get("success_rate", 0.0) for figures in recent]
        return {name: sum(values) / len(values) for name, values in columns.items() if values}

    def _action_shares(self) -> dict[str, float]:
        space, counts = self._agent.env.single_action_space, self._action_counts
        total, shares = sum(counts.values()), {}
        if total and not self._groups[0] and isinstance(space, spaces.Discrete) and space.n <= MOST_LOGGED_ACTIONS:
            shares = {
                f"action_{action}": counts[action] / total for action in range(space.start, space.start + space.n)
            }
        counts.clear()
        return shares

    def _watch_saturation(self, row: Mapping[str, float]) -> None:
        if row.get("action_saturation", 0.0) < SATURATED:
            self._unsaturated_steps = self._agent.steps
        elif not self._warned and self._agent.steps - self._unsaturated_steps >= SATURATED_STEPS:
            self._warned = True
            warnings.warn(
                f"the actor sits at its action limits {row['action_saturation']:.0%} of the time, where it hardly "
                "learns: scale the observations (norm_obs), or lower lr",
                stacklevel=3,
            )


def time_shares(agent: AnyAgent) -> dict[str, float]:
    """The share of the loop's time so far that each phase took."""
    seconds = agent.data.collector.stopwatch.seconds
    total = sum(seconds.values()) or 1.0
    return {phase: spent / total for phase, spent in seconds.items()}
