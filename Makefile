PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
FLIGHTS := docs/examples/flights

# The runs of `make etl` are recorded here, and not in a Prefect profile that you use for other work.
export PREFECT_HOME ?= $(CURDIR)/out/prefect

.DEFAULT_GOAL := help
.PHONY: help etl up test test-slow test-trainers test-install docs lint check bench clean

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-13s %s\n", $$1, $$2}' Makefile

$(READY): pyproject.toml infra/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c infra/constraints.txt -e ".[all,dev]"
	@# pip would compile on one core. Like pip, go on past files that are meant for other Python versions.
	@$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	@touch $@

etl: $(READY) ## Build SPEC=... as a Prefect flow (flags in ARGS=...); with no SPEC, join real flights and train on them
ifdef SPEC
	$(BIN)/python -m etl.flows "$(SPEC)" --report out/report.html $(ARGS)
else
	$(BIN)/python $(FLIGHTS)/to_parquet.py out/raw/new-york
	$(BIN)/python -m etl.flows $(FLIGHTS)/flights.yaml $(ARGS)
	$(BIN)/python $(FLIGHTS)/train.py out/flights
	$(BIN)/etl report out/flights -o out/report.html
endif

up: $(READY) ## Start Prefect, its worker and Dask on loopback, and schedule SPEC=... or the flights (flags in ARGS=...)
ifndef SPEC
	$(BIN)/python $(FLIGHTS)/to_parquet.py out/raw/new-york
endif
	$(BIN)/python infra/up.py "$(or $(SPEC),$(FLIGHTS)/flights.yaml)" $(ARGS)

test: $(READY) ## Run the tests (pytest's flags in ARGS=...)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder --durations 10 -m "not slow and not trainer" $(ARGS)

test-slow: $(READY) ## Run the tests that train models, kill builds, or need servers or environments of their own
	$(BIN)/python -m pytest -q -n 3 --dist loadfile --no-loadscope-reorder --durations 40 -m "slow and not install" $(ARGS)

test-trainers: $(READY) ## Install each supported trainer in turn, and train with it (ETL_KEEP_ENVIRONMENTS=1 keeps them)
	$(BIN)/python -m pytest tests/trainers -m trainer $(ARGS)

test-install: $(READY) ## Install the last commit as a wheel, from git, and with the oldest release of each extra, and build with each
	$(BIN)/python -m tests.installs
	$(BIN)/python -m pytest -q tests/test_floors.py -m install

docs: $(READY) ## Write the reference of the spec, the commands and the API from the code
	$(BIN)/python -m tests.docs.reference

lint: $(READY) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test ## Run the linters and the tests

bench: $(READY) ## Time every job beside its peers: ARGS=--full for the full size, ARGS=--list for other benchmarks
	$(BIN)/python -m tests.benchmarks $(ARGS)

clean: ## Remove .venv and out/
	rm -rf .venv out
