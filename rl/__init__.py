"""plain-rl: reinforcement learning in pure PyTorch, for people who want to own the loop."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl.common.settings import LinearSchedule
    from rl.eval import rl_evaluate, rl_record
    from rl.run.algorithms import preset
    from rl.run.auto.choice import auto
    from rl.run.checkpoint.agents import load, load_policy, save
    from rl.run.init_policy import init_from
    from rl.run.recording import collect_demos
    from rl.run.train import train
    from rl.study import compare, train_seeds, tune

__version__ = "3.0.0"
__all__ = [
    "LinearSchedule",
    "auto",
    "collect_demos",
    "compare",
    "init_from",
    "load",
    "load_policy",
    "preset",
    "rl_evaluate",
    "rl_record",
    "save",
    "train",
    "train_seeds",
    "tune",
]

_HOMES = {
    "LinearSchedule": "rl.common.settings",
    **dict.fromkeys(["rl_evaluate", "rl_record"], "rl.eval"),
    **dict.fromkeys(["load", "load_policy", "save"], "rl.run.checkpoint.agents"),
    **dict.fromkeys(["compare", "train_seeds", "tune"], "rl.study"),
    "auto": "rl.run.auto.choice",
    "collect_demos": "rl.run.recording",
    "init_from": "rl.run.init_policy",
    "preset": "rl.run.algorithms",
    "train": "rl.run.train",
}


def __getattr__(name: str) -> Any:
    # On first use, so that importing one algorithm doesn't load every layer above it.
    if name in __all__:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in ("algos", "continual", "data", "envs", "errors", "eval", "nn", "run", "study", "types"):
        return importlib.import_module(f"rl.{name}")
    raise AttributeError(f"module 'rl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
