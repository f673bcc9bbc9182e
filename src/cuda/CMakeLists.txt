target_sources(anyattn_objects PRIVATE
  cache.cpp
  driver.cpp
  kernel.cpp
  nvrtc.cpp
  operands.cpp
  shared_library.cpp
  status.cpp
  hopper/backend.cpp
  hopper/plan.cpp)

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*.cuh kernels/*.hpp)
set(script ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/sources.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DKERNELS=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DOUTPUT=${embedded}
          -DGENERATED=${CMAKE_CURRENT_BINARY_DIR}/generated -P ${script}
  DEPENDS ${kernel_files} ${script}
  COMMENT "Embedding the CUDA kernels")
add_library(anyattn_kernel_sources STATIC ${embedded})
target_link_libraries(anyattn_kernel_sources PRIVATE anyattn_settings)
target_link_libraries(anyattn_objects PUBLIC anyattn_kernel_sources)
