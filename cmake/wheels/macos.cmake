# A toolchain file for `make wheels`: zig's Clang and C++ library, which need no SDK of Apple's.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER ${CMAKE_CURRENT_LIST_DIR}/zig-c++)
set(CMAKE_AR $ENV{TOOLCHAINS}/gcc/bin/x86_64-conda-linux-gnu-ar)
foreach(rule IN ITEMS CREATE APPEND)
  set(CMAKE_CXX_ARCHIVE_${rule} "$ENV{ZIG} ar qcs <TARGET> <OBJECTS>")
endforeach()
set(CMAKE_CXX_ARCHIVE_FINISH "")
# The linker signs each file, so nothing may edit it afterwards.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_NAME_TOOL false)
set(CMAKE_STRIP "" CACHE FILEPATH "")
