"""Runs a whole gradient step as one compiled graph. `docs/compiling.md` explains how; start at `compiler.py`."""
