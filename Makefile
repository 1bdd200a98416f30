PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test lint

demo: .venv/.runtime
	$(BIN)/prunelab run shrink-digits
	$(BIN)/prunelab run plateau-demo
	$(BIN)/prunelab run illusion-demo

quick: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

# The tests on the second device take the time in which the others wait for their workers.
test: .venv/.dev
	nice -n 19 $(BIN)/pytest -q -n 2 --dist worksteal tests/on_device & second=$$!; \
	$(BIN)/pytest -n 2 --dist worksteal; first=$$?; wait $$second && exit $$first

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@ .venv/.runtime
