"""The CUDA graph's bookkeeping, on a pretend device. tests/gpu has the real one."""

import contextlib

import pytest
import torch

from rl.compiling import backend, compiler
from rl.compiling.cuda_graph import CudaGraph
from rl.compiling.recorder import Recorder
from rl.run.algorithms import ALGORITHMS
from tests.algos.test_contract import env_for, every_algorithm
from tests.algos.toys import make_agent
from tests.pretend_device import PretendDevice


class PretendGraph:
    """Like the real one, it runs nothing while it captures, and then always reads and writes the same tensors."""

    capturing = None

    def replay(self):
        for output, value in zip(self.outputs, self.graph.run(self.inputs), strict=True):
            output.copy_(value)


@contextlib.contextmanager
def capture(cuda_graph, **options):
    PretendGraph.capturing = cuda_graph
    yield
    PretendGraph.capturing = None


def on_the_device(keywords):
    """The pretend device takes its name out of calls before they are recorded."""
    if "device" in keywords:
        keywords["device"] = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def pretend_graphs(monkeypatch):
    def draw(recorder, *arguments, real=Recorder._draw):
        result = real(recorder, *arguments)
        on_the_device(recorder.draws[-1].keywords)
        return result

    def load(graph, in_background):
        for operation in graph.operations:
            on_the_device(operation.kwargs)

        def runner(inputs):
            if (captured := PretendGraph.capturing) is None:
                return graph.run(inputs)
            captured.graph, captured.inputs = graph, inputs
            captured.outputs = [output.clone() for output in graph.run([tensor.clone() for tensor in inputs])]
            return captured.outputs

        return CudaGraph(runner, graph, torch.device("cuda", 0))

    monkeypatch.setattr(backend, "obstacle", lambda device: None)
    monkeypatch.setattr(backend, "load", load)
    monkeypatch.setattr(Recorder, "_draw", draw)
    monkeypatch.setattr(compiler, "FIRST_AUDIT", 1000)
    # Or the pretend device would see the backward pass's calls, in which the real device is the CPU.
    monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", PretendGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())


@every_algorithm
@pytest.mark.filterwarnings("error")
def test_a_captured_step_agrees_with_the_eager_one_and_never_waits(algo, request):
    if algo in ("ddpg", "td3"):  # their acting fetches a tensor where the pretend device can't see it
        request.getfixturevalue("gradient_step_alone")
    results = []
    for compile in False, True:
        config = make_agent(algo, env_for(algo), compile=compile, lr=0.01).config
        with PretendDevice("cuda") as gpu:
            agent = ALGORITHMS[algo](env_for(algo), config, seed=0, device="cuda")
            for _ in range(4):
                agent.collect()
                metrics = agent.update()
            agent.collect()
            batch = next(agent.data.sampler() if algo in ("ppo", "a2c") else agent.batches())
            for _ in range(compiler.COMPARED_STEPS):  # these wait, to be held against eager steps
                agent.take_gradient_step(batch)
            waits = gpu.waits
            for _ in range(3):
                agent.take_gradient_step(batch)
            assert gpu.waits == waits
            results.append((metrics, [parameter.detach().cpu() for parameter in agent.policy.parameters()]))
    assert agent._compiler.compiled_calls >= 3
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
