target_sources(anyattn_objects PRIVATE
  attention/aligned_input.cpp
  attention/backend.cpp
  runtime/cache.cpp
  attention/call.cpp
  attention/decoding.cpp
  attention/finite_input.cpp
  attention/jvp.cpp
  attention/make_tiles.cpp
  runtime/driver.cpp
  runtime/kernel.cpp
  runtime/nvrtc.cpp
  attention/plan.cpp
  attention/prepared_centres.cpp
  attention/prepared_mask.cpp
  attention/quantised_inputs.cpp
  attention/split_results.cpp
  attention/tuned.cpp
  rowwise/call.cpp
  rowwise/group_norm.cpp
  rowwise/partial_sums.cpp
  rowwise/plan.cpp
  runtime/shared_library.cpp
  runtime/status.cpp
  runtime/tuning_file.cpp
  attention/hopper/backend.cpp
  attention/mma/backend.cpp)
target_include_directories(anyattn_objects PRIVATE kernels)  # as the params.hpp files name each other

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*.cuh kernels/*.hpp)
set(script ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/sources.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DKERNELS=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DOUTPUT=${embedded}
          -DGENERATED=${CMAKE_CURRENT_BINARY_DIR}/generated -P ${script}
  DEPENDS ${kernel_files} ../attention/dropout.hpp ../attention/mask_steps.hpp ../attention/thresholds.hpp ${script}
  COMMENT "Embedding the CUDA kernels")
add_library(anyattn_kernel_sources STATIC ${embedded})
target_link_libraries(anyattn_kernel_sources PRIVATE anyattn_settings)
target_link_libraries(anyattn_objects PUBLIC anyattn_kernel_sources)
