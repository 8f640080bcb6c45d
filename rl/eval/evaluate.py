"""Plays whole episodes with a policy and reports their returns."""

import contextlib
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rl.common.limits import require_sizes
from rl.common.machine import Device, resolve_device
from rl.common.settings import Natural, checked
from rl.common.tree import Tree
from rl.common.validation import require
from rl.data.collect.actors import act_fn_of, checked_actor, takes_masks
from rl.data.collect.choice import collector_class
from rl.data.collect.collector import Collector
from rl.data.collect.episodes import Episode, snapshot
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.envs.vector.base import VecEnv
from rl.errors import UsageError
from rl.eval.games import play_games, results_of_games
from rl.eval.measures import MissingKey, info_keys_of, info_results, missing_keys
from rl.eval.seating import Actors, as_group_policies, groups_in, joint_act_fn
from rl.eval.simulators import simulated_episodes
from rl.files.atomic import atomic_file
from rl.files.text import PathLike
from rl.nn.actions import sampled_actions
from rl.nn.group_policies import GroupPolicies
from rl.nn.layers import evaluation_mode
from rl.nn.policies import Policy

ENDLESS_STEPS = 50_000
EPISODES_TO_FIND_A_KEY = 20


class EndlessEpisode(UsageError):
    """An episode with no time limit has lasted `ENDLESS_STEPS`."""


def rl_evaluate(
    env: EnvLike,
    actor: Actors,
    nepisodes: int,
    outfile: PathLike | None = None,
    device: Device = "cpu",
    save_info: bool = False,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    info_keys: Iterable[str] = (),
) -> dict[str, Any] | None:
    """Play exactly `nepisodes` episodes, and return their lengths and raw returns. 0 episodes returns None.

    `actor` is a module or a function of a batch of observations. It returns the actions, or an object with
    `.action`, and `.state` if it is recurrent. It gets `deterministic`, `generator` and `action_mask` if it has
    such parameters. The result has `episode_lengths`, `episode_rewards`, `mean_length` and `mean_reward`;
    `success_rate` where the environment reports `is_success`; and with `save_info`, `info`, a list of infos for
    each episode. `outfile` is JSON for `.json`, and otherwise a file that `torch.load` opens.

    `info_keys` are numbers of your own: a key of each episode's last info, or `sum:KEY` for its sum over the episode.
    The result has them by key, in `episode_info` and `mean_info`.

    In a multi-agent environment an episode is a whole game, and its reward the mean of its agents' returns. The result
    also has their sum, in `team_rewards` and `mean_team_reward`, and by name `agent_rewards` and `mean_agent_rewards`.
    With groups, `actor` is their policies or a dict by group, and each has its own scores under `groups`.
    """
    if checked("nepisodes", nepisodes, Natural) == 0:
        return None
    require_sizes({"episodes": nepisodes})
    with contextlib.ExitStack() as stack:
        partial = None if outfile is None else stack.enter_context(atomic_file(outfile))
        collector = stack.enter_context(playing(env, actor, device, seed, deterministic))
        keys = checked("info_keys", [info_keys] if isinstance(info_keys, str) else [*info_keys], tuple[str, ...])
        result = play(collector, int(nepisodes), collector.env.copies, save_info=save_info, keys=keys, required=keys)
        if partial is not None:
            write_result(result, partial)
    return result


