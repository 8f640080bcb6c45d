"""Learns on a thread beside the actor, which never waits for it."""

import contextlib
import copy
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor

from rl.agent.compiled import compiler_of
from rl.agent.groups import groups_of
from rl.common.settings import Count, checked
from rl.common.validation import require
from rl.nn.actor_critic import ActorCritic
from rl.nn.compile_wrappers import plain_name, uncompiled
from rl.nn.policies import Policy
from rl.run.algorithms import AnyAgent

COLLECT_SECONDS = 0.25
IDLE_SECONDS = 0.002
MOST_STEPS_OWED = 1000.0  # a learner that fell behind makes up for no more than this


def require_background_works(agent: AnyAgent) -> None:
    require(agent.peers.size == 1, "ranks must update together: turn off background")
    require(not groups_of(agent), "groups must update together: turn off background")
    require(agent.device.type != "mps", "two threads on MPS can crash torch: turn off background, or use the CPU")


def _tensors_of(policy: Policy) -> dict[str, Tensor]:
    return {plain_name(name): tensor for name, tensor in [*policy.named_parameters(), *policy.named_buffers()]}


class BackgroundLearner:
    """Stands in for the agent in a loop: `collect()` acts, and `update()` only fetches the learner's metrics.

    The actor picks up new weights between steps. An on-policy rollout keeps the log-probabilities of the
    policy that acted, and is dropped if it began more than `max_lag` updates ago. An off-policy learner takes
    at most the gradient steps that its config asks for, and reports the `update_ratio` that it achieved.
    Timing decides what is learned when, so these runs don't repeat bit for bit.
    """

    def __init__(self, agent: AnyAgent, *, max_lag: int = 1) -> None:
        require_background_works(agent)
        require(agent.acting_policy is agent.policy, "this agent already has a background learner")
        self._agent, self._max_lag = agent, checked("max_lag", max_lag, Count)
        self._is_off_policy = agent.replays
        acting = agent.acting_policy = copy.deepcopy(uncompiled(agent.policy))
        if isinstance(acting, ActorCritic):
            acting.scores_while_acting = True  # the weights may change before the rollout ends
        self._acting_tensors = _tensors_of(acting)
        # The threads talk through these deques, whose appends and pops need no lock.
        self._inbox: deque[tuple[int, bool, Any]] = deque(maxlen=None if self._is_off_policy else 1)
        self._weights: deque[tuple[int, dict[str, Tensor]]] = deque(maxlen=1)
        self._metrics: deque[dict[str, float]] = deque(maxlen=1000)
        self._updates = self._acting_version = self._sent = self._taken = 0
        self._owed = 0.0
        self._played_data, self._experience = agent.data, self._play()
        self._error: BaseException | None = None
        self._busy, self._pausing, self._closing = threading.RLock(), False, False
        self._compiler = compiler_of(agent)
        if self._compiler is not None:
            self._compiler.pause_learner = self.paused
        self._thread = threading.Thread(target=self._learn, name="learner", daemon=True)
        self._thread.start()

    def collect(self) -> int:
        """Act until an episode ends, or for a moment. Returns the number of transitions."""
        agent, deadline = self._agent, time.monotonic() + COLLECT_SECONDS
        require(agent.data is self._played_data, "call set_env inside the background learner's paused()")
        before, agent.data.collector.episodes = agent.steps, []
        while True:
            self._raise_any_crash()
            next(self._experience)
            if agent.between_episodes or time.monotonic() > deadline:
                return int(agent.steps - before)

    def update(self) -> dict[str, float]:
        """The mean metrics of the updates that have finished since the last call. Empty if none has."""
        self._raise_any_crash()
        reports = [self._metrics.popleft() for _ in range(len(self._metrics))]
        values = {
            name: [report[name] for report in reports if name in report] for name in {n: 0 for r in reports for n in r}
        }
        return {name: sum(found) / len(found) for name, found in values.items()}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the update under way, and hold the learner, so that the agent can be saved, evaluated or changed."""
        was_pausing, self._pausing = self._pausing, True
        try:
            with self._busy:
                self._raise_any_crash()
                if self._is_off_policy:
                    self._absorb_steps()
                yield
                self._follow_set_env()
        finally:
            self._pausing = was_pausing

    def close(self) -> None:
        """Stop the learner, and give the agent back to the foreground."""
        self._closing = True
        self._thread.join()
        if self._compiler is not None:
            self._compiler.pause_learner = None
            self._compiler.waiting.clear()
        self._agent.acting_policy = self._agent.policy
        self._raise_any_crash()
        if self._is_off_policy:
            self._absorb_steps()
            self._agent.skip_owed_updates()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _follow_set_env(self) -> None:
        if self._agent.data is not self._played_data:
            self._inbox.clear()
            self._played_data, self._experience = self._agent.data, self._play()

    def _raise_any_crash(self) -> None:
        if self._error is not None:
            raise self._error

    def _play(self) -> Iterator[None]:
        while True:
            self._take_new_weights()
            version = self._acting_version
            for item in self._agent.data.experience():
                if item is not None:
                    self._sent += 1
                    self._inbox.append((version, self._agent.data.warm_up_left > 0, item))
                yield
                if self._compiler is not None and not self._agent.data.collector.is_live:
                    self._compiler.build_waiting()  # or the run could end before the learner has its graph
                self._take_new_weights()

    def _take_new_weights(self) -> None:
        if self._weights:
            self._acting_version, weights = self._weights.pop()
            for name, new in weights.items():
                self._acting_tensors[name].data = new

    def _learn(self) -> None:
        try:
            while not self._closing:
                metrics = None
                if not self._pausing:
                    with self._busy:
                        metrics = self._off_policy_update() if self._is_off_policy else self._on_policy_update()
                if metrics is None:
                    time.sleep(IDLE_SECONDS)
                    continue
                self._weights.append((self._updates, self._copy_weights()))
                self._metrics.append(metrics)
        except BaseException as error:
            self._error = error

    def _copy_weights(self) -> dict[str, Tensor]:
        weights = _tensors_of(self._agent.policy)
        changed = sorted(weights.keys() ^ self._acting_tensors.keys())
        require(
            not changed,
            f"the policy gained or lost {', '.join(changed)}, which the actor's copy can't follow: "
            "close the background learner before such a change, and start another after it",
        )
        return {name: tensor.detach().clone() for name, tensor in weights.items()}

    def _on_policy_update(self) -> dict[str, float] | None:
        if not self._inbox:
            return None
        version, _, rollout = self._inbox.pop()
        if (lag := self._updates - version) > self._max_lag:
            return None
        self._agent.data.absorb(rollout)
        metrics = self._agent.update()
        self._updates += 1
        return {**metrics, "policy_lag": float(lag), "rollouts_used": self._updates / self._sent}

    def _off_policy_update(self) -> dict[str, float] | None:
        self._absorb_steps()
        if self._owed < 1:
            return None
        metrics = self._agent.update()
        self._owed -= 1
        self._updates += 1
        return {**metrics, "update_ratio": self._updates / self._taken}

    def _absorb_steps(self) -> None:
        data, config = self._agent.data, self._agent.config
        is_periodic = config.gradient_steps and config.update_period
        wanted_ratio = config.gradient_steps / (config.update_period * data.nenv) if is_periodic else 1.0
        for _ in range(len(self._inbox)):
            _, is_warm_up, step = self._inbox.popleft()
            data.absorb(step)
            if not is_warm_up:
                self._taken += len(step.lanes)
                self._owed = min(self._owed + wanted_ratio * len(step.lanes), MOST_STEPS_OWED)
