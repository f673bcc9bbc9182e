# Wheels for three systems, all built on x86-64 Linux. micromamba brings the compilers and the Pythons.
SYSTEMS ?= linux windows macos
PYTHONS ?= 3.10 3.11 3.12
DIST ?= dist
export TOOLCHAINS ?= $(abspath $(BUILD))/toolchains
export ZIG = $(TOOLCHAINS)/zig/ziglang/zig

GCC_PACKAGES = gxx_impl_linux-64=12.4.0 binutils_impl_linux-64=2.46.1 sysroot_linux-64=2.28 gxx_impl_win-64=13.4.0 \
  binutils_impl_win-64=2.45.1 m2w64-sysroot_win-64=12.0.0.r4.gg4f2fc60ca ccache=4.14 lld=22.1.6 patchelf=0.19.2 \
  actionlint=1.7.12
ZIG_PACKAGE = ziglang==0.17.1
python_package = python=$(filter $(1).%,3.10.21 3.11.16 3.12.14 3.13.15)
macos_package = python=$(filter $(1).%,3.10.20 3.11.15 3.12.13)
# Python's own libraries. Left to itself, conda would add the Windows SDK's C runtime, for which Wine has its own.
WINDOWS_PACKAGES = bzip2=1.0.8 libexpat=2.8.1 libffi=3.7.0 liblzma=5.8.3 libmpdec=4.0.0 libsqlite=3.53.4 libzlib=1.3.2 \
  openssl=3.6.4 vc14_runtime=14.51.36247

CONDA_CREATE = micromamba create --yes --override-channels --channel conda-forge --prefix $(@D)
UV = $(PYTHON) -m uv
TOOLS = $(TOOLCHAINS)/linux-3.12/bin

.PHONY: wheels lint-workflow micromamba
.PRECIOUS: $(foreach system,linux windows macos,$(TOOLCHAINS)/$(system)-%/installed)

wheels: $(foreach system,$(SYSTEMS),$(PYTHONS:%=wheel-$(system)-%))
	ANYATTN_TEST_WHEELS=$(DIST) $(TOOLS)/python -m pytest --noconftest -v tests/project/test_wheels.py

# $(call build_wheel,system,platform tag,suffix of a module,the target's headers,options)
# The build runs in Linux's Python of the same version, and the 3.12 wheel serves every later one.
define build_wheel
rm -f $(call wheel,$(2))
PATH=$(TOOLCHAINS)/linux-$*/bin:$(TOOLCHAINS)/gcc/bin:$$PATH PYTHONPATH= CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
  CMAKE_CXX_COMPILER_LAUNCHER=ccache _PYTHON_HOST_PLATFORM=$(2) SETUPTOOLS_EXT_SUFFIX=$(3) \
  python -m build --wheel --no-isolation --outdir $(DIST) -Cbuild-dir=$(BUILD)/wheels/$(1)-$* \
  -Ccmake.toolchain-file=$(CURDIR)/cmake/wheels/$(1).cmake -Ccmake.define.NB_SUFFIX=$(3) \
  -Ccmake.define.Python_INCLUDE_DIR=$(TOOLCHAINS)/$(1)-$*/$(4) $(5)
$(if $(filter 3.12,$*),$(TOOLS)/abi3audit --strict --summary $(call wheel,$(2)))
endef
digits = $(subst .,,$*)
wheel = $(DIST)/anyattn-*-cp$(digits)-*-$(1).whl
BUILD_TOOLS = $(TOOLCHAINS)/gcc/installed $(TOOLCHAINS)/linux-3.12/installed $(TOOLCHAINS)/linux-%/installed

wheel-linux-%: $(BUILD_TOOLS)
	rm -f $(call wheel,manylinux*)
	$(call build_wheel,linux,linux_x86_64,.cpython-$(digits)-x86_64-linux-gnu.so,include/python$*)
	PATH=$(TOOLCHAINS)/gcc/bin:$$PATH $(TOOLS)/auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
	  --wheel-dir $(DIST) $(call wheel,linux_x86_64)
	rm $(call wheel,linux_x86_64)

wheel-windows-%: $(BUILD_TOOLS) $(TOOLCHAINS)/windows-%/installed
	$(call build_wheel,windows,win_amd64,.cp$(digits)-win_amd64.pyd,include,-Ccmake.define.NB_SUFFIX_S=.pyd \
	  -Ccmake.define.Python_LIBRARY=$(TOOLCHAINS)/windows-$*/libs/python$(digits).lib \
	  -Ccmake.define.Python_SABI_LIBRARY=$(TOOLCHAINS)/windows-$*/libs/python3.lib)

wheel-macos-%: $(BUILD_TOOLS) $(TOOLCHAINS)/macos-%/installed $(TOOLCHAINS)/zig/installed
	$(call build_wheel,macos,macosx_14_0_arm64,.cpython-$(digits)-darwin.so,include/python$*)

lint-workflow: $(TOOLCHAINS)/gcc/installed $(TOOLCHAINS)/linux-3.12/installed
	$(TOOLCHAINS)/gcc/bin/actionlint .github/workflows/*.yml
	for system in linux windows macos; do $(TOOLS)/cibuildwheel --platform $$system --print-build-identifiers || exit; done

micromamba:
	@command -v micromamba >/dev/null || { echo "The toolchains need micromamba: https://mamba.readthedocs.io"; exit 1; }

$(TOOLCHAINS)/gcc/installed: | micromamba
	$(CONDA_CREATE) $(GCC_PACKAGES)
	touch $@

$(TOOLCHAINS)/zig/installed: | $(ENVIRONMENT)
	$(UV) pip install --quiet --target $(@D) $(ZIG_PACKAGE)
	touch $@

$(TOOLCHAINS)/linux-%/installed: | micromamba $(ENVIRONMENT)
	$(CONDA_CREATE) $(call python_package,$*)
	$(UV) pip install --quiet --python $(@D)/bin/python --group wheels $(if $(filter 3.12,$*),--group audit)
	touch $@

# Wine 8 lacks a function that _wmi needs, and Python does without the module. micromamba adds lib beside Lib.
$(TOOLCHAINS)/windows-%/installed: | micromamba
	$(CONDA_CREATE) --platform win-64 --no-deps $(call python_package,$*) $(WINDOWS_PACKAGES)
	rm -rf $(@D)/DLLs/_wmi.pyd $(@D)/lib
	touch $@

$(TOOLCHAINS)/macos-%/installed: | micromamba
	CONDA_OVERRIDE_OSX=14.0 $(CONDA_CREATE) --platform osx-arm64 --no-deps $(call macos_package,$*)
	touch $@
