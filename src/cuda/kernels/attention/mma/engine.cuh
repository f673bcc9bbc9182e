// The three ways in which a warp multiplies: tensor cores on 16-bit elements or pairs of bytes, three TF32 products for
// float32 accuracy, and plain multiply-adds where a card has neither. They share the fragment layout, so the kernels do
// not tell them apart.
//
// An engine adds one step of `Depth` along the summed axis. An operand in shared memory starts `skip` elements after
// `origin`, and `skip` is a constant once loops are unrolled. The summed axis runs along its rows, or across them if it
// is `Transposed`.
#pragma once

#include "common/fragment.cuh"
#include "ptx/mma.cuh"

namespace anyattn::kernels::mma {

/// In a tile whose rows are whole lines, each row has its runs of 16 bytes in an order of its own. So eight rows still
/// have a run in different banks.
template <int RowBytes>
DEVICE u32 swizzled(u32 address, u32 row) {
  return RowBytes % 128 == 0 ? address ^ (row % 8 * 16) : address;
}

/// 16 x Columns sums in float16, with a Fragment's neighbours in one word.
template <int Columns>
struct PackedSums {
  u32 x[Columns / 4];
};

template <DType Element>
struct HalfEngine {
  using Stored = u16;
  static constexpr DType stored = Element;
  static constexpr int depth = 16;  // a last step may have 8
  static constexpr int unroll = 32;

  struct Left {
    u32 x[4];
  };

  /// Keeps `skip` apart from the rest, so that it becomes the instruction's immediate offset and takes no register.
  template <int Pitch>
  DEVICE static u32 address_of(const u16* origin, int lane_offset, int skip) {
    const int within_line = Pitch % 64 == 0 ? 2 * skip % 128 : 0;
    const u32 start = ptx::indivisible(shared_address(origin) + 2 * lane_offset);
    return ptx::indivisible(swizzled<2 * Pitch>(start + within_line, threadIdx.x)) + (2 * skip - within_line);
  }

  template <bool Transposed, int Depth, int Pitch>
  DEVICE static Left load_left(const u16* origin, int skip) {
    const int offset = Transposed ? (lane() % 8 + lane() / 16 * 8) * Pitch + lane() / 8 % 2 * 8
                                  : lane() % 16 * Pitch + lane() / 16 * 8;
    Left left;
    ptx::load_matrices<Depth / 4, Transposed>(left.x, address_of<Pitch>(origin, offset, skip));
    return left;
  }

  template <int Columns>
  DEVICE static Left round_left(const Fragment<Columns>& x, int column) {
    const auto word = [&](int i) { return rounded_register<Element>(x, column / 4 + i); };
    return {{word(0), word(1), word(2), word(3)}};
  }

  /// Leaves parts of each row's sum in the first and third element, to be added up over the quad.
  DEVICE static void add_row_sums(Fragment<8>& sums, const Left& left) {
    // Two equal registers would be copied for each instruction, so the halves of the depth go to different columns.
    const u32 ones = Element == DType::bfloat16 ? 0x3f803f80 : 0x3c003c00;
    const u32 b[2] = {thread_row() == 0 ? ones : 0, thread_row() == 2 ? ones : 0};
    ptx::mma<Element>(sums.x, left.x, b);
  }

