# A toolchain file for `make wheels`: conda-forge's MinGW, which shares the C runtime of Windows' Python.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_CXX_COMPILER $ENV{TOOLCHAINS}/gcc/bin/x86_64-w64-mingw32-g++)
set(CMAKE_C_COMPILER $ENV{TOOLCHAINS}/gcc/bin/x86_64-w64-mingw32-gcc)
set(CMAKE_EXE_LINKER_FLAGS_INIT -static)
set(CMAKE_MODULE_LINKER_FLAGS_INIT -static)
set(CMAKE_CROSSCOMPILING_EMULATOR wine)
