"""Says once, with the cure, when a run is wasting its time."""

import math
import statistics
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Mapping

import torch
from gymnasium import spaces

from rl.agent.agent import AnyAgent
from rl.agent.groups import groups_of
from rl.agent.warm_start import describe_warm_start
from rl.common.grids import grid_layout
from rl.common.spaces import action_kinds, space_tree
from rl.common.tree import leaves, to_tensors
from rl.nn.architecture import encoder_space
from rl.nn.batch_renorm import BatchRenorm
from rl.nn.encoders import image_axes
from rl.nn.normalizers import ObservationNorm
from rl.nn.residual import ResidualNetwork

ROWS_IN_A_ROW = 3  # of metrics, before a symptom counts
EPISODES = 20
SAME_EPISODES, SAME_STEPS = 50, 25_000
IDLE_STEPS, IDLE_ROWS = 10_000, 500
LARGE_PICTURE = 128 * 128
LARGE_INPUT, SMALL_INPUT = 200.0, 1e-3
LARGE_VALUE, SMALL_VALUE = 1e4, 1e-3
COLLAPSED_SHARE = 0.01  # of a uniform choice's entropy
COLLAPSED_GAUSSIAN = -2.5  # for each element: a spread of 0.02, where the bounds are -1 and 1


def advisors_for(agent: AnyAgent) -> list["Advisor"]:
    return [Advisor(own, name) for name, own in groups_of(agent).items()] or [Advisor(agent)]


