// Matrices of 16 rows that one warp holds in registers, in the layout of the tensor cores.
#pragma once

#include "ptx/math.cuh"

namespace anyattn::kernels {

/// A thread's first row and column in its warp's fragment.
DEVICE int thread_row() { return lane() / 4; }
DEVICE int thread_column() { return lane() % 4 * 2; }

/// Element i of a thread lies at (thread_row() + 8 * half_of(i), thread_column() + column_of(i)).
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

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

/// 16 x Columns elements of 16 bits: the left side of a product. Each step of 16 columns takes four registers.
template <DType Element, int Columns>
struct PackedFragment {
  static_assert(Columns % 16 == 0);
  static constexpr int size = Columns / 4;
  static constexpr int steps = Columns / 16;
  u32 x[size];

  DEVICE u32* step(int index) { return x + 4 * index; }
  DEVICE float widened(int i) const { return ptx::widen<Element>(x[i / 2], i % 2); }

  DEVICE void round_from(const Fragment<Columns>& source) {
#pragma unroll
    for (int i = 0; i < size; ++i) x[i] = ptx::pack<Element>(source[2 * i], source[2 * i + 1]);
  }
};

/// A fragment in global memory, in the order that makes a warp's accesses contiguous: each thread's elements 4j to
/// 4j + 3 are block[j][lane].
template <int Columns>
struct SumSlab {
  float4 block[Columns / 8][32];
};

/// Where a warp's fragment goes in a tensor: its first row, and the number of rows that the tensor has.
struct Rows {
  int batch, head, first, end;
};

/// Rounds a fragment and writes it to the channels from `FirstColumn` on that lie below `Width`. `Aligned` promises
/// adjacent channels, a width that is a multiple of 8, and rows that start at multiples of 8 bytes.
template <DType Element, int Width, bool Aligned, int FirstColumn = 0, int Columns>
DEVICE void store_fragment(const Fragment<Columns>& fragment, const View& view, const Rows& rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = rows.first + thread_row() + 8 * half;
    const bool inside = token < rows.end;
    u16* row = row_of<u16>(view, rows.batch, rows.head, token);
    const auto pair = [&](int block) {
      return ptx::pack<Element>(fragment[4 * block + 2 * half], fragment[4 * block + 2 * half + 1]);
    };
    if constexpr (Aligned) {
      // Neighbouring lanes swap pairs, so that a row's four lanes write 32 adjacent bytes: one whole sector.
      const bool odd = lane() % 2 != 0;
      u16* start = row + FirstColumn + lane() % 2 * 8 + lane() % 4 / 2 * 4;
#pragma unroll
      for (int block = 0; block + 1 < Columns / 8; block += 2) {
        const u32 left = pair(block);
        const u32 right = pair(block + 1);
        const u32 other = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
        if (inside) *reinterpret_cast<uint2*>(start + 8 * block) = odd ? uint2{other, right} : uint2{left, other};
      }
      if (Columns % 16 != 0 && inside) {
        *reinterpret_cast<u32*>(row + FirstColumn + Columns - 8 + thread_column()) = pair(Columns / 8 - 1);
      }
    } else {
#pragma unroll
      for (int block = 0; block < Columns / 8; ++block) {
        const int column = FirstColumn + 8 * block + thread_column();
        const u32 both = pair(block);
        if (inside && column < Width) row[column * view.channel_stride] = u16(both);
        if (inside && column + 1 < Width) row[(column + 1) * view.channel_stride] = u16(both >> 16);
      }
    }
  }
}

}  // namespace anyattn::kernels
