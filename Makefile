PYTHON ?= python3
BIN := .venv/bin
LAYERS := adapters analyses checker core encoders engines
# The tests are written against this release; users may have any that pyproject.toml allows.
TORCH ?= torch==2.13.0

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/lyapcert verify examples/system.yaml examples/V.onnx
	$(BIN)/lyapcert verify examples/system.yaml examples/V_flawed.onnx; test $$? -eq 1

# The first command compiles the search once, rather than once in each test process.
test: lint
	$(BIN)/lyapcert verify examples/system.yaml examples/V.onnx
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# mypy and import-linter need the package as it is installed, with the layers inside `lyapcert`.
lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -Rp plugin build/typed/lyapcert && cp -Rp $(LAYERS) build/typed/lyapcert
	MYPYPATH=build/typed $(BIN)/mypy -p lyapcert
	PYTHONPATH=build/typed $(BIN)/lint-imports --no-cache

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q plugin $(LAYERS)
	touch $@

# auto_LiRPA's release pins a torch that cannot be installed, so its pins are skipped.
.venv/.development: .venv/.installed
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps auto_LiRPA
	touch $@
