"""Memory in every algorithm, with every other option."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl
from rl.agent.memory import sequence_priorities
from rl.algos.bc import BC, BCConfig
from rl.algos.dqn import DQN, DQNConfig
from rl.algos.ppo import PPO, PPOConfig
from rl.common.tree import to_numpy, to_tensors
from rl.continual import EWC, ClonEx
from rl.envs import EnvRecipe, TorchPendulum
from rl.errors import UsageError
from rl.eval import export_policy
from rl.nn import Networks
from rl.run.algorithms import ALGORITHMS
from rl.run.init_policy import init_from
from tests.algos import toys
from tests.algos.test_contract import NESTED, env_for, observations, same_weights
from tests.algos.toys import learn, make_agent
from tests.compiling.conftest import quick_backend  # noqa: F401
from tests.compiling.test_agreement import compare, is_compiled
from tests.demos.support import Counter, at_random, offline_agent, play

SMALL = {"memory": "gru", "memory_size": 4, "sequence_length": 2, "previous_action": True}
TRANSFORMER = SMALL | {"memory": "transformer", "memory_window": 3, "memory_layers": 1}
PICTURES = {"norm_obs": True, "image_features": 4}
MASKED = partial(toys.RememberTheCue, masked=True)


class Trace(nn.Module):
    """A user's own memory."""

    def __init__(self, inputs, size):
        super().__init__()
        self.embedding, self.state_size = nn.Linear(inputs, size), size

    def forward(self, inputs, state):
        state = 0.9 * state + self.embedding(inputs)
        return state.tanh(), state


class SteerByTheCue(toys.RememberTheCue):
    def __init__(self):
        self.action_space, self.info = spaces.Box(-1, 1, (1,)), {}

    def step(self, action):
        obs, _, done, *rest = super().step(0)
        return obs, done * float(action[0] * (2 * self.cue - 1)), done, *rest


OWN = SMALL | {"memory": None, "networks": Networks(memory=Trace)}
CASES = {
    "ppo": (env_for("ppo", NESTED), TRANSFORMER | PICTURES),
    "a2c": (MASKED, OWN | {"rollout_length": 5}),
    "dqn": (MASKED, TRANSFORMER | {"n_step": 2, "priority_alpha": 0.5, "burn_in": 1}),
    "discrete-sac": (MASKED, OWN | {"update_period": None, "burn_in": 0}),
    "sac": (env_for("sac", NESTED), SMALL | PICTURES | {"memory": "lstm", "burn_in": 1}),
    "td3": (env_for("td3", NESTED), SMALL | PICTURES | {"critic_only": ("a",), "burn_in": 0}),
    "ddpg": (partial(TorchPendulum, 2), SMALL | {"num_envs": None, "burn_in": 0}),
    "tqc": (EnvRecipe("Pendulum-v1", frame_stack=2), SMALL | {"quantiles": 3, "buffer_size": 12, "burn_in": 0}),
    "crossq": ("Pendulum-v1", OWN | {"share_encoder": False, "burn_in": 0}),
    "flashsac": ("Pendulum-v1", OWN | {"share_encoder": False, "burn_in": 0}),
}


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_memory_learns_and_the_resume_is_exact(algo, tmp_path):
    env, changes = CASES[algo]
    agent = make_agent(algo, env, **changes)
    parts = [part.named_parameters() for part in vars(agent).values() if isinstance(part, nn.Module)]
    first = {weight: weight.clone() for part in parts for name, weight in part if "memory" in name}
    learn(agent, 24)
    assert first and not any(torch.equal(*pair) for pair in first.items())
    rl.save(agent, tmp_path)
    resumed = rl.load(tmp_path, env, networks=changes.get("networks"))
    assert learn(resumed, 40) == learn(agent, 40) and same_weights(resumed, agent)


@pytest.mark.usefixtures("quick_backend")
@pytest.mark.parametrize("algo", ["ppo", "dqn", "discrete-sac", "ddpg", "bc"])
def test_it_compiles(algo):
    def make(compile):
        if algo == "bc":
            return offline_agent("bc", Counter, at_random(Counter()), compile=compile, gradient_steps=1, **SMALL)
        return make_agent(algo, CASES[algo][0], compile=compile, **CASES[algo][1])

    agent, said = compare(make, updates=3)
    assert is_compiled(agent, said), said


