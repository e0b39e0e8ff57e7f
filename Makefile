PYTHON ?= python3
BIN := .venv/bin
# With a thread for each core in both workers, PyTorch runs several times slower.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2
NOTEBOOKS ?= notebooks/[0-9]*.ipynb
NBCONVERT := TQDM_DISABLE=1 PATH="$(CURDIR)/$(BIN):$$PATH" jupyter nbconvert --inplace $(NOTEBOOKS)

.PHONY: run lab torch test test-slow test-gpu lint bench notebooks

run: .venv/ready  ## Open the dashboard. Pass flags as ARGS="--port 9000 --no-browser".
	$(BIN)/knaplab $(ARGS)

lab: .venv/ready  ## Open the notebooks in JupyterLab.
	$(BIN)/knaplab lab $(ARGS)

torch: .venv/ready  ## Add PyTorch and the model libraries.
	$(BIN)/pip install --quiet --editable '.[recipes]'

# A notebook's cells must stay in one worker. In their own order, the long browser tests come first.
test: .venv/ready-dev
	$(PYTEST) --dist loadscope --no-loadscope-reorder -m 'not slow and not gpu' $(ARGS)

test-slow: .venv/ready-dev
	$(PYTEST) --dist worksteal -m slow $(ARGS)

# It installs nothing, and needs no plugin of pytest's, so it runs on a GPU image with no network.
# It takes one card, as the Trainer would run DataParallel over several.
test-gpu:  ## Check the planner on your GPU, or on a stand-in, and print a table for a report.
	cards=$${CUDA_VISIBLE_DEVICES-0}; CUDA_VISIBLE_DEVICES=$${cards%%,*} OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 \
		$(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON)) -m pytest \
		--override-ini addopts=--import-mode=importlib --confcutdir tests/pytorch \
		tests/pytorch/gpu -m gpu $(ARGS)

# A stored widget cannot be shown without its kernel, so the second pass drops the panels' outputs.
notebooks: .venv/ready-dev  ## Run the notebooks, and store their outputs.
	$(NBCONVERT) --execute --ExecutePreprocessor.store_widget_state=False \
		--ExecutePreprocessor.record_timing=False
	$(NBCONVERT) --CoalesceStreamsPreprocessor.enabled=True \
		--TagRemovePreprocessor.enabled=True --TagRemovePreprocessor.remove_all_outputs_tags panel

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
	@$(BIN)/python -c 'import knaplab as k; [k.solve(k.generate("uncorrelated", 20, 99), s) for s in k.solvers.registry.SOLVERS]'
	@touch $@

.venv/ready-dev: .venv/ready
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
