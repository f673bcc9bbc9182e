cmake_minimum_required(VERSION 3.22)

# pyproject.toml is the one source of the version.
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(anyattn VERSION ${version} LANGUAGES CXX)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)

option(ANYATTN_BUILD_TESTS "Build the C++ tests" OFF)
option(ANYATTN_BUILD_PYTHON "Build the Python module outside pip" OFF)
set(ANYATTN_GTEST_SOURCE "" CACHE PATH "Build GoogleTest from this folder, in place of an installed one")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)
if(MSVC)
  # Else a std::mutex crashes beside an msvcp140.dll older than the compiler's, which the host may have loaded first.
  add_compile_definitions(_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
endif()

# The settings of every source file of the library.
add_library(anyattn_settings INTERFACE)
target_include_directories(anyattn_settings INTERFACE include src)
target_compile_definitions(anyattn_settings INTERFACE ANYATTN_BUILDING ANYATTN_VERSION="${PROJECT_VERSION}")
target_link_libraries(anyattn_settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
if(MSVC)
  target_compile_options(anyattn_settings INTERFACE /bigobj /permissive- /utf-8)
else()
  # The code says where it fuses a product and a sum.
  target_compile_options(anyattn_settings INTERFACE -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
endif()
if(WIN32)
  target_compile_definitions(anyattn_settings INTERFACE NOMINMAX WIN32_LEAN_AND_MEAN)
endif()

# The library's code, which the C++ tests link directly. Each back end adds its own sources.
add_library(anyattn_objects OBJECT
  src/api/attention.cpp
  src/api/library.cpp
  src/api/mask_program.cpp
  src/api/rowwise.cpp
  src/rowwise/problem.cpp
  src/attention/backward.cpp
  src/attention/blocks.cpp
  src/attention/mask_program.cpp
  src/attention/planner.cpp
  src/core/executor.cpp
  src/core/process.cpp
  src/core/tensor.cpp
  src/attention/validate.cpp)
target_link_libraries(anyattn_objects PUBLIC anyattn_settings)
add_subdirectory(src/cpu)
add_subdirectory(src/cuda)

function(add_anyattn_library target)
  add_library(${target} SHARED)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME anyattn)
  target_link_libraries(${target} PRIVATE anyattn_objects)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(${target} PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
  elseif(MINGW)
    # The DLL has the name that MSVC gives it, and needs none of MinGW's beside it.
    set_target_properties(${target} PROPERTIES PREFIX "")
    target_link_options(${target} PRIVATE -static)
  endif()
endfunction()

add_anyattn_library(anyattn)
add_library(anyattn::anyattn ALIAS anyattn)
# The C ABI is only appended to, so SOVERSION stays as it is from release to release.
set_target_properties(anyattn PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

if(NOT MSVC AND NOT CMAKE_CROSSCOMPILING AND NOT SKBUILD)
  add_executable(cpu_peak EXCLUDE_FROM_ALL tools/cpu_peak.cpp)
  target_compile_options(cpu_peak PRIVATE -march=native -ffp-contract=fast)
  target_link_libraries(cpu_peak PRIVATE anyattn)
endif()

include(cmake/package.cmake)
if(SKBUILD OR ANYATTN_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(ANYATTN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
