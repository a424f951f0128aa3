# Each target does all of its set-up. It needs only Python 3.14 or later.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --editable .

.PHONY: demo test lint test-newest test-slow benchmark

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

# The quick tests again on Python 3.15. Ray and ONNX Runtime have no build for it, so .python-version
# keeps the rest on 3.14.
test-newest: | $(UV)
	@$(UV) venv --quiet --allow-existing --python 3.15 .tools/newest
	@$(UV) pip install --quiet --python .tools/newest/bin/python --editable . --group test
	.tools/newest/bin/pytest -m "not slow" --numprocesses 2 --dist loadfile

# Also needs Chromium on PATH, and `ip` and `unshare` for Ray's network namespace.
test-slow: $(BIN)/python
	@$(INSTALL) --extra dask --extra ray --requirements pyproject.toml --group test --group full --group examples
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

# Daft and Curator need older libraries than we do, so each of these groups gets its own environment.
# Curator pins a pandas that has no build after Python 3.12.
benchmark: $(BIN)/python
	@for group in peers cocoindex curator datachain; do \
		python=$$([ $$group = curator ] && echo 3.12 || echo $(PYTHON)); \
		$(UV) venv --quiet --allow-existing --python $$python .tools/$$group && \
		$(UV) pip install --quiet --python .tools/$$group/bin/python --group $$group || exit; \
	done
	@$(INSTALL) --group test --group benchmark
	PEERS_PYTHON=$(CURDIR)/.tools/peers/bin/python \
		COCOINDEX_PYTHON=$(CURDIR)/.tools/cocoindex/bin/python \
		CURATOR_PYTHON=$(CURDIR)/.tools/curator/bin/python \
		DATACHAIN_PYTHON=$(CURDIR)/.tools/datachain/bin/python \
		$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/python: | $(UV)
	@$(UV) venv --quiet --python $(PYTHON) .venv

$(UV):
	@echo "Setting up in .tools and .venv. The first time takes a minute or two."
	@$(PYTHON) -m venv .tools
	@.tools/bin/pip install --quiet --disable-pip-version-check uv
