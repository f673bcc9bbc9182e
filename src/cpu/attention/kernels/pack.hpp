// Moves tiles between the caller's tensors, of any dtype and strides, and the workspace.
#pragma once

#include "cpu/attention/kernels/floats.hpp"

namespace anyattn::cpu {

template <class Format, class T>
ANYATTN_NOINLINE typename Format::V gather(const T* from, int64_t stride, int count) {
  T copy[Format::V::kLanes * Format::kPerWord] = {};
  for (int i = 0; i < count; ++i) copy[i] = from[i * stride];
  return Format::read(copy, count);
}

/// One vector of words from a row of the block, starting at `column`. Zeros stand for what lies outside the block.
/// `Plain` promises that the row and the column lie inside it, and that its columns are adjacent.
template <class Format, class T, bool Plain = false>
ANYATTN_INLINE typename Format::V read_words(const Block& block, int row, int column) {
  using V = typename Format::V;
  const int count = lesser(block.columns - column, V::kLanes * Format::kPerWord);
  if (!Plain && (row >= block.rows || count <= 0)) return V::all(0);
  const T* start = static_cast<const T*>(block.data) + row * block.row_stride;
  if (Plain || block.column_stride == 1) return Format::read(start + column, count);
  return gather<Format>(start + column * block.column_stride, block.column_stride, count);
}

template <class V, class T>
ANYATTN_NOINLINE void scatter(V vector, T* to, int64_t stride, int count) {
  T copy[V::kLanes];
  vector.write(copy, V::kLanes);
  for (int i = 0; i < count; ++i) to[i * stride] = copy[i];
}

template <class V, class T>
ANYATTN_INLINE void write_values(V vector, const Block& block, int row, int column) {
  const int count = lesser(block.columns - column, V::kLanes);
  T* to = static_cast<T*>(block.data) + row * block.row_stride + column * block.column_stride;
  return block.column_stride == 1 ? vector.write(to, count) : scatter(vector, to, block.column_stride, count);
}

/// Fills `to`, or its transpose, with the vectors words<Plain>(row, column). The first `plain_rows` may be read as
/// Plain.
template <class V, class Words>
ANYATTN_INLINE void fill(Matrix to, bool transposed, int rows, int plain_rows, int columns, const Words& words) {
  const auto copy_row = [&]<bool Plain>(int row) {
    for (int column = 0; column < columns; column += V::kLanes) {
      words.template operator()<Plain>(row, column).store(at(to, row, column));
    }
  };
  const auto transpose_rows = [&]<bool Plain>(int row) {
    for (int column = 0; column < columns; column += V::kLanes) {
      V square[V::kLanes];
      if constexpr (Plain) {
        ANYATTN_UNROLL
        for (int i = 0; i < V::kLanes; ++i) square[i] = words.template operator()<true>(row + i, column);
      } else {
        for (int i = 0; i < V::kLanes; ++i) square[i] = words.template operator()<false>(row + i, column);
      }
      V::transpose(square);
      ANYATTN_UNROLL
      for (int i = 0; i < V::kLanes; ++i) square[i].store(at(to, column + i, row));
    }
  };
  int row = 0;
  if (transposed) {
    for (; row + V::kLanes <= plain_rows; row += V::kLanes) transpose_rows.template operator()<true>(row);
    for (; row < rows; row += V::kLanes) transpose_rows.template operator()<false>(row);
  } else {
    for (; row < plain_rows; ++row) copy_row.template operator()<true>(row);
    for (; row < rows; ++row) copy_row.template operator()<false>(row);
  }
}

// `from` is a copy, so that the compiler knows that the stores leave it alone.
template <class Format, class T>
ANYATTN_FLATTEN void pack_as(const Block from, OperandForm form, Matrix to) {
  using V = typename Format::V;
  constexpr int kPerWord = Format::kPerWord;
  const int plain_tokens = from.column_stride == 1 ? from.rows : 0;
  if (!form.sum_over_tokens) {
    constexpr int kLaneStep = V::kLanes * kPerWord;
    const int tokens = form.transposed ? steps(from.rows, kLaneStep) * kLaneStep : from.rows;
    fill<V>(to, form.transposed, tokens, plain_tokens, depth_words<Format>(from.columns),
            [&]<bool Plain>(int row, int word) { return read_words<Format, T, Plain>(from, row, word * kPerWord); });
    return;
  }
  fill<V>(to, form.transposed, depth_words<Format>(from.rows), plain_tokens / kPerWord, from.columns,
          [&]<bool Plain>(int word, int column) {
            V values[kPerWord];
            for (int i = 0; i < kPerWord; ++i) {
              V value = read_words<Floats<V>, T, Plain>(from, word * kPerWord + i, column);
              if (form.centre != nullptr) value = value - V::load(form.centre + column);
              values[i] = form.finite ? if_equal(value * V::all(0), V::all(0), value, V::all(0)) : value;
            }
            return Format::join_across(values);
          });
}

template <class V, class T>
void store_as(Matrix from, bool transposed, float factor, const Block to) {
  const V scale = V::all(factor);
  if (!transposed) {
    for (int row = 0; row < to.rows; ++row) {
      for (int column = 0; column < to.columns; column += V::kLanes) {
        write_values<V, T>(V::load(at(from, row, column)) * scale, to, row, column);
      }
    }
    return;
  }
  for (int row = 0; row < to.rows; row += V::kLanes) {
    for (int column = 0; column < to.columns; column += V::kLanes) {
      V square[V::kLanes];
      ANYATTN_UNROLL
      for (int i = 0; i < V::kLanes; ++i) square[i] = V::load(at(from, column + i, row)) * scale;
      V::transpose(square);
      for (int i = 0; i < lesser(V::kLanes, to.rows - row); ++i) write_values<V, T>(square[i], to, row + i, column);
    }
  }
}

/// Calls body with a value of the tensors' element type. Formats of pairs are only ever given bf16.
template <class Format, class Body>
ANYATTN_INLINE void with_element(DType dtype, const Body& body) {
  if constexpr (Format::kPerWord == 1) {
    if (dtype == DType::float32) return body(float{});
    if (dtype == DType::float16) return body(Float16{});
  }
  body(BFloat16{});
}

template <class Format>
void pack(const Block& from, OperandForm form, Matrix to) {
  with_element<Format>(from.dtype, [&](auto element) { pack_as<Format, decltype(element)>(from, form, to); });
}

template <class Format>
void store(Matrix from, bool transposed, float factor, const Block& to) {
  with_element<Format>(
      to.dtype, [&](auto element) { store_as<typename Format::V, decltype(element)>(from, transposed, factor, to); });
}

template <class V>
float add_tokens(const Block& tokens, float weight, float limit, float* sums, float* weights) {
  const V zero = V::all(0);
  V peaks = zero;
  with_element<Floats<V>>(tokens.dtype, [&](auto element) {
    for (int column = 0; column < tokens.columns; column += V::kLanes) {
      V sum = V::load(sums + column), total = V::load(weights + column), peak = zero;
      for (int row = 0; row < tokens.rows; ++row) {
        const V value = read_words<Floats<V>, decltype(element)>(tokens, row, column);
        const V magnitude = max(value, zero - value);
        sum = sum + if_less(magnitude, V::all(limit), value * V::all(weight), zero);
        total = total + if_less(magnitude, V::all(limit), V::all(weight), zero);
        peak = max(peak, if_less(magnitude, V::all(limit), magnitude, zero));
      }
      sum.store(sums + column);
      total.store(weights + column);
      peaks = max(peaks, peak);
    }
  });
  alignas(64) float lanes[V::kLanes];
  peaks.store(lanes);
  float largest = 0;
  for (const float lane : lanes) largest = lane > largest ? lane : largest;
  return largest;
}

}  // namespace anyattn::cpu
