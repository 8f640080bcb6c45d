"""Two ranks in real processes, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rl
from rl.run import launch
from tests.run.support import (
    PATIENCE,
    TINY_PPO,
    Hooked,
    Walk,
    checkpoint_steps,
    episode_log,
    run_command,
    same_weights,
    started,
    status_of,
    tiny,
    train,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def as_rank(rank, port, function, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    if function is run_command:
        run_command(*args)
    with launch.process_group("cpu"):
        torch.save(function(*args), f"rank{rank}.pt")


def two_ranks(function, *args):
    """Their statuses. The environment is what torchrun would set."""
    port = free_port()
    with (
        started(as_rank, 0, port, function, args, log="log0") as first,
        started(as_rank, 1, port, function, args, log="log1") as second,
    ):
        return status_of(first), status_of(second)


def results_of(function, *args):
    assert two_ranks(function, *args) == (0, 0), Path("log0").read_text() + Path("log1").read_text()
    return [torch.load(f"rank{rank}.pt") for rank in range(2)]


def learned(agent):
    state = agent.state_dict()
    return {name: state[name] for name in state if name.endswith(("policy", "critics", "optimizer", "actor"))}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


ONE_BATCH = {"ppo": {"batch_size": 64, "max_grad_norm": None}, "ddpg": {"gradient_steps": 1}}


def one_update(algo):
    agent = tiny(algo, distributed=True, norm_obs=True, **ONE_BATCH[algo])
    agent.collect()
    if algo == "ppo":
        batch = dict(agent.data.storage.batch)
        seen = batch["obs"]
    else:
        batch, seen = agent.data.sample(8), torch.cat(list(agent.data.new_observations()))
        use_batch(agent, batch, seen)
    agent.update()
    return {"batch": batch, "seen": seen, "learned": learned(agent)}


def use_batch(agent, batch, seen):
    if agent.name == "ppo":
        agent.collect()
        agent.data.storage.batch.update(batch)
        agent.data.sampler = lambda: [batch]
    else:
        agent.data.sample, agent.data.new_observations = lambda *_, **__: dict(batch), lambda **_: [seen]


@pytest.mark.parametrize("algo", ONE_BATCH)
def test_the_ranks_update_is_one_processs_on_the_joined_batch(algo):
    first, second = results_of(one_update, algo)
    assert not torch.equal(first["seen"], second["seen"])
    assert_identical(first["learned"], second["learned"])

    joined = {name: torch.cat([first["batch"][name], second["batch"][name]]) for name in first["batch"]}
    alone = tiny(algo, norm_obs=True, **ONE_BATCH[algo])
    use_batch(alone, joined, torch.cat([first["seen"], second["seen"]]))
    alone.update()
    torch.testing.assert_close(first["learned"], learned(alone), rtol=1e-4, atol=1e-6)
    if algo == "ppo":
        assert torch.std_mean(joined["advantage"], correction=0) == pytest.approx((1, 0), abs=1e-5)
        assert first["batch"]["advantage"].mean().abs() > 1e-3


def stop_early():
    settings = {"norm_obs": True, "norm_rewards": True, "epochs": 20, "lr": 0.02, "target_kl": 0.01, "gamma": 0.1}
    agent = tiny(env=Walk, distributed=True, **settings)
    train(agent, 20_000, "run", eval_period=64, target_reward=7)
    return {"steps": agent.steps, "returns": agent.data.return_norm.state_dict(), **learned(agent)}


def test_normalisers_and_early_stops_are_agreed():
    first, second = results_of(stop_early)
    assert_identical(first, second)
    assert first["returns"]["count"] == first["steps"] == checkpoint_steps("run")[-1] < 20_000
    assert 0 < first["optimizer"]["state"][0]["step"] < 20 * first["steps"] / 16


def signal_one_rank():
    def hook(env):
        if env.steps == 20 and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    train(tiny(env=Hooked(hook), distributed=True), 10**9, "run")


def test_a_signal_to_one_rank_stops_and_saves_both():
    assert two_ranks(signal_one_rank) == (0, 0)
    assert checkpoint_steps("run") == [0, 48]


def train_off_policy(out, steps):
    agent = rl.load(out, distributed=True) if Path(out).exists() else tiny("sac", distributed=True, norm_obs=True)
    train(agent, steps, out)
    return learned(agent)


def test_an_off_policy_run_resumes_exactly():
    unbroken = results_of(train_off_policy, "unbroken", 40)
    results_of(train_off_policy, "run", 24)
    for other in unbroken[1], *results_of(train_off_policy, "run", 40):
        assert_identical(unbroken[0], other)


def resume_flashsac():
    agent = tiny("flashsac", distributed=True, gradient_steps=1)
    train(agent, 20, "run")
    resumed = rl.load("run", distributed=True)
    for each in agent, resumed:
        train(each, 28)
    assert_identical(learned(agent), learned(resumed))
    return {"scale": agent.return_scale.state_dict(), "policy": agent.policy.state_dict()}


def test_flashsacs_ranks_share_their_weights_and_their_reward_scale_and_resume_exactly():
    first, second = results_of(resume_flashsac)
    assert_identical(first, second)
    assert first["scale"]["moments.count"] == 28


def test_torchrun_trains_and_the_run_resumes_exactly(command):
    words = ["train", "ppo", "CartPole-v1", *map(str, TINY_PPO), "--time-limit", "7", "--lr", "1e-3"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    job = [*torchrun, f"--master-port={free_port()}", "-m", "rl", *words, "--steps", "64", "--out", "run"]
    done = subprocess.run(job, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n") == 1 and done.stdout.startswith("run: 64 steps; mean return")

    assert two_ranks(run_command, "resume", "run", "--steps", 128) == (0, 0)
    assert two_ranks(run_command, *words, "--steps", 128, "--out", "unbroken") == (0, 0)
    assert same_weights("run", "unbroken") and episode_log("run") == episode_log("unbroken") != []
    assert "not exact" in command("resume", "run", "--steps", 160).err
    assert checkpoint_steps("run")[-1] == 160


def dying_walk():
    return Hooked(lambda env: env.steps == 20 and dist.get_rank() == 1 and os.kill(os.getpid(), signal.SIGKILL))


def test_a_rank_that_dies_ends_the_job():
    words = "train", "ppo", f"{__name__}:dying_walk", *TINY_PPO, "--checkpoint-period", 1, "--out", "run"
    assert two_ranks(run_command, *words) == (1, -signal.SIGKILL)
    assert "rl: error: rank 0 lost another rank" in Path("log0").read_text()
    assert rl.load("run", Walk).steps == 64
