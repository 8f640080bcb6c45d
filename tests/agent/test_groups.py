"""A policy for each group of a game's agents."""

import copy
import dataclasses
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl
from rl.algos.a2c import A2C, A2CConfig
from rl.algos.dqn import DQN, DQNConfig
from rl.algos.ppo import PPO, PPOConfig
from rl.algos.sac import SAC
from rl.envs import ensure_vec_env
from rl.envs.multi_agent.groups import find_groups
from rl.errors import UsageError
from tests.toys import Counter, Echoes, Shifts


class Unlike(Shifts):
    """ "early" has spaces of its own."""

    def observation_space(self, agent):
        return spaces.Box(0, 99, (3 if agent == "early" else 2,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent == "early" else spaces.Discrete(3)

    def observe(self, agent):
        return np.append(super().observe(agent), [7] * (agent == "early")).astype(np.float32)

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        return super().step(actions)


class Duel:
    """For four steps, two cats are paid for repeating a cue, and the mouse loses what they gain.

    The mouse sees a cue of its own, with a mask, and is paid 10 for repeating that.
    """

    metadata, possible_agents = {"render_modes": ["rgb_array"]}, ["cat_0", "mouse_0", "cat_1"]

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        if agent == "mouse_0":
            return spaces.Dict(cue=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "mouse_0" else 2)

    def observe(self):
        self.cues = {agent: int(self.rng.integers(self.action_space(agent).n)) for agent in self.possible_agents}
        cue = self.cues["mouse_0"]
        mouse = {"cue": cue, "action_mask": (np.arange(3) != (cue + 1) % 3).astype(np.int8)}
        return {agent: np.array([cue], np.float32) for agent, cue in self.cues.items()} | {"mouse_0": mouse}

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self.observe(), {}

    def step(self, actions):
        assert actions["mouse_0"] != (self.cues["mouse_0"] + 1) % 3
        rewards = {agent: float(action == self.cues[agent]) for agent, action in actions.items()}
        rewards["mouse_0"] = 10 * rewards["mouse_0"] - rewards["cat_0"] - rewards["cat_1"]
        self.time += 1
        self.agents = self.agents * (self.time < 4)
        infos = {agent: {"hit": float(reward > 0)} for agent, reward in rewards.items()}
        return self.observe(), rewards, {}, dict.fromkeys(actions, self.time == 4), infos

    def render(self):
        return np.full((16, 16, 3), 40 * self.time, np.uint8)


def perfect_cat(obs):
    return obs[:, 0].long()


def random_cat(obs, generator):
    return torch.randint(2, (len(obs),), generator=generator)


def ppo(env=Duel, **settings):
    settings = {"num_envs": 2, "rollout_length": 7, "epochs": 1, "hidden": (8,)} | settings
    return PPO(env, PPOConfig(**settings), seed=0)


def dqn(env=Duel, **settings):
    settings = {"hidden": (16,), "learning_starts": 6, "batch_size": 8, "gradient_steps": 1} | settings
    return DQN(env, DQNConfig(**settings), seed=0)


def go_on(agent, updates=2):
    for _ in range(updates):
        agent.collect()
        metrics = agent.update()
    return metrics


def weights(agent):
    return copy.deepcopy({name: own.policy.state_dict() for name, own in agent.groups.items()})


def named(*agents):
    return ensure_vec_env(Shifts(dict.fromkeys(agents, ())))


@pytest.mark.parametrize(
    ("env", "rules", "groups"),
    [
        (Duel, [], {"cat": ("cat_0", "cat_1"), "mouse": ("mouse_0",)}),
        (Duel, ["a=cat_1"], {"a": ("cat_1",), "cat": ("cat_0",), "mouse": ("mouse_0",)}),
        (named("a_1", "a_10", "b 2", "c"), ["x=c+a_1", "b"], {"x": ("a_1", "c"), "b": ("b 2",), "a": ("a_10",)}),
        (named("red_1", "red_2", "Red_3"), ["red=*_1"], {"red": ("red_1",), "red_": ("red_2",), "Red__": ("Red_3",)}),
        (named(0, 1), ["0"], {"agent_0": ("0",), "agent_1": ("1",)}),
    ],
)
def test_the_groups_are_found(env, rules, groups):
    assert find_groups(ensure_vec_env(env), rules) == groups


@pytest.mark.parametrize(("length", "workers"), [(5, 0), (None, 0), (5, 2)])
def test_each_group_stores_its_own_steps_in_its_own_spaces(length, workers):
    agent = ppo(Unlike, rollout_length=length, workers=workers, groups=("rest=late+twice",), log_std=-1, gamma=0.5)
    for _ in range(2):
        assert agent.collect() == 14
        early, rest = (agent.groups[name] for name in ("early", "rest"))
        assert early.data.storage.batch["obs"].tolist() == [[2, 0, 7], [2, 1, 7]] * 2
        batch = rest.data.storage.batch
        assert batch["obs"].tolist() == [[1, 0], [1, 1], [1, 2], [3, 0], [3, 0]] * 2
        assert batch["agent"].tolist() == [0, 0, 0, 1, 1] * 2 and batch["reward"].tolist() == [1, 1, 1, 3, 3] * 2
        cut_off = 0.5 * rest.policy.value(torch.tensor([[1.0, 3], [3, 1]])) + torch.tensor([1, 3])
        assert batch["value_target"][2:5].tolist() == pytest.approx([*cut_off.tolist(), 3])
        assert {metric.partition("/")[0] for metric in agent.update()} == {"early", "rest"}  # not "never"
        assert [(own.lane, own.reward) for own in early.episodes] == [(0, 4), (1, 4)]
    assert isinstance(agent, PPO) and (agent.steps, early.steps, rest.steps) == (28, 8, 20)
    agent.close()


def test_a_central_critic_sees_the_other_groups_too():
    agent = ppo(central_critic=True, agent_ids=True, step_info_keys=("hit",))
    agent.collect()
    cats, mouse = (agent.groups[name].data.storage.batch for name in ("cat", "mouse"))
    first, others, second, _ = mouse["obs"]["@critic"]
    assert torch.equal(others["cue"], mouse["obs"]["cue"]) and torch.equal(cats["obs"]["@agent_id"], cats["agent"])
    for place, seen in enumerate([first, second]):
        assert torch.equal(seen, cats["obs"]["@obs"][cats["agent"] == place])
    assert torch.equal(cats["info"]["hit"], cats["reward"])


def test_replay_holds_each_groups_own_transitions():
    agent = dqn(Shifts, groups=("rest=late+twice",), learning_starts=3, update_period=None)
    go_on(agent, 3)
    for name, numbers in ("rest", {1, 3}), ("early", {2}):
        batch = agent.groups[name].data.sample(50)
        assert (batch["next_obs"] == batch["obs"] + torch.tensor([0, 1])).all()
        assert set(batch["reward"].tolist()) == numbers and (batch["reward"] == batch["obs"][:, 0]).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: ppo(num_envs=4, rollout_length=8, epochs=4, lr=2e-2, gamma=0.1, norm_values=True),
        lambda: dqn(num_envs=4, lr=2e-2, gamma=0.1, batch_size=32, target_period=10),
    ],
)
def test_both_sides_learn_and_are_scored_apart(make):
    agent = make()
    while agent.steps < 1200:
        go_on(agent, 1)
    result = rl.rl_evaluate(Duel, agent.policy, 5, seed=0)
    assert {name: own["mean_reward"] for name, own in result["groups"].items()} == {"cat": 4, "mouse": 32}
    assert result["groups"]["cat"]["team_rewards"] == [8] * 5 and not {"mean_reward", "team_rewards"} & result.keys()
    worst = {"cat": lambda obs: 1 - perfect_cat(obs)}
    for actors in agent.policy | worst, {"mouse_0": agent.policy["mouse"]} | worst:
        assert rl.rl_evaluate(Duel, actors, 2)["mean_agent_rewards"] == {"cat_0": 0, "mouse_0": 40, "cat_1": 0}


