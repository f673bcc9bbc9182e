// Matrix instructions of one warp.
#pragma once

#include "base.cuh"

namespace anyattn::kernels::ptx {

/// Moves four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32* x, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(address)
               : "memory");
}
DEVICE void store_matrices(u32 address, const u32* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}

#define ANYATTN_MMA(type)                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type             \
               ".f32"                                                             \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// d (16 x 8) += a (16 x 16) b (16 x 8)
template <DType Element>
DEVICE void mma(float* d, const u32* a, const u32* b) {
  if constexpr (Element == DType::bfloat16) {
    ANYATTN_MMA("bf16");
  } else {
    ANYATTN_MMA("f16");
  }
}

#undef ANYATTN_MMA

}  // namespace anyattn::kernels::ptx
