# The C++ tests on other platforms: cross-compiled on x86-64 Debian 12, and run under emulation. Neither is in CI.
GTEST_SOURCE ?= /usr/src/googletest

.PHONY: test-arm test-windows

# $(call cross_build,toolchain file's name,programs,Debian's packages)
define cross_build
@for program in cmake ninja $(2); do command -v $$program >/dev/null || missing=yes; done; \
  [ -z "$$missing" ] && [ -d $(GTEST_SOURCE) ] || { echo "$@ needs: apt install cmake ninja-build googletest $(3)"; exit 1; }
cmake -S . -B $(BUILD)/$@ -G Ninja --toolchain $(CURDIR)/cmake/$(1).cmake -DANYATTN_BUILD_TESTS=ON \
  -DANYATTN_GTEST_SOURCE=$(GTEST_SOURCE)
cmake --build $(BUILD)/$@ -j $(JOBS)
endef
CROSS_TEST = ctest --test-dir $(BUILD)/$@ --output-on-failure --no-tests=error

# Wine gets a prefix of its own, runs without Mono, Gecko and its debugger, and needs UTF-8 for the tests' file names.
test-windows: export WINEPREFIX = $(abspath $(BUILD))/test-windows/wine
test-windows: export WINEDLLOVERRIDES = mscoree,mshtml,winedbg.exe=
test-windows: export WINEDEBUG = -all
test-windows: export LC_ALL = C.UTF-8
test-windows:
	$(call cross_build,mingw,x86_64-w64-mingw32-g++-posix wine,g++-mingw-w64-x86-64-posix wine wine64)
	$(CROSS_TEST)
