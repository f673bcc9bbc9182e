# A toolchain file for `make wheels`: conda-forge's GCC, against glibc 2.28. Its C++ library is newer than manylinux's.
set(CMAKE_CXX_COMPILER $ENV{TOOLCHAINS}/gcc/bin/x86_64-conda-linux-gnu-g++)
# conda's own specs would put the toolchain's folder into each library's search path.
set(CMAKE_SHARED_LINKER_FLAGS_INIT "-specs=builtin.specs -static-libstdc++")
set(CMAKE_MODULE_LINKER_FLAGS_INIT ${CMAKE_SHARED_LINKER_FLAGS_INIT})
