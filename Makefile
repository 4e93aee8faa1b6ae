PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
XLA_VENV ?= .venv-xla

.PHONY: demo test test-xla lint

demo: $(READY)
	$(BIN)/shardwise train

test: $(READY)
	$(BIN)/pytest -q -n 2 $(ARGS)

# torch-xla looks for libpython on the library path.
test-xla: $(READY) $(XLA_VENV)/.ready
	LD_LIBRARY_PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')" \
	PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 MAIN_PYTHON=$(BIN)/python $(XLA_VENV)/bin/pytest -q tests/xla $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes in first, so that no other package pulls in a different build.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# torch-xla needs an older torch than the package asks for, so its other dependencies are installed by name.
$(XLA_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/pip install --quiet --no-cache-dir --no-compile torch==2.9.0 torch-xla==2.9.0 \
		safetensors fsspec xxhash numpy typer rich pytest pytest-timeout
	$(XLA_VENV)/bin/pip install --quiet --no-deps --editable .
	touch $@
