PYTHON ?= python$(file <.python-version)
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: install demo test lint export-graphs

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.txt --editable '.[coordinator,dev]'
	touch $@

.venv/peers-installed: .venv/installed benchmarks/requirements-accuracy.txt
	$(BIN)/pip install --quiet --requirement benchmarks/requirements-accuracy.txt
	touch $@

demo: install
	$(BIN)/fedgame-edge demo

# Many tests wait for processes, so three workers keep two cores busy.
test: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Run this after a change to the code that the exported ONNX file contains: see docs/onnx.md.
export-graphs: install
	$(BIN)/python -m fedgame_coordinator.models.standalone_graph

# `make bench-faults PARTS="refusals mutations"` runs only those parts.
# Only `make bench-accuracy PARTS=--run-peers` needs LightGBM and Chronos-2.
bench-accuracy: $(if $(findstring --run-peers,$(PARTS)),.venv/peers-installed)
bench-accuracy bench-backtest bench-cluster bench-consumers bench-coordinator bench-faults bench-files bench-gpu bench-interfaces bench-link bench-paper bench-privacy bench-record bench-station: bench-%: install
	$(BIN)/python -m benchmarks.$* $(PARTS)
