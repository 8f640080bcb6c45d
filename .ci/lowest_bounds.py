"""Prints pip constraints that pin each of the project's dependencies to its lower bound.

    python .ci/lowest_bounds.py [NAME==VERSION ...]

An argument takes the place of that package's bound.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
requirements = [
    line for lines in [project["dependencies"], *project["optional-dependencies"].values()] for line in lines
]
bounds = dict(re.findall(r"^([\w.-]+)(?:\[.*\])?>=(.+)$", "\n".join(requirements), re.MULTILINE))
bounds |= dict(argument.split("==") for argument in sys.argv[1:])
print(*(f"{name}=={version}" for name, version in bounds.items()), sep="\n")
