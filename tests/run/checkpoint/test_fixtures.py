"""Run folders that an earlier version wrote. They must load for good: never write them again."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import rl
from rl.common.tree import named_leaves
from rl.run import Evaluator
from rl.run.algorithms import ALGORITHMS
from rl.run.run_folder import read_run
from tests.run.support import episode_log, metric_rows, same_weights

OWN_TESTS = "data/collector/", "data/replay/buffer/"
FIXTURES = sorted((Path(__file__).parents[2] / "fixtures").glob("format-*"))


def tensors_of(checkpoint):
    found = {}
    for path in Path(checkpoint).glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            found |= {(path.name, key): file.get_tensor(key).tolist() for key in file.keys()}  # noqa: SIM118
    return found


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def env_id(request):
    """Copies an old run to ./run."""
    shutil.copytree(request.param, "run")
    return read_run(Path("run"))["env"]["id"]


def test_every_algorithm_has_an_old_run():
    assert {read_run(path)["algo"] for path in FIXTURES} == set(ALGORITHMS)


def test_an_old_run_loads_whole(env_id):
    """Names may have changed, but no values. On another CPU an episode may not replay, and a new one starts."""
    rl.save(rl.load("run", env_id), "again")
    stored, again = tensors_of("run/checkpoints/0000000064"), list(tensors_of("again").values())
    kept = {key: value for (_, key), value in stored.items() if not key.startswith(OWN_TESTS)}
    lost = [key for key, value in kept.items() if value not in again and np.any(value)]  # unused moments were zeros
    assert 0 < len(kept) < len(stored) and not lost


def test_an_old_buffer_gives_the_transitions_that_its_own_release_read(env_id, request):
    """The digests are of what release 2 sampled from formats 1 and 2, and release 3 from format 3."""
    digests = json.loads((FIXTURES[0].parent / "replay_digests.json").read_text())
    data = rl.load("run", env_id).data
    name = request.node.callspec.id
    assert name in digests or not hasattr(data, "buffer")
    if name in digests:
        batch = sorted(named_leaves(data.buffer.sample(1000, rng=np.random.default_rng(0))).items())
        assert hashlib.sha256(b"".join(leaf.tobytes() for _, leaf in batch)).hexdigest() == digests[name]


def test_an_old_run_acts_as_it_did_and_trains_on(command, env_id):
    agent, episodes, last_row = rl.load("run", env_id), episode_log("run"), metric_rows("run")[-1]
    assert agent.steps == 64 and same_weights("run", agent.policy)
    if hasattr(agent.data, "buffer"):
        assert len(agent.data.buffer) == 64
    score = Evaluator(agent, agent.env.source).evaluate()["eval_reward"]
    assert score == pytest.approx(float(last_row["eval_reward"]), rel=1e-4)

    assert "128 steps" in command("resume", "run", "--steps", 128, "--env", env_id).out
    assert not same_weights("run", agent.policy)
    assert episode_log("run")[: len(episodes)] == episodes != episode_log("run")


def test_format_2_keeps_what_was_done_in_mid_run():
    agent = rl.load(FIXTURES[0].with_name("format-2-ppo"))
    assert type(agent.optimizer).__name__ == "SGD" and not agent.policy.critic.head[0].weight.requires_grad
    assert type(agent.policy.actor.head[1]).__name__ == "ELU"
    assert agent.history.maxlen == 3 and agent.history[0]["task"] == "first"
