"""Plays whole episodes with a policy and reports their returns."""

import contextlib
import functools
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.common.added_inputs import without_added
from rl.common.limits import require_sizes
from rl.common.machine import Device, resolve_device
from rl.common.settings import Natural, checked
from rl.common.spaces import Space, space_tree
from rl.common.tree import Batch, Tree, leaves, tree_map
from rl.common.validation import require
from rl.data.collect.acting import needs_state, parameters_of
from rl.data.collect.choice import collector_class
from rl.data.collect.collector import Collector
from rl.data.collect.episodes import Episode, snapshot
from rl.envs.ensure import EnvLike, ensure_vec_env
from rl.envs.vector.base import Info, VecEnv
from rl.errors import UsageError
from rl.eval.games import play_games, results_of_games
from rl.eval.measures import MissingKey, info_keys_of, info_results, missing_keys
from rl.eval.simulators import simulated_episodes
from rl.files.atomic import atomic_file
from rl.files.text import PathLike
from rl.nn.actions import actions_fit, sampled_actions
from rl.nn.compile_wrappers import uncompiled
from rl.nn.layers import evaluation_mode
from rl.nn.policies import Policy

ENDLESS_STEPS = 50_000
EPISODES_TO_FIND_A_KEY = 20


class EndlessEpisode(UsageError):
    """An episode with no time limit has lasted `ENDLESS_STEPS`."""


def rl_evaluate(
    env: EnvLike,
    actor: Callable[..., Any],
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
def playing(
    env: EnvLike, actor: Callable[..., Any], device: Device, seed: int | None, deterministic: bool
) -> Iterator[Collector]:
    """A collector that acts with `actor`, which is in evaluation mode meanwhile."""
    require(callable(actor), f"actor must be a module or a function, such as agent.policy, not {type(actor).__name__}")
    device, seed = resolve_device(device), checked("seed", seed, Natural | None)
    vec_env = ensure_vec_env(env)
    try:
        if isinstance(uncompiled(actor), Policy):  # the wrapper hides its parameters
            actor = uncompiled(actor)
        if isinstance(actor, Policy):
            device = actor.device
            _require_fit(actor, vec_env)
        masks = actor.use_action_masks if isinstance(actor, Policy) else True
        act_fn = _act_fn(_with_ids(actor, vec_env), vec_env.single_action_space, device, seed, deterministic)
        vec_env.metrics.is_paused = True
        with evaluation_mode(actor) if isinstance(actor, nn.Module) else contextlib.nullcontext():
            masks = masks and "action_mask" in parameters_of(actor)
            collector = collector_class(vec_env)(vec_env, act_fn, device, seed, masks=masks)
            if not isinstance(actor, Policy):  # which plays as it trained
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
    result, infos = _play(collector, count, lanes, save_info, on_frame, between_steps, patient)
    for key in missing_keys(collector.env, required, infos):
        raise MissingKey.of(key, infos)
    return result | info_results(infos, keys)


def _play(
    collector: Collector,
    count: int,
    lanes: int,
    save_info: bool,
    on_frame: Callable[[], None] | None,
    between_steps: Callable[[], None] | None,
    patient: bool,
) -> tuple[dict[str, Any], list[Info]]:
    """The result, and each episode's last info. In a game, each agent has one."""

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
        result = results_of_games(games, agents) if agents else _results([episode for (episode,) in games])
        return result, [episode.info for game in games for episode in game]
    if collector.env.properties.agents:
        last_infos: list[Info] = []

        def after_game_step(age: int) -> None:
            last_infos.extend(episode.info for episode in collector.episodes)
            after_step(age == ENDLESS_STEPS)

        return play_games(collector, count, lanes, save_info, on_frame, after_game_step), last_infos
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
    return _results(episodes) | ({"info": infos} if save_info else {}), [episode.info for episode in episodes]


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


def _with_ids(actor: Callable[..., Any], env: VecEnv) -> Callable[..., Any]:
    if not (isinstance(actor, Policy) and (count := actor.agent_ids)):
        return actor
    require(len(env.properties.agents) == count, f"the policy has agent_ids for {count} agents: give it as many")
    return functools.partial(actor, agent_id=torch.arange(env.num_envs, device=actor.device) % count)


def _act_fn(
    actor: Callable[..., Any], space: Space, device: torch.device, seed: int | None, deterministic: bool
) -> Callable[..., Batch]:
    generator = torch.Generator(device).manual_seed(int(np.random.default_rng(seed).integers(2**63)))
    parameters, is_recurrent = parameters_of(actor), needs_state(actor)
    offered = {"deterministic": deterministic, "generator": generator}
    keywords = {name: value for name, value in offered.items() if name in parameters}

    is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
    kinds = (dict, tuple) if is_nested else (Tensor, np.ndarray, np.generic, list, int, float)

    def act(obs: Tree, state: Tree = None, action_mask: Tensor | None = None) -> Batch:
        inputs = (obs, state) if is_recurrent or state is not None else (obs,)
        output = actor(*inputs, **keywords, **({} if action_mask is None else {"action_mask": action_mask}))
        action: Any
        if isinstance(output, Mapping) and isinstance(space, spaces.Dict) and output.keys() == space.keys():
            action, state = dict(output), None
        elif isinstance(output, Mapping):
            action, state = output.get("action"), output.get("state")
        else:
            action, state = getattr(output, "action", output), getattr(output, "state", None)
        if not isinstance(action, kinds):
            raise UsageError(f"actor must return the actions, or an object with .action, not {output!r:.80}")
        return {"action": action, "state": state}

    return act


def _require_fit(policy: Policy, env: VecEnv) -> None:
    own, given = space_tree(policy.actor_space), space_tree(without_added(env.single_observation_space))
    try:
        fits = all(leaves(tree_map(lambda mine, theirs: mine.shape == theirs.shape, own, given)))
    except (AttributeError, KeyError, TypeError, ValueError):
        fits = False
    if not fits or not _actions_fit(policy.action_space, env.single_action_space):
        raise UsageError(
            f"the policy has the spaces {policy.observation_space} and {policy.action_space}, but the environment has "
            f"{env.single_observation_space} and {env.single_action_space}: use the same preprocessing as in training"
        )


def _actions_fit(own: Space, given: Space) -> bool:
    """Release 1's `rescale_actions` kept a Box of integers, whose -1, 0 and 1 still fit its floats."""
    if isinstance(own, spaces.Box) and own.dtype.kind == "i" and given == spaces.Box(-1, 1, own.shape):
        own = spaces.Box(own.low.astype(np.float32), own.high.astype(np.float32))
    return actions_fit(own, given)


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
