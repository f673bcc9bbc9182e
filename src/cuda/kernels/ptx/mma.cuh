// Matrix instructions of one warp.
#pragma once

#include "ptx/base.cuh"

namespace anyattn::kernels::ptx {

/// Loads `Count` 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <int Count = 4, bool Transposed = false>
DEVICE void load_matrices(u32* x, u32 address) {
  static_assert(Count == 2 || Count == 4);
#define ANYATTN_LOAD_MATRICES(variant)                                                         \
  if constexpr (Count == 4)                                                                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                              \
                 : "r"(address)                                                                \
                 : "memory");                                                                  \
  else                                                                                         \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" variant ".shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(x[0]), "=r"(x[1])                                                      \
                 : "r"(address)                                                                \
                 : "memory")
  if constexpr (Transposed) {
    ANYATTN_LOAD_MATRICES(".trans");
  } else {
    ANYATTN_LOAD_MATRICES("");
  }
#undef ANYATTN_LOAD_MATRICES
}

/// Transposes one that the warp holds.
DEVICE u32 transposed_matrix(u32 x) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
  return x;
}

/// Stores four of them. Needs sm_90.
DEVICE void store_matrices(u32 address, const u32* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}

#define ANYATTN_MMA_4(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#define ANYATTN_MMA_2(shape, type)                               \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type    \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(b[0]))

/// d (16 x 8) += a (16 x 32) b (32 x 8), in bytes. `d` holds the bits of integers.
DEVICE void mma_int8(float* d, const u32* a, const u32* b) {
  int sums[4] = {__float_as_int(d[0]), __float_as_int(d[1]), __float_as_int(d[2]), __float_as_int(d[3])};
  if constexpr (kArchitecture >= 80) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
          : "r"(a[i]), "r"(b[i / 2]));
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] = __int_as_float(sums[i]);
}

/// d (16 x 8) += a (16 x Depth) b (Depth x 8). float32 stands for TF32. sm_75 has float16 at depth 8, and int8.
template <DType Element, int Depth = 16>
DEVICE void mma(float* d, const u32* a, const u32* b) {
  if constexpr (Element == DType::int8) {
    mma_int8(d, a, b);
  } else if constexpr (Element == DType::float8) {
    ANYATTN_MMA_4("m16n8k32", "e4m3");
  } else if constexpr (Element == DType::float32) {
    static_assert(Depth == 8);
    ANYATTN_MMA_4("m16n8k8", "tf32");
  } else if constexpr (Depth == 8 && Element == DType::bfloat16) {
    ANYATTN_MMA_2("m16n8k8", "bf16");
  } else if constexpr (Depth == 8) {
    ANYATTN_MMA_2("m16n8k8", "f16");
  } else if constexpr (kArchitecture < 80) {
    mma<Element, 8>(d, a, b);
    mma<Element, 8>(d, a + 2, b + 1);
  } else if constexpr (Element == DType::bfloat16) {
    ANYATTN_MMA_4("m16n8k16", "bf16");
  } else {
    ANYATTN_MMA_4("m16n8k16", "f16");
  }
}

/// Whether the compiler can sum products of FP8 in float16.
constexpr bool kHasHalfSumsOfFloat8 = 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1208;

/// The same with pairs of float16 in `d`, for float16 and FP8.
template <DType Element, int Depth = 16>
DEVICE void mma(u32* d, const u32* a, const u32* b) {
#define ANYATTN_HALF_MMA(shape, type)                                                                                \
  asm("mma.sync.aligned." shape ".row.col.f16." type "." type ".f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};" \
      : "+r"(d[0]), "+r"(d[1])                                                                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  static_assert(Depth == 16 && (Element == DType::float16 || Element == DType::float8));
  if constexpr (Element == DType::float8) {
    ANYATTN_HALF_MMA("m16n8k32", "e4m3");
  } else if constexpr (kArchitecture >= 80) {
    ANYATTN_HALF_MMA("m16n8k16", "f16");
  } else {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
          : "+r"(d[0]), "+r"(d[1])
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
    }
  }
#undef ANYATTN_HALF_MMA
}

#undef ANYATTN_MMA_2
#undef ANYATTN_MMA_4

}  // namespace anyattn::kernels::ptx