def test_a_frozen_or_scripted_group_learns_nothing():
    agent = ppo(frozen_groups=("mouse",), norm_obs=True)
    before = weights(agent)
    assert all(metric.startswith("cat/") for metric in go_on(agent))
    torch.testing.assert_close(weights(agent)["mouse"], before["mouse"], rtol=0, atol=0)

    agent.config, before = dataclasses.replace(agent.config, frozen_groups=()), weights(agent)
    agent.set_player("cat", perfect_cat)
    assert all(metric.startswith("mouse/") for metric in go_on(agent))
    torch.testing.assert_close(weights(agent)["cat"], before["cat"], rtol=0, atol=0)
    assert {own.reward for own in agent.episodes if own.lane % 3 != 1} == {4}
    agent.set_player("cat", None)
    assert {"cat/lr", "mouse/lr"} <= go_on(agent).keys()


def test_schedules_count_the_steps_of_the_run_and_a_group_can_have_its_own_settings(tmp_path):
    agent = ppo(lr=rl.LinearSchedule(1e-2, 0, 84))
    metrics = go_on(agent, 1)
    assert [metrics["cat/lr"], metrics["mouse/lr"]] == pytest.approx([5e-3] * 2)
    agent.groups["cat"].config = dataclasses.replace(agent.groups["cat"].config, lr=1e-4)
    agent.config = dataclasses.replace(agent.config, gamma=0.5)
    rl.save(agent, tmp_path)
    loaded = rl.load(tmp_path, Duel, config=dataclasses.replace(agent.config, lr=1e-3))
    metrics = go_on(loaded, 1)
    assert [metrics["cat/lr"], metrics["mouse/lr"]] == pytest.approx([1e-4, 1e-3])
    assert [own.data.gamma for each in (agent, loaded) for own in each.groups.values()] == [0.5] * 4


class Stop(Exception):
    pass


def recurrent_ppo():
    return ppo(memory="gru", memory_size=4, central_critic=True, norm_rewards=True)


def recurrent_dqn():
    return dqn(memory="gru", memory_size=4, sequence_length=4, burn_in=2, update_period=3, agent_ids=True)


