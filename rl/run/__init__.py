"""Training runs: the loop, its parts, checkpoints and presets."""

from rl.run.algorithms import preset
from rl.run.background import BackgroundLearner
from rl.run.checkpoints import Checkpointer, load, load_policy, save
from rl.run.evaluator import Evaluator
from rl.run.logs import Logger
from rl.run.progress import ProgressBar
from rl.run.train import TrainConfig, train
from rl.run.tuning import best_threads, tune_process

__all__ = [
    "BackgroundLearner",
    "Checkpointer",
    "Evaluator",
    "Logger",
    "ProgressBar",
    "TrainConfig",
    "best_threads",
    "load",
    "load_policy",
    "preset",
    "save",
    "train",
    "tune_process",
]
