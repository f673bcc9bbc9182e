// One more byte of each element of a 16-bit output: how far its float32 value lies from it, in 128ths of its last
// place. That spans a whole place each way, because the value is also corrected for the rounding of the weights. So the
// output itself is the same with and without a residual.
#pragma once

#include <cstring>
#include <type_traits>

#include "cpu/attention/kernels/pack.hpp"

namespace anyattn::cpu {

/// A step of the residual, for an output between 1 and 2.
template <class T>
constexpr float kResidualStep = std::is_same_v<T, BFloat16> ? 0x1p-14F : 0x1p-17F;

/// The power of two at or below each magnitude, or its inverse. Compilers vectorise the loop.
template <bool Inverse, class V>
ANYATTN_INLINE V binade(V values) {
  uint32_t lanes[V::kLanes];
  std::memcpy(lanes, &values, sizeof lanes);
  for (uint32_t& bits : lanes) bits = Inverse ? 0x7f000000 - (bits & 0x7f800000) : bits & 0x7f800000;
  std::memcpy(static_cast<void*>(&values), lanes, sizeof lanes);
  return values;
}

template <class V, class T>
void store_residual_as(Matrix from, const float* factors, const Block output, Residual to) {
  constexpr int kLanes = V::kLanes;
  const V zero = V::all(0);
  for (int row = 0; row < output.rows; row += kLanes) {
    const int rows = lesser(kLanes, output.rows - row);
    for (int column = 0; column < to.pitch; column += V::kLanes) {
      V square[V::kLanes];
      ANYATTN_UNROLL
      for (int i = 0; i < V::kLanes; ++i) square[i] = V::load(at(from, column + i, row)) * V::load(factors + row);
      V::transpose(square);
      for (int i = 0; i < rows; ++i) {
        const V rounded = read_words<Floats<V>, T>(output, row + i, column);
        const V steps = (square[i] - rounded) * binade<true>(rounded) * V::all(1 / kResidualStep<T>);
        const V negated = max(zero - max(steps, V::all(-127)), V::all(-127));
        square[i] = V::all(0x1.8p23F + kNoResidual) - negated;  // rounds into the lowest bits
      }
      uint32_t words[kLanes * kLanes];
      uint8_t bytes[kLanes * kLanes];
      std::memcpy(words, square, sizeof words);
      for (int i = 0; i < kLanes * kLanes; ++i) bytes[i] = uint8_t(words[i]);
      for (int i = 0; i < rows; ++i) {
        uint8_t* place = to.data + (row + i) * to.pitch + column;
        // The pitch is a multiple of 8, so only a vector of 16 can reach past it.
        if (column + kLanes <= to.pitch) {
          std::memcpy(place, bytes + int64_t{i} * kLanes, kLanes);
        } else {
          std::memcpy(place, bytes + int64_t{i} * kLanes, kLanes / 2);
        }
      }
    }
  }
}

template <class V, class T>
void add_residual_dots_as(float* sums, const Block output, Residual residual, const Block gradient) {
  for (int first = 0; first < output.rows; first += V::kLanes) {
    V square[V::kLanes];
    for (int i = 0; i < V::kLanes; ++i) {
      const int row = first + i;
      V sum = V::all(0);
      for (int column = 0; row < output.rows && column < output.columns; column += V::kLanes) {
        const V bytes =
            V::read(residual.data + row * residual.pitch + column, lesser(V::kLanes, output.columns - column));
        const V step = binade<false>(read_words<Floats<V>, T>(output, row, column)) * V::all(kResidualStep<T>);
        sum = fma((bytes - V::all(kNoResidual)) * step, read_words<Floats<V>, T>(gradient, row, column), sum);
      }
      square[i] = sum;
    }
    V::transpose(square);
    V total = V::all(0);
    for (const V& part : square) total = total + part;
    (V::load(sums + first) + total).store(sums + first);
  }
}

template <class V>
void store_residual(Matrix from, const float* factors, const Block& output, Residual to) {
  (output.dtype == DType::bfloat16 ? store_residual_as<V, BFloat16> : store_residual_as<V, Float16>)(from, factors,
                                                                                                     output, to);
}

template <class V>
void add_residual_dots(float* sums, const Block& output, Residual residual, const Block& gradient) {
  (output.dtype == DType::bfloat16 ? add_residual_dots_as<V, BFloat16>
                                   : add_residual_dots_as<V, Float16>)(sums, output, residual, gradient);
}

}  // namespace anyattn::cpu