@contextlib.contextmanager
def playing(env: EnvLike, actor: Actors, device: Device, seed: int | None, deterministic: bool) -> Iterator[Collector]:
    """A collector that acts with `actor`, which is in evaluation mode meanwhile."""
    device, seed = resolve_device(device), checked("seed", seed, Natural | None)
    require(
        callable(actor) or isinstance(actor, Mapping),
        f"actor must be a module or a function, such as agent.policy, not {type(actor).__name__}",
    )
    vec_env = ensure_vec_env(env)
    try:
        is_joint = isinstance(actor, Mapping | GroupPolicies)
        own: Any = (as_group_policies if is_joint else checked_actor)(cast(Any, actor), vec_env)
        device = own.device if isinstance(own, Policy) or (is_joint and own.parts) else device
        generator = torch.Generator(device).manual_seed(int(np.random.default_rng(seed).integers(2**63)))
        act_fn = (joint_act_fn if is_joint else act_fn_of)(own, vec_env, generator, deterministic)
        vec_env.metrics.is_paused = True
        with evaluation_mode(own) if isinstance(own, nn.Module) else contextlib.nullcontext():
            masks = any(takes_masks(each) for _, each in own.items()) if is_joint else takes_masks(own)
            collector = collector_class(vec_env)(vec_env, act_fn, device, seed, masks=masks)
            if not isinstance(own, Policy | GroupPolicies):  # which plays as it trained
                collector.require_fitting_mask()
            yield collector
    finally:
        vec_env.metrics.is_paused = False
        if vec_env is not env:
            vec_env.close()


def evaluate_unless_endless(
    env: VecEnv,
    policy: Policy,
    count: int,
    *,
    seed: int,
    deterministic: bool,
    save_info: bool = False,
    info_keys: Iterable[str] = (),
    between_steps: Callable[[], None] | None = None,
) -> dict[str, Any] | None:
    """For evaluations that nobody watches. None, with a warning, if an episode seems not to end."""
    try:
        with playing(env, policy, policy.device, seed, deterministic) as collector:
            options: dict[str, Any] = {"save_info": save_info, "keys": info_keys_of(env, info_keys)}
            return play(collector, count, env.copies, between_steps=between_steps, patient=False, **options)
    except EndlessEpisode as error:
        warnings.warn(f"the evaluation is left out, because {error}", stacklevel=2)
        return None


def try_at_random(env: VecEnv, policy: Policy, seed: int, keys: Sequence[str] = ()) -> dict[str, Any]:
    """Play at random, if that is needed to know that evaluations can end, and that the infos have the `keys`."""
    if env.properties.has_time_limit and not missing_keys(env, keys, []):
        return {}
    actions, generator = sampled_actions(policy.action_space, 0.0), torch.Generator().manual_seed(seed)

    def at_random(obs: Tree, action_mask: Tensor | None = None) -> Tree:
        distribution = actions(torch.zeros(env.num_envs, actions.size), action_mask)
        return actions.legal(actions.to_env(distribution.sample(generator)))

    try:
        with playing(
            env, at_random if policy.use_action_masks else lambda obs: at_random(obs), "cpu", seed, False
        ) as collector:
            try:
                return play(collector, 1, 1, patient=False, keys=keys, required=keys)
            except MissingKey:
                return play(collector, EPISODES_TO_FIND_A_KEY, env.copies, patient=False, keys=keys, required=keys)
    except EndlessEpisode:
        raise UsageError(
            f"a random episode has not ended in {ENDLESS_STEPS:,} steps, so no evaluation would: give the environment "
            "a time_limit (--time-limit), or turn evaluation off with eval_period=None (--eval-period none)"
        ) from None


def play(
    collector: Collector,
    count: int,
    lanes: int,
    *,
    save_info: bool = False,
    on_frame: Callable[[], None] | None = None,
    between_steps: Callable[[], None] | None = None,
    patient: bool = True,
    keys: Sequence[str] = (),
    required: Sequence[str] = (),
) -> dict[str, Any]:
    """Episode i is played by lane i % `lanes`. A fixed quota keeps short episodes from crowding out long ones.

    The result has the info `keys` that are numbers. It is an error if one that is `required` never appears.
    """
    collector.sums.track(keys)
    result, episodes = _play(collector, count, lanes, save_info, on_frame, between_steps, patient)
    infos, agents = [episode.info for episode in episodes], collector.env.properties.agents
    for key in missing_keys(collector.env, required, infos):
        raise MissingKey.of(key, infos)
    for name, own in groups_in(collector).items():
        result["groups"][name] |= info_results([e.info for e in episodes if agents[e.lane % len(agents)] in own], keys)
    return result if "groups" in result else result | info_results(infos, keys)


