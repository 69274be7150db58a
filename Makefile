# Every target makes its own environment in .venv. To reuse one, name its interpreter: make test PYTHON=python
export PYTHONSAFEPATH := 1

ifeq ($(origin PYTHON),command line)
SETUP := reuse
else
PYTHON := .venv/bin/python
SETUP := .venv/installed
endif

ifeq ($(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU '),0)
TESTED := torch==2.13.0 triton
else
TESTED := 'torch==2.11.*' 'triton==3.6.*'
endif

PACKAGES := cli dashboards db kernels tuner
OLDEST := build/triton-3.6
LOWEST := build/lowest
PYTEST := $(PYTHON) -m pytest -n auto --maxprocesses 16 --dist worksteal

.PHONY: demo test test-slow test-oldest test-lowest test-engines lint docs shipped setup reuse

demo: setup
	$(PYTHON) examples/demo.py

test: setup
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

# The kernel tests again, on the oldest supported Triton. Its interpreter needs an older NumPy.
test-oldest: setup
	test -d $(OLDEST) || $(PYTHON) -m pip install --quiet --no-deps --target $(OLDEST) triton==3.6.0 'numpy<2.4'
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -m 'kernel and not slow' $(ARGS)

# The commands again, on the oldest release of every other dependency. Those lack the newest ones' pytest plugins,
# and transformers, which one test file needs, does not import beside them.
test-lowest: setup $(LOWEST)
	PYTHONPATH=$(abspath $(LOWEST)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist -p timeout \
		$(addprefix tests/,cli dashboards db service tuner/search tuner/workloads) \
		--ignore tests/tuner/workloads/test_layouts.py $(ARGS)

$(LOWEST): pyproject.toml
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-warn-conflicts --target $@ $$($(PYTHON) scripts/lowest.py)

test-engines:
	tests/engines/run

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	MYPYPATH=build/tree $(PYTHON) -m mypy $(addprefix -p tilefit.,$(PACKAGES) engines)
	MYPYPATH=build/tree $(PYTHON) -m mypy benchmarks examples scripts

docs: setup
	$(PYTHON) scripts/document_operators.py

shipped: setup
	$(PYTHON) scripts/ship.py $(ARGS)

setup: $(SETUP) build/tree

# Editors and mypy need the folders laid out as they are imported.
build/tree:
	mkdir -p $@/tilefit
	for folder in $(PACKAGES) kernels/engines; do ln -s ../../../$$folder $@/tilefit/; done

reuse:
	@$(PYTHON) -c 'import tilefit.db' 2>/dev/null || $(PYTHON) -m pip install -e '.[test]'

.venv/installed: pyproject.toml
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet $(TESTED) -e '.[test,lint,postgres,ray]'
	touch $@