@pytest.mark.parametrize("changes", [SMALL, TRANSFORMER, OWN, SMALL | {"share_encoder": False}])
def test_a_history_gives_the_features_that_the_policy_acted_on(changes):
    agent = make_agent("sac", env_for("sac"), learning_starts=20, n_step=2, **changes)
    policy, acted = agent.policy, []
    encoder = policy.actor.encoder or policy.encoder
    hook = encoder.memory.register_forward_hook(lambda _, __, result: acted.append(result[0]))
    agent.collect(), agent.collect()
    hook.remove()
    batch = next(agent.batches())
    assert torch.cdist(encoder(batch["obs"]).double(), torch.cat(acted).double()).amin(1).max() < 1e-5
    assert torch.pdist(torch.cat(acted)).min() > 1e-3


@pytest.mark.parametrize("rollout_length", [8, 7, None])
def test_before_any_update_the_transformers_ratio_is_1(rollout_length):
    agent = make_agent("ppo", env_for("ppo"), rollout_length=rollout_length, **TRANSFORMER | {"sequence_length": 4})
    agent.collect(), agent.collect()
    for batch in agent.data.sampler():
        evaluation = agent.policy.evaluate(batch)
        torch.testing.assert_close((evaluation.log_prob, evaluation.value), (batch["log_prob"], batch["value"]))


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_state_ends_in_the_action_that_was_taken(algo):
    agent = make_agent(algo, MASKED, **SMALL)
    agent.collect()
    action, state = agent.policy(torch.zeros(3, 2), action_mask=torch.eye(3, dtype=torch.bool))
    assert action.tolist() == [0, 1, 2] and torch.equal(state.reshape(3, -1)[:, -3:], torch.eye(3))


@pytest.mark.parametrize(
    ("algo", "env", "steps", "changes"),
    [
        ("dqn", MASKED, 1200, {"epsilon": 0.5, "target_period": 10}),
        ("td3", SteerByTheCue, 1600, {"tau": 0.2, "noise_std": 0.5, "policy_delay": 1}),
        ("ppo", MASKED, 1500, {"memory": "transformer", "memory_layers": 1, "rollout_length": 8, "lr": 5e-3}),
    ],
)
def test_a_cue_is_remembered(algo, env, steps, changes):
    settings = {"memory": "gru", "memory_size": 8, "sequence_length": 4, "num_envs": 16, "batch_size": 64, "lr": 1e-2}
    agent = make_agent(algo, env, **settings | ({} if algo == "ppo" else {"burn_in": 0, "n_step": 2}) | changes)
    learn(agent, steps)
    assert toys.score(env, agent, 20) > 0.9


def test_cloning_carries_a_cue_further_than_any_history_reaches_and_resumes_exactly(tmp_path):
    class HoldTheCue(toys.RememberTheCue):
        def step(self, action):
            self.steps += 1
            return np.zeros(2, np.float32), (action == self.cue) / 12, self.steps == 12, False, {}

    demos, settings = play(HoldTheCue(), lambda env: env.cue, 10), SMALL | {"previous_action": False, "burn_in": 1}
    agent = offline_agent("bc", HoldTheCue, demos, lr=0.03, **settings)
    assert learn(agent, 100)["held_out_loss"] < 0.05  # from zeros, most steps would be guesses
    assert toys.score(HoldTheCue, agent, 10) == pytest.approx(1)
    rl.save(agent, tmp_path)
    resumed = rl.load(tmp_path, HoldTheCue, demos=demos)
    assert learn(resumed, 110) == learn(agent, 110) and same_weights(resumed, agent)


def test_cloning_draws_each_step_equally_often_and_none_that_is_held_out():
    demos = at_random(env_for("sac")(), 2)
    config = BCConfig(hidden=(), batch_size=60_000, burn_in=1, held_out_share=0, **SMALL)
    actions, counts = next(BC(env_for("sac"), config, seed=0, demos=demos).batches())["action"][:, 0].unique(
        return_counts=True
    )
    assert len(actions) == 14 and counts.max() / counts.min() < 1.1
    agent = offline_agent("bc", env_for("sac"), demos, batch_size=600, held_out_share=0.3, **SMALL)
    assert len(next(agent.batches())["action"][:, 0].unique()) == 10


