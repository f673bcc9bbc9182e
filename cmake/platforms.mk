# The C++ tests on other platforms: cross-compiled on x86-64 Debian 12, and run under emulation. Neither is in CI.
GTEST_SOURCE ?= /usr/src/googletest

.PHONY: test-arm test-windows-cpp

# $(call cross_build,toolchain file's name,programs,Debian's packages)
define cross_build
@for program in cmake ninja $(2); do command -v $$program >/dev/null || missing=yes; done; \
  [ -z "$$missing" ] && [ -d $(GTEST_SOURCE) ] || { echo "$@ needs: apt install cmake ninja-build googletest $(3)"; exit 1; }
cmake -S . -B $(BUILD)/$@ -G Ninja --toolchain $(CURDIR)/cmake/$(1).cmake -DANYATTN_BUILD_TESTS=ON \
  -DANYATTN_GTEST_SOURCE=$(GTEST_SOURCE)
cmake --build $(BUILD)/$@ -j $(JOBS)
endef
CROSS_TEST = ctest --test-dir $(BUILD)/$@ --output-on-failure --no-tests=error

# $(call on_arm,qemu's name for a processor,what the library must detect there)
on_arm = QEMU_CPU=$(1) ANYATTN_TEST_TARGETS="$(2)"
ARM_SAMPLE = qemu-aarch64 -L /usr/aarch64-linux-gnu $(BUILD)/$@/tests/cpp/anyattn_tests --gtest_brief=1 \
  --gtest_filter='Abi.*:*.HeadSizes/neon_*16:*Int8.NormalInputs/*'

# A sample runs on a processor with no extension and on one with DotProd, and every test on one with BF16 too. That takes
# a quarter of an hour. qemu 7.2 itself aborts when a forked child starts a thread.
test-arm: export GTEST_FILTER = -Pool.WorksInAForkedChild
test-arm:
	$(call cross_build,aarch64-linux,aarch64-linux-gnu-g++ qemu-aarch64 clang-tidy,g++-aarch64-linux-gnu qemu-user clang-tidy)
	clang-tidy -p $(BUILD)/$@ --quiet --extra-arg=-Wno-ignored-optimization-argument src/cpu/attention/targets.cpp \
	  src/cpu/runtime/instruction_set.cpp src/cpu/attention/rows.cpp src/cpu/attention/targets/neon*.cpp
	$(call on_arm,cortex-a53,neon scalar) $(ARM_SAMPLE)
	$(call on_arm,neoverse-n1,neon scalar int8) $(ARM_SAMPLE)
	$(call on_arm,max,neon_bf16 neon scalar int8) $(CROSS_TEST) --timeout 7200

test-windows-cpp: export PATH := $(TOOLCHAINS)/linux-3.12/bin:$(PATH)
test-windows-cpp: $(TOOLCHAINS)/gcc/installed $(TOOLCHAINS)/linux-3.12/installed $(WINE)/installed
	$(call cross_build,wheels/windows)
	$(WINE_VARIABLES) $(CROSS_TEST)
