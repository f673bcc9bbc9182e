# Installs BUILD under WORK, checks what the library exports, and builds and runs EXAMPLE against it. Run with cmake -P.
function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${WORK})
run(${CMAKE_COMMAND} --install ${BUILD} --component Unspecified --prefix ${WORK}/prefix)

file(GLOB_RECURSE library ${WORK}/prefix/libanyattn.so)
execute_process(COMMAND ${NM} --dynamic --defined-only ${library} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE "[^\n]* anyattn_[a-z_]+\n" "" others "${symbols}")
if(NOT symbols MATCHES "anyattn_forward" OR NOT others STREQUAL "")
  message(FATAL_ERROR "The library must export its C ABI and nothing else, but it exports:\n${symbols}")
endif()

run(${CMAKE_COMMAND} -S ${EXAMPLE} -B ${WORK}/example -G ${GENERATOR} -DCMAKE_PREFIX_PATH=${WORK}/prefix)
run(${CMAKE_COMMAND} --build ${WORK}/example)
run(${WORK}/example/example)
