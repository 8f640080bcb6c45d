"""What only a real GPU can show. With --broad, every case is compiled, at about a minute each."""

import shutil
from functools import partial

import pytest
import torch
from gymnasium import spaces

import rl
from rl.algos.sac import SAC
from rl.run.algorithms import ALGORITHMS
from tests.algos import toys
from tests.algos.test_contract import env_for, every_algorithm, same_weights
from tests.algos.test_learning import BOX, quick_agent
from tests.algos.toys import learn, make_agent, score
from tests.compiling.test_agreement import CASES, FALLING, compare, is_compiled
from tests.continual import test_commands as sequences
from tests.run import support

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DOT = "tests.algos.toys:FindTheDot"
ROLLOUT = "--rollout-length", 8, "--batch-size", 8, "--epochs", 2
REPLAY = "--learning-starts", 16, "--batch-size", 8, "--buffer-size", 60, "--gradient-steps", 1
RUNS = {
    "images": ("ppo", DOT, *ROLLOUT, "--bfloat16", "auto"),
    "memory": ("ppo", "CartPole-v1", *ROLLOUT, "--memory", "lstm", "--sequence-length", 4, "--norm-obs"),
    "workers": ("ppo", "Pendulum-v1", *ROLLOUT, "--workers", 2, "--norm-rewards"),
    "priorities": ("dqn", DOT, *REPLAY, "--priority-alpha", 0.6, "--n-step", 3),
    "discrete-sac": ("discrete-sac", DOT, *REPLAY),
    **{algo: (algo, "Pendulum-v1", *REPLAY) for algo in toys.CONTINUOUS if algo not in toys.ON_POLICY},
    "compiled ppo": ("ppo", "CartPole-v1", *ROLLOUT, "--compile"),
    "compiled images": ("discrete-sac", DOT, *REPLAY, "--compile"),
}


def on_the_gpu(agent, env):
    return type(agent)(env, agent.config, seed=0, device="cuda", networks=agent.networks)


@every_algorithm
@pytest.mark.filterwarnings("ignore:the agent was saved on another kind of device")
def test_each_algorithm_learns_and_its_policy_plays_on_the_cpu(algo):
    env = partial(toys.Echo, BOX if algo in toys.CONTINUOUS else spaces.Discrete(3))
    agent = on_the_gpu(quick_agent(algo, env), env)
    learn(agent, 2500)
    rl.save(agent, "saved")
    assert score(env, agent) > 0.85
    assert score(env, rl.load("saved", env, device="cpu")) == pytest.approx(score(env, agent), abs=0.01)


@pytest.mark.parametrize("run", RUNS)
def test_a_resume_is_exact(run, command, monkeypatch, tmp_path):
    for variable in "RL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
        monkeypatch.setenv(variable, str(tmp_path / "cache" / variable))
    algo, env, *flags = RUNS[run]
    start = "train", algo, env, *flags, "--num-envs", 2, "--log-period", 16, "--device", "cuda", "--no-progress"
    assert "not compiled" not in command(*start, "--steps", 128, "--out", "whole").err
    command(*start, "--steps", 64, "--out", "parts")
    assert not support.same_weights("parts", "whole")
    shutil.rmtree("cache", ignore_errors=True)
    assert support.in_new_process(support.run_command, "resume", "parts", "--steps", 128, "--env", env) == 0
    assert support.same_weights("parts", "whole")
    assert support.episode_log("parts") == support.episode_log("whole")


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_run_goes_on_with_another_device(algo, first, second, command):
    flags = "--num-envs", 2, "--no-progress", *(ROLLOUT if algo == "ppo" else REPLAY)
    command("train", algo, "Pendulum-v1", *flags, "--steps", 32, "--device", first, "--out", "run")
    before = rl.load_policy("run")
    assert "64 steps" in command("resume", "run", "--steps", 64, "--device", second).out
    assert not support.same_weights(before, "run")


