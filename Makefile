PYTHON ?= python3
VENV ?= .venv
LOWEST := .venv-lowest
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test docs wheel-check compile-check lowest-check windows-check third-party-check slurm-check bench

# Trains PPO on CartPole, evaluates it and writes a video, in runs/demo. If that is taken, in runs/demo-2, and so on.
demo: $(VENV)/.core
	out=runs/demo; number=1; \
	while [ -e $$out ]; do number=$$((number + 1)); out=runs/demo-$$number; done; \
	$(BIN)/rl train ppo CartPole-v1 --out $$out && $(BIN)/rl record $$out $$out/cartpole.mp4

# Containers often turn the bytecode cache off, and then every process that a test starts would compile rl/ again.
unexport PYTHONDONTWRITEBYTECODE

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -ra --numprocesses 4 --dist worksteal

# Builds the site, with a reference from the docstrings. Open build/site/docs/index.html.
docs: $(VENV)/.core
	$(PIP) --editable ".[docs]"
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs --builder html . build/site

# Installs a built wheel with no extras, outside the checkout, and runs the commands there.
wheel-check: $(VENV)/.dev
	$(BIN)/python .ci/check_install.py

# Compares compiled and plain updates over many more settings than `make test` does.
compile-check: $(VENV)/.dev
	$(BIN)/pytest -q tests/compiling --broad

# Runs the tests at the lower bounds of pyproject.toml. PINS="torch==2.13.0" takes another version of a package.
lowest-check:
	test -x $(LOWEST)/bin/python || $(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python .ci/lowest_bounds.py $(PINS) >$(LOWEST)/bounds.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/bounds.txt --editable ".[test]"
	$(LOWEST)/bin/pytest -q -ra $(TESTS)

# Runs Windows' own Python under Wine. PARTS="readme resume" runs only those: see docs/platforms.md.
windows-check: .windows/installed
	$(PYTHON) .ci/windows_check.py $(PARTS)

.windows/installed: .ci/windows_install.sh pyproject.toml constraints.txt
	timeout 1200 .ci/windows_install.sh $(PYTHON)
	touch $@

# Installs other people's environments beside ours, and trains, resumes, evaluates and records each. ONLY="minigrid mpe2" runs those.
third-party-check: $(VENV)/.core
	$(BIN)/python .ci/third_party.py $(ONLY)

# Starts a real Slurm on loopback, as root, and runs a study in which jobs are requeued and killed.
slurm-check: $(VENV)/.core
	$(PIP) --editable ".[tune,slurm]"
	$(BIN)/python .ci/slurm_check.py

# Installs what benchmarks/ needs. The last three would bring other versions of Gymnasium and torch.
bench: $(VENV)/.core
	$(PIP) --editable ".[bench,mujoco,doom,screen]" distrax seaborn tensordict GitPython
	$(PIP) --no-deps rejax gymnax==0.0.9 rsl-rl-lib

$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(PIP) --editable ".[dev]"
	touch $@