@pytest.mark.parametrize(
    ("first", "algo", "changes"),
    [("bc", "ppo", {}), ("bc", "td3", {}), ("ppo", "sac", {"share_encoder": False}), ("td3", "ppo", {})],
)
def test_another_algorithm_takes_over_a_policy_with_its_memory(first, algo, changes, monkeypatch):
    monkeypatch.setattr("rl.run.init_policy.REFIT_OBSERVATIONS", 20)
    monkeypatch.setattr("rl.run.init_policy.REFIT_STEPS", 100)
    env, settings = env_for("sac", NESTED), SMALL | PICTURES | {"activation": "relu"}
    source = (
        offline_agent("bc", env, at_random(env()), **settings) if first == "bc" else make_agent(first, env, **settings)
    )
    agent, obs = make_agent(algo, env, seed=1, **settings | changes), observations(NESTED, 3)
    init_from(agent, source.policy, critic_warm_up=2, keep_lr=True)
    ours, theirs = agent.policy(obs), source.policy(obs)
    assert torch.equal(ours.state.reshape(3, -1)[:, :4], theirs.state.reshape(3, -1)[:, :4])
    torch.testing.assert_close(ours.action, theirs.action, atol=0.05, rtol=0)
    assert "critic_loss" in learn(agent, 20)


@pytest.mark.parametrize(("algo", "suffix"), [("dqn", "onnx"), ("td3", "pt2")])
def test_an_export_takes_and_gives_the_state(algo, suffix, tmp_path):
    env, changes = CASES[algo]
    learn(agent := make_agent(algo, env, **changes), 12)
    if suffix == "onnx":
        onnxruntime = pytest.importorskip("onnxruntime")
    export_policy(agent.policy, path := tmp_path / f"policy.{suffix}")
    if suffix == "onnx":
        obs, mask, session = torch.rand(3, 2), torch.eye(3, dtype=torch.bool), onnxruntime.InferenceSession(path)
        state = agent.policy(-obs).state.detach()
        exported = session.run(None, to_numpy({"obs": obs, "state": state, "action_mask": mask}))
    else:
        obs, mask = {"z": to_tensors(observations(NESTED, 3))["z"]}, None
        exported = torch.export.load(path).module()(obs, state := agent.policy(obs).state.detach())
    torch.testing.assert_close(to_tensors(tuple(exported)), tuple(agent.policy(obs, state, action_mask=mask)))


def test_a_method_against_forgetting_reads_the_stored_states():
    config = make_agent("discrete-sac", MASKED, **SMALL).config
    agent = EWC.on(ALGORITHMS["discrete-sac"])(MASKED, config, seed=0, plasticity_period=4)
    agent.begin_task(None, 12)
    assert "dormant_share" in learn(agent, 12)
    states = next(agent.sample_states(1, 16))
    forgotten = states | {"state": 0 * states["state"]}
    assert not torch.equal(agent.distribution(states).logits, agent.distribution(forgotten).logits)


def test_an_old_head_that_explores_a_new_task_carries_the_state():
    config = make_agent("discrete-sac", MASKED, **SMALL).config
    agent = ClonEx.on(ALGORITHMS["discrete-sac"])(MASKED, config, seed=0, memory_states=8, memory_batch_size=8)
    agent.begin_task(None, 12)
    learn(agent, 12)
    agent.end_task()
    agent.begin_task(MASKED, 12)
    learn(agent, 24)
    batch = agent.data.sample(64)
    assert agent.explorer == 0 and torch.equal(batch["state"].any(1), batch["obs"][:, 0] == 0)


def test_a_sequence_has_one_priority():
    assert sequence_priorities(torch.tensor([0.0, 10, 2, 2]), 2).tolist() == [9.5, 9.5, 2, 2]


def test_settings_that_were_left_alone_fit_the_memory(tmp_path):
    def config_of(**changes):
        networks = changes.pop("networks", None)
        return PPO("CartPole-v1", rl.preset("ppo", "popgym-RepeatFirstEasy-v0", **changes), networks=networks).config

    assert config_of(memory="transformer").memory_window > 50 and config_of().memory_window == PPOConfig().memory_window
    assert config_of(memory=None).memory_size == PPOConfig().memory_size != config_of().memory_size
    assert config_of(networks=Networks(memory=Trace)).memory == "custom"
    assert DQN("CartPole-v1", DQNConfig(memory="gru", sequence_length=10)).config.batch_size == 160
    rl.save(make_agent("dqn", MASKED, **OWN), tmp_path)
    with pytest.raises(UsageError, match="your own memory"):
        rl.load_policy(tmp_path)
    assert rl.load_policy(tmp_path, networks=OWN["networks"]).state_shape == (7,)


