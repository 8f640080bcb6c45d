"""An agent for a game with groups: it holds an agent of its own class for each, and plays them in one game."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, cast

import numpy as np
from gymnasium import spaces

from rl.agent.checks import users_classes
from rl.agent.core import AgentCore, AnyCore
from rl.agent.state.saving import PartsMissing, as_constructed
from rl.common.added_inputs import STATE
from rl.common.settings import CUSTOM_FUNCTION
from rl.common.spaces import action_kinds
from rl.common.validation import require
from rl.data.collect.actors import Actor
from rl.data.collect.groups import GroupCollector
from rl.data.groups import GroupsDataManager
from rl.envs.multi_agent.groups import GroupEnv, find_groups
from rl.envs.multi_agent.unlike_agents import parts_of
from rl.errors import UsageError
from rl.nn.architecture import has_image_encoder
from rl.nn.group_policies import GroupPolicies, own_actor
from rl.nn.normalizers import ObservationNorm

FOR_THE_GAME: dict[str, Any] = {"num_envs": None, "workers": 0, "groups": (), "frozen_groups": ()}


def has_groups(agent: AnyCore) -> bool:
    """For the constructor."""
    is_split = bool(agent.config.groups or parts_of(agent.env))
    require(is_split or not agent.config.frozen_groups, "frozen_groups needs groups: name them with that setting")
    return is_split


def split_into_groups(agent: Any, demos: object) -> None:
    """The rest of the constructor. Only the environment shows that there are groups, so the class changes now."""
    algo: Any = type(agent)
    for name, cure in ("__init__", "build"), ("collect", "compute_rewards or update"):
        require(
            not any(name in vars(parent) for parent in users_classes(algo) if parent not in (object, Generic)),
            f"the groups of a game are made and played together, so {algo.__name__} can't have its own {name}: "
            f"override {cure}",
        )
    require(demos is None and not algo.default_steps, "demonstrations are of one policy, so groups can't use them")
    require(not hasattr(algo, "method_config"), "a sequence of tasks trains one policy, so it can't have groups")
    require(not agent.env.metadata.get("live"), "a live game has one policy: give its agents the same spaces")
    agent.__class__ = _in_groups(algo)
    agent.make_groups(algo)


def groups_of(agent: AnyCore) -> dict[str, Any]:
    """Each group's agent, if there are groups."""
    return agent.groups if isinstance(agent, InGroups) else {}


@functools.cache
def _in_groups(algo: type) -> type:
    return type(algo.__name__, (InGroups, algo), {"__module__": __name__})


