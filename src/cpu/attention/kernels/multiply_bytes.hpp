// The product of quantised keys and queries, and the table of the 8-bit kernels.
#pragma once

#include "cpu/attention/kernels/multiply.hpp"
#include "cpu/attention/kernels/quantise.hpp"

namespace anyattn::cpu {

/// Vectors vectors of queries against all keys. It may write past `rows`, up to the padding.
template <class Bytes, int Vectors>
ANYATTN_NOINLINE void multiply_byte_panel(Matrix result, Matrix keys, Matrix queries, int rows, int words,
                                          Lookahead& lookahead) {
  using V = typename Bytes::V;
  constexpr int kRows = Vectors <= 2 && V::kRegisters > 16 ? 8 : 4;
  for (int first = 0; first < rows; first += kRows) {
    advance(lookahead, V::kLanes / 2);
    V sums[kRows * Vectors];
    ANYATTN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      ANYATTN_UNROLL
      for (int i = 0; i < Vectors; ++i) sums[row * Vectors + i] = V::all(*at(keys, words + 1, first + row));
    }
    add_products<Bytes, kRows, Vectors>(
        sums, [&](int row, int word) { return *at(keys, word, first + row); }, queries, words);
    ANYATTN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const V key_scale = V::all(*at(keys, words, first + row));
      ANYATTN_UNROLL
      for (int i = 0; i < Vectors; ++i) {
        const V scale = key_scale * V::load(at(queries, words, i * V::kLanes));
        (Bytes::to_floats(sums[row * Vectors + i]) * scale).store(at(result, first + row, i * V::kLanes));
      }
    }
  }
}

template <class Bytes, int Vectors>
void multiply_bytes(Matrix result, Matrix keys, Matrix queries, int rows, int columns, int depth,
                    Lookahead& lookahead) {
  constexpr int kWidth = Vectors * Bytes::V::kLanes;
  for (; columns >= kWidth; columns -= kWidth, result.data += kWidth, queries.data += kWidth) {
    multiply_byte_panel<Bytes, Vectors>(result, keys, queries, rows, steps(depth, kBytesPerWord), lookahead);
  }
  if constexpr (Vectors > 1) multiply_bytes<Bytes, Vectors - 1>(result, keys, queries, rows, columns, depth, lookahead);
}

/// `FloatKernels` must have vectors of the same width.
template <class Bytes, const Kernels& FloatKernels>
constexpr ByteKernels make_byte_kernels(const char* name) {
  return {.name = name,
          .quantise_queries = quantise_queries<Bytes, FloatKernels>,
          .quantise_keys = quantise_keys<Bytes, FloatKernels>,
          .dots_with_queries = dots_with_queries<Bytes, FloatKernels>,
          .multiply = multiply_bytes<Bytes, (Bytes::V::kRegisters > 16 ? 4 : 3)>};
}

}  // namespace anyattn::cpu
