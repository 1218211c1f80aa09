PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

STARTER := runs/starter

.PHONY: demo test lint docs reference acceptance gpu-check starter

demo: $(READY)
	$(BIN)/sbg demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/zensical build --clean --strict

reference: $(READY)
	$(BIN)/python -m support.reference
	$(BIN)/python -m support.results_chart

acceptance: $(READY)
	$(BIN)/pytest -m acceptance -s

gpu-check: $(READY)
	@$(BIN)/python -m benchmarks.gpu_check

# GQA is a folder with GQA_200_ID_Info.json, GQA_200_Test.json and the split file split-all.json.
# Without the image files, the lineage knows images by their annotations.
starter: $(READY)
	test -f "$(GQA)/split-all.json"
	rm -rf $(STARTER) && mkdir -p $(STARTER)/data && cp "$(GQA)"/*.json $(STARTER)/data
	cd $(STARTER) && export OMP_NUM_THREADS=1 PATH="$(abspath $(BIN)):$$PATH" \
		&& sbg init data --splits data/split-all.json --detector none \
		&& sbg train-sgg && sbg extract && sbg train-bgan --set region=none --set calibrate=false && sbg eval
	cp $(STARTER)/model.safetensors sbg/models/starter/model.safetensors
	cp $(STARTER)/cache.zarr/generators/sbg-balanced-seed0.safetensors sbg/models/starter/generator.safetensors

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
# The tests score an export with sgbench. It asks for NumPy 1, but works with NumPy 2.
	$(BIN)/pip install --quiet --no-deps sgbench==1.0.0
	touch $@
