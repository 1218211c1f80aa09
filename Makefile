PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: demo test lint acceptance

demo: $(READY)
	$(BIN)/sbg demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

acceptance: $(READY)
	$(BIN)/pytest -m acceptance -s

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
