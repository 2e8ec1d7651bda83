# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
PACKAGES ?= torch
ARGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(PATH):$(BIN)
CYTHON := fastlaunch/_launch.pyx $(wildcard fastlaunch/_native/*/*.pxi)
SOURCES := pyproject.toml setup.py $(CYTHON) $(wildcard fastlaunch/_native/*.* fastlaunch/testing/*.[ch])

.PHONY: bench test long benchmarks lint sanitize coverage guards package

bench: $(VENV)/installed
	$(BIN)/fastlaunch bench $(ARGS)

# A process has one driver, so AMD takes a pass of its own, and so does a real GPU.
test: $(VENV)/installed
	$(BIN)/pytest $(ARGS)
	$(BIN)/pytest --hip gfx942 $(ARGS)
	if $(BIN)/python -c 'import fastlaunch.testing as t; exit(not t.has_gpu())'; then $(BIN)/pytest --recording $(ARGS); fi

long: ARGS += --long
long: test

benchmarks: $(VENV)/installed
	$(BIN)/pytest bench --benchmark-quiet $(ARGS)

lint: $(VENV)/installed
	$(BIN)/pip install --quiet ruff cython-lint mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(CYTHON) fastlaunch/_native/*.pxd
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml --ignore-missing-stub fastlaunch._launch

# The next three build the core another way, so they work on a copy of the sources.
COPY = rm -rf .envs/$@ && mkdir -p .envs/$@ && git ls-files -co --exclude-standard | tar cT - | tar xC .envs/$@ \
	&& $(BIN)/pip install --quiet Cython coverage && cd .envs/$@ && export PYTHONPATH=$$PWD
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all

# Python leaks by design, so leaks are left to tests/test_memory.py. libstdc++ must be there when ASan starts.
sanitize: $(VENV)/installed
	$(COPY) && CFLAGS="$(SANITIZERS) -fwrapv" LDFLAGS="$(SANITIZERS)" $(BIN)/python setup.py --quiet build_ext --inplace \
	&& export LD_PRELOAD="$$(cc -print-file-name=libasan.so) libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
	&& $(BIN)/pytest --recording --capture=sys $(ARGS) && $(BIN)/pytest --hip gfx942 --capture=sys tests/test_amd.py

# The tracer makes the memory tests too slow, and swallows the Ctrl-C test's interrupt.
# Cython's plugin knows the included files only once it has seen the module's own.
REPORTED := $(CYTHON) $(wildcard fastlaunch/*.py fastlaunch/*/*.py)
coverage: $(VENV)/installed
	$(COPY) && FASTLAUNCH_TRACE=1 $(BIN)/python setup.py --quiet build_ext --inplace \
	&& $(BIN)/coverage run -m pytest --recording --deselect tests/test_memory.py \
	--deselect tests/test_concurrency.py::test_ctrl_c $(ARGS) \
	&& $(BIN)/coverage report --show-missing $(REPORTED)

guards: $(VENV)/installed
	$(COPY) && $(BIN)/python tests/break_guards.py $(ARGS)

package: $(VENV)/installed
	$(BIN)/pip install --quiet build
	PYTHON=$(BIN)/python bash .ci/package

# All environments build in the same folder, so they take turns. Triton hashes its library in every process that
# compiles, which many tests start, and most of that library is debugging information.
$(VENV)/installed: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(if $(PACKAGES),$(BIN)/pip install --quiet $(PACKAGES))
	flock Makefile $(BIN)/pip install --quiet --editable '.[test]' $(PACKAGES)
	strip $(VENV)/lib/*/site-packages/triton/_C/libtriton.so
	touch $@
