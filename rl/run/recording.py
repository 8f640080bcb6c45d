"""Records episodes into a dataset, whoever plays them."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl.common.limits import require_sizes
from rl.common.settings import Count, Natural, checked
from rl.common.tree import Array, Tree, take, to_numpy, tree_map
from rl.common.validation import require
from rl.data.collector import Collector, Step
from rl.data.demos.checks import require_made_for
from rl.data.demos.minari_format import LONGEST_EPISODE, DatasetWriter, holds_a_dataset, open_dataset
from rl.data.demos.source import action_names_of, preprocessing_of
from rl.data.episodes import Episode
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.envs.local import LocalVecEnv
from rl.envs.recipe import EnvRecipe
from rl.envs.vector import VecEnv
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


def collect_demos(
    env: EnvLike,
    actor: Callable[..., Any],
    folder: PathLike,
    episodes: int,
    *,
    seed: int = 0,
    deterministic: bool = True,
) -> list[float]:
    """Play `episodes` episodes, add them to the Minari dataset in `folder`, and return their returns.

    `actor` is as for `rl_evaluate`. Each episode is safe on disk as soon as it ends. A later call adds other
    episodes, even with the same `seed`.
    """
    vec_env = ensure_vec_env(env)
    try:
        with open_recorder(Path(folder), vec_env) as recorder:
            return [episode.reward for episode in recorder.record(actor, episodes, seed, deterministic)]
    finally:
        if vec_env is not env:
            vec_env.close()


@contextlib.contextmanager
def open_recorder(folder: Path, env: VecEnv) -> Iterator["Recorder"]:
    require(not folder.is_file(), f"{folder} is a file: a dataset needs a folder")
    require(not (folder / RUN_FILE).exists(), f"{folder} holds a run: give the dataset a folder of its own")
    with locked(folder):
        if holds_a_dataset(folder):
            require_made_for(open_dataset(folder), env)
        notes = {
            "env_id": env.source.id if isinstance(env.source, EnvRecipe) else None,
            "preprocessing": preprocessing_of(env.source),
            "action_names": action_names_of(env),
        }
        spec = env.envs[0].spec if isinstance(env, LocalVecEnv) else None
        yield Recorder(env, DatasetWriter(folder, env.single_observation_space, env.single_action_space, spec, notes))


class Recorder:
    """An environment that watches a person play gives the action as `info["played_action"]`."""

    def __init__(self, env: VecEnv, dataset: DatasetWriter) -> None:
        self._env, self.dataset = env, dataset

    def record(
        self, actor: Callable[..., Any], episodes: int | None, seed: int, deterministic: bool = True
    ) -> Iterator[Episode]:
        """Yields each episode once it is stored. With None, goes on until something raises."""
        episodes = checked("episodes", episodes, Count | None)
        require_sizes({"episodes": episodes})
        # Each environment has its quota, or short episodes would crowd out long ones.
        copies = self._env.copies
        left = [len(range(copy, episodes, copies)) if episodes else math.inf for copy in range(copies)]
        # Neither an evaluation with this seed nor a second call may start from the same states.
        entropy = [checked("seed", seed, Natural), self.dataset.episodes, 4]
        own_seed = int(np.random.default_rng(entropy).integers(2**31))
        starts: dict[int, tuple[Tree, Array | None]] = {}
        transitions: defaultdict[int, list[_Transition]] = defaultdict(list)
        with playing(self._env, actor, "cpu", own_seed, deterministic) as collector:
            while any(left):
                collector.episodes = []
                step = collector.step(collector.all_lanes)
                for lane, transition in _transitions_of(step, collector):
                    if not transitions[lane]:
                        starts[lane] = _row(step.obs, lane), _row(step.outputs.get("action_mask"), lane)
                    transitions[lane].append(transition)
                    is_cut = len(transitions[lane]) == LONGEST_EPISODE
                    if not (is_cut or lane in step.terminated or lane in step.truncated):
                        continue
                    played, info = transitions.pop(lane), step.infos[lane]
                    copy = lane * copies // self._env.num_envs
                    is_real = info.get("outcome") != "interrupted"  # or else a live game has failed
                    if left[copy] and is_real:
                        self._store(*starts[lane], played, lane in step.terminated, is_cut or lane in step.truncated)
                        left[copy] -= 1
                        yield Episode(math.fsum(each.reward for each in played), len(played), info, lane)

    def _store(
        self, obs: Tree, mask: Array | None, played: list[_Transition], terminated: bool, truncated: bool
    ) -> None:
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


def _transitions_of(step: Step, collector: Collector) -> Iterator[tuple[int, _Transition]]:
    actions = collector.boundary.actions.legal_actions(step.outputs["action"])
    for lane in step.lanes:
        action = step.infos[lane].get("played_action", _row(actions, lane))
        yield lane, _Transition(action, float(step.reward[lane]), _row(step.next_obs, lane), _row(step.next_mask, lane))


def _row(tree: Tree, lane: int) -> Tree:
    return None if tree is None else to_numpy(take(tree, lane))


def _stacked(*rows: Tree) -> Tree:
    return tree_map(lambda *leaves: np.stack(leaves), *rows)
