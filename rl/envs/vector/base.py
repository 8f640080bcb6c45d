"""The vector environment that the rest of the library steps, one lane for each environment."""

import contextlib
import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rl.common.spaces import Space
from rl.common.tree import Array, Tree
from rl.common.validation import require
from rl.envs.vector.metrics import SimulatorMetrics

Info: TypeAlias = dict[str, Any]
Outcome: TypeAlias = tuple[Tree, Any, Any, Any, Info]
Origin: TypeAlias = int | dict[str, Any] | None
"""What an episode starts from: a seed, a state of `np_random`, or None for wherever that generator is."""

PLAIN_TYPES = {bool, int, float, str}


def snapshot(info: Info) -> Info:
    """A copy that the environment can't change afterwards, as far as its values can be copied."""
    if PLAIN_TYPES.issuperset(map(type, info.values())):
        return dict(info)
    try:
        return copy.deepcopy(info)
    except Exception:
        return dict(info)


class Start(NamedTuple):
    obs: Tree
    info: Info
    origin: Origin  # starts the same episode again; None where nothing can


@dataclass(frozen=True)
class EnvProperties:
    """What the library needs to know of an environment, which may be in another process."""

    observation_space: Space
    action_space: Space
    metadata: dict[str, Any] = field(default_factory=dict)
    render_mode: str | None = None
    stack_size: int | None = None
    has_goals: bool = False
    autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP  # what `VecEnv.step` does at the end of an episode
    has_time_limit: bool = False  # as far as is known
    device: torch.device | None = None  # of a simulator that takes and gives tensors
    agents: tuple[str, ...] = ()  # the names in a multi-agent environment, where each has a lane in every copy
    left_out: tuple[str, ...] = ()  # the parts of the observations that no encoder takes


class Ownership:
    """Notes who last reset an environment object, since several vector environments may wrap the same one."""

    holder: int | None = None
    is_in_use = False  # by any vector environment so far
    latest_claim = -1  # changes with every claim on any environment, so that a holder seldom has to ask
    _tokens = itertools.count()

    @classmethod
    def of(cls, env: Any) -> "Ownership":
        ownership = cls.shared_with(env)
        ownership.is_in_use = True
        return ownership

    @classmethod
    def shared_with(cls, env: Any) -> "Ownership":
        """For an adapter around `env` to keep as its own `_rl_ownership`."""
        ownership: Ownership = vars(getattr(env, "unwrapped", env)).setdefault("_rl_ownership", cls())
        return ownership

    @staticmethod
    def is_known(env: Any) -> bool:
        ownership = vars(getattr(env, "unwrapped", env)).get("_rl_ownership")
        return ownership is not None and ownership.is_in_use

    @classmethod
    def new_token(cls) -> int:
        return next(cls._tokens)

    def pass_to(self, token: int | None) -> None:
        self.holder, Ownership.latest_claim = token, self.new_token()


