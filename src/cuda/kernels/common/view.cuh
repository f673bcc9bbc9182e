// Reads tensors in global memory.
#pragma once

#include "common/params.hpp"
#include "ptx/math.cuh"

namespace anyattn::kernels {

template <class T>
DEVICE T* row_of(const View& view, int batch, int head, int token) {
  return static_cast<T*>(view.data) + batch * view.batch_stride + head * view.head_stride + token * view.token_stride;
}

template <DType Element>
DEVICE float value_of(Bits<Element> element) {
  if constexpr (Element == DType::float32) {
    return element;
  } else {
    return ptx::widen<Element>(element, 0);
  }
}

/// 16 bytes with a huge finite number of the same sign in place of each infinity or NaN. 0 times that is 0.
template <DType Element>
DEVICE uint4 made_finite(const uint4& run) {
  const auto word = [](u32 x) {
    if constexpr (Element == DType::float32) return (x & 0x80000000) | min(x & 0x7fffffff, 0x7f7f0000U);  // in TF32 too
    return (x & 0x80008000) | __vminu2(x & 0x7fff7fff, Element == DType::bfloat16 ? 0x7f7f7f7f : 0x7bff7bff);
  };
  return {word(run.x), word(run.y), word(run.z), word(run.w)};
}

}  // namespace anyattn::kernels