  /// `start` is the place of the thread's first element.
  template <int Pitch>
  DEVICE static void store_left(u16* start, const Left& left) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 address = swizzled<2 * Pitch>(shared_address(start + i / 2 * 8), thread_row()) + i % 2 * 16 * Pitch;
      *static_cast<u32*>(__cvta_shared_to_generic(address)) = left.x[i];
    }
  }

  /// Each load of the right side serves all `Count` fragments. An `edit(pair, j)` may change each pair of its elements,
  /// which lies in column 8 j + thread_row().
  template <bool Transposed, int Depth, int Pitch, int Count, template <int> class Sums, int Columns, class... Edit>
  DEVICE static void add(Sums<Columns>* sums, const Left (&left)[Count], const u16* right, int skip,
                         const Edit&... edit) {
    constexpr int kWords = sizeof(Sums<8>) / 4;  // for 8 columns
    const int offset = Transposed   ? lane() % 16 * Pitch + lane() / 16 * 8
                       : Depth == 8 ? lane() % 16 * Pitch
                                    : (lane() % 8 + lane() / 16 * 8) * Pitch + lane() / 8 % 2 * 8;
#pragma unroll
    for (int column = 0; column < Columns; column += 16) {
      const u32 address = address_of<Pitch>(right, offset, skip + column * (Transposed ? 1 : Pitch));
      const bool both = column + 8 < Columns;
      u32 b[4];
      if (both && Depth == 16) {
        ptx::load_matrices<4, Transposed>(b, address);
      } else {
        ptx::load_matrices<2, Transposed>(b, address);
      }
#pragma unroll
      for (int i = 0; i < (both ? 4 : 2); ++i) (edit(b[i], column / 8 + i / 2), ...);
#pragma unroll
      for (int m = 0; m < Count; ++m) {
        ptx::mma<Element, Depth>(sums[m].x + column / 8 * kWords, left[m].x, b);
        if (both) ptx::mma<Element, Depth>(sums[m].x + (column / 8 + 1) * kWords, left[m].x, b + Depth / 8);
      }
    }
  }
};

/// Operands of floats. A thread holds the left side as it holds a result, so that one product can feed the next.
struct FloatOperands {
  using Stored = float;
  static constexpr DType stored = DType::float32;
  static constexpr int depth = 8;
  static constexpr int unroll = 1;

  /// Two neighbours along the summed axis.
  template <bool Transposed, int Pitch>
  DEVICE static float2 load_pair(const float* origin, int index, int along) {
    if constexpr (Transposed) return {origin[along * Pitch + index], origin[(along + 1) * Pitch + index]};
    return *reinterpret_cast<const float2*>(origin + index * Pitch + along);
  }

  using Left = Fragment<8>;

  template <bool Transposed, int Depth, int Pitch>
  DEVICE static Left load_left(const float* origin, int skip) {
    const float2 upper = load_pair<Transposed, Pitch>(origin + skip, thread_row(), thread_column());
    const float2 lower = load_pair<Transposed, Pitch>(origin + skip, thread_row() + 8, thread_column());
    return {{upper.x, upper.y, lower.x, lower.y}};
  }

  template <int Columns>
  DEVICE static Left round_left(const Fragment<Columns>& x, int column) {
    return {{x[column / 2], x[column / 2 + 1], x[column / 2 + 2], x[column / 2 + 3]}};
  }

  DEVICE static void add_row_sums(Fragment<8>& sums, const Left& left) {
    sums[0] += left[0] + left[1];
    sums[2] += left[2] + left[3];
  }

  template <int Pitch>
  DEVICE static void store_left(float* start, const Left& left) {
    *reinterpret_cast<float2*>(start) = {left[0], left[1]};
    *reinterpret_cast<float2*>(start + 8 * Pitch) = {left[2], left[3]};
  }
};

/// Splits each factor into two TF32 numbers and leaves out the product of the two small ones. The tensor cores round
/// sums towards zero, which would add up over a long row, so each step's result is added outside them.
struct Tf32Engine : FloatOperands {
  static constexpr int unroll = Config::backward ? 1 : 4;

  DEVICE static void split(float x, u32& large, u32& small) {
    large = (__float_as_uint(x) + 0x1000) & 0xffffe000;
    small = __float_as_uint(x - __uint_as_float(large));
  }

