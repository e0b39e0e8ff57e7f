PYTHON ?= python3
BIN := .venv/bin

.PHONY: run lab test lint bench

run: .venv/ready  ## Open the dashboard. Pass flags as ARGS="--port 9000 --no-browser".
	$(BIN)/knaplab $(ARGS)

lab: .venv/ready  ## Open the notebooks in JupyterLab.
	$(BIN)/knaplab lab $(ARGS)

test: .venv/ready-dev
	$(BIN)/pytest --numprocesses 2 --dist loadscope $(ARGS)

lint: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready-dev
	$(BIN)/knaplab bench $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("knaplab needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# Compiling here spares the first race the wait.
.venv/ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@echo "Compiling the solvers, once."
	@$(BIN)/python -c 'import knaplab as k; [k.solve(k.generate("uncorrelated", 10, 99), s) for s in k.solvers.SOLVERS]'
	@touch $@

.venv/ready-dev: .venv/ready
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
