PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TOOLS := .venv/tools

.PHONY: install demo test test-full test-fla tools lint docs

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

# Runs fla's kernels and models under Triton's interpreter. They stay out of .venv proper, where DeepSpeed would find Triton.
test-fla: install
	test -d .venv/fla/fla/models || $(BIN)/pip install --quiet --no-deps --upgrade --target .venv/fla \
		triton==3.7.1 fla-core==0.6.0 flash-linear-attention==0.6.0
	INFCTX_TEST_FLA=1 TRITON_INTERPRET=1 PYTHONPATH=.venv/fla \
		$(BIN)/pytest tests/ops/test_fla.py tests/weights/test_fla_models.py

# The programs that some tests need. .ci/run shows how to tell the tests of them.
tools: $(TOOLS)/installed

$(TOOLS)/installed: Makefile
	@for program in micromamba npm; do command -v $$program >/dev/null || { echo "Install $$program first." >&2; exit 1; }; done
	rm -rf $(TOOLS)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(TOOLS)" --channel conda-forge 'llama.cpp=9222=cpu*' shellcheck
	npm install --silent --global --prefix $(TOOLS) dockerfile-utils@0.16.3
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/write_options.py
