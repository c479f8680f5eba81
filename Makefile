# Each target installs what it needs into .venv, and does so again when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Tests wait much of the time, so three keep two cores busy.
IN_PARALLEL := --numprocesses 3 --dist loadfile --no-loadscope-reorder
# Most modules of most packages are never imported. Python compiles the others at their first import.
unexport PYTHONDONTWRITEBYTECODE
PIP ?= $(BIN)/python -m pip install --quiet --no-compile
NEWEST_PYTHON ?= python3.15
NEWEST := $(VENV)/newest
LOWEST := $(VENV)/lowest
SURVEY := $(VENV)/survey
QUICK := -m 'not slow' tests/test_*.py $(addprefix tests/, _os api cache checkpointing conformance \
	embedded/ledger embedded/node embedded/worker engine jobs/on_both_engines memory released usercode)

.PHONY: demo test test-quick test-newest test-lowest test-oldest-ray test-modin test-ray-libraries \
	test-gpu test-launch test-originals test-programs survey chaos lint reference bench bench-projects

demo: $(VENV)/.has-core
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-dev
	scripts/offline $(BIN)/python -m pytest $(IN_PARALLEL) $(ARGS)

test-quick: $(VENV)/.has-test
	scripts/offline $(BIN)/python -m pytest $(IN_PARALLEL) $(QUICK) $(ARGS)

test-newest: $(NEWEST)/.ready
	scripts/offline $(AS_USER) $(NEWEST)/bin/python -m pytest $(IN_PARALLEL) $(QUICK) $(ARGS)

test-lowest: $(LOWEST)/.ready
	scripts/offline $(LOWEST)/bin/python -m pytest $(IN_PARALLEL) $(QUICK) tests/train/test_data.py $(ARGS)

# `test` has the newest Ray. What is left out here is our own logic, above the calls to Ray.
NOT_ABOUT_RAY := embedded or test_hosts or test_learning or test_queue.py or test_scripts \
	or test_threads.py or (test_leftovers and not leaks)
test-oldest-ray: $(LOWEST)/.ready
	scripts/offline $(LOWEST)/bin/python -m pytest $(IN_PARALLEL) \
		tests/conformance tests/on_ray -k 'not ($(NOT_ABOUT_RAY))' $(ARGS)

test-modin: $(VENV)/.has-dev $(VENV)/modin
	PYTHONPATH=$(abspath $(VENV)/modin) scripts/offline $(BIN)/python -m pytest tests/compat -k modin

# All on the newest Ray, and then one program of each library on the oldest.
OLDEST_LIBRARIES := $(abspath $(VENV))/oldest-ray/site-packages
TEST_LIBRARIES := scripts/offline $(BIN)/python -m pytest --numprocesses 2 tests/compat/test_ray_libraries.py
test-ray-libraries: $(VENV)/.has-dev $(VENV)/.has-ray-libraries
	$(PIP) optuna
	$(TEST_LIBRARIES) $(ARGS)
	test -d $(OLDEST_LIBRARIES)/ray || $(PIP) --no-deps --target $(OLDEST_LIBRARIES) ray==2.52.0
	PYTHONPATH=$(OLDEST_LIBRARIES) $(TEST_LIBRARIES) -k '(program or installed) and not xgboost' $(ARGS)

# It needs an NVIDIA GPU. CUPY names the build of CuPy for your CUDA.
CUPY ?= cupy-cuda13x
test-gpu: $(VENV)/.has-dev $(VENV)/.has-gpu
	$(PIP) $(CUPY)
	TIDEGATE_TEST_GPU=1 scripts/offline $(BIN)/python -m pytest tests/gpu $(ARGS)

# It needs root, and the packages that .ci/run installs.
test-launch: $(VENV)/.has-dev
	TIDEGATE_TEST_LONG=1 scripts/offline $(BIN)/python -m pytest tests/launch $(ARGS)

survey: $(SURVEY)/.ready
	scripts/offline $(SURVEY)/bin/python -m pytest --numprocesses 2 tests/survey/survey.py $(ARGS)

# CPython's own tests are in a package of their own on Debian: libpython3.11-testsuite.
test-originals: $(VENV)/.has-dev
	scripts/offline $(BIN)/python -m tests.jobs.originals $(ARGS)

test-programs: $(VENV)/.has-dev
	scripts/offline $(BIN)/python -m tests.usercode.programs $(or $(SEED),0) $(or $(COUNT),10000) $(WAY)

chaos: $(VENV)/.has-dev
	SEED=$(or $(SEED),1) FAULTS=$(or $(FAULTS),1000) scripts/offline $(BIN)/python -m pytest -s tests/chaos

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

reference: $(VENV)/.has-dev
	$(BIN)/python scripts/reference.py >docs/reference.md

bench: $(VENV)/.has-bench
	$(BIN)/python -m compileall -q src
	$(BIN)/python benchmarks/scripts/pipeline.py fetch
	scripts/offline $(BIN)/python -m benchmarks $(ARGS)

# For PyTorch's CPU build, name its folder or page in UV_FIND_LINKS.
bench-projects: $(VENV)/.has-test
	$(BIN)/python -m benchmarks.projects install $(ARGS)
	scripts/offline $(BIN)/python -m benchmarks.projects run $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tidegate needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(NEWEST)/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --no-python-downloads --python $(NEWEST_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable '.[test]'
	@touch $@

$(LOWEST)/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --resolution lowest-direct --editable '.[test,gpu,ray]'
	@touch $@

# For PyTorch's CPU build, which is far smaller, name its folder or page in PIP_FIND_LINKS.
$(SURVEY)/.ready: pyproject.toml tests/survey/packages.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	sed -n 's/ = \[".*//p' tests/survey/packages.toml | $(BIN)/uv pip install --quiet --python $(@D) \
		$(addprefix --find-links ,$(PIP_FIND_LINKS)) --only-binary :all: --no-binary tidegate \
		--requirements - torch==2.13.0 hypothesis pytest-timeout pytest-xdist --editable .
	@touch $@

$(VENV)/modin: | $(BIN)/python
	$(PIP) --no-deps --target $@ modin==0.37.1 'pandas<2.4' fsspec pytz

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.$(if $(filter core,$*),,[$*])'
	$(BIN)/python -m compileall -q src
	@touch $@
