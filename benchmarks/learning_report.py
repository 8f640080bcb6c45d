"""Turns the finished runs of `benchmarks.learning` into a table, a results file and curves."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from rl.eval.plots import draw_runs

IMAGES = Path("docs/images")

# File name: panels of (title, monitor column, {label: task}).
FIGURES = {
    "auto-hopper": [("Hopper-v5", None, {"auto": "auto-hopper"})],
    "siblings": [
        ("Acrobot-v1", None, {"PPO": "ppo-acrobot"}),
        ("CartPole, velocities hidden", None, {"GRU": "ppo-gru-hidden-cartpole", "plain": "ppo-plain-hidden-cartpole"}),
        ("PointMaze_UMaze-v3", None, {"SAC with hindsight": "sac-hindsight-pointmaze"}),
    ],
    "mujoco": [
        ("HalfCheetah-v4", None, {"PPO": "ppo-halfcheetah"}),
        ("Hopper-v4", None, {"PPO": "ppo-hopper"}),
        ("Walker2d-v4", None, {"PPO": "ppo-walker2d"}),
        (
            "HalfCheetah-v4",
            None,
            {
                "SAC": "sac-halfcheetah",
                "SB3's SAC": "sb3-sac-halfcheetah",
                "TD3": "td3-halfcheetah",
                "DDPG": "ddpg-halfcheetah",
            },
        ),
    ],
    "doom": [("COOM run_and_gun", "kills", {"discrete SAC": "discrete-sac-run-and-gun", "PPO": "ppo-run-and-gun"})],
}


def report(tasks, runs: Path, results_file: Path) -> None:
    """Tasks with a seed still to run keep their earlier results, and so do the figures that show them."""
    planned = {name: [runs / name / f"seed{seed}" for seed in task.seed_numbers] for name, task in tasks.items()}
    finished = {name: seeds for name, seeds in planned.items() if all((s / "result.json").exists() for s in seeds)}
    results = {
        name: [json.loads((folder / "result.json").read_text()) for folder in folders]
        for name, folders in finished.items()
    }
    results_file.write_text(json.dumps(json.loads(results_file.read_text()) | results, indent=1) + "\n")
    print("| Run | Steps | Figure | Mean | Each seed |\n|---|---|---|---|---|")
    for name, seeds in results.items():
        for key in (
            key for key in ("eval_return", "train_return", "success", "kills", "cpu_seconds") if key in seeds[0]
        ):
            values = [seed[key] for seed in seeds]
            each = ", ".join(f"{value:.4g}" for value in values)
            print(f"| {name} | {seeds[0]['steps']:,} | {key} | {sum(values) / len(values):.4g} | {each} |")
    for name, panels in FIGURES.items():
        if any(task not in finished for _, _, curves in panels for task in curves.values()):
            continue
        rows, columns = (2, len(panels) // 2) if len(panels) >= 4 else (1, len(panels))
        figure = Figure(figsize=(max(4.4 * columns, 6), 3.2 * rows), layout="constrained")
        for axes, (title, metric, curves) in zip(
            figure.subplots(rows, columns, squeeze=False).flat, panels, strict=True
        ):
            draw_runs(axes, {label: finished[task] for label, task in curves.items()}, metric=metric, title=title)
        figure.savefig(IMAGES / f"{name}.png", dpi=90)
