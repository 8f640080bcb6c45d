"""The real compiler on two small graphs, and when it may run."""

import os
import subprocess
import sys
import threading
import time
import warnings
from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from torch._subclasses import FakeTensorMode

import rl
from rl.algos import OffPolicyAgent, compilable
from rl.algos.a2c import A2C
from rl.algos.sac import SAC
from rl.compiling import backend, fast_operations
from rl.compiling.graph import Graph, Input, NotCompilable, Slot, substitute
from rl.errors import UsageError
from rl.run import BackgroundLearner
from tests.algos import toys
from tests.algos.test_contract import same_weights
from tests.algos.toys import learn, make_agent
from tests.compiling.test_agreement import FALLING, compare, is_compiled

pytestmark = pytest.mark.usefixtures("gradient_step_alone")
needs_compiler = pytest.mark.skipif(backend.obstacle(torch.device("cpu")), reason="needs a C++ compiler")
RESUME = """
import sys, rl
from tests.compiling.conftest import leave_data_steps_eager
leave_data_steps_eager()
agent = rl.load(sys.argv[1])
while agent.steps < 60:
    agent.collect()
    agent.update()
assert agent._compiler.compiled_calls
rl.save(agent, sys.argv[1])
"""


@needs_compiler
def test_a_compiled_run_agrees_resumes_with_an_empty_cache_and_learns_in_the_background(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_CACHE_DIR", str(tmp_path / "cache"))
    make = partial(
        make_agent, "sac", "Pendulum-v1", hidden=(12,), batch_size=12, lr=FALLING, priority_alpha=0.5, gradient_steps=2
    )
    agent, said = compare(lambda compile: make(compile=compile))
    assert is_compiled(agent, said) and len(list((tmp_path / "cache").iterdir())) == 1
    rl.save(agent, tmp_path / "saved")
    assert {path.suffix for path in (tmp_path / "saved").iterdir()} == {".json", ".safetensors"}
    environment = os.environ | {name: str(tmp_path / name) for name in ("RL_CACHE_DIR",)}
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", RESUME, tmp_path / "saved"], env=environment, check=True
    )
    learn(agent, 60)
    assert same_weights(rl.load(tmp_path / "saved"), agent)

    monkeypatch.setattr(backend, "_build", None)  # from here on, the cache has all that is needed
    other, lines = make(compile=True, lr=1e-4), []
    other._compiler.announce = lines.append
    with BackgroundLearner(other) as learner:
        while other._compiler.compiled_calls < 3:
            learner.collect()
    assert len(lines) == 1 and "from the cache" in lines[0]
    (package,) = (tmp_path / "cache").iterdir()
    ((program, *_),) = agent._compiler._programs.values()
    inputs = [[torch.full(e.shape, 0.5, dtype=e.dtype) for e in program.graph.inputs] for _ in range(2)]
    unlocked = backend.load_unlocked(package, len(program.graph.outputs))
    torch.testing.assert_close(unlocked(inputs[0]), program.runner(inputs[1]), rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [(5, 1, 20), (20, 4, 20), (2, 20, 20), (20, 20, 1), (20, 20, 20), (128, 128, 128)])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False)])
def test_the_forms_of_a_product(sizes, transposed):
    rows, inner, columns = sizes
    left = torch.randn(inner, rows).t() if transposed[0] else torch.randn(rows, inner)
    right = torch.randn(columns, inner).t() if transposed[1] else torch.randn(inner, columns)
    bias = torch.randn(columns)
    torch.testing.assert_close(fast_operations.affine(bias, left, right), left @ right + bias, atol=1e-4, rtol=1e-4)


def test_the_form_of_tanh_is_right_to_rounding_at_every_scale():
    x = torch.cat([sign * torch.logspace(-20, 3, 5000) for sign in (1, -1)])
    torch.testing.assert_close(fast_operations.tanh(x), x.tanh(), atol=0, rtol=1e-6)


def test_a_graph_with_tensors_on_two_devices_is_refused():
    inputs = [Input(Slot(i), (), (), torch.float32, torch.device(name)) for i, name in enumerate(["cuda:0", "cpu"])]
    with pytest.raises(NotCompilable, match="not on cuda:0"):
        backend.load(Graph(inputs), in_background=False)