def _play(
    collector: Collector,
    count: int,
    lanes: int,
    save_info: bool,
    on_frame: Callable[[], None] | None,
    between_steps: Callable[[], None] | None,
    patient: bool,
) -> tuple[dict[str, Any], list[Episode]]:
    """The result, and its episodes. In a game, each agent has its own."""

    def after_step(is_endless: bool) -> None:
        if on_frame:
            on_frame()
        if between_steps:
            between_steps()
        if is_endless:
            _report_long_episode(collector.env, patient)

    if collector.can_defer and not (save_info or on_frame):
        games = simulated_episodes(collector, count, lanes, lambda ages: after_step(ENDLESS_STEPS in ages))
        agents = collector.env.properties.agents
        result = (
            results_of_games(games, agents, groups_in(collector))
            if agents
            else _results([episode for (episode,) in games])
        )
        return result, [episode for game in games for episode in game]
    if collector.env.properties.agents:
        ended: list[Episode] = []

        def after_game_step(age: int) -> None:
            ended.extend(collector.episodes)
            after_step(age == ENDLESS_STEPS)

        return play_games(collector, count, lanes, save_info, on_frame, after_game_step), ended
    next_episode = {lane: lane for lane in range(min(lanes, count))}
    finished, infos = {}, [list[dict[str, Any]]() for _ in range(count)]
    while next_episode:
        if on_frame and not collector.running[0]:
            collector.start([0])
            on_frame()
        collector.episodes = []
        step = collector.step(list(next_episode))
        after_step(collector.steps >= ENDLESS_STEPS and ENDLESS_STEPS in compress(collector.lengths, collector.running))
        for lane in step.lanes if save_info else ():
            infos[next_episode[lane]].append(snapshot(step.infos[lane]))
        for episode in collector.episodes:
            if (index := next_episode.pop(episode.lane, None)) is None:
                continue
            finished[index] = episode
            # An episode that was cut short above `EpisodeInfo` shows only in the first step of the next.
            if len(infos[index]) > 1 and infos[index][-1].get("episode_info", {}).get("length") == 1:
                (infos[index + lanes] if index + lanes < count else []).append(infos[index].pop())
            if index + lanes < count:
                next_episode[episode.lane] = index + lanes
    episodes = [finished[index] for index in range(count)]
    return _results(episodes) | ({"info": infos} if save_info else {}), episodes


def _results(episodes: list[Episode]) -> dict[str, Any]:
    count = len(episodes)
    lengths, rewards = [episode.length for episode in episodes], [episode.reward for episode in episodes]
    result: dict[str, Any] = {"episode_lengths": lengths, "episode_rewards": rewards}
    result |= {"mean_length": sum(lengths) / count, "mean_reward": math.fsum(rewards) / count}
    if any("is_success" in episode.info for episode in episodes):
        result["success_rate"] = sum(float(episode.info.get("is_success", 0)) for episode in episodes) / count
    return result


def _report_long_episode(env: VecEnv, patient: bool) -> None:
    if env.properties.has_time_limit:
        return
    message = f"an episode has lasted {ENDLESS_STEPS:,} steps and may never end: give the environment a time_limit"
    if not patient:
        raise EndlessEpisode(message)
    warnings.warn(message, stacklevel=5)


def write_result(result: dict[str, Any], path: Path) -> None:
    if path.suffix.lower() == ".json":
        path.write_text(json.dumps(_plain(result, for_json=True), indent=2) + "\n", encoding="utf-8")
    else:
        with path.open("wb") as file:
            torch.save(_plain(result, for_json=False), file)


def _plain(value: Any, for_json: bool) -> Any:
    """`value` in the few types that JSON, or `torch.load` by default, accepts."""
    if isinstance(value, np.ndarray | np.generic | Tensor):
        if not for_json and isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return torch.from_numpy(value.copy())
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key if type(key) is int else str(key): _plain(item, for_json) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item, for_json) for item in value]
    if isinstance(value, float):
        return None if for_json and not math.isfinite(value) else float(value)
    return value if value is None or type(value) in (bool, int) else str(value)
