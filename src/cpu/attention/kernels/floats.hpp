// The plain format of a product's operands, and the helpers that all kernels use.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/attention/kernels.hpp"
#include "cpu/runtime/simd/common.hpp"

namespace anyattn::cpu {

/// One float a word, whatever the inputs' dtype.
template <class Vector>
struct Floats {
  using V = Vector;
  static constexpr int kPerWord = 1;
  static constexpr int kDepthStep = 1;  // the summed axis is padded with zeros to a multiple of this many words

  /// Adds the products of each lane's values to `sum`.
  static ANYATTN_INLINE V dot(V a, V b, V sum) { return fma(a, b, sum); }
  /// Words from `count` consecutive elements, then zeros.
  template <class T>
  static ANYATTN_INLINE V read(const T* from, int count) {
    return V::read(from, count);
  }
  /// Words from consecutive vectors of one row.
  static ANYATTN_INLINE V join_along(const V (&values)[kPerWord]) { return values[0]; }
  /// Words from the same columns of consecutive rows.
  static ANYATTN_INLINE V join_across(const V (&values)[kPerWord]) { return values[0]; }
};

constexpr float kInfinity = std::numeric_limits<float>::infinity();

static ANYATTN_INLINE int lesser(int a, int b) { return a < b ? a : b; }
static ANYATTN_INLINE int steps(int count, int step) { return (count + step - 1) / step; }
static ANYATTN_INLINE float* at(Matrix matrix, int row, int column) {
  return matrix.data + row * matrix.stride + column;
}

/// The words that hold `depth` values of a summed axis.
template <class Format>
int depth_words(int depth) {
  return steps(depth, Format::kPerWord * Format::kDepthStep) * Format::kDepthStep;
}

}  // namespace anyattn::cpu
