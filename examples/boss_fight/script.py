"""A scripted player that sees what the agent sees. With `rl host` running:

python -m examples.boss_fight.script
"""

from pathlib import Path

import numpy as np

PROFILE = Path(__file__).with_name("profile.toml")
WAIT, LEFT, RIGHT, STRIKE = range(4)


def scripted_action(obs: np.ndarray) -> int:
    """Run from the fire, and otherwise strike. `obs` is 64x64 RGB."""
    if obs[20, 4, 0] > 100:
        return RIGHT
    if obs[20, 59, 0] > 100:
        return LEFT
    return STRIKE


def main() -> None:
    from rl.envs.screen import ScreenEnv

    with ScreenEnv(PROFILE) as env:
        obs, info = env.reset()
        while "outcome" not in info:
            obs, _, _, _, info = env.step(scripted_action(obs))
    print(info["outcome"], info["readings"])


if __name__ == "__main__":
    main()
