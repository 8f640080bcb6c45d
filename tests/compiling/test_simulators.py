"""A simulator in plain torch is one graph with acting, and that changes no result."""

import random
import warnings

import pytest
import torch

import rl
from rl.envs import TorchCartPole, TorchPendulum
from rl.errors import EnvError
from tests.algos.test_contract import same_weights
from tests.algos.toys import learn, make_agent
from tests.compiling.test_agreement import compare, is_compiled

pytestmark = pytest.mark.usefixtures("quick_backend")


def brief(kind):
    env = kind(3)
    env.max_episode_length = 5
    return env


def agent_on(kind, algo="ppo", **changes):
    return lambda compile: make_agent(algo, brief(kind), num_envs=None, compile=compile, **changes)


def has_simulator_graph(agent):
    return "simulator_step" in agent._compiler._graphs and "simulator_step" not in agent._compiler._refusals


CASES = {
    "ppo": agent_on(TorchCartPole, norm_obs=True, norm_rewards=True),
    "a rollout of odd length": agent_on(TorchPendulum, rollout_length=7, batch_size=21, keep_next_obs=True),
    "memory": agent_on(TorchCartPole, memory="gru", memory_size=4, sequence_length=4),
    "sac": agent_on(TorchPendulum, "sac", norm_obs=True),
    "noise that restarts with each episode": agent_on(TorchPendulum, "ddpg"),
    "dqn": agent_on(TorchCartPole, "dqn", n_step=2),
}


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_eager_steps_and_resumes_exactly(case, tmp_path):
    agent, said = compare(CASES[case], updates=8)
    assert is_compiled(agent, said) and has_simulator_graph(agent)
    rl.save(agent, tmp_path)
    resumed = rl.load(tmp_path, brief(TorchCartPole if agent.policy.actions.box_size == 0 else TorchPendulum))
    steps = agent.steps + 30
    assert learn(resumed, steps) == learn(agent, steps) and same_weights(resumed, agent)


def test_it_lists_the_same_episodes():
    def episodes(compile):
        agent, found = agent_on(TorchPendulum)(compile), []
        for _ in range(6):
            agent.collect()
            found += [(each.lane, each.length, each.reward) for each in agent.episodes]
        return torch.tensor(found)

    torch.testing.assert_close(episodes(True), episodes(False), rtol=1e-4, atol=1e-4)


class WithMetrics(TorchPendulum):
    def step(self, actions):
        *outcome, info = super().step(actions)
        ended = outcome[3].float()
        return *outcome, info | {"log": {"ended": ended, "length": (5 * ended).sum() / ended.sum(), "level": 2}}


@pytest.mark.parametrize("compile", [False, True])
def test_its_metrics_are_kept_but_for_means_over_no_episodes(compile):
    learn(agent := agent_on(WithMetrics)(compile), 120)
    assert agent.env.metrics.take() == {"ended": (8, 40), "length": (5 * 8, 8), "level": (2 * 40, 40)}
    assert not compile or has_simulator_graph(agent)


class Rewarding(TorchPendulum):
    def step(self, actions):
        obs, reward, *rest = super().step(actions)
        return obs, reward + self.bonus(), *rest


class InPlace(Rewarding):
    def __init__(self, lanes):
        super().__init__(lanes)
        self.count = torch.zeros(lanes)

    def bonus(self):
        return self.count.add_(0.1)


class Counting(Rewarding):
    calls = 0

    def bonus(self):
        self.calls += 1
        return self.calls / 10


class Swapping(InPlace):
    def __init__(self, lanes):
        super().__init__(lanes)
        self.other = torch.ones(lanes)

    def bonus(self):
        self.count, self.other = self.other, self.count
        return self.count.mul_(1.05)


class Aliasing(InPlace):
    def __init__(self, lanes):
        super().__init__(lanes)
        self.first = self.count[:1]

    def bonus(self):
        self.first += 1
        self.count = self.count * 0.9
        self.first = self.count[:1]
        return self.count


class PythonNoise(Rewarding):
    def bonus(self):
        return random.random()


class Branching(Rewarding):
    def bonus(self):
        return 5.0 if self.state[0, 0] > 0 else 0.0


class Logging(Rewarding):
    def __init__(self, lanes):
        super().__init__(lanes)
        self.log = []

    def bonus(self):
        self.log.append(0)
        return len(self.log) / 10


@pytest.mark.parametrize("kind", [InPlace, Counting, Swapping])
def test_state_that_a_graph_can_keep(kind):
    agent, said = compare(agent_on(kind))
    assert is_compiled(agent, said) and has_simulator_graph(agent)


@pytest.mark.parametrize("kind", [Aliasing, PythonNoise, Branching, Logging])
def test_any_other_simulator_still_gets_compiled_acting(kind):
    agent, (warning,) = compare(agent_on(kind))
    assert "the simulator's step is not compiled" in warning
    assert agent._compiler._refusals.keys() == {"simulator_step"}
    assert "OnPolicyAgent._act_in_rollout" in agent._compiler._graphs


@pytest.mark.parametrize("name", ["state", "max_episode_length", "dynamics"])
def test_a_change_between_rollouts_is_obeyed(name):
    def between(agent, update):
        env = agent.env.env
        if update == 3:
            still = env.state.clone(), torch.ones(3, dtype=torch.float64), torch.zeros(3, dtype=torch.bool)
            setattr(env, name, {"state": env.state * 0, "max_episode_length": 2, "dynamics": lambda _: still}[name])

    agent, _ = compare(agent_on(TorchPendulum), between=between)
    assert has_simulator_graph(agent)


def test_a_nan_from_a_graph_is_reported():
    with warnings.catch_warnings(action="error"):
        learn(agent := agent_on(InPlace)(True), 100)
    agent.env.env.count.fill_(torch.nan)
    with pytest.raises(EnvError, match="finite"):
        learn(agent, 200)
