"""Fine-tuning, the baseline."""

from rl.continual.method import Method


class Finetune(Method):
    """Trains on, and protects nothing. Each task still has its own head and normaliser."""
