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

}  // namespace anyattn::kernels
