enable_language(C)
find_package(GTest REQUIRED)

set(suites abi_test.cpp centre_test.cpp cpu_test.cpp dropout_test.cpp executor_test.cpp int8_test.cpp mask_test.cpp
           packed_test.cpp)
add_executable(anyattn_tests ${suites} call.cpp cpu_fixture.cpp header_test.c reference.cpp)
set_target_properties(anyattn_tests PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(anyattn_tests PRIVATE anyattn_objects GTest::gtest_main)
if(NOT MSVC)
  set_source_files_properties(header_test.c PROPERTIES COMPILE_OPTIONS -pedantic-errors)
  # These hold no loop worth optimising, and compile several times faster without.
  set_source_files_properties(${suites} PROPERTIES COMPILE_OPTIONS -O0)
endif()
add_test(NAME anyattn_tests COMMAND anyattn_tests)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_test(NAME cpu_targets_share_no_code
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:anyattn_objects>" -P
                   ${CMAKE_CURRENT_SOURCE_DIR}/no_shared_code.cmake)
  add_test(NAME installed_package_runs_the_example
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DGENERATOR=${CMAKE_GENERATOR} -DBUILD=${PROJECT_BINARY_DIR}
                   -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/c -DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed -P
                   ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
endif()
