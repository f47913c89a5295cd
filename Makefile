PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TOOLS := .venv/tools
GPU := .venv/gpu
# Many tests start Python, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
GPU_TESTS ?= tests/gpu --durations=10

.PHONY: install demo test test-full test-gpu test-fla tools lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/infctx demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m "not slow and not gpu"

# A few of the GPU tests are among these, and run on the emulated GPU.
test-full: install
	INFCTX_TEST_GPU=emulated OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m slow

# If $(PYTHON) has a torch that sees a GPU, the tests run on that torch. Otherwise they run on .venv's, or skip.
test-gpu:
	@if $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; \
	then $(MAKE) $(GPU)/installed && $(GPU)/bin/python -m pytest $(GPU_TESTS); \
	else $(MAKE) install && $(BIN)/pytest $(GPU_TESTS); fi

# An environment that sees the packages of $(PYTHON), even if that is in one itself, and adds those that are missing.
# Without a package index the tests still run, and those that lack a package skip.
$(GPU)/installed: pyproject.toml
	$(PYTHON) -m venv --clear --without-pip $(GPU)
	$(PYTHON) -c 'import sys; print(*(path for path in sys.path if path.endswith("-packages")), sep="\n")' \
		> "$$($(GPU)/bin/python -c 'import site; print(site.getsitepackages()[0])')/machine.pth"
	$(PYTHON) -c 'from importlib.metadata import version; print("torch==" + version("torch"))' > $(GPU)/torch.txt
	-$(GPU)/bin/python -m pip install --quiet --retries 1 --constraint $(GPU)/torch.txt \
		pytest --editable '.[deepspeed,quantization]' && touch $@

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
