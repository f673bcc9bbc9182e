find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# A wheel cannot hold symbolic links, so the package's copy of the library has no version in its name.
add_anyattn_library(anyattn_bundled)

# Under MinGW, older Pythons' headers would take pointers for 32 bits, and so misread integers.
if(MINGW)
  add_compile_definitions(MS_WIN64=)
endif()

# The stable ABI is used from Python 3.12 on.
nanobind_add_module(_native STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS
  binding/attention.cpp
  binding/devices.cpp
  binding/mask_program.cpp
  binding/module.cpp
  binding/rowwise.cpp
  binding/shortcut.cpp
  binding/snapshot.cpp
  binding/tensors.cpp)
target_link_libraries(_native PRIVATE anyattn_bundled)
target_include_directories(_native PRIVATE "${PROJECT_SOURCE_DIR}/src") # for attention/thresholds.hpp
if(APPLE)
  set_target_properties(_native PROPERTIES INSTALL_RPATH "@loader_path")
else()
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
endif()

install(TARGETS _native anyattn_bundled
  LIBRARY DESTINATION anyattn COMPONENT python
  RUNTIME DESTINATION anyattn COMPONENT python)
if(SKBUILD)
  install(FILES anyattn-run.pth DESTINATION . COMPONENT python)
endif()

# MindSpore has custom operators only on Linux.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_library(anyattn_mindspore MODULE aot/mindspore.cpp)
  target_link_libraries(anyattn_mindspore PRIVATE anyattn_bundled)
  foreach(target IN ITEMS _native anyattn_mindspore)
    target_link_options(${target} PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
  endforeach()
  set_target_properties(anyattn_mindspore PROPERTIES INSTALL_RPATH "$ORIGIN")
  add_dependencies(_native anyattn_mindspore) # so that one target builds the whole component
  install(TARGETS anyattn_mindspore LIBRARY DESTINATION anyattn COMPONENT python)
endif()