def test_a_graph_with_convolutions_can_be_traced_for_cuda_without_cudnn(monkeypatch):
    graphs, cuda = [], torch.device("cuda", 0)
    monkeypatch.setattr(backend, "obstacle", lambda device: None)
    monkeypatch.setattr(backend, "load", lambda graph, _: graphs.append(graph) or graph.run)
    with monkeypatch.context() as recording:
        recording.setattr(torch.Tensor, "is_cuda", True, raising=False)
        learn(make_agent("discrete-sac", toys.FindTheDot, compile=True), 20)
    (graph,) = graphs
    graph.operations = substitute(graph.operations, torch.device, lambda _: cuda)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        outputs = graph.run([torch.empty_strided(e.shape, e.strides, dtype=e.dtype, device=cuda) for e in graph.inputs])
    assert {output.device for output in outputs} == {cuda}


def test_with_no_compiler_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match="needs a C.. compiler.*install .*turn off compile"):
        make_agent("ppo", "CartPole-v1", compile=True)


@pytest.mark.usefixtures("quick_backend")
def test_an_algorithm_gets_compiled_with_one_line():
    class Eager(OffPolicyAgent):
        name, config_class, action_spaces = "eager", SAC.config_class, SAC.action_spaces
        make_policy = SAC.make_policy

        def build(self, architecture):
            self.optimizer = self.make_optimizer(self.policy.parameters())

        def explore(self, features):
            return self.policy.distribution(features).sample(self.generator)

        def update(self):
            for batch in self.batches():
                self.fit(batch)
            return self.report()

        def fit(self, batch):
            self.optimizer.minimize(self.policy.actor(batch["obs"]).square().mean())

    class Mine(Eager):
        fit = compilable(Eager.fit)

    config = make_agent("sac", "Pendulum-v1", compile=True).config
    with pytest.raises(UsageError, match="put @rl.algos.compilable"):
        Eager("Pendulum-v1", config)

    agent = Mine("Pendulum-v1", config)
    learn(agent, 20)
    assert agent._compiler.compiled_calls == agent.updates - 1  # the optimiser makes its state in an eager step


@pytest.mark.usefixtures("quick_backend")
def test_an_update_that_goes_round_the_step_is_pointed_out():
    class Direct(A2C):
        def update(self):
            (batch,) = self.data.sampler()
            self.optimizer.minimize(self.loss(batch, self.policy.evaluate(batch)))
            return self.finish_update()

    with pytest.warns(UserWarning, match="calls no compilable method"):
        learn(Direct("CartPole-v1", make_agent("a2c", "CartPole-v1", compile=True).config), 8)


@pytest.mark.usefixtures("quick_backend")
def test_a_failure_of_the_compiler_is_one_warning_and_a_resume_stays_eager(tmp_path, monkeypatch):
    def fail(graph, in_background):
        raise backend.NotCompilable("the compiler failed")

    agent = make_agent("dqn", "CartPole-v1", compile=True)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="the compiler failed") as caught:
        patch.setattr(backend, "load", fail)
        learn(agent, 20)
    rl.save(agent, tmp_path)
    resumed = rl.load(tmp_path)
    with pytest.warns(UserWarning, match="the compiler failed"):
        assert learn(resumed, 30) == learn(agent, 30)
    assert len(caught) == 1 and resumed._compiler.compiled_calls == 0


@pytest.mark.usefixtures("quick_backend")
@pytest.mark.parametrize("background", [False, True])
def test_compiling_waits_for_the_end_of_a_live_episode(background, monkeypatch):
    class Live(gym.Wrapper):
        metadata = {"live": True}

        def step(self, action):
            time.sleep(0.001)
            return self.env.step(action)

    env, load, seen = Live(toys.AnySpace(spaces.Box(-1, 1, (3,)), spaces.Discrete(2))), backend.load, []
    agent = make_agent("dqn", env, num_envs=None, compile=True)

    def watched(*arguments):
        seen.append((agent.between_episodes, threading.current_thread() is threading.main_thread()))
        return load(*arguments)

    monkeypatch.setattr(backend, "load", watched)
    with warnings.catch_warnings(action="error"):
        learner = BackgroundLearner(agent) if background else agent
        while agent._compiler.compiled_calls < 3:
            learner.collect()
            learner.update()
        learner.close()
    assert seen == [(True, True)]


@pytest.mark.parametrize("has_it", [False, True])
def test_bfloat16_is_chosen_by_the_hardware_and_stored(has_it, tmp_path, monkeypatch):
    monkeypatch.setattr("rl.agent.agent.has_bfloat16", lambda device: has_it)
    assert rl.preset("ppo", "COOM/run_and_gun-v0").bfloat16 == "auto"
    rl.save(make_agent("ppo", toys.FindTheDot, bfloat16="auto"), tmp_path)
    monkeypatch.setattr("rl.agent.agent.has_bfloat16", lambda device: not has_it)
    assert rl.load(tmp_path, toys.FindTheDot).config.bfloat16 is has_it
