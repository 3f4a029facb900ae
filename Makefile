# Python 3.14, because h5py has no build for 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# Installed before the package, to choose a build of PyTorch: make demo TORCH="torch --index-url ..."
TORCH ?=
# Test files run in parallel, so each worker is limited to one thread.
SINGLE_THREAD_ENV := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 NUMBA_NUM_THREADS=1
BIN := $(VENV)/bin
CHECK_PYTHON_VERSION := import sys; sys.exit(sys.version_info < (3, 14))

.PHONY: demo test docs venv

demo: $(VENV)/.installed
	$(BIN)/pseudodiff demo --force

test: $(VENV)/.installed-dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(SINGLE_THREAD_ENV) $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

docs: $(VENV)/.installed-dev
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build/html

# Recreate an environment whose Python is too old. A directory that is not a virtual environment is never cleared.
venv:
	@$(BIN)/python -c '$(CHECK_PYTHON_VERSION)' 2>/dev/null || { \
	  $(PYTHON) -c '$(CHECK_PYTHON_VERSION)' || { echo "Requires Python 3.14 or later. Set the interpreter: make demo PYTHON=python3" >&2; exit 1; }; \
	  $(PYTHON) -m venv $$(test -f $(VENV)/pyvenv.cfg && echo --clear) $(VENV); }

$(VENV)/pyvenv.cfg: venv ;

$(VENV)/.installed: pyproject.toml $(VENV)/pyvenv.cfg
	$(if $(TORCH),$(BIN)/python -m pip install --quiet $(TORCH))
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