class VecEnv(VectorEnv[Any, Any, Any]):
    """A Gymnasium vector environment of one of two kinds: a `LaneVecEnv`, or a `BatchedVecEnv`."""

    source: Any = None  # the id, recipe or factory that can make more of these, if there is one
    takes_any_count = False  # whether `source` makes one environment at a time, so that `num_envs` can be chosen
    is_simulator = False  # one of which a process may have no second, so that it is made once and evaluated on itself
    time_limit: int | None = None  # in steps, where a simulator declares it

    def __init__(self, num_envs: int, properties: EnvProperties, ownerships: Sequence[Ownership]) -> None:
        self.num_envs = num_envs
        self.properties = properties
        self.single_observation_space = properties.observation_space
        self.single_action_space = properties.action_space
        self.observation_space = batch_space(properties.observation_space, num_envs)
        self.action_space = batch_space(properties.action_space, num_envs)
        self.metadata = {**properties.metadata, "autoreset_mode": properties.autoreset_mode}
        self.render_mode = properties.render_mode
        self.ownerships, self.metrics = ownerships, SimulatorMetrics()
        self._token = Ownership.new_token()

    def __del__(self) -> None:
        """Gymnasium 1.2 would close here, even a half-made environment."""

    @property
    def copies(self) -> int:
        """How many environments there are. That is fewer than the lanes if each has several agents."""
        return self.num_envs // (len(self.properties.agents) or 1)

    def sample_starts(self, seed: int | None) -> Iterable[Start]:
        """Reset every lane, only to look at it."""
        raise NotImplementedError

    def call_first(self, method: str, *args: Any) -> Any:
        """Call a method of the first environment."""
        raise NotImplementedError

    def run_beside_first(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(find, *args)`, run where the first environment is. `find(name)` gives its method, or None."""
        raise NotImplementedError

    def get_images(self) -> list[Array | None]:
        """One RGB frame for each environment."""
        raise NotImplementedError

    def first_image(self) -> Array | None:
        """The first environment's frame. The others may not have been reset, so they are left alone if possible."""
        return self.get_images()[0]

    def footprint(self) -> Any:
        """What changes when someone steps or resets the first environment, if that was given, as far as it shows."""
        return None

    def is_held_by(self, token: int) -> bool:
        return all(ownership.holder == token for ownership in self.ownerships)

    def claim(self, token: int) -> None:
        for ownership in self.ownerships:
            ownership.pass_to(token)

    def render(self) -> tuple[Any, ...]:
        return tuple(self.get_images())

    def _prepare_reset(
        self, seed: int | Sequence[int | None] | None, options: dict[str, Any] | None
    ) -> Sequence[int | None]:
        """Take the environments for the user's own steps. Returns each lane's seed."""
        if options:
            raise ValueError("reset options are not passed on: set them with a wrapper on each environment")
        self.claim(self._token)
        if isinstance(seed, Sequence):
            return seed
        return [None if seed is None else int(seed) + lane for lane in range(self.num_envs)]

    def _require_own_reset(self) -> None:
        require(
            all(ownership.holder in (None, self._token) for ownership in self.ownerships),
            "an agent or an evaluation has played these environments since your last reset(): call reset() first",
        )

    def _batch(self, outcomes: list[Outcome]) -> tuple[Any, Array, Array, Array, Info]:
        observations, rewards, terminated, truncated, lane_infos = zip(*outcomes, strict=True)
        space = self.single_observation_space
        infos: Info = {}
        for lane, info in enumerate(lane_infos):
            infos = self._add_info(infos, info, lane)
        empty: Any = create_empty_array(space, self.num_envs)
        obs = concatenate(space, observations, empty)
        return obs, np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool), infos


class LaneVecEnv(VecEnv):
    """Its lanes can be driven one by one. `begin` and `advance` never reset behind the caller's back."""

    _ended: Sequence[int] = ()

    def begin(self, origins: Mapping[int, Origin]) -> Iterable[tuple[int, Start]]:
        """Start an episode in the given lanes."""
        raise NotImplementedError

    def advance(self, lanes: Sequence[int], actions: Any) -> Iterable[Outcome]:
        """Step each of `lanes` with `actions[lane]`. Copy an outcome before asking for the next."""
        raise NotImplementedError

    def call_each(self, lanes: Sequence[int], method: str) -> list[Any]:
        """What a method of each of these lanes' environments returns."""
        raise NotImplementedError

    def sample_starts(self, seed: int | None) -> Iterable[Start]:
        self.claim(Ownership.new_token())
        return [start for _, start in self.begin(dict.fromkeys(range(self.num_envs), seed))]

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        lanes, self._ended = range(self.num_envs), []
        starts = dict(self.begin(dict(zip(lanes, self._prepare_reset(seed, options), strict=True))))
        obs, _, _, _, infos = self._batch([(starts[i].obs, 0.0, False, False, starts[i].info) for i in lanes])
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        self._require_own_reset()
        running = [lane for lane in range(self.num_envs) if lane not in self._ended]
        outcomes = dict(zip(running, self.advance(running, list(iterate(self.action_space, actions))), strict=True))
        for lane, start in self.begin(dict.fromkeys(self._ended)):
            outcomes[lane] = (start.obs, 0.0, False, False, start.info)
        self._ended = [lane for lane in running if outcomes[lane][2] or outcomes[lane][3]]
        return self._batch([outcomes[lane] for lane in range(self.num_envs)])


@contextlib.contextmanager
def quiet_display_probe() -> Iterator[None]:
    """For rendering. SDL looks for Wayland, which prints an error if XDG_RUNTIME_DIR is unset.

    With a path that holds no socket, the search fails just the same, but in silence.
    """
    if "XDG_RUNTIME_DIR" in os.environ:
        yield
        return
    os.environ["XDG_RUNTIME_DIR"] = os.devnull
    try:
        yield
    finally:
        os.environ.pop("XDG_RUNTIME_DIR", None)
