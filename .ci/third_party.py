"""Installs other people's environments, and trains, resumes, evaluates and records each for a moment.

    python .ci/third_party.py [PACKAGE ...]

They go into virtual environments in .venv-third-party, which borrow torch and the rest from the Python that runs this,
and change nothing there. A simulator is also checked and exported. The status is 1 if any case ends otherwise than
docs/environments.md and docs/simulators.md say. Linux only. VMAS needs xvfb-run.
"""

import importlib.metadata
import multiprocessing
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
VENVS = ROOT / ".venv-third-party"
OWN = "third_party_envs"
BRIEFLY = {
    "ppo": "--rollout-length 12 --batch-size 64 --epochs 1",
    "dqn": "--learning-starts 20 --update-period 4 --gradient-steps 1 --batch-size 8 --buffer-size 1000",
}
BRIEFLY["sac"] = BRIEFLY["dqn"]
SHORT = "--time-limit 8"
WORKS, INEXACT, NO_VIDEO = "works", "resumes with a new episode", "no video"
SECONDS_FOR_A_CASE = 600


class Case(NamedTuple):
    package: str
    command: str  # what follows `rl train`
    expected: str = WORKS  # or words of the message that refuses it


CASES = [
    Case("mpe2", f"ppo mpe/simple_spread_v4 --num-envs 2 --workers 2 {SHORT}"),
    Case("mpe2", f"sac mpe2.simple_spread_v4:parallel_env --env-arg continuous_actions=true {SHORT}"),
    Case("mpe2", f"ppo mpe/simple_tag_v4 {SHORT}"),
    Case("pettingzoo", f"ppo butterfly/knights_archers_zombies_v11 {SHORT}"),
    Case("pettingzoo", f"ppo butterfly/cooperative_pong_v6 --resize 36 36 --grayscale --frame-stack 2 {SHORT}"),
    Case("pettingzoo", f"ppo sisl/multiwalker_v10 {SHORT}"),
    Case("pettingzoo", "ppo classic/connect_four_v3", "rl.envs:SelfPlay"),
    Case("pettingzoo", f"dqn rl.envs:SelfPlay --env-arg game=classic/connect_four_v3 {SHORT}"),
    Case("supersuit", f"ppo {OWN}:padded_tag {SHORT}"),
    Case("supersuit", f"ppo {OWN}:supersuit_agents"),
    Case("supersuit", f"ppo {OWN}:supersuit_copies --env-arg base_class=stable_baselines3"),
    Case("supersuit", f"ppo {OWN}:supersuit_copies --env-arg num_cpus=2", INEXACT),
    Case("supersuit", f"ppo {OWN}:supersuit_monitored", "without wrappers"),
    Case("magent2", f"ppo magent2.environments.battle_v4:parallel_env --env-arg map_size=12 {SHORT}"),
    Case("minigrid", f"ppo MiniGrid-DoorKey-5x5-v0 {SHORT}"),
    Case("minigrid", f"dqn BabyAI-GoToRedBall-v0 --frame-stack 2 {SHORT}"),
    Case("highway-env", "dqn highway-fast-v0 --time-limit 3"),
    Case("highway-env", "sac parking-v0 --hindsight future --time-limit 3"),
    Case("box2d", f"ppo LunarLander-v3 {SHORT}"),
    Case("gymnasium", f"dqn Taxi {SHORT}"),
    Case("gymnasium", "ppo Blackjack-v1"),
    Case("gymnasium", f"ppo FrozenLake-v1 {SHORT}"),
    Case("gymnasium", f"ppo {OWN}:gymnasium_vector --env-arg mode=sync"),
    Case("gymnasium", f"dqn {OWN}:gymnasium_vector --env-arg mode=async", INEXACT),
    Case("gymnasium", f"ppo {OWN}:gymnasium_vector --env-arg mode=vector_entry_point", INEXACT),
    Case("flax", f"ppo {OWN}:gymnasium_jax", f"{INEXACT}, {NO_VIDEO}"),
    Case("flappy-bird-gymnasium", f"ppo FlappyBird-v0 {SHORT}"),
    Case("minatar", f"dqn MinAtar/Breakout-v1 {SHORT}", INEXACT),
    Case("gymnasium-robotics", "sac PointMaze_UMaze --hindsight future --time-limit 3"),
    Case("gymnasium-robotics", "sac FetchReach --hindsight future --time-limit 3", "pip install mujoco=="),
    Case("shimmy", "sac dm_control/cartpole-balance-v0 --time-limit 3"),
    Case("ale-py", f"ppo ALE/Breakout-v5 {SHORT}"),
    Case("popgym", f"ppo popgym-RepeatPreviousEasy-v0 --memory gru {SHORT}", NO_VIDEO),
    Case("mo-gymnasium", "ppo mo_gymnasium:deep-sea-treasure-v0", "not one number"),
    Case("mo-gymnasium", f"ppo {OWN}:weighted_treasure {SHORT}"),
    Case("gym-anytrading", f"ppo gym_anytrading:stocks-v0 {SHORT}", NO_VIDEO),
    Case("stable-baselines3", f"ppo {OWN}:sb3_vector", INEXACT),
    Case("vmas", f"ppo {OWN}:vmas_navigation"),
    Case("vmas", f"sac {OWN}:vmas_navigation --env-arg wrapper=gymnasium_vec"),
    Case("mjlab", f"sac {OWN}:mjlab_cartpole", INEXACT),
    Case("mjlab", f"ppo {OWN}:mjlab_for_rsl_rl --stagger-episodes", INEXACT),
    Case("mani-skill", f"ppo {OWN}:maniskill_cube --stagger-episodes", f"{INEXACT}, {NO_VIDEO}"),
    Case("mani-skill", f"sac {OWN}:maniskill_vector", f"{INEXACT}, {NO_VIDEO}"),
    Case("brax", f"ppo {OWN}:brax_pendulum --stagger-episodes", INEXACT),
    Case("playground", f"sac {OWN}:playground_cartpole", INEXACT),
    Case("pufferlib-core", f"ppo {OWN}:pufferlib_vector", INEXACT),
    Case("pufferlib-core", f"dqn {OWN}:pufferlib_vector --env-arg backend=Multiprocessing", f"{INEXACT}, {NO_VIDEO}"),
    Case("envpool", f"ppo {OWN}:envpool_vector", INEXACT),
    Case("envpool", f"dqn {OWN}:envpool_vector --env-arg batch_size=1", "leave out its batch_size"),
]
# The virtual environment of each. They ask for different versions of MuJoCo, and ManiSkill for another OpenCV.
SIMULATORS = {"vmas": "vmas", "mjlab": "mjlab", "mani-skill": "maniskill", "brax": "jax", "playground": "jax"}
SIMULATORS |= {"flax": "jax", "pufferlib-core": "pools", "envpool": "pools"}
ALSO_NEEDED = {
    "pettingzoo": ["pymunk", "box2d", "scipy"],
    "supersuit": ["mpe2", "stable-baselines3"],
    "shimmy": ["dm-control"],
    "vmas": ["shimmy"],
    "brax": ["gym"],
    "flax": ["gymnasium[jax]"],
    "playground": ["rsl-rl-lib"],
}
# The first asks for pygame, which would hide the pygame-ce that we have, and the second for another torch.
WITHOUT_DEPENDENCIES = {"flappy-bird-gymnasium", "pufferlib-core"}


