"""Installs the project with no extras in a new virtual environment outside the checkout, and uses it.

    python .ci/check_install.py [git+file:///PATH]

With no argument it builds a wheel and installs that.
"""

import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE_DATA = """
import rl
from importlib.resources import files
assert "site-packages" in rl.__file__
assert rl.preset("ppo", "CartPole-v1") != rl.preset("ppo", "NoPreset-v0")
assert (files("rl") / "py.typed").is_file() and (files("rl") / "envs/screen/profiles/elden-ring.toml").is_file()
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*command: object) -> None:
            subprocess.run([str(part) for part in command], cwd=folder, check=True)

        if not (source := sys.argv[1:]):
            shutil.copytree(ROOT / "rl", folder / "source/rl")  # a build in place could pick up stale files
            for file in "pyproject.toml", "README.md", "LICENSE":
                shutil.copy(ROOT / file, folder / "source")
            run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./source")
            source = list(folder.glob("*.whl"))
        venv.create(folder / "venv", with_pip=True)
        python, rl = folder / "venv/bin/python", folder / "venv/bin/rl"
        run(
            python, "-m", "pip", "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", *source
        )
        run(python, "-c", PACKAGE_DATA)
        run(rl, "train", "ppo", "CartPole-v1", "--steps", 1024, "--out", "run")
        run(rl, "resume", "run", "--steps", 2048)
        run(rl, "eval", "run", "--episodes", 2)
        run(rl, "record", "run", "video.mp4")
        run(rl, "plot", "run", "--out", "curve.png")
        run(rl, "compare", "run", "--out", "report.html")
        assert (folder / "video.mp4").stat().st_size and (folder / "curve.png").stat().st_size
    print("the installed package works")


if __name__ == "__main__":
    main()
