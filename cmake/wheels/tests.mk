# Installs the wheels into fresh environments that have no compiler, and uses them. Windows' run under Wine.
TESTED_PYTHONS ?= 3.10 3.11 3.12 3.13
WINDOWS_TESTS ?= tests
WINE = $(TOOLCHAINS)/wine
# Wine runs without Mono, Gecko and its debugger. With its own C++ runtime, an exception in a backward crashes torch.
# It lacks a function that OpenMP's affinity needs, and needs UTF-8 for file names.
WINE_VARIABLES = WINEPREFIX=$(WINE) WINEDEBUG=-all KMP_AFFINITY=disabled LC_ALL=C.UTF-8 \
  WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=;vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait=n'
BUILD_DLL = $(TOOLCHAINS)/gcc/bin/x86_64-w64-mingw32-gcc -shared

.PHONY: test-wheels test-windows

test-wheels: $(TESTED_PYTHONS:%=test-wheel-linux-%) $(TESTED_PYTHONS:%=test-wheel-windows-%)

# Users' folders have such names.
PLACE = $(abspath $(BUILD))/test-wheels/$(1) $* Prüfung 测试
BYTECODE = PYTHONPYCACHEPREFIX=$(abspath $(BUILD))/test-wheels/bytecode # outlives the environments
DEMO = examples/train_lora.py --device cpu --size 32 --pretrain-steps 20 --steps 5 --output "$(PLACE)/outputs"
FOR_WINDOWS = --quiet --python $(TOOLS)/python --python-platform x86_64-pc-windows-msvc --python-version $* \
  --only-binary :all: --target "$(call PLACE,windows)/Lib/site-packages"
# Python under Wine needs its streams to be pipes. Wine may give a program that crashed the exit code 0.
in_wine = $(WINE_VARIABLES) $(BYTECODE) PYTHONPATH= bash -o pipefail -c \
  'wine "$$@" </dev/null 2>&1 | awk "{print; fflush()} /wine: Unhandled/ {crashed = 1} END {exit crashed}"' - \
  "$(call PLACE,windows)/python.exe"

test-windows: test-windows-cpp test-wheel-windows-3.12 test-windows-python-3.12

# NVRTC is the real one from pip, and the driver a mock.
test-windows-python-%:
	$(UV) pip install $(FOR_WINDOWS) --group test --constraints cmake/wheels/wine.txt \
	  nvidia-cuda-nvrtc-cu12 nvidia-cuda-nvrtc
	$(BUILD_DLL) -DCARD=86 -DVERSION=13000 tests/cuda/mocks/driver.c -o $(BUILD)/test-wheels/nvcuda.dll
	$(in_wine) -m anyattn.cli doctor
	ANYATTN_TEST_DRIVER=$(BUILD)/test-wheels/nvcuda.dll $(in_wine) -m pytest -m 'not gpu' $(WINDOWS_TESTS)

.SECONDEXPANSION:
serving = $(if $(filter 3.10 3.11,$*),$*,3.12)

test-wheel-linux-%: wheel-linux-$$(serving) $(TOOLCHAINS)/linux-%/installed
	$(UV) venv --quiet --clear --python $(TOOLCHAINS)/linux-$*/bin/python "$(call PLACE,linux)"
	$(UV) pip install --quiet --python "$(call PLACE,linux)" --only-binary :all: --find-links $(DIST) --no-index \
	  --no-deps --refresh anyattn
	$(UV) pip install --quiet --python "$(call PLACE,linux)" --only-binary :all: -r pyproject.toml --extra examples
	env -u PYTHONPATH $(BYTECODE) PATH="$(call PLACE,linux)/bin" python $(call DEMO,linux)

test-wheel-windows-%: wheel-windows-$$(serving) $(TOOLCHAINS)/windows-%/installed $(WINE)/installed
	rm -rf "$(call PLACE,windows)"
	mkdir -p $(BUILD)/test-wheels
	cp -a $(TOOLCHAINS)/windows-$* "$(call PLACE,windows)"
	$(UV) pip install $(FOR_WINDOWS) -r pyproject.toml --extra examples --constraints cmake/wheels/wine.txt pip
	cp cmake/wheels/wine.pth "$(call PLACE,windows)/Lib/site-packages"
	$(in_wine) -m pip install --quiet --no-index --no-warn-script-location --find-links $(DIST) anyattn
	$(in_wine) $(call DEMO,windows)

$(WINE)/installed: $(TOOLCHAINS)/gcc/installed
	dpkg --status wine wine64 googletest >/dev/null 2>&1 || { as_root=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	  $$as_root apt-get update -qq && \
	  $$as_root apt-get install -y -qq --no-install-recommends 'wine=8.0*' 'wine64=8.0*' googletest; }
	mkdir -p $(@D)
	$(WINE_VARIABLES) wine winecfg -v win10
	$(BUILD_DLL) cmake/wheels/bcryptprimitives.c -o $(WINE)/drive_c/windows/system32/bcryptprimitives.dll
	touch $@
