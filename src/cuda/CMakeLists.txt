target_sources(anyattn_objects PRIVATE
  aligned_input.cpp
  backend.cpp
  cache.cpp
  call.cpp
  driver.cpp
  kernel.cpp
  nvrtc.cpp
  plan.cpp
  prepared_centres.cpp
  prepared_mask.cpp
  quantised_inputs.cpp
  shared_library.cpp
  status.cpp
  hopper/backend.cpp
  mma/backend.cpp)

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*.cuh kernels/*.hpp)
set(script ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/sources.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DKERNELS=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DOUTPUT=${embedded}
          -DGENERATED=${CMAKE_CURRENT_BINARY_DIR}/generated -P ${script}
  DEPENDS ${kernel_files} ../core/dropout.hpp ${script}
  COMMENT "Embedding the CUDA kernels")
add_library(anyattn_kernel_sources STATIC ${embedded})
target_link_libraries(anyattn_kernel_sources PRIVATE anyattn_settings)
target_link_libraries(anyattn_objects PUBLIC anyattn_kernel_sources)
