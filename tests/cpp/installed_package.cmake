# Installs BUILD under WORK, checks what the library exports, and builds and runs each of EXAMPLES against it. Run with
# cmake -P. A cross build also gives its TOOLCHAIN file and its EMULATOR.
cmake_minimum_required(VERSION 3.22)

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${WORK})
set(prefix ${WORK}/prefix)
run(${CMAKE_COMMAND} --install ${BUILD} --component Unspecified --prefix ${prefix})

file(GLOB_RECURSE library ${prefix}/libanyattn.so ${prefix}/anyattn.dll)
if(library MATCHES "dll$")
  execute_process(COMMAND ${OBJDUMP} -p ${library} OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "Name Pointer\\] Table[^\n]*\n((\t[^\n]*\n)*)" table "${headers}")
  string(REGEX REPLACE "[^\n]*Hint Name\n" "" symbols "${CMAKE_MATCH_1}")
else()
  execute_process(COMMAND ${NM} --dynamic --defined-only ${library} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
endif()
string(REGEX MATCHALL "[^ \n]+\n" exported "${symbols}")
list(TRANSFORM exported STRIP)
list(SORT exported)
file(STRINGS ${prefix}/include/anyattn/anyattn.h declared REGEX "^ANYATTN_API")
list(TRANSFORM declared REPLACE "^[^(]* (anyattn_[a-z_]+)\\(.*" "\\1")
list(SORT declared)
if(NOT "anyattn_forward" IN_LIST declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "The header declares\n${declared}\nbut the library exports\n${exported}")
endif()

foreach(example IN LISTS EXAMPLES)
  get_filename_component(name ${example} NAME)
  run(${CMAKE_COMMAND} -S ${example} -B ${WORK}/${name} -G ${GENERATOR} -DCMAKE_PREFIX_PATH=${prefix}
      -DCMAKE_TOOLCHAIN_FILE=${TOOLCHAIN} -DCMAKE_RUNTIME_OUTPUT_DIRECTORY=${prefix}/bin)
  run(${CMAKE_COMMAND} --build ${WORK}/${name})
  file(GLOB program ${prefix}/bin/example*)
  run(${EMULATOR} ${program})
  file(REMOVE ${program})
endforeach()
