"""Several runs: seeds side by side, comparing and tuning."""

from rl.study.comparison import Comparison, compare
from rl.study.report import write_report
from rl.study.seeds import train_seeds
from rl.study.slurm import Slurm
from rl.study.tuning import Tuned, tune

__all__ = ["Comparison", "Slurm", "Tuned", "compare", "train_seeds", "tune", "write_report"]
