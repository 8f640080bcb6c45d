import ast
import socket
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rl.envs.torcs  # noqa: F401
from tests.envs.torcs.fake_server import FakeServer
from tests.envs.waiting import PATIENT

_LINES = [line.split(" ", 2) for line in Path(__file__).with_name("exchange.txt").read_text().splitlines()[1:]]
RECORDED = [(sender, ast.literal_eval(datagram)) for _, sender, datagram in _LINES]
COUNTDOWN, RACING, _, FINISHED = (datagram for _, datagram in RECORDED if datagram.startswith(b"(angle"))


def free_port():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def follow_the_road(obs):
    return [3 * obs[0] - 0.6 * obs[1]]


def drive(env, policy=follow_the_road):
    """One episode's steps."""
    obs, _ = env.reset()
    steps = []
    while not steps or not any(steps[-1][2:4]):
        steps.append(env.step(np.array(policy(obs), np.float32)))
        obs = steps[-1][0]
    return steps


@pytest.fixture
def make():
    with ExitStack() as stack:
        yield lambda **kwargs: stack.enter_context(
            gym.make("Torcs-v0", **{"timeout": PATIENT, "connect_timeout": PATIENT, **kwargs})
        )


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda **kwargs: stack.enter_context(FakeServer(**{"patience": PATIENT, **kwargs}))
