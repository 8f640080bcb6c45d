"""Starts a real Slurm on this machine's loopback, and runs a study on it in which jobs are requeued and killed.

It needs root and the PACKAGES. It has a network namespace of its own, because srun listens on every address.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKAGES, PATIENCE = "slurmctld slurmd slurm-client munge iproute2", 1200
RL = [sys.executable, "-m", "rl"]
SETTINGS = ["ppo", "gated:Gated", "--steps=640", "--num-envs=2", "--rollout-length=16", "--epochs=1", "--hidden=8"]
SETTINGS += ["--no-compile", "--threads=1", "--eval-episodes=1", "--checkpoint-period=64"]
# Each job stays in mid-episode until the check has done something to it, however slow or fast the machine is.
GATED = """
import os, pathlib, time
from gymnasium.envs.classic_control import CartPoleEnv

class Gated(CartPoleEnv):
    _max_episode_steps, taken = 500, 0

    def step(self, action):
        self.taken += 1
        mark = pathlib.Path("gates", os.environ.get("SLURM_JOB_ID", "none"))
        if self.taken == 100 and mark.parent.exists() and not mark.exists():
            mark.touch()
            time.sleep(3600)
        return super().step(action)
"""


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(1)
    return result


def output(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout


@contextlib.contextmanager
def started(*words, **options):
    with subprocess.Popen(words, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def cluster(home):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "check",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "SlurmUser": "root",
        "AuthInfo": f"socket={home}/munge.socket,cred_expire=10",  # a requeued job waits for that long
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "MessageTimeout": 60,
        "StateSaveLocation": home / "state",
        "SlurmdSpoolDir": home / "spool",
        "SlurmctldPidFile": home / "controller.pid",
        "SlurmdPidFile": home / "node.pid",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=3",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    (home / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    os.environ["SLURM_CONF"] = str(home / "slurm.conf")
    subprocess.run(["mungekey", "--create", f"--keyfile={home}/munge.key"], check=True)
    munge = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")] + [
        f"--socket={home}/munge.socket"
    ]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((home / "daemons.log").open("w"))
        stack.enter_context(started("munged", "--foreground", "--force", *munge, stderr=log))
        wait_until((home / "munge.socket").exists, "munge")
        for daemon in "slurmctld", "slurmd":
            stack.enter_context(started(daemon, "-D", stdout=log, stderr=log))
        wait_until(lambda: "idle" in output("sinfo"), f"the node: see {log.name}")
        try:
            yield
        finally:
            output("scancel", "--partition=all")
            wait_until(lambda: not output("squeue", "--noheader"), "the jobs to end")


def at_gate(job):
    wait_until(Path("gates", str(job)).exists, f"job {job}")


def require_same_weights(first, second):
    from rl import load_policy

    one, other = (load_policy(folder).state_dict() for folder in (first, second))
    assert all(one[name].equal(other[name]) for name in one), f"{first} differs from {second}"


def check():
    """Jobs count from 1. The first runs out of time, the second is pre-empted, and the third is killed."""
    from rl.cli import main

    Path("gated.py").write_text(GATED)
    Path("gates").mkdir()
    for job in range(4, 20):
        Path("gates", str(job)).touch()
    words = ["tune", *SETTINGS, "--trials=3", "--trial-seeds=1", "--final-seeds=1", "--out=study", "--slurm", "time=30"]
    with started(*RL, *words) as study:
        at_gate(1)
        subprocess.run(["scontrol", "update", "jobid=1", "timelimit=" + str(minutes_run(1) + 2)], check=True)
        at_gate(2)
        subprocess.run(["scontrol", "requeue", "2"], check=True)  # as pre-emption does
        at_gate(3)
        subprocess.run(["scancel", "--signal=KILL", "3"], check=True)
        assert study.wait(PATIENCE) == 0
    assert "Requeued job" in "".join(path.read_text() for path in Path("study/slurm").glob("1_*log*"))
    assert Path("study/slurm/2_0_log.out").read_text().count("Starting with") == 2
    assert not Path("study/slurm/3_0_result.pkl").exists()

    shutil.rmtree("gates")
    sys.path.append(os.getcwd())
    for trial in json.loads(Path("study/study.json").read_text())["trials"]:
        (run,) = Path("study/trials", str(trial["number"])).iterdir()
        flags = [f"--{name}={value}" for name, value in trial["settings"].items()] + [f"--seed={run.name[4:]}"]
        assert trial["state"] == "finished" and main(["train", *SETTINGS, *flags, f"--out={run.name}"]) == 0
        require_same_weights(run / "best", run.name)

    Path("gates").mkdir()
    words = ["train", *SETTINGS, "--seeds", "0", "--out=seeds", "--resume", "--slurm"]
    with started(*RL, *words) as seeds:
        wait_until(lambda: os.listdir("gates"), "the seed's job")
        seeds.terminate()
        assert seeds.wait(PATIENCE) == 75
    shutil.rmtree("gates")
    assert main(words) == 0  # which would wait for ever if the first job had not been cancelled
    require_same_weights("seeds/seed0", "study/final/defaults/seed0")


def minutes_run(job):
    return int(output("squeue", "--noheader", "--format=%M", f"--jobs={job}").partition(":")[0])


if __name__ == "__main__":
    missing = [name for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(name)]
    if missing or os.getuid():
        sys.exit(f"run this as root, after: apt-get install --no-install-recommends {PACKAGES}")
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "--inside"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)  # or Slurm finds no IPv4
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemons end with this
    folder = Path(tempfile.mkdtemp(prefix="slurm-check-"))
    print(f"working in {folder}, which stays if the check fails", flush=True)
    os.chdir(folder)
    with cluster(folder):
        check()
    shutil.rmtree(folder)
    print(
        "the jobs that ran out of time, were pre-empted, killed or cancelled all ended with the bits of unbroken runs"
    )
