"""Recorded datagrams replayed over loopback, servers that misbehave, and servers that we launch."""

import gc
import os
import shlex
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from rl.envs.torcs import TorcsEnv
from rl.errors import EnvError, UsageError
from tests.envs.torcs import fake_server
from tests.envs.torcs.conftest import COUNTDOWN, FINISHED, RACING, drive, free_port
from tests.envs.waiting import PATIENT, has_ended, wait_until

STRAIGHT = np.zeros(1, np.float32)
START = [(b"SCR(init", [b"***identified***\0", COUNTDOWN]), (b"(meta 0)", [RACING])]
launches = pytest.mark.skipif(os.name != "posix", reason="command= needs Linux or macOS")


@pytest.fixture
def replay():
    """Starts a server that goes through (what to wait for, datagrams to answer with), and gives its port."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(PATIENT)

        def play(script):
            for expected, answers in script:
                request = b""
                while expected not in request:
                    request, client = server.recvfrom(1000)
                for answer in answers:
                    server.sendto(answer, client)

        def start(script):
            threading.Thread(target=play, args=(script,), daemon=True).start()
            return server.getsockname()[1]

        yield start


def test_the_recorded_exchange(make, replay):
    restart = [(b"(meta 1)", [b"***restart***\0"]), (b"SCR(init", [])]
    env = make(port=replay([*START, *restart, *START, (b"(meta 0)", [FINISHED])]))
    assert np.array_equal(env.reset()[0], env.reset()[0])
    *_, truncated, info = env.step(STRAIGHT)
    assert truncated
    assert (info["laps"], info["lap_time"], info["distance"]) == (1, 197.21, 2699.47 - 23.6201)


def test_a_lost_request_for_a_restart_is_repeated(make, replay):
    lost = [(b"(meta 1)", []), (b"SCR(init", [RACING]), (b"(meta 1)", [b"***restart***\0"])]
    env = make(port=replay([*START, *lost, *START]))
    assert np.array_equal(env.reset()[0], env.reset()[0])


@pytest.mark.parametrize("notice", [b"***restart***\0", b"***shutdown***\0"])
def test_a_race_that_the_server_ends_is_truncated(make, replay, notice):
    env = make(port=replay([*START, (b"(meta 0)", [notice])]))
    env.reset()
    assert env.step(STRAIGHT)[1:4] == (0, False, True)


def test_a_malformed_datagram_is_an_error(make, replay):
    env = make(port=replay([*START, (b"(meta 0)", [RACING[:100]])]))
    env.reset()
    with pytest.raises(EnvError, match="malformed datagram"):
        env.step(STRAIGHT)


def test_a_server_that_falls_silent_is_an_error(make, replay):
    env = make(port=replay([(b"SCR(init", [b"***identified***\0"])]), timeout=0.1)
    with pytest.raises(EnvError, match="silent for 0.1 s"):
        env.reset()


def test_a_server_that_never_answers_is_an_error_at_reset(make, replay):
    port = replay([])
    env = make(port=port, connect_timeout=0.1)
    with pytest.raises(EnvError, match=f"127.0.0.1:{port} did not answer the handshake"):
        env.reset()


def launching(*arguments):
    """Settings that launch the fake server the way TORCS starts: as the child of a shell script."""
    port = free_port()
    server = [sys.executable, "-S", fake_server.__file__, f"--port={port}", "--patience=60", *arguments]
    return {"port": port, "command": ["sh", "-c", f"{shlex.join(server)}; exit 0"]}


def launched(port):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if f"--port={port}" in " ".join(process.cmdline()):
                found.append(process)
    return found


@pytest.mark.parametrize("closed", [True, False])
@launches
def test_a_launched_server_stops_with_its_group_and_nothing_else(closed):
    settings = launching()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        env = TorcsEnv(**settings, timeout=PATIENT)
        assert not launched(settings["port"])
        env.reset()
        group = launched(settings["port"])
        assert len(group) == 3  # with the supervisor
        if closed:
            env.close()
        else:
            del env
            gc.collect()
        wait_until(lambda: all(map(has_ended, group)))
        assert bystander.poll() is None


@launches
def test_a_launched_server_ends_when_the_trainer_is_killed(tmp_path):
    settings = launching() | {"timeout": PATIENT}
    script = f"from rl.envs.torcs import TorcsEnv; env = TorcsEnv(**{settings!r}); env.reset(); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-u", "-c", script],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as trainer:
        assert trainer.stdout.readline()
        group = psutil.Process(trainer.pid).children(recursive=True)
        assert len(group) == 3
        trainer.kill()
    wait_until(lambda: all(map(has_ended, group)))
    assert not list(tmp_path.glob("plain-rl-*"))


@launches
def test_a_server_that_ignores_sigterm_is_stopped_too(make):
    settings = launching()
    settings["command"][-1] = f"trap '' TERM; {settings['command'][-1]}"
    env = make(**settings)
    env.reset()
    group = launched(settings["port"])
    env.close()
    wait_until(lambda: all(map(has_ended, group)))


@launches
def test_a_server_that_crashes_on_a_restart_is_launched_again(make):
    env = make(**launching("--crash-on-restart"))
    assert np.array_equal(env.reset()[0], env.reset()[0])


@launches
def test_a_server_that_has_finished_its_race_is_launched_again(make):
    env = make(**launching("--lap-length=10", "--race-laps=1"), laps=2)
    assert [drive(env)[-1][4]["laps"] for _ in range(2)] == [1, 1]


@launches
def test_a_crash_is_an_error_and_reset_launches_again(make):
    settings = launching()
    env = make(**settings)
    env.reset()
    server = next(process for process in launched(settings["port"]) if not process.children())
    server.kill()
    wait_until(lambda: not psutil.pid_exists(server.pid))
    with pytest.raises(EnvError, match="is gone"):
        env.step(STRAIGHT)
    assert env.reset()[0] in env.observation_space


@launches
def test_a_command_that_exits_is_quoted_and_no_shell_reads_it(make):
    with pytest.raises(EnvError, match=r"status 0, and last printed 'no track; \$HOME'"):
        make(port=free_port(), command="echo 'no track;' $HOME").reset()


@launches
def test_a_missing_program_is_a_usage_error(make, tmp_path):
    with pytest.raises(UsageError, match="can't run .*torcs"):
        make(port=free_port(), command=[tmp_path / "torcs"]).reset()


@launches
def test_a_file_that_the_system_cannot_run_is_quoted(make, tmp_path):
    (tmp_path / "torcs").touch(0o700)
    with pytest.raises(EnvError, match="did not start .*format error"):
        make(port=free_port(), command=[tmp_path / "torcs"]).reset()


@launches
def test_nothing_is_launched_onto_a_port_in_use(make, serve):
    server = serve()
    with pytest.raises(UsageError, match="is taken"):
        make(port=server.port, command="true", timeout=0.1).reset()
    assert server.races == 0
