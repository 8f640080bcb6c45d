"""The nets under the compiler: eager steps, new recordings, and errors from torch's private interfaces."""

import os
import subprocess
import sys
import warnings

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl
from rl.algos import compilable
from rl.algos.dqn import DQN
from rl.algos.ppo import PPO
from rl.compiling import backend, compiler, rewriter
from rl.compiling.cross_checks import copy_of
from rl.nn import Networks
from rl.run import BackgroundLearner
from tests.algos import toys
from tests.algos.test_contract import same_weights
from tests.algos.toys import learn, make_agent
from tests.compiling.conftest import leave_data_steps_eager
from tests.compiling.test_agreement import compare, is_compiled, of_class, with_term

pytestmark = pytest.mark.usefixtures("quick_backend", "gradient_step_alone")


def spoil(monkeypatch, fault):
    """`fault(inputs before, inputs, outputs)` follows each run of a graph."""
    load, runs = backend.load, []

    def load_spoiled(graph, in_background):
        def run(inputs, runner=load(graph, in_background)):  # noqa: B008
            before, outputs = [each.clone() for each in inputs], runner(inputs)
            runs.append(graph)
            fault(before[graph.passed_inputs :], inputs[graph.passed_inputs :], outputs)
            return outputs

        return run

    monkeypatch.setattr(backend, "load", load_spoiled)
    return runs


def crash(*arguments, **keywords):
    raise TypeError("takes other arguments now")


FAULTS = {
    "no update": lambda before, held, outputs: [now.copy_(old) for old, now in zip(before, held, strict=True)],
    "steps 2% too long": lambda before, held, outputs: [n.lerp_(o, -0.02) for o, n in zip(before, held, strict=True)],
    "one NaN": lambda before, held, outputs: held[-1].fill_(torch.nan),
    "a wrong metric": lambda before, held, outputs: outputs[0].mul_(1.1),
    "a wrong gradient": lambda before, held, outputs: outputs[-1].mul_(2),
    "a crash after the update": crash,
}


def assert_ends_like_an_eager_run(cause, algo="sac", env="Pendulum-v1"):
    eager, agent = make_agent(algo, env), make_agent(algo, env, compile=True)
    with pytest.warns(UserWarning, match=cause):
        assert learn(agent, 28) == learn(eager, 28)
    assert same_weights(agent, eager) and not agent._compiler.compiled_calls


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_machine_code_never_takes_a_step(fault, monkeypatch):
    spoil(monkeypatch, FAULTS[fault])
    assert_ends_like_an_eager_run("other arguments" if "crash" in fault else "differs from the eager one")


def test_a_wrong_recording_never_takes_a_step(monkeypatch):
    adam = rewriter._adam
    monkeypatch.setattr(rewriter, "_adam", lambda *args, **options: adam(*args, **options | {"maximize": True}))
    assert_ends_like_an_eager_run("differs from the eager one")


@pytest.mark.parametrize("saved_at", [12, 13, 14])
def test_a_resume_is_exact_on_either_side_of_a_failed_check(saved_at, monkeypatch, tmp_path):
    def start():
        return make_agent("dqn", "CartPole-v1", num_envs=1, gradient_steps=1, compile=True)

    def step_count(held):
        return max(int(each) for each in held if not each.ndim)

    spoil(monkeypatch, lambda before, held, outputs: step_count(held) == 4 and outputs[0].mul_(2))
    with pytest.warns(UserWarning, match="differs from the eager one"):
        learn(whole := start(), 30)
        learn(part := start(), saved_at)
        rl.save(part, tmp_path)
        learn(resumed := rl.load(tmp_path), 30)
    assert whole._compiler.compiled_calls == 2 and same_weights(whole, resumed)
    assert whole._compiler.state_dict() == resumed._compiler.state_dict()


def test_a_near_miss_is_one_eager_step(monkeypatch):
    runs = spoil(monkeypatch, lambda before, held, outputs: len(runs) == 1 and outputs[0].mul_(1.1))
    agent, said = compare(of_class(DQN, "dqn"), updates=6)
    assert is_compiled(agent, said) and agent._compiler.compiled_calls == agent.updates - 2


def test_weights_that_only_noise_moves_are_no_difference():
    layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8))
    agent = make_agent("crossq", "Pendulum-v1", networks=Networks(encoder=layers), compile=True)
    with warnings.catch_warnings(action="error"):
        learn(agent, 40)
    assert [usage.next_check for usage in agent._compiler._usages.values()] == [compiler.FIRST_AUDIT] * 2


