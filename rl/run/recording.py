"""Records episodes into a dataset, whoever plays them."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl.common.limits import require_sizes
from rl.common.settings import Count, Natural, checked
from rl.common.tree import Array, Tree, take, to_numpy, tree_map
from rl.common.validation import require
from rl.data.collect.collector import Collector
from rl.data.collect.episodes import Episode
from rl.data.demos.matching import require_made_for
from rl.data.demos.minari_format import LONGEST_EPISODE, DatasetWriter, holds_a_dataset, open_dataset
from rl.data.demos.provenance import EnvProvenance
from rl.data.step import Step
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.envs.multi_agent.unlike_agents import parts_of
from rl.envs.vector.base import Info, VecEnv
from rl.envs.vector.local import LocalVecEnv
from rl.eval.evaluate import playing
from rl.files.locks import locked
from rl.files.text import PathLike
from rl.run.run_folder import RUN_FILE
from rl.run.signals import StopSignals


class _Transition(NamedTuple):
    action: Tree
    reward: float
    next_obs: Tree
    next_mask: Array | None


@dataclass
class _Play:
    """An episode under way. `obs` and `mask` are from before the `transitions` that are not stored yet."""

    obs: Tree
    mask: Array | None
    earlier_lives: float
    transitions: list[_Transition] = field(default_factory=list)
    length: int = 0


def collect_demos(
    env: EnvLike,
    actor: Callable[..., Any],
    folder: PathLike,
    episodes: int,
    *,
    seed: int = 0,
    deterministic: bool = True,
    demos_from_other_env: bool = False,
) -> list[float]:
    """Play `episodes` episodes, add them to the Minari dataset in `folder`, and return their raw returns.

    `actor` is as for `rl_evaluate`. Each episode is safe on disk as soon as it ends. A later call adds other
    episodes, even with the same `seed`. It must be in the same environment, unless `demos_from_other_env`.
    """
    vec_env = ensure_vec_env(env)
    try:
        with open_recorder(Path(folder), vec_env, demos_from_other_env) as recorder:
            return [episode.reward for episode in recorder.record(actor, episodes, seed, deterministic)]
    finally:
        if vec_env is not env:
            vec_env.close()


@contextlib.contextmanager
def open_recorder(folder: Path, env: VecEnv, from_other_env: bool) -> Iterator["Recorder"]:
    require(not parts_of(env), "a dataset has one pair of spaces, but this game's agents have different ones")
    require(not folder.is_file(), f"{folder} is a file: a dataset needs a folder")
    require(not (folder / RUN_FILE).exists(), f"{folder} holds a run: give the dataset a folder of its own")
    with locked(folder):
        own = EnvProvenance.of(env)
        if holds_a_dataset(folder):
            require_made_for(open_dataset(folder).claims, env, own, from_other_env=from_other_env, to_add=True)
        spec = env.envs[0].spec if isinstance(env, LocalVecEnv) else None
        yield Recorder(env, DatasetWriter(folder, env.single_observation_space, env.single_action_space, spec, own))


class Recorder:
    """An environment that watches a person play gives the action as `info["played_action"]`."""

    def __init__(self, env: VecEnv, dataset: DatasetWriter) -> None:
        self._env, self.dataset = env, dataset

    def record(
        self, actor: Callable[..., Any], episodes: int | None, seed: int, deterministic: bool = True
    ) -> Iterator[Episode]:
        """Yields each episode once it is stored, with its raw return. With None, goes on until something raises."""
        episodes = checked("episodes", episodes, Count | None)
        require_sizes({"episodes": episodes})
        # Each environment has its quota, which is taken as an episode begins, or short ones would crowd out long ones.
        copies = self._env.copies
        left = [len(range(copy, episodes, copies)) if episodes else math.inf for copy in range(copies)]
        # Neither an evaluation with this seed nor a second call may start from the same states.
        entropy = [checked("seed", seed, Natural), self.dataset.ever_recorded, 4]
        own_seed = int(np.random.default_rng(entropy).integers(2**31))
        plays: dict[int, _Play] = {}
        reports: dict[int, Info | None] = {}  # each lane's latest `episode_info`
        with playing(self._env, actor, "cpu", own_seed, deterministic) as collector:
            while plays or any(left):
                collector.episodes = []
                step = collector.step(collector.all_lanes)
                finished = {episode.lane: episode.reward for episode in collector.episodes}
                for lane, transition in _transitions_of(step, collector):
                    copy, info = lane * copies // self._env.num_envs, step.infos[lane]
                    if step.began is not None and step.began[lane] and left[copy]:
                        earned = _earlier_lives(reports.get(lane), info)
                        plays[lane] = _Play(_row(step.obs, lane), _row(step.outputs.get("action_mask"), lane), earned)
                        left[copy] -= 1
                    reports[lane] = info.get("episode_info")
                    if lane not in plays:
                        continue
                    self._extend(play := plays[lane], transition)
                    if step.ended is None or not step.ended[lane]:
                        continue
                    del plays[lane]
                    if info.get("outcome") == "interrupted":  # a live game has failed
                        left[copy] += 1
                    else:
                        self._store(play, bool(step.terminated[lane]), bool(step.truncated[lane]))
                        total = float(info["episode_info"]["reward"]) if "episode_info" in info else finished[lane]
                        yield Episode(total - play.earlier_lives, play.length, info, lane)

    def _extend(self, play: _Play, transition: _Transition) -> None:
        if len(play.transitions) == LONGEST_EPISODE:
            if play.length == LONGEST_EPISODE and not self._env.properties.has_time_limit:
                message = (
                    f"an episode has lasted {play.length:,} steps, and has no time_limit: Ctrl-C ends the recording"
                )
                warnings.warn(message, stacklevel=1)
            self._store(play, terminated=False, truncated=True)
            _, _, play.obs, play.mask = play.transitions[-1]
            play.transitions = []
        play.transitions.append(transition)
        play.length += 1

    def _store(self, play: _Play, terminated: bool, truncated: bool) -> None:
        obs, mask, played = play.obs, play.mask, play.transitions
        actions, rewards, next_obs, next_masks = zip(*played, strict=True)
        is_last = np.arange(len(played)) == len(played) - 1
        episode = {
            "observations": _stacked(obs, *next_obs),
            "actions": _stacked(*actions),
            "rewards": np.array(rewards),
            "terminations": is_last & terminated,
            "truncations": is_last & truncated,
            "infos": None if mask is None else {"action_mask": _stacked(mask, *next_masks)},
        }
        with StopSignals() as signals:  # a finished episode is worth the wait
            self.dataset.add(episode)
        if signals.received:
            raise KeyboardInterrupt


def _earlier_lives(last_report: Info | None, first_info: Info) -> float:
    """Where each life is an episode, `episode_info` counts on through the game. This is what it starts from."""
    report = first_info.get("episode_info")
    goes_on = last_report and report and not last_report["done"] and report["length"] > last_report["length"]
    return float(last_report["reward"]) if last_report and goes_on else 0.0


def _transitions_of(step: Step, collector: Collector) -> Iterator[tuple[int, _Transition]]:
    actions = collector.boundary.actions.legal_actions(to_numpy(step.outputs["action"]))
    for lane in step.lanes:
        action = step.infos[lane].get("played_action", _row(actions, lane))
        yield lane, _Transition(action, float(step.reward[lane]), _row(step.next_obs, lane), _row(step.next_mask, lane))


def _row(tree: Tree, lane: int) -> Tree:
    return None if tree is None else to_numpy(take(tree, lane))


def _stacked(*rows: Tree) -> Tree:
    return tree_map(lambda *leaves: np.stack(leaves), *rows)