class InGroups(AgentCore[Any, Any]):
    """`groups` has each group's agent, with its own policy, optimisers, statistics and storage.

    This class comes before the algorithm among the agent's bases.
    """

    unsaved_attributes: ClassVar[tuple[str, ...]] = ("groups", "_env_options")
    data: GroupsDataManager
    _changed_settings: dict[str, Any]

    @property
    def _algorithm(self) -> Any:
        return super()

    def make_groups(self, algo: Any) -> None:
        named = find_groups(self.env, self.config.groups)
        envs = {name: GroupEnv(self.env, name, agents) for name, agents in named.items()}
        seeds = np.random.SeedSequence([self.seed, 2]).generate_state(len(envs)).tolist()
        self._compiler, self.groups = None, dict[str, Any]()
        self._env_options: dict[str, Any] = {}
        for (name, config), seed in zip(self._configs(self.config, envs).items(), seeds, strict=True):
            try:
                self.groups[name] = algo(envs[name], config, seed=seed, device=self.device, networks=self.networks)
            except UsageError as error:
                raise UsageError(f"for the group {name}, {error}") from None
        self.data = self.make_data(self._data_seed)
        self._freeze((), self.config.frozen_groups)
        self._built = as_constructed(self)

    @property
    def policy(self) -> GroupPolicies:
        """Whatever plays each group."""
        actors = {name: own.policy for name, own in self.groups.items()} | self.data.players
        agents = {name: own.env.properties.agents for name, own in self.groups.items()}
        game = self.data.env
        return GroupPolicies(actors, agents, game.single_observation_space, game.single_action_space)

    def set_player(self, group: str, actor: Actor | None) -> None:
        """Let a policy or a script play `group`, which then learns nothing. None gives it back to its own policy."""
        self.policy.require_group(group)
        if actor is None and group in self.config.frozen_groups:
            actor = self.groups[group].policy
        self.data.set_player(group, own_actor(actor, group), self.generator)

    def make_data(self, seed: int) -> GroupsDataManager:
        if "data" in vars(self):  # for `set_env`
            require(self.env.properties.agents == self.data.agents, f"the new game needs the agents {self.data.agents}")
            for name, own in self.groups.items():
                own.set_env(GroupEnv(self.env, name, own.env.properties.agents), **self._env_options)
        settings, groups = vars(self.config), {name: own.data for name, own in self.groups.items()}
        data = GroupsDataManager(
            self.env, groups, seed, settings["use_action_masks"], settings["step_info_keys"], self._align_schedules
        )
        if settings.get("stagger_episodes"):
            data.collector.stagger_episodes()
        for name, actor in self.data.players.items() if "data" in vars(self) else ():
            data.set_player(name, actor, self.generator)
        return data

    def collect(self) -> int:
        with contextlib.ExitStack() as stack:
            for own in self.groups.values():
                stack.enter_context(own._collecting())
            return self.data.collect()

    def update(self) -> dict[str, float]:
        """Each metric has its group's name before it, as in prey/actor_loss."""
        self._align_schedules()
        self.data.share_episodes()
        metrics: dict[str, float] = {}
        for name, data in self.data.learners.items():
            if name in self.data.have_played and not data.warm_up_left:
                own = self.groups[name]
                had_masks = bool(own.policy.was_masked)
                metrics |= {f"{name}/{metric}": value for metric, value in own.update().items()}
                if not cast(GroupCollector, data.collector).was_restricted:  # so its export needs no mask
                    own.policy.was_masked.fill_(had_masks)
        return metrics

    def set_env(self, env: Any, **options: Any) -> None:
        self._env_options = options
        self._algorithm.set_env(env, **options)

    def require_room_to_learn(self) -> None:
        require(self.data.learners, "every group is frozen or has a player, so none would learn: leave one free")
        for own in self.groups.values():
            own.require_room_to_learn()

    def state_dict(self) -> dict[str, Any]:
        shared, settings = self._configs(self.config), {}
        for name, own in self.groups.items():
            usual = shared[name].to_dict()
            settings[name] = {key: value for key, value in own.config.to_dict().items() if value != usual[key]}
            settings[name].pop("num_envs", None)
        groups = {name: own.state_dict() for name, own in self.groups.items()}
        return dict(self._algorithm.state_dict()) | {"groups": groups, "group_settings": settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loads = [(self._algorithm, {key: state[key] for key in state if key not in ("policy", "group_settings")})]
        disposable = dict.fromkeys(state["data"].keys() & {"disposable"}, True)
        for name, own in self.groups.items():
            settings, saved = state["group_settings"][name], state["groups"][name]
            for key in [key for key, value in settings.items() if value == CUSTOM_FUNCTION]:
                require(own.config.to_dict()[key] == settings.pop(key), f"{name}'s {key} was a function: use prepare=")
            parsed = vars(own.config.from_dict(settings))
            own.config = dataclasses.replace(own.config, **{key: parsed[key] for key in settings})
            loads.append((own, saved | {"data": saved["data"] | disposable}))
        missing = None
        for owner, own_state in loads:
            try:
                owner.load_state_dict(own_state)
            except PartsMissing as error:  # the caller may go on without those parts, but not without the rest
                missing = error
        if missing:
            raise missing

    def apply_changed_settings(self, stored_config: Mapping[str, Any]) -> None:
        self._algorithm.apply_changed_settings(stored_config)
        changed = {name: old for name, old in self._changed_settings.items() if name not in FOR_THE_GAME}
        for own in self.groups.values():
            own.apply_changed_settings(own.config.to_dict() | changed)

    def __getattr__(self, name: str) -> Any:
        is_theirs = any(name in vars(own) for own in vars(self).get("groups", {}).values())
        hint = f": each group has its own, as agent.groups[NAME].{name}" * is_theirs
        raise AttributeError(f"this agent has no {name}{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "config" or "_built" not in vars(self):
            return super().__setattr__(name, value)
        old = self.config
        for group in value.frozen_groups:
            self.policy.require_group(group)
        super().__setattr__(name, value)
        before, after = self._configs(old), self._configs(value)
        for group, own in self.groups.items():
            changes = {key: new for key, new in vars(after[group]).items() if new != vars(before[group])[key]}
            own.config = dataclasses.replace(own.config, **changes)
        self._freeze(old.frozen_groups, value.frozen_groups)

    def _freeze(self, before: tuple[str, ...], now: tuple[str, ...]) -> None:
        for name in {*before} ^ {*now}:
            self.policy.require_group(name)
            if self.policy[name] is self.groups[name].policy:
                self.set_player(name, None)

    def _align_schedules(self) -> None:
        """A schedule counts the steps of the whole run, and not those of a group."""
        for own in self.groups.values():
            own.schedule_start = own.steps - (self.steps - self.schedule_start)

    def _configs(self, config: Any, envs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Each group's. A setting that only some groups have a use for stays at its default in the others."""
        envs = envs or {name: own.env for name, own in self.groups.items()}
        uses = {name: self._uses(config, env) for name, env in envs.items()}
        keys = {name: set(getattr(env.single_observation_space, "keys", tuple)()) for name, env in envs.items()}
        unknown = set(config.critic_only).difference([STATE], *keys.values())  # which each group then refuses
        configs = {}
        for name in envs:
            unused = {setting for own in uses.values() for setting in own - uses[name]} & vars(config).keys()
            changes = {setting: config.__dataclass_fields__[setting].default for setting in unused}
            hidden = tuple(key for key in config.critic_only if key in keys[name] | unknown)
            configs[name] = dataclasses.replace(config, **FOR_THE_GAME, **changes, critic_only=hidden).with_open(())
        return configs

    def _uses(self, config: Any, env: GroupEnv) -> set[str]:
        observations, kinds = env.single_observation_space, action_kinds(env.single_action_space)
        has_cnn = has_image_encoder(observations, config, self.networks)
        uses = {"bfloat16": has_cnn, "image_features": has_cnn, "norm_obs": ObservationNorm(observations).enabled}
        uses |= {"log_std": spaces.Box in kinds, "noise_color": self.replays or kinds == {spaces.Box}}
        return {setting for setting, is_used in uses.items() if is_used}
