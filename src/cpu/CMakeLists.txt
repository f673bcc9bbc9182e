include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)

target_sources(anyattn_objects PRIVATE
  attention/backend.cpp
  attention/backward.cpp
  attention/block_map.cpp
  attention/centres.cpp
  attention/forward.cpp
  attention/make_tiles.cpp
  attention/mask_gradient.cpp
  attention/packed.cpp
  attention/rows.cpp
  attention/schedule.cpp
  attention/targets.cpp
  attention/underflow.cpp
  attention/visibility.cpp
  runtime/instruction_set.cpp)

# Compiles targets/<name>.cpp with the flags that follow the name.
function(anyattn_cpu_target name)
  set(flags ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC warns falsely inside its own AVX-512 headers.
    list(APPEND flags -Wno-maybe-uninitialized -Wno-uninitialized)
  endif()
  string(TOUPPER ${name} upper)
  target_sources(anyattn_objects PRIVATE attention/targets/${name}.cpp)
  set_property(SOURCE attention/targets/${name}.cpp TARGET_DIRECTORY anyattn_objects PROPERTY COMPILE_OPTIONS ${flags})
  set_property(SOURCE attention/targets.cpp runtime/instruction_set.cpp TARGET_DIRECTORY anyattn_objects
               APPEND PROPERTY COMPILE_DEFINITIONS ANYATTN_HAS_${upper})
endfunction()

anyattn_cpu_target(scalar)

check_cxx_source_compiles("#if !defined(__x86_64__) && !defined(_M_X64)\n#error\n#endif\nint main() {}" ANYATTN_X86_64)
if(ANYATTN_X86_64 AND MSVC)
  anyattn_cpu_target(avx2 /arch:AVX2)
  anyattn_cpu_target(avx512 /arch:AVX512)
elseif(ANYATTN_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  if(WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # There GCC aligns the stack to 16 bytes, yet moves wider vectors to it as if aligned. This needs binutils 2.38.
    list(APPEND avx2 -Wa,-muse-unaligned-vector-move)
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  anyattn_cpu_target(avx2 ${avx2})
  anyattn_cpu_target(avx512 ${avx512})
  # An older assembler lacks these instructions, and the library then does without them.
  check_cxx_source_compiles("int main() { asm(\"vdpbf16ps %zmm0, %zmm1, %zmm2\"); }" ANYATTN_ASSEMBLES_BF16)
  check_cxx_source_compiles("int main() { asm(\"tdpbf16ps %tmm0, %tmm1, %tmm2\"); }" ANYATTN_ASSEMBLES_AMX)
  check_cxx_source_compiles("int main() { asm(\"vpdpbusd %zmm0, %zmm1, %zmm2\"); }" ANYATTN_ASSEMBLES_AVX512_VNNI)
  check_cxx_source_compiles("int main() { asm(\"{vex} vpdpbusd %ymm0, %ymm1, %ymm2\"); }" ANYATTN_ASSEMBLES_AVX_VNNI)
  if(ANYATTN_ASSEMBLES_AVX512_VNNI)
    anyattn_cpu_target(avx512_vnni ${avx512})
  endif()
  if(ANYATTN_ASSEMBLES_AVX_VNNI)
    anyattn_cpu_target(avx_vnni ${avx2})
  endif()
  if(ANYATTN_ASSEMBLES_BF16)
    anyattn_cpu_target(avx512_bf16 ${avx512} -mavx512bf16)
  endif()
  if(ANYATTN_ASSEMBLES_BF16 AND ANYATTN_ASSEMBLES_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    anyattn_cpu_target(amx ${avx512} -mavx512bf16)
  endif()
endif()

check_cxx_source_compiles("#if !defined(__aarch64__) && !defined(_M_ARM64)\n#error\n#endif\nint main() {}" ANYATTN_ARM64)
# GCC's first scheduler loads all of a step's words at once, and the sums then spill.
set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
if(ANYATTN_ARM64)
  anyattn_cpu_target(neon ${neon})
endif()
if(ANYATTN_ARM64 AND NOT MSVC)
  anyattn_cpu_target(neon_dot ${neon} -march=armv8.2-a+dotprod)
  check_cxx_compiler_flag(-march=armv8.2-a+bf16 ANYATTN_COMPILES_ARM_BF16)
  if(ANYATTN_COMPILES_ARM_BF16)
    anyattn_cpu_target(neon_bf16 ${neon} -march=armv8.2-a+bf16)
  endif()
endif()
