"""Continual learning: one agent on one task after another. It uses only the library's public names."""

from rl.continual.clonex import ClonEx
from rl.continual.ewc import EWC
from rl.continual.finetune import Finetune
from rl.continual.l2 import L2
from rl.continual.mas import MAS
from rl.continual.method import Method, MethodConfig
from rl.continual.packnet import PackNet

__all__ = ["EWC", "L2", "MAS", "ClonEx", "Finetune", "Method", "MethodConfig", "PackNet"]