def install(packages: set[str], folder: Path) -> Path:
    """Returns the Python that has them."""
    venv.create(folder, symlinks=True)
    own_packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (own_packages / "base.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt"]
    packages = packages | {name for package in packages for name in ALSO_NEEDED.get(package, ())}
    for names, flags in (packages - WITHOUT_DEPENDENCIES, []), (packages & WITHOUT_DEPENDENCIES, ["--no-deps"]):
        if names:
            subprocess.run([*pip, *flags, *sorted(names)], check=True)
    return folder / "bin/python"


def play(case: Case, folder: Path) -> None:
    """Runs the commands in this process, with their output in the folder's log. The first to fail ends it."""
    from rl.cli import main

    os.chdir(folder)
    with open("log", "w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    algo, env, *flags = shlex.split(case.command)
    again = [f"--env={env}", *(f"--env-arg={flags[i + 1]}" for i, flag in enumerate(flags) if flag == "--env-arg")]
    quiet = ["--no-progress", "--no-compile", "--eval-episodes", "1", "--device", "cpu", "--threads", "1"]
    if status := main(["train", algo, env, *flags, *BRIEFLY[algo].split(), *quiet, "--steps", "36", "--out", "run"]):
        sys.exit(status)
    taken = max(int(path.name) for path in Path("run/checkpoints").glob("[0-9]*"))
    commands = [["resume", "run", "--steps", str(2 * taken), *again], ["eval", "run", "--episodes", "2", *again]]
    if case.package in SIMULATORS:
        commands += [["check", env, "--steps", "30", *again[1:]], ["export", "run", "policy.pt2"]]
    sys.exit(next(filter(None, map(main, [*commands, ["record", "run", "video.mp4", *again]])), 0))


def outcome(case: Case, folder: Path) -> str:
    """Each case has a forked process, so that torch is imported once and a crash ends only that case."""
    process = multiprocessing.get_context("fork").Process(target=play, args=(case, folder))
    process.start()
    process.join(SECONDS_FOR_A_CASE)
    process.kill()
    process.join()
    log = (folder / "log").read_text(errors="replace")
    remarks = [INEXACT] * ("the resume is not exact" in log)
    if errors := [line for line in log.splitlines() if line.startswith("rl: error: ")]:
        remarks.append(NO_VIDEO if "gives no frames" in errors[0] else errors[0])
    elif process.exitcode or not (folder / "video.mp4").exists():
        remarks.append(f"crashed with status {process.exitcode}")
    return ", ".join(remarks) or WORKS


def check(cases: list[Case]) -> int:
    import torch._dynamo  # noqa: F401  (the first optimiser would import it, in every case)

    import rl.cli.main  # noqa: F401

    results, failures = Path(tempfile.mkdtemp(prefix="third-party-")), 0
    for index, case in enumerate(cases):
        (folder := results / f"{index:02d}-{case.package}").mkdir()
        seen = outcome(case, folder)
        is_refusal = case.expected not in (WORKS, INEXACT, NO_VIDEO) and seen.startswith("rl: error: ")
        is_expected = case.expected in seen if is_refusal else case.expected == seen
        failures += not is_expected
        version = importlib.metadata.version(case.package)
        print(f"{'ok' if is_expected else 'FAILED':6} {case.package} {version}: {case.command}: {seen}", flush=True)
    print(f"{len(cases) - failures} of {len(cases)} cases ended as expected; the logs and videos are in {results}")
    return int(failures > 0)


if __name__ == "__main__":
    known = {case.package for case in CASES}
    chosen = set(sys.argv[1:]) or known
    if chosen - known:
        sys.exit(f"there is no case for {', '.join(sorted(chosen - known))}: choose from {', '.join(sorted(known))}")
    if Path(sys.prefix).resolve().parent == VENVS.resolve():
        sys.exit(check([case for case in CASES if case.package in chosen]))
    # MuJoCo draws without a display through EGL.
    environment, status = {"MUJOCO_GL": "egl", "OMP_NUM_THREADS": "1", **os.environ}, 0
    for name in sorted({SIMULATORS.get(package, "others") for package in chosen}):
        packages = {package for package in chosen if SIMULATORS.get(package, "others") == name}
        command = [*["xvfb-run", "-a"] * (name == "vmas"), install(packages, VENVS / name), __file__, *sorted(packages)]
        status |= subprocess.run(command, env=environment).returncode != 0
    sys.exit(status)
