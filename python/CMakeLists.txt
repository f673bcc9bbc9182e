find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS binding/module.cpp binding/torch.cpp)
target_link_libraries(_native PRIVATE anyattn::anyattn)
if(APPLE)
  set_target_properties(_native PROPERTIES INSTALL_RPATH "@loader_path")
else()
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
endif()

install(TARGETS _native anyattn
  LIBRARY DESTINATION anyattn COMPONENT python
  RUNTIME DESTINATION anyattn COMPONENT python)
