# Each target does all of its set-up. It needs only Python 3.11 or later.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --editable .

.PHONY: demo test lint test-lowest test-slow benchmark

demo: $(BIN)/python
	@$(INSTALL)
	@DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false $(BIN)/python examples/demo.py

test: $(BIN)/python
	@$(INSTALL) --group test
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile

lint: $(BIN)/python
	@$(INSTALL) --extra llm --requirements pyproject.toml --group lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The quick tests again, on the lowest versions that pyproject.toml allows.
test-lowest: | $(UV)
	@$(UV) venv --quiet --clear --python $(PYTHON) .tools/lowest
	@$(UV) pip install --quiet --python .tools/lowest/bin/python --resolution lowest-direct --editable .
	@$(UV) pip install --quiet --python .tools/lowest/bin/python --group test
	.tools/lowest/bin/pytest -m "not slow" --numprocesses 2 --dist loadfile

# Also needs Chromium on PATH, and `ip` and `unshare` for Ray's network namespace.
test-slow: $(BIN)/python torch
	@$(INSTALL) --extra dask --extra ray --requirements pyproject.toml --group test --group full --group examples
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

# Daft and Curator need older libraries than we do, so each of these groups gets its own environment.
benchmark: $(BIN)/python torch
	@for group in peers cocoindex curator datachain; do \
		$(UV) venv --quiet --allow-existing --python $(PYTHON) .tools/$$group && \
		$(UV) pip install --quiet --python .tools/$$group/bin/python --group $$group || exit; \
	done
	@$(INSTALL) --group test --group benchmark
	PEERS_PYTHON=$(CURDIR)/.tools/peers/bin/python \
		COCOINDEX_PYTHON=$(CURDIR)/.tools/cocoindex/bin/python \
		CURATOR_PYTHON=$(CURDIR)/.tools/curator/bin/python \
		DATACHAIN_PYTHON=$(CURDIR)/.tools/datachain/bin/python \
		$(BIN)/python benchmarks/run.py $(ONLY)

# Through pip, so that its settings can choose the small CPU build.
.PHONY: torch
torch: $(BIN)/python
	@.tools/bin/pip --python $(BIN)/python install --quiet torch==2.13.0 torchdata

$(BIN)/python: | $(UV)
	@$(UV) venv --quiet --python $(PYTHON) .venv

$(UV):
	@echo "Setting up in .tools and .venv. The first time takes a minute or two."
	@$(PYTHON) -m venv .tools
	@.tools/bin/pip install --quiet --disable-pip-version-check uv