@pytest.mark.parametrize(
    ("make", "player"),
    [(recurrent_ppo, None), (recurrent_ppo, "saved"), (recurrent_dqn, None), (recurrent_dqn, "script")],
)
def test_a_resume_is_exact_also_in_mid_collection(make, player, tmp_path):
    agent, players = make(), {"cat": random_cat} if player == "script" else {}
    if player == "saved":
        rl.save(A2C(Duel, A2CConfig(memory="lstm", agent_ids=True), seed=1), tmp_path / "other")
    agent.set_player("cat", rl.load_policy(tmp_path / "other") if player == "saved" else players.get("cat"))
    go_on(agent)

    def stop():
        raise Stop

    agent.data.between_steps = stop
    with pytest.raises(Stop):
        agent.collect()
    agent.data.between_steps = None
    rl.save(agent, tmp_path / "agent")
    with warnings.catch_warnings(action="error", category=UserWarning):
        resumed = rl.load(tmp_path / "agent", Duel, players=players)
    assert go_on(agent, 3) == go_on(resumed, 3) and agent.steps == resumed.steps
    torch.testing.assert_close(weights(agent), weights(resumed), rtol=0, atol=0)
    if player == "script":
        with pytest.raises(UsageError, match="script player of the group cat"):
            rl.load(tmp_path / "agent", Duel)
        with pytest.raises(UsageError, match="a script played the group cat"):
            rl.rl_evaluate(Duel, rl.load_policy(tmp_path / "agent"), 1)


def test_an_evaluation_on_the_training_game_and_a_new_game_end_the_episodes():
    agent = ppo(Echoes, groups=("a",), num_envs=1, rollout_length=1)
    go_on(agent, 1)
    rl.rl_evaluate(agent.env, agent.policy, 1)
    go_on(agent, 1)
    assert all(own.length == 1 for own in agent.episodes)
    agent.set_env([Echoes, Echoes])
    assert agent.collect() == 4 and agent.update() and agent.groups["a"].steps == 4


def test_vmas_has_groups_a_central_critic_and_an_exact_resume(tmp_path):
    vmas = pytest.importorskip("vmas")

    def make():
        return vmas.make_env("simple_speaker_listener", num_envs=3, max_steps=4)

    agent = ppo(make, num_envs=None, central_critic=True)
    go_on(agent)
    speaker, listener = (agent.groups[name].data.storage.batch["obs"] for name in ("speaker", "listener"))
    assert (speaker["@obs"].shape, listener["@obs"].shape) == ((21, 3), (21, 11))
    assert torch.equal(listener["@critic"][0], speaker["@obs"])
    rl.save(agent, tmp_path)
    assert go_on(rl.load(tmp_path, make)) == go_on(agent)
    assert rl.rl_evaluate(make, agent.policy, 4)["episode_lengths"] == [4] * 4


def test_a_hook_that_is_left_out_leaves_no_group_unloaded(tmp_path):
    go_on(agent := ppo())
    agent.groups["cat"].policy.actor.register_forward_hook(lambda *_: None)
    rl.save(agent, tmp_path)
    with pytest.raises(UsageError, match="prepare="):
        rl.load(tmp_path, Duel)
    torch.testing.assert_close(weights(rl.load(tmp_path, Duel, prepare=lambda own: None)), weights(agent))


class OwnCollect(PPO):
    def collect(self):
        return super().collect()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: ppo(Counter, groups=("a",)), "for games with several agents"),
        (lambda: ppo(groups=("all=*",)), "cat_0 has the spaces .* and mouse_0 has"),
        (lambda: ppo(groups=("a=mouse_1",)), "no agent of this game is named 'mouse_1'.*mouse_0"),
        (lambda: ppo(groups=("a=cat", "b=cat_1")), "cat_1 is in a and in b"),
        (lambda: ppo(groups=("a=cat", "A=mouse")), "two groups are named A"),
        (lambda: ppo(groups=("../a=cat",)), "a group's name is a word"),
        (lambda: ppo(frozen_groups=("cats",)), "no group 'cats'.*cat"),
        (lambda: ppo(Shifts, frozen_groups=("late",)), "frozen_groups needs groups"),
        (lambda: ppo(frozen_groups=("cat", "mouse")).collect(), "none would learn"),
        (lambda: ppo(log_std=-1), "for the group cat, log_std needs Box"),
        (lambda: setattr(ppo().data, "gamma", 0.5), "each group has its own data"),
        (lambda: dqn(hindsight="future"), "hindsight can't relabel the rewards of several agents"),
        (lambda: SAC(Unlike), "needs Box actions"),
        (lambda: OwnCollect(Duel), "can't have its own collect"),
        (lambda: ppo().set_player("cat", ppo().policy["mouse"]), "for the group cat, the policy has the spaces"),
        (lambda: ppo().policy.predict(np.zeros(1)), r"policy\['cat'\]"),
        (lambda: rl.rl_evaluate(Duel, {"cat": perfect_cat}, 1), "nothing plays mouse_0"),
        (lambda: rl.rl_evaluate(Duel, ppo().policy["cat"], 1), "a dict"),
    ],
)
def test_refusals(act, message):
    with pytest.raises(UsageError, match=message):
        act()
