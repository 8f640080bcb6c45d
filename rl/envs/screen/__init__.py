"""Games played through pixels and keys. Importing this package registers `ScreenGame-v0`."""

from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from rl.envs.screen.env import ScreenEnv

__all__ = ["ScreenEnv"]

gymnasium.register("ScreenGame-v0", entry_point="rl.envs.screen.env:ScreenEnv", nondeterministic=True)


def __getattr__(name: str) -> Any:
    # On first use, so that registering the id loads neither OpenCV nor requests.
    if name == "ScreenEnv":
        from rl.envs.screen.env import ScreenEnv

        return ScreenEnv
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