@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_agrees_with_eager_steps(case, request):
    if case not in ("ppo options", "sac options") and not request.config.getoption("broad"):
        pytest.skip("needs --broad")
    algo, env, changes = CASES[case]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        agent, said = compare(
            lambda compile: on_the_gpu(make_agent(algo, env, compile=compile, **{"lr": FALLING} | changes), env)
        )
        assert "native_dropout" in said[0] if "dropout" in case else is_compiled(agent, said), said
        rl.save(agent, "saved")
        resumed, steps = rl.load("saved", env, device="cuda", networks=changes.get("networks")), agent.steps + 20
        assert learn(resumed, steps) == learn(agent, steps) and same_weights(resumed, agent)


@pytest.mark.parametrize(
    ("term", "warning"),
    [
        (lambda self, x: x * (torch.tensor([1.0, 2.0], device=x.device) * self.steps / 50).sum(), None),
        (lambda self, x: x * torch.tensor(0.5) * torch.tensor([1.0, 2.0]).to(x.device).sum(), None),
        (lambda self, x: x * self.on_the_cpu, "not on cuda"),
        (lambda self, x: x * torch.randn(()), "not on cuda"),
    ],
)
def test_a_loss_with_values_from_the_host_agrees_with_eager_steps(term, warning):
    class Extended(SAC):
        def build(self, architecture):
            super().build(architecture)
            self.on_the_cpu = torch.ones(())

        def critic_loss(self, *arguments):
            return term(self, super().critic_loss(*arguments))

    def make(compile):
        return Extended("Pendulum-v1", make_agent("sac", "Pendulum-v1", compile=compile).config, seed=0, device="cuda")

    agent, said = compare(make, between=lambda agent, update: agent.on_the_cpu.fill_(update + 1))
    assert warning in said[0] if warning else is_compiled(agent, said), said


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("compile", [False, True])
def test_learning_in_the_background(algo, compile):
    env = env_for(algo)
    agent = on_the_gpu(make_agent(algo, env, compile=compile), env)
    untrained, updates = ALGORITHMS[algo](env, agent.config, seed=0, device="cuda").policy, 0
    with rl.run.BackgroundLearner(agent) as learner:
        while updates < 10:
            learner.collect()
            updates += bool(learner.update())
    assert not support.same_weights(agent.policy, untrained)
    assert not compile or agent._compiler.compiled_calls > 0


@pytest.mark.parametrize(
    "flags",
    [
        ("ppo", *sequences.PPO, "--method", "packnet", "--capacity", 3),
        ("ppo", *sequences.PPO, "--method", "ewc", "--importance-states", 4),
        ("sac", *sequences.SAC, "--method", "mas", "--importance-states", 4),
        ("sac", *sequences.SAC, "--method", "clonex", "--memory-states", 16, "--memory-batch-size", 8),
    ],
)
def test_a_sequence_resumes_exactly(flags, command):
    (algo, *flags), tasks = [*flags, *sequences.FEW, "--device", "cuda"], (sequences.FIRST, sequences.SECOND)
    command("sequence", algo, *tasks, sequences.THIRD, "--out", "planned", *flags)
    command("sequence", algo, *tasks, "--out", "added", *flags)
    command("resume", "added", "--tasks", *tasks, sequences.THIRD)
    assert sequences.all_policies("added", 3) == sequences.all_policies("planned", 3)


def test_a_simulator_on_the_gpu_draws_the_agent_there(command):
    env = "examples.torch_simulator:PointMasses", "--env-arg", "num_envs=8", "--env-arg", "device=cuda"
    result = command("train", "ppo", *env, "--rollout-length", 64, "--batch-size", 512, "--steps", 512, "--out", "run")
    assert "the environment runs there" in result.err
    assert "1,024 steps" in command("resume", "run", "--steps", 1024, "--env", *env).out
    assert "over 2 episodes" in command("eval", "run", "--episodes", 2, "--env", *env).out
