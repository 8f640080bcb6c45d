PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test wheel-check bench

# Trains PPO on CartPole, evaluates it and writes a video.
demo: $(VENV)/.core
	rm -rf runs/demo
	$(BIN)/rl train ppo CartPole-v1 --out runs/demo
	$(BIN)/rl record runs/demo runs/demo/cartpole.mp4

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -ra --numprocesses auto --maxprocesses 4

# Installs a built wheel with no extras, outside the checkout, and runs the commands there.
wheel-check: $(VENV)/.dev
	$(BIN)/python .ci/check_install.py

# Installs what benchmarks/ needs.
bench: $(VENV)/.core
	$(PIP) --editable ".[bench,mujoco,doom,screen]"

$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(PIP) --editable ".[dev]"
	touch $@
