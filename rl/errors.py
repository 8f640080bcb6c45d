"""The errors that plain-rl raises on purpose. Each message names the cause and the fix."""

__all__ = ["CheckpointError", "DivergenceError", "EnvError", "UsageError"]


class UsageError(ValueError):
    """A call, setting or file that can't work. The command prints it and exits with status 2."""


class CheckpointError(UsageError):
    """A checkpoint that is cut off, corrupt, foreign or from a newer release."""


class EnvError(RuntimeError):
    """An environment died, hung or returned something that can't be learned from."""


class DivergenceError(RuntimeError):
    """A loss, a weight or an action is no longer finite."""
