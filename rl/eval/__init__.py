"""Evaluation, videos, plots and export."""

from rl.eval.evaluate import rl_evaluate
from rl.eval.export import export_policy
from rl.eval.plots import plot_runs
from rl.eval.record import rl_record
from rl.eval.statistics import bootstrap_interval, interquartile_mean

__all__ = ["bootstrap_interval", "export_policy", "interquartile_mean", "plot_runs", "rl_evaluate", "rl_record"]
