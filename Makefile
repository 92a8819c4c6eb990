PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-system chaos fuzz lint docs manifest bench clean

demo: $(VENV)/.runtime
	@$(BIN)/gpustream run pipelines/demo.yaml

# The tests mostly wait, and start hundreds of processes, which must not each compile the package.
WORKERS ?= 4
test: $(VENV)/.dev
	$(BIN)/python -m tests.support.prerequisites
	$(BIN)/python -m compileall -q gpustream
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup

test-system: $(VENV)/.dev
	$(BIN)/python -m tests.support.prerequisites system
	$(BIN)/pytest tests/system

FAULTS ?= 1000
# Each round around the three brokers has every kind of fault.
ROUNDS ?= 3
SEED ?= 1
chaos: $(VENV)/.dev
	$(BIN)/python -m tests.support.prerequisites
	$(BIN)/python -m tests.system.chaos --faults $(FAULTS) --seed $(SEED)
	$(BIN)/python -m tests.system.sink_chaos --seed $(SEED)
	$(BIN)/python -m tests.system.fleet_chaos --rounds $(ROUNDS) --seed $(SEED)

# For each target. TARGETS names some of them.
FUZZ_SECONDS ?= 300
fuzz: $(VENV)/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev,fuzz]'
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS) $(TARGETS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python -m tests.support.reference

# CASES names some of the cases. With NO_WRITE=1, docs/benchmarks.md is left as it is.
CHART := deploy/helm/gpustream
manifest: $(VENV)/.dev
	$(BIN)/python -m tests.support.prerequisites system
	cp deploy/prometheus/gpustream-rules.yaml $(CHART)/files/agent-rules.yaml
	.servers/kubernetes/bin/helm template gpustream $(CHART) --namespace gpustream \
		--values deploy/kubernetes/values.yaml > deploy/kubernetes/gpustream.yaml

bench: $(VENV)/.dev
	$(BIN)/python -m tests.support.prerequisites
	$(BIN)/python -m compileall -q gpustream
	$(BIN)/python -m benchmarks $(if $(NO_WRITE),--no-write) $(CASES)

clean:
	rm -rf $(VENV) .servers dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gpustream needs Python 3.11 or later; name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ $(VENV)/.runtime
