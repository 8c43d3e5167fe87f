PYTHON ?= python3
BIN := .venv/bin
LAYERS := adapters analyses core encoders engines

.PHONY: lint

# mypy and import-linter need the package as it is installed, with the layers inside `lyapcert`.
lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -Rp plugin build/typed/lyapcert && cp -Rp $(LAYERS) build/typed/lyapcert
	MYPYPATH=build/typed $(BIN)/mypy -p lyapcert
	PYTHONPATH=build/typed $(BIN)/lint-imports --no-cache
