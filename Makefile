PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
TORCH_WITH_VISION ?= torch==2.14.1 torchvision==0.29.1
MAMBA ?= micromamba
NEWEST ?= $(VENV)-newest
NEWEST_PYTHONS ?= 3.15 3.14 3.13 3.12
NEWEST_TORCH ?= pytorch>=2.11

# Most installed files are never imported, so Python compiles and caches them on first use instead.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-devices test-slow test-vision test-newest-python
.PHONY: lint bench notebooks docs

demo: $(VENV)/.with-pandas
	$(BIN)/python examples/demo.py

test: $(VENV)/.with-test
	$(MAKE) --no-print-directory -j2 lint test-quick
	$(MAKE) --no-print-directory test-devices

# Probing for vector instructions takes Inductor longer than compiling. The slow tests use them.
test-quick: $(VENV)/.with-test
	OMP_NUM_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=0 \
		$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

# On a simulated device, device="auto" is the GPU, so the ordinary tests run its paths.
ON_DEVICE := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -p tests.simulated_device
ON_CUDA := $(addprefix tests/,callbacks checks ensembles estimators model storage loading wrappers) \
	$(addprefix tests/,packs/test_scheduling.py tasks/test_heads.py tasks/test_positions.py) \
	$(addprefix tests/training/test_,calibration.py context.py loop.py step.py weights.py) \
	$(addprefix tests/,data/test_nodes.py tasks/test_likelihood.py training/test_sampling.py) \
	--ignore-glob '*/test_gan.py' --ignore-glob '*/test_sklearn_checks.py' \
	--ignore-glob '*/test_checkpoint_kill.py' --ignore-glob '*/test_loggers.py'

test-devices: $(VENV)/.with-test
	SIMULATED_DEVICE=mps $(ON_DEVICE) -m mps tests/model
	SIMULATED_DEVICE=cuda $(ON_DEVICE) -n 2 -m cuda tests
	SIMULATED_DEVICE=cuda $(ON_DEVICE) -n 2 -m "not slow and not cuda" $(ON_CUDA)

test-slow: $(VENV)/.with-test
	$(BIN)/pytest -q -m slow
	$(MAKE) --no-print-directory test-vision

# torchvision needs the build of torch that it was made for, so it has an environment of its own.
test-vision:
	$(MAKE) --no-print-directory VENV=$(VENV)-vision TORCH="$(TORCH_WITH_VISION)" $(VENV)-vision/.with-vision
	$(VENV)-vision/bin/pytest -q -m slow tests/vision

test-newest-python: $(NEWEST)/bin/uv
	$(NEWEST)/bin/python -c "import sys, torch; print(sys.version, torch.__version__)"
	$(MAKE) --no-print-directory VENV=$(NEWEST) test-quick

lint: $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

notebooks: $(VENV)/.with-test
	$(BIN)/python notebooks/run.py

docs: $(VENV)/.with-test
	$(BIN)/mkdocs build --strict

# torch goes in first, from wherever pip is set to find it, so that no other package picks its
# version. uv installs the rest, several times as fast.
$(VENV)/.with-torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile $(TORCH) uv
	touch $@

# On Linux, PyPI has only CUDA builds of torch. conda-forge has CPU builds, for some Pythons.
$(NEWEST)/bin/uv:
	for python in $(NEWEST_PYTHONS); do \
		$(MAMBA) create -q -y -p $(abspath $(NEWEST)) --override-channels -c conda-forge \
			python=$$python pip "$(NEWEST_TORCH)" "pytorch=*=cpu*" && break; \
	done
	$(NEWEST)/bin/pip install -q uv
	touch $(NEWEST)/.with-torch

$(VENV)/.with-%: setup.cfg $(VENV)/.with-torch
	$(BIN)/uv pip install -q --python $(BIN)/python -e ".[$*]"
	touch $@