def test_what_cannot_have_memory_says_why():
    class OwnAct(DQN):
        def act(self, obs, action_mask=None):
            return super().act(obs, action_mask)

    dqn, demos = partial(make_agent, "dqn", gym.make("CartPole-v1"), num_envs=1), at_random(Counter())
    huge = TRANSFORMER | {"memory_window": 60_000}
    for make, cause in [
        (lambda: offline_agent("iql", Counter, demos, memory="gru"), "IQL can't have memory, because"),
        (lambda: ALGORITHMS["sac"](Counter, rl.preset("sac", "", memory="gru"), demos=demos), "clone them with bc"),
        (lambda: make_agent("dqn", toys.BitFlipping, hindsight="final", **SMALL), "other goals"),
        (lambda: dqn(memory="gru"), "multiple of sequence_length"),
        (lambda: dqn(buffer_size=10**7, **huge), "lower buffer_size"),
        (lambda: make_agent("ppo", MASKED, rollout_length=10**7, **huge).require_room_to_learn(), "memory's sizes"),
        (lambda: dqn(burn_in=1), "burn_in needs memory"),
        (lambda: dqn(previous_action=True), "previous_action needs memory"),
        (lambda: dqn(memory_window=3, **SMALL), 'memory_window needs memory="transformer"'),
        (lambda: dqn(memory="custom"), r"Networks\(memory="),
        (lambda: dqn(**OWN | {"memory": "gru"}), "leave out one of them"),
        (lambda: dqn(networks=Networks(memory=Trace(4, 64))), "not a module"),
        (lambda: dqn(**SMALL).policy.features(torch.zeros(1, 4)), "policy.recall"),
        (lambda: OwnAct("CartPole-v1", DQNConfig(memory="gru")), "takes no state"),
    ]:
        with pytest.raises(UsageError, match=cause):
            make()


def changed_trace(**methods):
    return type("Changed", (Trace,), methods)


def from_zeros(self, inputs, state, starts):
    outputs, state = [], torch.zeros_like(state)
    for step, begins in zip(inputs.unbind(1), starts.unbind(1), strict=True):
        output, state = self(step, state * ~begins[:, None])
        outputs.append(output)
    return torch.stack(outputs, 1), state


def with_hidden_state(self, inputs, state):
    self.calls = getattr(self, "calls", 0) + 1
    return Trace.forward(self, inputs, state + self.calls)


class Delay(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.linear, self.state_size = nn.Linear(2 * inputs, size), np.int64(inputs)

    def forward(self, inputs, state):
        return self.linear(torch.cat([inputs, state], dim=1)), inputs


@pytest.mark.parametrize(
    ("memory", "cause"),
    [
        ("gru", "Ours are a setting"),
        (changed_trace(unroll=from_zeros), "from the state that it is given"),
        (changed_trace(forward=with_hidden_state), "keep nothing in the module"),
        (changed_trace(forward=lambda self, x, h: Trace.forward(self, x.cumsum(0), h)), "don't mix the rows"),
        (changed_trace(forward=lambda self, x, h: (self.embedding(x).squeeze(), h)), "for a batch of 1"),
        (changed_trace(forward=lambda self, x, h: (h.add_(self.embedding(x)), h)), "in place"),
        (changed_trace(forward=lambda self, x, h: (self.embedding(x), h.double())), "float32"),
        (changed_trace(forward=lambda self, x, h: (self.embedding(x) / h, h)), "finite"),
    ],
)
def test_a_module_that_would_go_wrong_later_is_refused_at_once(memory, cause):
    with pytest.raises(UsageError, match=cause):
        make_agent("sac", env_for("sac"), **OWN | {"networks": Networks(memory=memory)})


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_state_may_follow_the_inputs_unless_the_critic_has_more(algo):
    env = env_for(algo, spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(2)))
    make = partial(make_agent, algo, env, **OWN | {"networks": Networks(memory=Delay)})
    assert np.isfinite(learn(make(), 12)["critic_loss"])
    with pytest.raises(UsageError, match="the same state_size"):
        make(critic_only=("a",))


def test_a_subclasss_act_needs_no_mask():
    class OwnAct(DQN):
        def act(self, obs, state=None):
            return super().act(obs, state=state)

    agent = OwnAct("CartPole-v1", DQNConfig(learning_starts=5, **SMALL), seed=0)
    agent.collect()
    assert agent.data.sample(8)["state"].any()
