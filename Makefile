# Without PYTHON, every target sets up .venv first. With PYTHON=/path/to/python it uses that environment as it is.
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
PYTEST_ARGS ?= -n auto --maxprocesses 12 --dist worksteal
MINDSPORE_TESTS ?= tests/mindspore

ifeq ($(origin PYTHON),undefined)
PYTHON := $(CURDIR)/.venv/bin/python
ENVIRONMENT := .venv/installed
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

CONFIGURE = cmake -S . -B $(BUILD) -G Ninja -DANYATTN_BUILD_PYTHON=ON -DPython_EXECUTABLE="$$(command -v $(PYTHON))"
# Empty if the system has GoogleTest.
FETCHED_GTEST := $(shell $(CXX) -E -x c++ -include gtest/gtest.h /dev/null >/dev/null 2>&1 || echo $(BUILD)/googletest)
SOURCES = $(shell find examples include src python tests tools -regex '.*\.[ch]\(pp\)*' -o -name '*.cuh' -o -name '*.cu')

.PHONY: build demo sanitize test test-cpp test-python test-mindspore test-packaging lint lint-python lint-cpp configure-tests
.NOTPARALLEL:

# Puts the library and the module into python/anyattn, for use with PYTHONPATH=python.
build: $(ENVIRONMENT)
	$(CONFIGURE)
	cmake --build $(BUILD) -j $(JOBS) --target _native
	cmake --install $(BUILD) --component python --prefix python

demo: build
	$(PYTHON) examples/train_lora.py $(DEMO_ARGS)

test: test-cpp test-python

test-cpp: configure-tests
	cmake --build $(BUILD) -j $(JOBS)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

test-python: build
	$(PYTHON) -m pytest $(PYTEST_ARGS)

# In an environment of its own, which has no torch. The tests' conftest.py needs torch.
test-mindspore: build .venv-mindspore/installed
	.venv-mindspore/bin/python -m pytest --noconftest $(MINDSPORE_TESTS)

# Installs a wheel, the sdist and the last commit into fresh environments, and uses them there.
test-packaging: $(ENVIRONMENT)
	ANYATTN_TEST_PACKAGING=1 CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PYTHON) -m pytest --noconftest -v tests/project/test_packaging.py

# The C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer, in a build of their own.
sanitize: $(ENVIRONMENT) $(FETCHED_GTEST)
	cmake -S . -B $(BUILD)/sanitize -G Ninja -DANYATTN_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=Sanitize \
	  -DANYATTN_GTEST_SOURCE=$(abspath $(FETCHED_GTEST)) \
	  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
	cmake --build $(BUILD)/sanitize -j $(JOBS) --target anyattn_tests
	$(BUILD)/sanitize/tests/cpp/anyattn_tests --gtest_brief=1

lint: lint-python lint-cpp

lint-python: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) tools/check_includes.py
	$(PYTHON) -c 'from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))'
	$(PYTHON) -m mypy

lint-cpp: configure-tests
	@command -v clang-format && command -v clang-tidy || { echo "Install clang-format and clang-tidy 14"; exit 1; }
	clang-format --dry-run --Werror $(SOURCES)
	printf '%s\n' $(filter %.cpp,$(SOURCES)) | xargs -n 1 -P $(JOBS) clang-tidy -p $(BUILD) --quiet
	clang-tidy --quiet examples/c/main.c -- -std=c99 -Iinclude
	cmake --build $(BUILD) --target anyattn_kernel_sources
	clang-tidy --quiet --header-filter=src/cuda/kernels tests/lint/kernels.cu -- -std=c++20 -x cuda --cuda-device-only \
	  --cuda-gpu-arch=sm_86 -nocudainc -nocudalib -Isrc/cuda/kernels -I$(BUILD)/src/cuda/generated

configure-tests: $(ENVIRONMENT) $(FETCHED_GTEST)
	$(CONFIGURE) -DANYATTN_BUILD_TESTS=ON -DANYATTN_GTEST_SOURCE=$(abspath $(FETCHED_GTEST))

$(BUILD)/googletest:
	git -c advice.detachedHead=false clone --depth 1 --branch v1.17.0 https://github.com/google/googletest $@ || { \
	  echo "The C++ tests need GoogleTest: apt install libgtest-dev, dnf install gtest-devel or brew install googletest"; \
	  exit 1; }

.venv/installed: pyproject.toml
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install --quiet uv
	$(PYTHON) -m uv pip install -r pyproject.toml --extra examples --group build --group test --group lint
	touch $@

.venv-mindspore/installed: pyproject.toml | $(ENVIRONMENT)
	$(PYTHON) -m uv venv --quiet --clear --python $(PYTHON) $(@D)
	$(PYTHON) -m uv pip install --python $(@D) --group mindspore
	touch $@

include cmake/wheels/wheels.mk
include cmake/wheels/tests.mk
include cmake/platforms.mk
