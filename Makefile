PYTHON ?= python3
BIN := .venv/bin
# Not quiet, since PyTorch can be a download of several GB.
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: demo test test-fast lint

demo: .venv/.installed
	@$(BIN)/python -c "import duckdb, duckrt; con = duckdb.connect(); duckrt.register(con); \
	con.execute(open('sql/shop.sql').read()); con.sql(open('sql/demo.sql').read()).show()"

# Each test process gets one thread, since there is already a process for each core.
test: .venv/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-fast: .venv/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "not slow"

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(INSTALL) .
	touch $@

.venv/.installed-test: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(INSTALL) ".[test]"
	touch $@ .venv/.installed
