// Dot products of rows in global memory.
#pragma once

#include "common/view.cuh"

namespace anyattn::kernels {

/// The dot product of two runs of 16 bytes.
template <DType Element>
DEVICE float dot(const uint4& a, const uint4& b) {
  const auto word = [](u32 x, u32 y) {
    if constexpr (Element == DType::float32) {
      return __uint_as_float(x) * __uint_as_float(y);
    } else {
      return ptx::widen<Element>(x, 0) * ptx::widen<Element>(y, 0) +
             ptx::widen<Element>(x, 1) * ptx::widen<Element>(y, 1);
    }
  };
  return (word(a.x, b.x) + word(a.y, b.y)) + (word(a.z, b.z) + word(a.w, b.w));
}

/// The dot product of two rows of `Vectors` runs, shared among four lanes. The whole warp must call it.
template <DType Element, int Vectors>
DEVICE float row_dot(const uint4* a, const uint4* b) {
  float sum = 0;
#pragma unroll 4
  for (int first = 0; first < Vectors; first += 4) {
    const int vector = min(first + lane() % 4, Vectors - 1);  // no branch, so that the loads all start at once
    const float part = dot<Element>(a[vector], b[vector]);
    sum += first + lane() % 4 < Vectors ? part : 0.f;
  }
  return quad_sum(sum);
}

}  // namespace anyattn::kernels
