// Matrices of 16 rows that one warp holds in registers, in the layout of the tensor cores.
#pragma once

#include "common/view.cuh"

namespace anyattn::kernels {

/// A thread's first row and column in its warp's fragment.
DEVICE int thread_row() { return lane() / 4; }
DEVICE int thread_column() { return lane() % 4 * 2; }

/// Element i of a thread lies at (thread_row() + 8 * half_of(i), thread_column() + column_of(i)).
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

/// Element i's entry of an array with one for each column. Neighbouring elements share one load.
DEVICE float of_column(const float* values, int i) {
  const float2 pair = reinterpret_cast<const float2*>(values + thread_column())[column_of(i) / 2];
  return i % 2 == 0 ? pair.x : pair.y;
}

/// 16 x Columns floats: the result of a product.
template <int Columns>
struct Fragment {
  static_assert(Columns % 8 == 0);
  static constexpr int size = Columns / 2;
  float x[size];

  DEVICE float& operator[](int i) { return x[i]; }
  DEVICE float operator[](int i) const { return x[i]; }
  DEVICE float4 block(int j) const { return {x[4 * j], x[4 * j + 1], x[4 * j + 2], x[4 * j + 3]}; }

  DEVICE void scale_rows(const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < size; ++i) x[i] *= factor[half_of(i)];
  }
};

/// The columns of a product's left side that one step takes, in four registers.
DEVICE constexpr int step_columns(DType element) { return element == DType::float8 ? 32 : 16; }

/// Register i of a fragment rounded to be the left side of a product. In FP8 that permutes every 16 columns; see
/// quantise_values.cuh.
template <DType Element, int Columns>
DEVICE u32 rounded_register(const Fragment<Columns>& x, int i) {
  if constexpr (Element == DType::float8) {
    const int j = i / 2 * 8 + i % 2 * 2;
    return ptx::pack_float8(x[j], x[j + 1], x[j + 4], x[j + 5]);
  } else {
    return ptx::pack<Element>(x[2 * i], x[2 * i + 1]);
  }
}

/// 16 x Columns elements: the left side of a product.
template <DType Element, int Columns>
struct PackedFragment {
  static_assert(Columns % step_columns(Element) == 0);
  static constexpr int steps = Columns / step_columns(Element);
  static constexpr int size = 4 * steps;
  u32 x[size];

  DEVICE u32* step(int index) { return x + 4 * index; }
  DEVICE float widened(int i) const { return ptx::widen<Element>(x[i / 2], i % 2); }

  DEVICE void round_from(const Fragment<Columns>& source) {
#pragma unroll
    for (int i = 0; i < size; ++i) x[i] = rounded_register<Element>(source, i);
  }
};

/// Where a warp's fragment goes in a tensor. What lies outside the two spans is left out.
struct Place {
  int batch, head;
  Span tokens, channels;
};

/// Rounds a fragment and writes it. `Aligned` promises adjacent channels, a span of them that starts and ends at
/// multiples of 8, and rows that start at multiples of 8 bytes.
template <DType Element, bool Aligned, int Columns>
DEVICE void store_fragment(const Fragment<Columns>& x, const View& view, const Place& place) {
  const int width = place.channels.end - place.channels.first;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = place.tokens.first + thread_row() + 8 * half;
    const bool inside = token < place.tokens.end;
    auto* row = row_of<Bits<Element>>(view, place.batch, place.head, token) +
                place.channels.first * (Aligned ? 1 : view.channel_stride);
    const auto pair = [&](int block) {
      const int i = 4 * block + 2 * half;
      if constexpr (Element == DType::float32) {
        return float2{x[i], x[i + 1]};
      } else {
        return ptx::pack<Element>(x[i], x[i + 1]);
      }
    };

    // Neighbouring lanes swap 16-bit pairs, so that a row's four lanes write 32 adjacent bytes: one whole sector.
    constexpr int kSwapped = Aligned && Element != DType::float32 ? Columns / 16 * 2 : 0;
    if constexpr (kSwapped > 0) {
      const int odd = lane() % 2;
      auto* start = ptx::indivisible(row + odd * 8 + lane() % 4 / 2 * 4);
#pragma unroll
      for (int block = 0; block < kSwapped; block += 2) {
        const u32 left = pair(block);
        const u32 right = pair(block + 1);
        const u32 other = __shfl_xor_sync(kAllLanes, odd != 0 ? left : right, 1);
        ptx::store_if(inside && (8 * block + 8 < width || 8 * (block + odd) < width), start + 8 * block,
                      odd != 0 ? uint2{other, right} : uint2{left, other});
      }
    }
#pragma unroll
    for (int block = kSwapped; block < Columns / 8; ++block) {
      const int column = 8 * block + thread_column();
      const auto both = pair(block);
      if constexpr (Aligned) {
        if (inside && 8 * block < width) *reinterpret_cast<decltype(pair(0))*>(row + column) = both;
      } else if constexpr (Element == DType::float32) {
        if (inside && column < width) row[column * view.channel_stride] = both.x;
        if (inside && column + 1 < width) row[(column + 1) * view.channel_stride] = both.y;
      } else {
        if (inside && column < width) row[column * view.channel_stride] = u16(both);
        if (inside && column + 1 < width) row[(column + 1) * view.channel_stride] = u16(both >> 16);
      }
    }
  }
}

}  // namespace anyattn::kernels
