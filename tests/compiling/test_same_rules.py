"""The library's code is read like a user's, so an edit in a clone is followed."""

import inspect
import random
import sys
import textwrap

import pytest
import torch

import rl
from rl.agent.on_policy import OnPolicyAgent
from rl.agent.subclassing import wrap_methods
from rl.algos.ppo import PPO
from rl.compiling.bytecode import digest_of_code
from rl.compiling.watch import Watch
from rl.nn.actor_critic import ActorCritic
from tests.algos.test_contract import env_for
from tests.algos.toys import learn, make_agent
from tests.compiling.test_agreement import compare, is_compiled, of_class, with_term

pytestmark = pytest.mark.usefixtures("quick_backend")


def edit(monkeypatch, owner, name, first_line, **new_globals):
    """Puts a line at the start of one of the library's functions, in its own module."""
    function = inspect.unwrap(vars(owner)[name])
    scope, lines = function.__globals__, textwrap.dedent(inspect.getsource(function)).splitlines()
    for key, value in new_globals.items():
        monkeypatch.setitem(scope, key, value)
    lines.insert(next(i for i, line in enumerate(lines) if line.endswith(":")) + 1, f"    {first_line}")
    exec("\n".join(lines), scope, made := {})
    monkeypatch.setattr(owner, name, made[name])
    if name == "update":
        wrap_methods(owner)


SCALED = "batch['advantage'] = batch['advantage'] * "


@pytest.mark.parametrize(
    ("owner", "name", "line", "cause"),
    [
        (PPO, "loss", SCALED + "random.random()", "uses random"),
        (PPO, "loss", SCALED + "draw()", "uses draw"),
        (PPO, "loss", "print(end='')", "uses print"),
        (sys.modules[PPO.__module__], "value_loss", "target = target * draw()", "uses draw"),
        (ActorCritic, "evaluate", "draw()", "uses draw"),
    ],
)
def test_what_a_graph_cannot_do_runs_eagerly_in_the_library_too(owner, name, line, cause, monkeypatch):
    edit(monkeypatch, owner, name, line, random=random, draw=random.random)
    _, (warning,) = compare(of_class(PPO, "ppo", lr=0.01))
    assert cause in warning


def test_the_librarys_globals_are_followed(monkeypatch):
    edit(monkeypatch, PPO, "loss", SCALED + "SCALE * TABLE['sign']", SCALE=1.0, TABLE=(table := {}))

    def between(agent, update):
        table["sign"], sys.modules[PPO.__module__].SCALE = (-1.0) ** update, 1.0 + update

    assert is_compiled(*compare(of_class(PPO, "ppo", lr=0.01), between=between))


@pytest.mark.parametrize(
    ("owner", "name", "line"),
    [
        (PPO, "_moved_too_far", "self.policy.critic.requires_grad_(random.random() < 0.5)"),
        (OnPolicyAgent, "act", "self.policy.actor.head[1] = LAYERS[random.random() < 0.5]"),
    ],
)
def test_a_change_between_two_steps_is_followed(owner, name, line, monkeypatch):
    edit(monkeypatch, owner, name, line, random=random, LAYERS=[torch.nn.Tanh(), torch.nn.Softplus()])

    def make(compile):
        agent = of_class(PPO, "ppo", "Pendulum-v1", lr=0.01, epochs=2)(compile)
        agent.optimizer.minimize(sum(0 * each.sum() for each in agent.policy.parameters()))
        return agent

    assert is_compiled(*compare(make, updates=2))


@pytest.mark.parametrize(("algo", "wanted"), [("ppo", 2), ("dqn", 3), ("sac", 3)])
def test_unedited_code_checks_its_networks_once_in_a_rollout_and_once_in_an_update(algo, wanted, monkeypatch):
    monkeypatch.setattr("rl.compiling.compiler.FIRST_AUDIT", 1000)
    agent = make_agent(algo, env_for(algo), compile=True, **{} if algo == "ppo" else {"gradient_steps": 5})
    learn(agent, 32)
    checks, holds, calls = [], Watch.holds, agent._compiler.compiled_calls
    monkeypatch.setattr(Watch, "holds", lambda watch: checks.append(watch) or holds(watch))
    agent.collect()
    agent.update()
    assert agent._compiler.compiled_calls >= calls + 5
    assert len(checks) == wanted, "if the new code can't change a network, add its names to HARMLESS"


def test_a_saved_refusal_ends_with_an_edit_to_the_library(monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="uses print"):
        edit(patch, sys.modules[PPO.__module__], "value_loss", "print(end='')")
        agent = make_agent("ppo", "CartPole-v1", compile=True)
        learn(agent, 16)
        rl.save(agent, tmp_path)
        assert rl.load(tmp_path)._compiler._refusals
    assert not rl.load(tmp_path)._compiler._refusals


def test_using_an_optimiser_does_not_change_the_digest_of_code():
    class Own(torch.optim.SGD):
        def step(self):
            return 1

    before = digest_of_code(Own)
    Own([torch.zeros(1)])
    assert digest_of_code(Own) == before


def test_a_function_that_never_runs_may_do_anything(monkeypatch):
    def debug(x):
        print(x, random.random())

    assert is_compiled(*with_term(lambda self, batch, x: debug(x) if self.mode == "debug" else x, monkeypatch))


def test_a_step_cannot_catch_its_refusal_and_go_on(monkeypatch):
    def draw():
        return random.random()

    def term(self, batch, x):
        try:
            return x * draw()
        except Exception:
            return x * draw()

    _, (warning,) = with_term(term, monkeypatch)
    assert "uses random" in warning


def test_an_attribute_that_is_looked_up_in_vars_is_followed(monkeypatch):
    assert is_compiled(*with_term(lambda self, batch, x: x * vars(self)["be" + self.suffix], monkeypatch))


def test_an_attribute_that_is_only_listed_by_vars_is_not_taken_for_a_constant(monkeypatch):
    def term(self, batch, x):
        return x * len([each for each in vars(self).values() if isinstance(each, str) and each == "on"])

    _, (warning,) = with_term(term, monkeypatch)
    assert "through vars" in warning


def test_a_debuggers_tracer_is_put_back():
    before, tracer = sys.gettrace(), lambda *event: None
    sys.settrace(tracer)
    try:
        learn(agent := make_agent("a2c", "CartPole-v1", compile=True), 16)
        assert sys.gettrace() is tracer and agent._compiler.compiled_calls
    finally:
        sys.settrace(before)
