VERSION := $(shell cat .python-version)
BIN := .venv/bin
LAYERS := adapters analyses checker core encoders engines

# Succeeds if the interpreter $(1) runs and has that version. A pyenv shim may exist and not run.
suits = PYENV_VERSION=$(VERSION) $(1) -V 2>/dev/null | grep -qF 'Python $(VERSION).'
PYTHON ?= $(shell for p in python$(VERSION) python3 python; do $(call suits,$$p) && echo $$p && break; done)

.PHONY: demo test lint stale

# V_pendulum.onnx was made by `lyapcert attraction pendulum.yaml -o V_pendulum.onnx`.
demo: .venv/.installed
	$(BIN)/lyapcert verify examples/system.yaml examples/V.onnx
	$(BIN)/lyapcert verify examples/system.yaml examples/V_flawed.onnx; test $$? -eq 1
	$(BIN)/lyapcert attraction examples/pendulum.yaml examples/V_pendulum.onnx

# The demo compiles the search once, rather than once in each test process.
test: lint demo
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# mypy and import-linter need the package as it is installed, with the layers inside `lyapcert`.
lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -Rp plugin build/typed/lyapcert && cp -Rp $(LAYERS) build/typed/lyapcert
	MYPYPATH=build/typed $(BIN)/mypy -p lyapcert
	PYTHONPATH=build/typed $(BIN)/lint-imports --no-cache

# An environment that is missing, or was made by another Python, is made anew.
.venv/pyvenv.cfg: $(shell $(call suits,$(BIN)/python) || echo stale)
	$(if $(shell $(call suits,$(PYTHON)) && echo found),,$(error Install Python $(VERSION), for example with `uv python install $(VERSION)`, or name it: make PYTHON=/path/to/python$(VERSION)))
	PYENV_VERSION=$(VERSION) $(PYTHON) -m venv --clear .venv

.venv/.installed: .venv/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q plugin $(LAYERS)
	touch $@

# auto_LiRPA's release pins a torch that cannot be installed, so its pins are skipped.
.venv/.development: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps auto_LiRPA
	touch $@
