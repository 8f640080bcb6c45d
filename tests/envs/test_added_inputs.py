"""The central critic, value normalisation and agent ids."""

import types
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl
from rl.algos.a2c import A2C, A2CConfig
from rl.algos.dqn import DQN, DQNConfig
from rl.algos.ppo import PPO, PPOConfig
from rl.envs import EnvRecipe
from rl.errors import UsageError
from rl.eval import export_policy
from tests.toys import Counter, Echoes, Shifts


class Timed(Shifts):
    def state(self):
        return np.array([self.time], np.float32)


class Stateless(Shifts):
    def state(self):
        raise NotImplementedError


class Shadowed(Shifts):
    """As rps, which keeps a dict named `state` below its wrappers."""

    unwrapped = property(lambda self: self.__dict__.setdefault("inner", types.SimpleNamespace(state={})))

    def state(self):
        return self.unwrapped.state()


class Roles:
    """Two agents that see nothing are each paid for an action of their own, and a bonus that only state() shows."""

    metadata, possible_agents = {}, ["a", "b"]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.array([self.bonus / 10], np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.bonus = ["a", "b"], 10 * int(np.random.default_rng(seed).integers(2))
        return dict.fromkeys("ab", np.ones(1, np.float32)), {}

    def step(self, actions):
        self.agents = []
        rewards = {agent: 1000.0 + self.bonus + 10 * (actions[agent] == index) for index, agent in enumerate("ab")}
        return dict.fromkeys("ab", np.ones(1, np.float32)), rewards, dict.fromkeys("ab", True), {}, {}


def one_game(env, **settings):
    agent = PPO(env, PPOConfig(rollout_length=5, keep_next_obs=True, **settings), seed=0)
    agent.collect()
    agent.close()
    return agent.data.storage.batch


@pytest.mark.parametrize("workers", [0, 1])
def test_the_critic_sees_the_state_of_each_step(workers):
    batch = one_game(Timed, central_critic=True, agent_ids=True, workers=workers)
    assert batch["obs"]["@critic"].flatten().tolist() == [2, 3, 4, 0, 1, 0, 3]
    assert batch["next_obs"]["@critic"].flatten().tolist() == [3, 4, 5, 1, 2, 1, 4]
    assert batch["obs"]["@agent_id"].tolist() == batch["agent"].tolist() == [0, 0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("env", "setting"), [(Shifts, True), (Stateless, True), (Shadowed, True), (Timed, "observations")]
)
def test_without_a_state_it_sees_the_observations_of_those_who_are_there(env, setting):
    batch = one_game(env, central_critic=setting)
    *each, present = batch["obs"]["@critic"]
    by_time = [[0, 1, 1, 0], [0, 1, 0, 0], [1, 0, 0, 0], [1, 0, 1, 0], [1, 0, 0, 0]]
    assert present.tolist() == [by_time[time] for time in (2, 3, 4, 0, 1, 0, 3)]
    assert (torch.stack(each, 1)[..., 0] == present * torch.arange(1, 5)).all()
    assert each[0][:, 1].tolist() == [0, 1, 2, 0, 0, 0, 1]
    # "twice" is cut off at its first step: it bootstraps from a game that it is still in, and "early" doesn't.
    assert batch["next_obs"]["@critic"][-1][[5, 3]].tolist() == [[0, 1, 1, 0], [0, 1, 0, 0]]


def trained(algo=PPO, steps=1500, **settings):
    settings |= {"batch_size": 64, "epochs": 4} if algo is PPO else {}
    agent = algo(Roles, algo.config_class(num_envs=4, rollout_length=8, hidden=(16,), lr=1e-2, **settings), seed=0)
    return agent, rl.train(agent, steps, progress=False, eval_period=None, log_period=200)


@pytest.mark.parametrize(("algo", "steps"), [(PPO, 1500), (A2C, 5000)])
def test_mappo_learns_roles_and_the_value_of_the_state(algo, steps):
    agent, _ = trained(algo, steps, central_critic=True, agent_ids=True, norm_values=True)
    obs = {"@obs": torch.ones(2, 1), "@critic": torch.tensor([[0.0], [1.0]]), "@agent_id": torch.tensor([0, 1])}
    assert agent.policy.value(obs).tolist() == pytest.approx([1010, 1020], abs=2)
    assert [agent.policy.predict(np.ones(1), agent_id=place)[0] for place in (0, 1)] == [0, 1]
    for env in Roles, agent.env:
        assert min(rl.rl_evaluate(env, agent.policy, 8, seed=0)["episode_rewards"]) == 1010


def test_minibatches_have_standardised_values_and_the_rollout_real_ones():
    agent = A2C(Roles, A2CConfig(num_envs=8, norm_values=True), seed=0)
    agent.collect()
    (batch,), real = agent.batches(), agent.data.storage.batch["value_target"]
    assert real.min() == pytest.approx(1000)
    torch.testing.assert_close(batch["value_target"], ((real - real.mean()) / real.std(correction=0))[batch["row"]])


@pytest.mark.parametrize("ids", [False, True])
def test_the_policy_acts_and_is_exported_without_the_state(ids, tmp_path):
    env = EnvRecipe(f"{__name__}:Timed", frame_stack=2 if ids else None)
    agent = PPO(env, PPOConfig(central_critic=True, agent_ids=ids, norm_obs=True), seed=0)
    rl.save(agent, tmp_path / "agent")
    policy, obs = rl.load_policy(tmp_path / "agent"), torch.rand(32, 2) * 9
    inputs = export_policy(policy, tmp_path / "policy.pt2")["inputs"]
    assert list(inputs) == ["obs", "state", "agent_id"][: 1 + 2 * ids]
    exported, who = torch.export.load(tmp_path / "policy.pt2").module(), torch.arange(32) % 4
    if ids:
        action, _ = exported(obs, torch.zeros(32, *inputs["state"]["shape"][1:]), who)
        assert (action == policy(torch.stack([obs, obs], 1), agent_id=who).action).all()
    else:
        assert exported(obs).tolist() == [policy.predict(row.numpy())[0] for row in obs]


@pytest.mark.parametrize(
    "make",
    [
        lambda: PPO(
            Echoes,
            PPOConfig(num_envs=2, rollout_length=7, epochs=1, central_critic=True, norm_values=True, memory="gru"),
            seed=0,
        ),
        lambda: DQN(Echoes, DQNConfig(hidden=(8,), learning_starts=8, batch_size=8, agent_ids=True), seed=0),
    ],
)
def test_a_resume_is_exact(make, tmp_path):
    def go_on(agent):
        for _ in range(2):
            agent.collect()
            agent.update()
        return agent.policy.state_dict()

    go_on(agent := make())
    rl.save(agent, tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        resumed = rl.load(tmp_path, Echoes)
    torch.testing.assert_close(go_on(agent), go_on(resumed), rtol=0, atol=0)


def test_refusals():
    with pytest.raises(UsageError, match="central_critic is for games"):
        PPO(Counter, PPOConfig(central_critic=True))
    with pytest.raises(UsageError, match="agent_ids is for games"):
        DQN(Counter, DQNConfig(agent_ids=True))
    agent = PPO(Shifts, PPOConfig(agent_ids=True))
    with pytest.raises(UsageError, match="agent_id from 0 to 3"):
        agent.policy.predict(np.zeros(2))
    with pytest.raises(UsageError, match="give it agent_id"):
        agent.policy(torch.zeros(1, 2))
    with pytest.raises(UsageError, match="agent_ids for 4 agents"):
        rl.rl_evaluate(Shifts({"a": [(0, 1, "terminated")]}), agent.policy, 1)
    with pytest.raises(UsageError, match="must be the same"):
        agent.set_env(Shifts({"a": []}))
