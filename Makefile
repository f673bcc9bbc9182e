# Without PYTHON, every target sets up .venv first. With PYTHON=/path/to/python it uses that environment as it is.
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

ifeq ($(origin PYTHON),undefined)
PYTHON := $(CURDIR)/.venv/bin/python
ENVIRONMENT := .venv/installed
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: build

# Puts the library and the module into python/anyattn, for use with PYTHONPATH=python.
build: $(ENVIRONMENT)
	cmake -S . -B $(BUILD) -G Ninja -DANYATTN_BUILD_PYTHON=ON -DPython_EXECUTABLE="$$(command -v $(PYTHON))"
	cmake --build $(BUILD) -j $(JOBS) --target _native
	cmake --install $(BUILD) --component python --prefix python

.venv/installed: pyproject.toml
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install --quiet uv
	$(PYTHON) -m uv pip install -r pyproject.toml --extra examples --group build --group test --group lint
	touch $@
