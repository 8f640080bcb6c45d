"""Where demonstrations come from, before they are checked and laid out for sampling."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from rl.common.spaces import Space
from rl.common.validation import require
from rl.envs.recipe import EnvRecipe
from rl.envs.vector import VecEnv
from rl.errors import UsageError

DemosLike: TypeAlias = str | os.PathLike[str] | Iterable[Any]
"""A dataset's folder, a local Minari id, or episodes: dicts of arrays, or Minari's `EpisodeData`."""

FIELDS = "observations", "actions", "rewards", "terminations", "truncations", "infos"
# A recipe's settings that change what a step holds. A time limit only changes where an episode is cut.
PREPROCESSING = "rescale_actions", "clip_rewards", "resize", "grayscale", "frame_stack"


@dataclass(frozen=True, kw_only=True)
class DemoSource:
    """The spaces, `preprocessing`, `env_id` and `action_names` are None or empty where the data has none."""

    location: str | None
    """The folder or id that opens it again."""
    episodes: int
    steps: int
    read: Callable[[Space, Space], Iterator[Mapping[str, Any]]]
    """Yields one episode at a time, given the observation and action spaces to assume where none are stated."""
    observation_space: Space | None = None
    action_space: Space | None = None
    preprocessing: Mapping[str, Any] | None = None
    env_id: str | None = None
    action_names: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.location or "demos"


def preprocessing_of(env_source: Any) -> dict[str, Any] | None:
    """None for an environment that was not made from a recipe."""
    if not isinstance(env_source, EnvRecipe):
        return None
    values = env_source.to_dict()
    return {name: values[name] for name in PREPROCESSING}


def action_names_of(env: VecEnv) -> tuple[str, ...]:
    """A screen game's, in the order of their numbers."""
    return tuple(map(str, env.metadata.get("action_names", ())))


def from_arrays(episodes: Iterable[Any]) -> DemoSource:
    require(
        isinstance(episodes, Iterable) and not isinstance(episodes, Mapping),
        f"demos must be a folder, a Minari id or a list of episodes, not a {type(episodes).__name__}",
    )
    listed, steps = [as_dict(episode) for episode in episodes], 0
    for index, episode in enumerate(listed):
        try:
            steps += len(episode["rewards"])
        except (KeyError, TypeError):
            raise UsageError(
                f"demos, episode {index}: it has no array of rewards: give a dict with {', '.join(FIELDS[:5])}"
            ) from None
    return DemoSource(location=None, episodes=len(listed), steps=steps, read=lambda *_: iter(listed))


def as_dict(episode: Any) -> Mapping[str, Any]:
    if isinstance(episode, Mapping):
        return episode
    return {name: getattr(episode, name) for name in FIELDS if hasattr(episode, name)}