def test_a_run_is_checked_again_under_another_torch(monkeypatch, tmp_path):
    learn(agent := make_agent("sac", "Pendulum-v1", compile=True), 20)
    rl.save(agent, tmp_path)
    spoil(monkeypatch, FAULTS["no update"])
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    with pytest.warns(UserWarning) as caught:
        learn(resumed := rl.load(tmp_path), 24)
    assert "with torch 9.0.0" in str(caught[-1].message) and not resumed._compiler.compiled_calls


def test_checks_that_pass_change_no_bit(monkeypatch):
    def train():
        agent = make_agent("sac", "Pendulum-v1", compile=True, priority_alpha=0.5)
        return agent, learn(agent, 50)

    checked, metrics = train()
    monkeypatch.setattr(compiler, "require_same_as_eager", lambda *arguments: None)
    monkeypatch.setattr(compiler, "require_same_recording", lambda *arguments: None)
    unchecked, others = train()
    assert checked._compiler.compiled_calls > compiler.FIRST_AUDIT
    assert metrics == others and same_weights(checked, unchecked)


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._DisableTorchDispatch",
        "torch._C._aoti.AOTIModelPackageLoader",
        "torch._ops.OpOverloadPacket",
        "rl.compiling.recorder.Recorder.__torch_dispatch__",
        "rl.compiling.rewriter._adam",
    ],
)
def test_a_changed_private_interface_is_one_warning(name, monkeypatch, tmp_path):
    monkeypatch.undo()  # for the real loader
    leave_data_steps_eager(monkeypatch.setattr)
    monkeypatch.setenv("RL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backend, "obstacle", lambda device: None)
    monkeypatch.setattr(backend, "_build", lambda graph, path: None)
    monkeypatch.setattr(name, crash)
    assert_ends_like_an_eager_run("raised TypeError")


MISSING_AT_IMPORT = """
import torch, torch._dynamo, torch.utils._python_dispatch as private
del private.TorchDispatchMode
from rl.algos.ppo import PPO, PPOConfig
agent = PPO("CartPole-v1", PPOConfig(rollout_length=8, batch_size=8, epochs=2, compile=True))
agent.collect()
agent.update()
"""


def test_a_private_name_that_is_gone_does_not_stop_the_import():
    environment = os.environ | {"CXX": sys.executable}
    result = subprocess.run([sys.executable, "-c", MISSING_AT_IMPORT], env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "raised ImportError" in result.stderr, result.stderr


def test_a_compiler_that_dies_at_its_start_is_reported_with_its_own_words(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setattr(backend, "obstacle", lambda device: None)
    monkeypatch.setenv("RL_CACHE_DIR", str(tmp_path))
    (tmp_path / "torch.py").write_text("raise ImportError('no such interface')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert_ends_like_an_eager_run("the compiler failed .ImportError: no such interface")


def hiding(use):
    """A DQN whose step reads torch's own state, which no guard looks at."""

    class Hiding(DQN):
        def take_gradient_step(self, batch):
            use(self, batch, torch.hidden)
            return super().take_gradient_step(batch)

    return Hiding


HIDDEN_USES = {
    "a constant": lambda self, batch, hidden: batch["reward"].mul_(hidden),
    "an input": lambda self, batch, hidden: batch["reward"].mul_(self.current(float(hidden))),
    "a metric": lambda self, batch, hidden: self.record(hidden=hidden),
    "a draw": lambda self, batch, hidden: batch["reward"].normal_(hidden),
    "a held tensor": lambda self, batch, hidden: batch["reward"].mul_(self.pair[hidden - 1]),
    "a branch": lambda self, batch, hidden: hidden == 1 or float(batch["reward"].sum()),
}


@pytest.mark.parametrize("use", HIDDEN_USES)
def test_a_graph_that_has_gone_stale_is_dropped_at_the_next_audit(use, monkeypatch):
    monkeypatch.setattr(torch, "hidden", 1, raising=False)
    agent = of_class(hiding(HIDDEN_USES[use]), "dqn")(True)
    agent.pair = torch.ones(()), torch.zeros(())
    learn(agent, 20)
    torch.hidden = 2
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="a new recording differs"):
        learn(agent, 50)
    assert agent._compiler.compiled_calls == compiler.FIRST_AUDIT


def test_audits_come_at_fixed_counts_of_each_graph_across_a_resume(monkeypatch, tmp_path):
    counts, audit = [], compiler.require_same_recording
    monkeypatch.setattr(compiler, "FIRST_AUDIT", 4)
    monkeypatch.setattr(compiler, "AUDIT_PERIOD", 12)
    monkeypatch.setattr(
        compiler, "require_same_recording", lambda p, new: counts.append(p.usage.calls) or audit(p, new)
    )
    agent = make_agent("td3", "Pendulum-v1", gradient_steps=2, compile=True)
    learn(agent, 30)
    rl.save(agent, tmp_path)
    with warnings.catch_warnings(action="error"):
        learn(rl.load(tmp_path), 76)
    assert counts == [4, 4, 16, 16, 28, 28]  # with the actor's step, and without


class Live(gym.Wrapper):
    metadata = {"live": True}


@pytest.mark.parametrize("background", [False, True])
def test_an_audit_waits_for_the_end_of_a_live_episode(background, monkeypatch):
    monkeypatch.setattr(torch, "hidden", 1, raising=False)
    env = Live(toys.AnySpace(spaces.Box(-1, 1, (3,)), spaces.Discrete(2)))
    agent = of_class(hiding(HIDDEN_USES["a constant"]), "dqn", env, num_envs=None)(True)
    seen, audit = [], compiler.require_same_recording

    def watched(*arguments):
        seen.append(agent.between_episodes)
        torch.hidden = len(seen)  # the first passes
        audit(*arguments)

    monkeypatch.setattr(compiler, "require_same_recording", watched)
    monkeypatch.setattr(compiler, "AUDIT_PERIOD", 3)
    monkeypatch.setattr(agent._compiler, "_must_wait", lambda: agent._compiler.compiled_calls > 0)
    with warnings.catch_warnings(action="ignore"):
        learner = BackgroundLearner(agent) if background else agent
        while not agent._compiler._refusals:
            learner.collect()
            learner.update()
        learner.close()
    assert seen == [True, True] and "a new recording differs" in str(agent._compiler._refusals)


def test_a_background_learner_never_uses_wrong_machine_code(monkeypatch):
    spoil(monkeypatch, FAULTS["no update"])
    agent = make_agent("sac", "Pendulum-v1", compile=True)
    with warnings.catch_warnings(action="ignore"), BackgroundLearner(agent) as learner:
        while not agent._compiler._refusals:
            learner.collect()
    assert "differs from the eager" in str(agent._compiler._refusals) and not agent._compiler.compiled_calls


@pytest.mark.parametrize("view", [lambda x: x[1:, ::2], lambda x: x[1].expand(3, 4), torch.t, lambda x: x[:0]])
def test_a_copy_of_an_argument_keeps_its_strides(view):
    tensor = view(torch.arange(12.0).view(3, 4))
    (copy,) = copy_of([tensor])
    assert torch.equal(copy, tensor) and copy.stride() == tensor.stride()
    assert not copy.numel() or copy.data_ptr() != tensor.data_ptr()


def test_a_result_whose_gradient_is_used_keeps_it():
    class Split(PPO):
        @compilable
        def part(self, batch):
            return self.policy.evaluate(batch).value.mean()

        def update(self):
            for batch in self.batches():
                self.optimizer.minimize(self.loss(batch, self.policy.evaluate(batch)) + 100 * self.part(batch))
            return self.finish_update()

    _, (warning,) = compare(of_class(Split, "ppo", lr=0.01))
    assert "carries a gradient" in warning


def test_a_loss_may_be_returned_after_its_step():
    class Returning(DQN):
        def take_gradient_step(self, batch):
            self.optimizer.minimize(loss := sum(each.square().sum() for each in self.policy.parameters()))
            return loss

    assert is_compiled(*compare(of_class(Returning, "dqn")))


def test_a_metric_is_the_value_at_the_time_of_recording(monkeypatch):
    assert is_compiled(
        *with_term(lambda self, batch, x: self.record(bias=self.policy.critic.head[0].bias) or x, monkeypatch)
    )


@pytest.mark.parametrize("compile", [False, True])
def test_a_distribution_checks_its_arguments(compile):
    class Invalid(PPO):
        def loss(self, batch, evaluation):
            chance = evaluation.value.sigmoid() + (self.steps > 64)
            return super().loss(batch, evaluation) + torch.distributions.Bernoulli(chance).mean.sum()

    learn(agent := of_class(Invalid, "ppo")(compile), 64)
    assert not compile or is_compiled(agent, agent._compiler._refusals)
    with pytest.raises(ValueError, match="invalid"):
        learn(agent, 80)


WRAPPINGS = {
    "policy": lambda agent, wrap: setattr(agent, "policy", wrap(agent.policy)),
    "part": lambda agent, wrap: setattr(agent.policy, "actor", wrap(agent.policy.actor)),
    "in place": lambda agent, wrap: agent.policy.critic.compile(backend="eager"),
    "step": lambda agent, wrap: setattr(agent, "take_gradient_step", wrap(agent.take_gradient_step)),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_torch_compile_in_mid_run_changes_no_result(wrapping):
    def between(agent, update):
        if update == 2 and agent._compiler:
            WRAPPINGS[wrapping](agent, lambda part: torch.compile(part, backend="eager"))

    _, said = compare(of_class(PPO, "ppo", lr=0.01), between=between)
    assert all("under torch.compile" in each for each in said if "not compiled" in each)
