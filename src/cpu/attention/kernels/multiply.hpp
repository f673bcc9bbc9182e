// The matrix product in vector registers.
#pragma once

#include "cpu/attention/kernels/floats.hpp"
#include "cpu/runtime/simd/prefetch.hpp"

// A target may define this as a pragma for the loop over a product's steps.
#ifndef ANYATTN_UNROLL_PRODUCT
#define ANYATTN_UNROLL_PRODUCT
#endif

namespace anyattn::cpu {

/// Fetches about `lines` cache lines: few enough to arrive during one block of a product, so that nothing waits.
static ANYATTN_INLINE void advance(Lookahead& lookahead, int lines) {
  constexpr int kLine = 64;
  while (lookahead.count > 0 && lines > 0) {
    Lookahead::Span& span = lookahead.spans[lookahead.count - 1];
    for (int offset = 0; offset < span.bytes; offset += kLine, --lines) prefetch<2>(span.data + offset);
    prefetch<2>(span.data + span.bytes - 1);
    if (--span.rows == 0) {
      --lookahead.count;
    } else {
      span.data += span.stride;
    }
  }
}

/// A format may have a `dot` that takes one word as it is, which saves copying that to every lane.
template <class Format>
ANYATTN_INLINE auto for_all_lanes(float word) {
  if constexpr (requires(typename Format::V vector) { Format::dot(word, vector, vector); }) {
    return word;
  } else {
    return Format::V::all(word);
  }
}

/// Rows x Vectors sums stay in registers. Each step loads Vectors vectors and Rows words for Rows * Vectors products.
template <class Format, int Rows, int Vectors, class Left>
ANYATTN_INLINE void add_products(typename Format::V (&sums)[Rows * Vectors], const Left& left, Matrix right,
                                 int words) {
  using V = typename Format::V;
  ANYATTN_UNROLL_PRODUCT
  for (int word = 0; word < words; ++word) {
    V columns[Vectors];
    ANYATTN_UNROLL
    for (int i = 0; i < Vectors; ++i) columns[i] = V::load(at(right, word, i * V::kLanes));
    ANYATTN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const auto factor = for_all_lanes<Format>(left(row, word));
      ANYATTN_UNROLL
      for (int i = 0; i < Vectors; ++i) {
        sums[row * Vectors + i] = Format::dot(factor, columns[i], sums[row * Vectors + i]);
      }
    }
  }
}

template <class Format, int Rows, int Vectors>
ANYATTN_INLINE void multiply_block(Matrix result, Matrix left, Matrix right, int words, bool accumulate) {
  using V = typename Format::V;
  // With AVX2's few registers a block is short, and the wait for its result's lines would show.
  if constexpr (V::kRegisters == 16) {
    ANYATTN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      for (int column = 0; column < Vectors * V::kLanes; column += kPadding) prefetch<1>(at(result, row, column));
    }
  }
  // The sums start at zero and join the result at the end, so a long sum over many tiles gathers less rounding error.
  V sums[Rows * Vectors];
  ANYATTN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    ANYATTN_UNROLL
    for (int i = 0; i < Vectors; ++i) sums[row * Vectors + i] = V::all(0);
  }
  add_products<Format, Rows, Vectors>(
      sums, [&](int row, int word) { return *at(left, row, word); }, right, words);
  ANYATTN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    ANYATTN_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      float* to = at(result, row, i * V::kLanes);
      (accumulate ? sums[row * Vectors + i] + V::load(to) : sums[row * Vectors + i]).store(to);
    }
  }
}

/// A panel of Vectors vectors, Rows rows at a time. The right operand's panel stays in the first-level cache.
template <class Format, int Rows, int Vectors>
ANYATTN_NOINLINE void multiply_panel(Matrix result, Matrix left, Matrix right, int rows, int words, bool accumulate,
                                     Lookahead& lookahead) {
  for (; rows >= Rows; rows -= Rows) {
    advance(lookahead, Format::V::kLanes);
    multiply_block<Format, Rows, Vectors>(result, left, right, words, accumulate);
    result.data += Rows * result.stride;
    left.data += Rows * left.stride;
  }
  if constexpr (Rows > 1) {
    if (rows > 0) multiply_panel<Format, Rows - 1, Vectors>(result, left, right, rows, words, accumulate, lookahead);
  }
}

/// Picks the panel kernel for a width of at most Vectors.
template <class Format, int Vectors>
void multiply_width(int width, Matrix result, Matrix left, Matrix right, int rows, int words, bool accumulate,
                    Lookahead& lookahead) {
  if constexpr (Vectors > 1) {
    if (width < Vectors) {
      return multiply_width<Format, Vectors - 1>(width, result, left, right, rows, words, accumulate, lookahead);
    }
  }
  // One register holds the left operand's word. More than 8 rows would run out of address registers.
  constexpr int kFit = (Format::V::kRegisters - Vectors - 1) / Vectors;
  multiply_panel<Format, (kFit < 8 ? kFit : 8), Vectors>(result, left, right, rows, words, accumulate, lookahead);
}

/// A long sum is cut into equal stretches. It then gathers less rounding error, and a panel of the right operand fits
/// the first-level cache.
static ANYATTN_INLINE int stretch_of(int words) {
  constexpr int kLongest = 128;
  return words <= kLongest ? kLongest : steps(words, steps(words, kLongest));
}

template <class Format>
void multiply(Matrix result, Matrix left, Matrix right, int rows, int columns, int depth, bool accumulate,
              Lookahead& lookahead) {
  using V = typename Format::V;
  const int words = depth_words<Format>(depth);
  const int stretch = stretch_of(words);
  for (int word = 0; word == 0 || word < words; word += stretch) {
    // Panels of nearly equal widths, as a narrow one is bound by its loads.
    for (int column = 0; column < columns;) {
      const int vectors = steps(columns - column, V::kLanes);
      const int width = steps(vectors, steps(vectors, V::kWidest));
      multiply_width<Format, V::kWidest>(width, {at(result, 0, column), result.stride},
                                         {at(left, 0, word), left.stride}, {at(right, word, column), right.stride},
                                         rows, lesser(stretch, words - word), accumulate || word > 0, lookahead);
      column += width * V::kLanes;
    }
  }
}

template <class Format>
void column_dots(float* result, Matrix a, Matrix b, int columns, int depth) {
  using V = typename Format::V;
  const int words = steps(depth, Format::kPerWord);
  const int stretch = stretch_of(words);
  for (int column = 0; column < columns; column += V::kLanes) {
    V total = V::all(0);
    for (int first = 0; first < words; first += stretch) {
      V sum = V::all(0);
      for (int word = first; word < lesser(first + stretch, words); ++word) {
        sum = Format::dot(V::load(at(a, word, column)), V::load(at(b, word, column)), sum);
      }
      total = total + sum;
    }
    total.store(result + column);
  }
}

}  // namespace anyattn::cpu
