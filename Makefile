PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-full test-fla lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/infctx demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m "not slow"

test-full: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m slow

# Runs fla's kernels under Triton's interpreter. They stay out of .venv proper, where DeepSpeed would find Triton.
test-fla: install
	test -d .venv/fla || $(BIN)/pip install --quiet --no-deps --target .venv/fla triton==3.7.1 fla-core==0.6.0
	INFCTX_TEST_FLA=1 PYTHONPATH=.venv/fla $(BIN)/pytest tests/ops/test_fla.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/write_options.py
