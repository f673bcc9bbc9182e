enable_language(C)
if(ANYATTN_GTEST_SOURCE)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory(${ANYATTN_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

set(suites abi_test.cpp backward_test.cpp cpu_test.cpp dropout_test.cpp executor_test.cpp files_test.cpp int8_test.cpp
           blocks_test.cpp jvp_test.cpp mask_test.cpp packed_test.cpp rowwise_test.cpp)
add_executable(anyattn_tests ${suites} call.cpp cpu_fixture.cpp header_test.c reference.cpp system.cpp)
set_target_properties(anyattn_tests PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(anyattn_tests PRIVATE anyattn_objects GTest::gtest_main)
if(NOT MSVC)
  set_source_files_properties(header_test.c PROPERTIES COMPILE_OPTIONS -pedantic-errors)
  # These hold no loop worth optimising, and compile several times faster without.
  set_source_files_properties(${suites} PROPERTIES COMPILE_OPTIONS -O0)
endif()
add_test(NAME anyattn_tests COMMAND anyattn_tests)
add_executable(first_abi_test first_abi_test.c)
target_link_libraries(first_abi_test PRIVATE anyattn_objects)
add_test(NAME first_abi_test COMMAND first_abi_test)
# Wine may give a program that crashed the exit code 0.
set_tests_properties(anyattn_tests first_abi_test PROPERTIES FAIL_REGULAR_EXPRESSION "wine: Unhandled")

# The mocks lie in a folder of their own, where no loader looks.
add_library(mock_nvrtc SHARED mock_nvrtc.c)
add_library(mock_builtins SHARED mock_nvrtc.c)
target_link_libraries(mock_nvrtc PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(mock_builtins PRIVATE BUILTINS)
set_target_properties(mock_nvrtc mock_builtins PROPERTIES LIBRARY_OUTPUT_DIRECTORY mocks RUNTIME_OUTPUT_DIRECTORY mocks)
if(WIN32)
  set_target_properties(mock_builtins PROPERTIES PREFIX "" OUTPUT_NAME nvrtc-builtins64_128)
else()
  set_target_properties(mock_builtins PROPERTIES OUTPUT_NAME nvrtc-builtins SUFFIX .so.12.8)
endif()
add_dependencies(anyattn_tests mock_nvrtc mock_builtins)
set_source_files_properties(files_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "MOCK_NVRTC=\"$<TARGET_FILE:mock_nvrtc>\";MOCK_BUILTINS=\"$<TARGET_FILE:mock_builtins>\"")

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" OR MINGW)
  add_test(NAME cpu_targets_share_no_code
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:anyattn_objects>" -P
                   ${CMAKE_CURRENT_SOURCE_DIR}/no_shared_code.cmake)
  add_test(NAME installed_package_runs_the_examples
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJDUMP=${CMAKE_OBJDUMP} -DGENERATOR=${CMAKE_GENERATOR}
                   -DTOOLCHAIN=${CMAKE_TOOLCHAIN_FILE} "-DEMULATOR=${CMAKE_CROSSCOMPILING_EMULATOR}"
                   "-DEXAMPLES=${PROJECT_SOURCE_DIR}/examples/c;${PROJECT_SOURCE_DIR}/examples/cpp"
                   -DBUILD=${PROJECT_BINARY_DIR} -DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed -P
                   ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
endif()
