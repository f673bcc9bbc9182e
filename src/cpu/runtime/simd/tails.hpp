// Reads and writes part of a vector through a whole copy, for instruction sets without masked loads and stores.
#pragma once

#include <cstring>

#include "cpu/runtime/simd/common.hpp"

namespace anyattn::cpu {

/// Reader::read must take Whole elements without coming here.
template <class Reader, int Whole, class T>
ANYATTN_NOINLINE typename Reader::V read_tail(const T* from, int count) {
  T copy[Whole] = {};
  std::memcpy(copy, from, count * sizeof(T));
  return Reader::read(copy, Whole);
}

template <class V, class T>
ANYATTN_NOINLINE void write_tail(V vector, T* to, int count) {
  T copy[V::kLanes];
  vector.write(copy, V::kLanes);
  std::memcpy(to, copy, count * sizeof(T));
}

}  // namespace anyattn::cpu
