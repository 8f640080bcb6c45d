"""Evaluates an agent now and then while it trains."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from rl.agent.checks import require_same_spaces
from rl.common.settings import Count, checked
from rl.common.validation import require
from rl.envs.ensure import EnvLike, ensure_copies
from rl.envs.vector.batched import BatchedVecEnv
from rl.eval.evaluate import evaluate_unless_endless, try_at_random
from rl.eval.measures import evaluation_figures, info_keys_of
from rl.eval.record import CANT_RENDER, rl_record
from rl.files.text import PathLike
from rl.run.algorithms import AnyAgent

EVALUATION_SEED = 1_000_000


class Evaluator:
    """Plays `episodes` episodes of `env`, from the same seeds each time. One is due every `period` steps.

    With `video_folder`, each evaluation also records an episode into that folder. With `hands_back`, `env` is the
    agent's simulator, and its episodes go on after an evaluation if its state can be saved. `info_keys` are
    evaluated too, as by `rl_evaluate`.
    """

    def __init__(
        self,
        agent: AnyAgent,
        env: EnvLike,
        *,
        period: int = 25_000,
        episodes: int = 5,
        deterministic: bool = True,
        video_folder: PathLike | None = None,
        hands_back: bool = False,
        info_keys: Iterable[str] = (),
    ) -> None:
        self._agent, self._deterministic, self._video_folder = agent, deterministic, video_folder
        self._period: int = checked("period", period, Count)
        self._episodes: int = checked("episodes", episodes, Count)
        self._env = ensure_copies(env, min(episodes, agent.env.copies))
        self._owns_env, self.hands_back = self._env is not env, hands_back
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            require_same_spaces((agent.policy.observation_space, agent.policy.action_space), self._env)
            require(video_folder is None or self._env.render_mode, CANT_RENDER)
            on_failure.pop_all()
        self.evaluated_steps, self._info_keys = agent.steps, info_keys_of(self._env, info_keys)
        self.declared_keys = info_keys_of(self._env)
        self._between_steps: Callable[[], None] | None = None
        self._latest: dict[str, Any] = {}

    @property
    def is_due(self) -> bool:
        """Whether it is time to `evaluate`."""
        return bool(self._agent.steps // self._period > self.evaluated_steps // self._period)

    def try_at_random(self, keys: Sequence[str] = ()) -> dict[str, Any]:
        """Before any training, refuse an environment whose episodes never end, or whose infos lack the `keys`."""
        return try_at_random(self._env, self._agent.policy, EVALUATION_SEED, keys)

    def problems(self) -> Iterator[str]:
        """What is worth a warning before the run."""
        env, length = self._env, self._period // self._env.num_envs
        if self.hands_back and length < (env.time_limit or 0) and cast(BatchedVecEnv, env).save_state() is None:
            yield (
                f"each evaluation resets the simulator, so no training episode gets past step {length:,} of "
                f"{env.time_limit:,}: raise eval_period, which counts the steps of all {env.num_envs:,} lanes"
            )

    def evaluate(self) -> dict[str, float]:
        """`eval_reward`, `eval_length`, each `eval_info_KEY`, and `eval_success_rate` where success is reported.

        A group's have its name before them, as in `prey/eval_reward`.
        Empty, with a warning, if an episode with no time limit seems not to end.
        """
        policy, self.evaluated_steps = self._agent.policy, self._agent.steps
        options: dict[str, Any] = {"seed": EVALUATION_SEED, "deterministic": self._deterministic}
        with self._agent.data.collector.stopwatch.measure("logging"), self._borrowed():
            result = evaluate_unless_endless(
                self._env,
                policy,
                self._episodes,
                info_keys=self._info_keys,
                between_steps=self._between_steps,
                **options,
            )
            if result is None:
                return {}
            if self._video_folder is not None:
                rl_record(self._env, policy, 1, Path(self._video_folder, f"{self.evaluated_steps:010d}.mp4"), **options)
        self._latest = {"steps": self.evaluated_steps, "deterministic": self._deterministic, **result}
        return evaluation_figures(result)

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[None]:
        env, collector = cast(BatchedVecEnv, self._env), self._agent.data.collector
        can_hand_back = self.hands_back and isinstance(self._env, BatchedVecEnv) and collector.holds_env
        state = env.save_state() if can_hand_back else None
        holder = env.ownerships[0].holder
        try:
            yield
        finally:
            if state is not None and holder is not None and env.restore_state(state):
                env.claim(holder)

    def close(self) -> None:
        """Close the environments that it made."""
        if self._owns_env and not self._env.closed:
            self._env.close()