  /// A step's three products depend on each other, and the assembler keeps close to this order. So several steps take
  /// turns.
  template <bool Transposed, int Depth, int Pitch, int Count, int Columns>
  DEVICE static void add(Fragment<Columns>* sums, const Left (&left)[Count], const float* right, int skip) {
    constexpr int kAtOnce = 4 / Count;  // blocks of 8 columns
    const int offset = Transposed ? thread_column() * Pitch + thread_row() : thread_row() * Pitch + thread_column();
    const float* own = right + ptx::indivisible(u32(offset)) + skip;
    u32 a[Count][2][4];
#pragma unroll
    for (int i = 0; i < 4 * Count; ++i) {
      // The instruction takes lane c's elements for those at depths c and c + 4. Any order does, if both sides agree.
      split(left[i / 4][i % 2 * 2 + i % 4 / 2], a[i / 4][0][i % 4], a[i / 4][1][i % 4]);
    }
#pragma unroll
    for (int first = 0; first < Columns / 8; first += kAtOnce) {
      const int blocks = smaller(kAtOnce, Columns / 8 - first);
      u32 b[kAtOnce][2][2];
#pragma unroll
      for (int j = 0; j < blocks; ++j) {
        const float2 pair = load_pair<Transposed, Pitch>(own, 8 * (first + j), 0);
        split(pair.x, b[j][0][0], b[j][1][0]);
        split(pair.y, b[j][0][1], b[j][1][1]);
      }
      float steps[kAtOnce * Count][4] = {};
#pragma unroll
      for (int product = 0; product < 3; ++product) {
        // The backward has the factors the other way round, and must get the very same scores.
        const int small_a = int(product == int(Config::backward)), small_b = int(product == int(!Config::backward));
#pragma unroll
        for (int i = 0; i < blocks * Count; ++i)
          ptx::mma<DType::float32, 8>(steps[i], a[i % Count][small_a], b[i / Count][small_b]);
      }
#pragma unroll
      for (int i = 0; i < 4 * blocks * Count; ++i)
        sums[i / 4 % Count][4 * (first + i / 4 / Count) + i % 4] += steps[i / 4][i % 4];
    }
  }
};

/// For float32 and bfloat16 on sm_75.
struct ScalarEngine : FloatOperands {
  /// A score's error is magnified by the exponential, so its steps are summed apart. The other sums are too wide for
  /// that.
  template <bool Transposed, int Depth, int Pitch, int Count, int Columns>
  DEVICE static void add(Fragment<Columns>* sums, const Left (&left)[Count], const float* right, int skip) {
    if constexpr (Transposed) {
      accumulate<Transposed, Pitch>(sums, left, right + skip);
    } else {
      Fragment<Columns> step[Count] = {};
      accumulate<Transposed, Pitch>(step, left, right + skip);
#pragma unroll
      for (int m = 0; m < Count; ++m) {
#pragma unroll
        for (int i = 0; i < Fragment<Columns>::size; ++i) sums[m][i] += step[m][i];
      }
    }
  }

 private:
  template <bool Transposed, int Pitch, int Count, int Columns>
  DEVICE static void accumulate(Fragment<Columns>* sums, const Left (&left)[Count], const float* right) {
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {  // the lane of the quad that holds the next two depths
      Left a[Count];
#pragma unroll
      for (int i = 0; i < 4 * Count; ++i) a[i / 4][i % 4] = __shfl_sync(kAllLanes, left[i / 4][i % 4], owner, 4);
#pragma unroll
      for (int i = 0; i < Fragment<Columns>::size; ++i) {
        const float2 b = load_pair<Transposed, Pitch>(right, thread_column() + column_of(i), 2 * owner);
#pragma unroll
        for (int m = 0; m < Count; ++m)
          sums[m][i] = fmaf(a[m][2 * half_of(i) + 1], b.y, fmaf(a[m][2 * half_of(i)], b.x, sums[m][i]));
      }
    }
  }
};

template <DType Element>
using EngineFor = Either<Element != DType::float32 && (Element != DType::bfloat16 || kArchitecture >= 80),
                         HalfEngine<Element>, Either<(kArchitecture >= 80), Tf32Engine, ScalarEngine>>;

}  // namespace anyattn::kernels::mma