class Advisor:
    """Give it each collection's episodes with `add`, and each row of metrics with `look`."""

    def __init__(self, agent: AnyAgent, group: str = "") -> None:
        self._agent, self._settings, self._group = agent, vars(agent.config), group
        self._is_replay = agent.replays
        self._is_silent = agent.peers.rank > 0 or "noise_color" not in self._settings  # it never explores
        # Only a run that is seen from its start shows whether it has made progress.
        self._is_from_scratch = agent.steps == 0 and describe_warm_start(agent) is None
        self._first: list[float] = []
        self._latest: deque[float] = deque(maxlen=EPISODES)
        self._episodes, self._returns_differ, self._has_gained = 0, False, False
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()
        self._space = encoder_space(agent.policy.observation_space, agent.config)
        if agent.device.type == "cpu" and not self._is_silent:  # the first row may be many minutes away
            for topic, message in self._large_pictures():
                self._say(topic, message)

    def add(self) -> None:
        for episode in self._agent.episodes:
            self._episodes += 1
            self._latest.append(episode.reward)
            self._first += [episode.reward] * (len(self._first) < EPISODES)
            self._has_gained |= episode.reward > 0
            self._returns_differ |= not math.isclose(episode.reward, self._first[0], rel_tol=1e-6)

    def look(self, row: Mapping[str, float]) -> None:
        row = {name.removeprefix(f"{self._group}/"): value for name, value in row.items()}
        if self._is_silent or (self._group and "lr" not in row):  # that group is not learning
            return
        found = dict([*self._nothing_to_learn(), *self._collapse(row), *self._inputs(), *self._values(row)])
        if row.get("time_updating", 0.0) > 0.5:
            found |= self._large_pictures()
        self._streaks = Counter({topic: self._streaks[topic] + 1 for topic in found})
        for topic, message in found.items():
            if self._streaks[topic] >= ROWS_IN_A_ROW:
                self._say(topic, message)

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(f"for the group {self._group}, " * bool(self._group) + message, stacklevel=2)

    def _large_pictures(self) -> Iterator[tuple[str, str]]:
        sizes = [grid_layout(leaf.shape)[1:3] for leaf in leaves(space_tree(self._space)) if image_axes(leaf)]
        height, width = max(sizes, key=math.prod, default=(0, 0))
        if height * width > LARGE_PICTURE and self._agent.networks.encoder is None:
            factor = (84 * 84 / (height * width)) ** 0.5
            yield (
                "pictures",
                f"pictures of {height}x{width} make the update the main cost: --resize {round(height * factor)} "
                f"{round(width * factor)} makes it about {1 / factor**2:.0f} times cheaper",
            )

    def _nothing_to_learn(self) -> Iterator[tuple[str, str]]:
        agent, steps = self._agent, self._agent.steps - self._settings.get("learning_starts", 0)
        if not self._is_from_scratch or not self._episodes or "returns" in self._said:
            return
        if self._episodes >= SAME_EPISODES and steps >= SAME_STEPS and not self._returns_differ:
            symptom = f"all {self._episodes:,} episodes so far have had the return {self._first[0]:g}, so there is "
            symptom += "little to learn from"
        elif steps >= IDLE_STEPS and not self._has_gained and self._rewards_are_action_costs():
            symptom = "the only rewards so far are costs of the actions, so the policy is learning to do nothing"
        else:
            return
        can_be_smooth = self._is_replay or action_kinds(agent.policy.action_space) == {spaces.Box}
        cure = "try `rl train auto`, which explores further"
        if self._is_replay and agent.env.properties.has_goals and not self._settings.get("hindsight"):
            cure = "learn from the goals that were reached, with --hindsight future"
        elif can_be_smooth and self._settings["noise_color"] < 2:
            cure = "explore further with --noise-color 2, or try `rl train auto`"
        elif can_be_smooth:
            cure = "show it the way with --demos, or give rewards for progress"
        yield "returns", f"{symptom}: {cure}"

    def _rewards_are_action_costs(self) -> bool:
        """Whether some stored rewards follow from the size of their actions alone."""
        data, actions = self._agent.data, self._agent.policy.actions
        if not isinstance(self._agent.policy.action_space, spaces.Box):
            return False
        stored = data.some_steps(IDLE_ROWS)
        if "reward" not in stored:
            return False
        action, reward = (to_tensors(stored[key], self._agent.device) for key in ("action", "reward"))
        size = actions.from_env(action).clamp(-1, 1).abs()
        correlations = torch.corrcoef(torch.stack([reward.float(), size.sum(1), size.square().sum(1)]))[0, 1:]
        # The cost of random actions can dwarf a reward for progress that is enough to learn from.
        return bool(correlations.min() < -0.999)

    def _collapse(self, row: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        """A policy that has become sure of itself is healthy if it has also become better."""
        if "entropy" not in row or not self._is_from_scratch or self._episodes < 2 * EPISODES:
            return
        actions = self._agent.policy.actions
        if actions.box_size:
            has_collapsed = row["entropy"] < COLLAPSED_GAUSSIAN * actions.box_size
        else:
            mask = self._agent.data.collector.mask
            legal = torch.tensor(actions.size) if mask is None else torch.as_tensor(mask).sum(-1).clamp(min=1)
            has_collapsed = row["entropy"] < COLLAPSED_SHARE * float(legal.log().mean())
        gain = statistics.fmean(self._latest) - statistics.fmean(self._first)
        if has_collapsed and gain <= statistics.pstdev(self._first) / 2:
            cure = "lower --lr"
            if "entropy_coef" in self._settings:
                weight = max(0.01, 5 * self._agent.current(self._settings["entropy_coef"]))
                cure = f"raise --entropy-coef to {weight:g}, or {cure}"
            elif self._settings.get("learn_temperature") is False:
                cure = f"give --learn-temperature, or {cure}"
            yield (
                "entropy",
                (
                    f"the entropy has collapsed to {row['entropy']:.2g} while the return has not risen, so the policy "
                    f"has stopped exploring: {cure}"
                ),
            )

    def _inputs(self) -> Iterator[tuple[str, str]]:
        agent = self._agent
        is_scaled = any(isinstance(module, BatchRenorm | ResidualNetwork) for module in agent.policy.modules())
        if agent.policy.normalizer.enabled or is_scaled or agent.networks.encoder is not None:
            return
        structure = space_tree(self._space)
        parts = zip(leaves(structure), leaves(to_tensors(agent.data.collector.obs), structure), strict=True)
        sizes = [float(part.to(torch.float32).abs().max()) for space, part in parts if ObservationNorm(space).enabled]
        is_small = len(sizes) == len(leaves(structure)) and 0 < max(sizes) < SMALL_INPUT
        if is_small or max(sizes, default=0.0) > LARGE_INPUT:
            yield (
                "inputs",
                (
                    f"observations reach {'only ' * is_small}{max(sizes):.3g}, and networks learn slowly from "
                    "inputs that far from 1: standardise them with --norm-obs"
                ),
            )

    def _values(self, row: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        scale = self._settings.get("reward_scale", 1.0)
        is_scaled = any(map(self._settings.get, ("norm_rewards", "norm_values")))
        is_scaled |= scale == "auto" or hasattr(self._agent, "return_scale")
        if is_scaled or "critic_loss" not in row:
            return
        value = math.sqrt(abs(row["critic_loss"]))
        if self._latest:  # else episodes don't end, and the error is all that there is to go by
            horizon = min(row["episode_length"], 1 / max(1 - self._agent.config.gamma, 1e-9))
            value = scale * max(map(abs, self._latest)) * horizon / row["episode_length"]
        is_small = self._is_replay and 0 < value < SMALL_VALUE and self._episodes >= EPISODES
        # The loss stays small where the rewards are clipped for learning.
        if is_small or (value > LARGE_VALUE and row["critic_loss"] > 100):
            cure = f"--reward-scale {scale * 10.0 ** (1 - round(math.log10(value))):g}"
            yield (
                "values",
                (
                    f"values are about {value:.2g}, and a critic learns slowly that far from 1: scale the rewards with "
                    f"{cure if self._is_replay else '--norm-rewards'}"
                ),
            )
        elif self._is_replay and row["critic_loss"] > 1e4 * max(value, 10.0) ** 2:
            yield (
                "values",
                (
                    f"the critic's loss is {row['critic_loss']:.2g}, far more than the rewards explain, so its values "
                    "are running away: lower --lr or --gamma"
                ),
            )
