// Tiles in shared memory, and the warpgroup products over them.
#pragma once

#include "attention/hopper/params.hpp"
#include "attention/quantise/quantised.cuh"
#include "common/fragment.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace anyattn::kernels::hopper {

/// RowCount x ColumnCount elements of 16 bits, as TMA writes and wgmma reads them: in chunks of `Swizzle` bytes a row,
/// one chunk after another, with each row's 16-byte pieces permuted to spread them over the banks.
template <int RowCount, int ColumnCount, int Swizzle, int LoadedColumns = round_up(ColumnCount, 8)>
struct alignas(1024) Tile {
  static constexpr int rows = RowCount;
  static constexpr int chunk_columns = Swizzle / 2;
  static constexpr int chunks = ceil_div(ColumnCount, chunk_columns);
  static constexpr int chunk_bytes = RowCount * Swizzle;
  static constexpr int bytes = chunks * chunk_bytes;
  static constexpr int loaded_bytes = RowCount * LoadedColumns * 2;
  static constexpr int column_steps = ceil_div(ColumnCount, 16);
  char data[bytes];

  /// Loads whole chunks, with zeros past the tensor's columns. The map's box must be one chunk, and the barrier must
  /// expect `bytes`.
  DEVICE void load(const TensorMap& map, ptx::Barrier& barrier, int batch, int head, int token, int column = 0) {
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      ptx::load_box(shared_address(data) + chunk * chunk_bytes, map, barrier, column + chunk * chunk_columns, token,
                    head, batch);
    }
  }

  /// Loads the tensor's `LoadedColumns`, and leaves the others as they are. The barrier must expect `loaded_bytes`.
  DEVICE void load(const RowMaps& maps, ptx::Barrier& barrier, int batch, int head, int token) {
#pragma unroll
    for (int column = 0; column < LoadedColumns; column += chunk_columns) {
      const TensorMap& map = column == 0 || column + chunk_columns <= LoadedColumns ? maps.first : maps.last;
      ptx::load_box(shared_address(data) + offset(0, column), map, barrier, column, token, head, batch);
    }
  }

  DEVICE static void prefetch(const RowMaps& maps) {
    ptx::prefetch(maps.first);
    if constexpr (LoadedColumns > chunk_columns && LoadedColumns % chunk_columns != 0) ptx::prefetch(maps.last);
  }

  /// The block's `Threads` set the 8 columns after the loaded ones, in each of the tiles.
  template <int Threads, int Count>
  DEVICE static void pad(Tile (&tiles)[Count], u32 pair) {
    for (u32 i = threadIdx.x; i < Count * RowCount; i += Threads) {
      const u32 start = tiles[i / RowCount].address(i % RowCount, LoadedColumns / 16, LoadedColumns / 8 % 2);
      ptx::store_shared_if(true, __cvta_shared_to_generic(start), {pair, pair, pair, pair});
    }
    ptx::fence_async();
  }

  /// A product along the rows takes 16 columns a step, so the last step may need zeros.
  template <int Threads, int Count>
  DEVICE static void complete_steps(Tile (&tiles)[Count]) {
    if constexpr (LoadedColumns % 16 != 0) pad<Threads>(tiles, 0);
  }

  /// The offset of an element before the permutation, which wgmma applies itself.
  DEVICE static constexpr u32 offset(int row, int column) {
    return column / chunk_columns * chunk_bytes + row * Swizzle + column % chunk_columns * 2;
  }

  /// The address of the 8 elements from (row, 16 * step + 8 * piece) on.
  DEVICE u32 address(u32 row, int step, u32 piece) const {
    const u32 start = row * Swizzle + piece * 16;
    const u32 permuted = start ^ (start >> 3 & (Swizzle - 16));
    return shared_address(data) + 16 * step / chunk_columns * chunk_bytes + (permuted ^ 16 * step % chunk_columns * 2);
  }

  /// For StagedBiases.
  DEVICE u32 locate(u32 row, u32 byte, int more_rows, int more_bytes) const {
    const u32 start = row * Swizzle + byte % Swizzle;
    const u32 permuted = byte / Swizzle * chunk_bytes + (start ^ (start >> 3 & (Swizzle - 16)));
    return ptx::indivisible((shared_address(data) + permuted) ^ more_bytes % Swizzle) +
           more_bytes / Swizzle * chunk_bytes + more_rows * Swizzle;
  }

  /// Opaque, or the compiler would hoist each product's dozen descriptors out of the loop and then spill them.
  DEVICE ptx::Descriptor descriptor() const {
    const auto descriptor = ptx::Descriptor::make(shared_address(data), Swizzle, 8 * Swizzle, chunk_bytes);
    return {u32(ptx::opaque(int(descriptor.low))), descriptor.high};
  }

  /// Calls `edit` on each 16 bytes of a row, in no particular order.
  template <class Edit>
  DEVICE void edit_row(int row, const Edit& edit) {
#pragma unroll 1
    for (int piece = 0; piece < chunks * Swizzle / 16; ++piece)
      edit(*reinterpret_cast<uint4*>(data + offset(row, 8 * piece)));
  }

  /// The same for 64 rows, shared among a warpgroup.
  template <class Edit>
  DEVICE void edit_rows(int first_row, const Edit& edit) {
    uint4* own = reinterpret_cast<uint4*>(data + first_row * Swizzle) + ptx::opaque(int(threadIdx.x % 128));
#pragma unroll
    for (int i = 0; i < chunks * Swizzle / 32; ++i) edit(own[i % chunks * (chunk_bytes / 16) + i / chunks * 128]);
  }

  /// Writes a warp's 16 rows.
  template <DType Element>
  DEVICE void store(int first_row, PackedFragment<Element, ColumnCount>& fragment) {
#pragma unroll
    for (int step = 0; step < column_steps; ++step) {
      ptx::store_matrices(address(first_row + lane() % 16, step, lane() / 16), fragment.step(step));
    }
  }
};

template <class... Fragments>
DEVICE void pin(Fragments&... fragments) {
  const auto pin_one = [](auto& fragment) {
#pragma unroll
    for (int i = 0; i < fragment.size; ++i) ptx::pin(fragment.x[i]);
  };
  (pin_one(fragments), ...);
}

/// A warpgroup's 64 rows of a tile, as the left side of many products. Held in registers, they save the bandwidth of
/// shared memory.
template <DType Element, class Source, bool InRegisters>
class ResidentRows {
 public:
  DEVICE ResidentRows(const Source& tile, int first_row) : tile_(tile), first_row_(first_row) {
    if constexpr (InRegisters) {
#pragma unroll
      for (int step = 0; step < Source::column_steps; ++step) load(registers_.step(step), step, lane());
    }
  }

  /// Starts result = rows other^T, or adding that to it.
  template <class Other>
  DEVICE void start_product(Fragment<Other::rows>& result, const Other& other, bool add = false) {
    using Wgmma = ptx::Wgmma<Other::rows>;
    const ptx::Descriptor left = tile_.descriptor() + Source::offset(first_row_, 0);
    const ptx::Descriptor right = other.descriptor();
#pragma unroll
    for (int step = 0; step < Source::column_steps; ++step) {
      const ptx::Descriptor b = right + Other::offset(0, 16 * step);
      if constexpr (InRegisters) {
        Wgmma::template from_registers<Element, 0>(result.x, registers_.step(step), b, add || step > 0);
      } else {
        Wgmma::template from_shared<Element, 0, 0>(result.x, left + Source::offset(0, 16 * step), b, add || step > 0);
      }
    }
  }

  /// The same product for this warp alone, which need not agree with the other three.
  template <class Other>
  DEVICE void warp_product(Fragment<Other::rows>& result, const Other& other) {
    // It is seldom needed, and 8-bit kernels have no registers for its addresses, or for loading ahead.
    const int own = Element == DType::int8 ? int(u32(ptx::opaque(int(threadIdx.x))) % 32) : lane();
    result = {};
#pragma unroll(Element == DType::int8 && !InRegisters ? 1 : Source::column_steps)
    for (int step = 0; step < Source::column_steps; ++step) {
      u32 loaded[4];
      if constexpr (!InRegisters) load(loaded, step, own);
      const u32* a = InRegisters ? registers_.step(step) : loaded;
      const u32 start = other.address(own % 8 + own / 16 * 8, step, own / 8 % 2);
#pragma unroll
      for (int row = 0; row < Other::rows; row += 16) {
        u32 b[4];
        ptx::load_matrices(b, start + Other::offset(row, 0));
        ptx::mma<Element>(result.x + row / 2, a, b);
        ptx::mma<Element>(result.x + row / 2 + 4, a, b + 2);
      }
    }
  }

 private:
  DEVICE void load(u32* destination, int step, int own) const {
    ptx::load_matrices(destination, tile_.address(first_row_ + 16 * warp_in_group() + own % 16, step, own / 16));
  }

  const Source& tile_;
  int first_row_;
  PackedFragment<Element, 16 * Source::column_steps> registers_;
};

/// Starts sum += left right. In FP8, `right` holds the transpose.
template <int First = 0, DType Element, int Columns, int Depth, class Right>
DEVICE void start_adding(Fragment<Columns>& sum, PackedFragment<Element, Depth>& left, const Right& right) {
  // One instruction's registers must fit in what a thread has at launch, however many it takes on later.
  constexpr int kWidth = Columns - First > 192 ? 128 : Columns - First;
  const ptx::Descriptor b = right.descriptor();
#pragma unroll
  for (int step = 0; step < left.steps; ++step) {
    const u32 offset = Element == DType::float8 ? Right::offset(First, 16 * step) : Right::offset(16 * step, First);
    ptx::Wgmma<kWidth>::template from_registers<Element, 1>(sum.x + First / 2, left.step(step), b + offset, true);
  }
  if constexpr (First + kWidth < Columns) start_adding<First + kWidth>(sum, left, right);
}

/// The right side of a product that sums.
struct alignas(256) Ones {
  u32 pairs[64];

  template <DType Element>
  DEVICE void fill() {
    if (threadIdx.x < 64) pairs[threadIdx.x] = ptx::pack<Element>(1, 1);
    ptx::fence_async();
  }
};

/// Two constant operands whose product is kIntegerZero throughout, which saves converting each score. It has the shape
/// of an int8 product, which may therefore add to it without a wait.
struct alignas(256) IntegerZero {
  u32 sides[2][64];

  DEVICE void fill() {
    static_assert(32 * 512 * 768 == kIntegerZero);
    if (threadIdx.x < 128)
      sides[threadIdx.x / 64][threadIdx.x % 64] = threadIdx.x < 64 ? 0x60606060 : 0x62626262;  // E5M2
    ptx::fence_async();
  }

  template <int Columns>
  DEVICE void start_filling(Fragment<Columns>& result) const {
    const auto side = [&](int i) { return ptx::Descriptor::make(shared_address(sides[i]), 32, 0, 0); };
    ptx::Wgmma<Columns>::set_to_e5m2_product(result.x, side(0), side(1));
  }
};

/// Starts setting each column of `result` to the sums of left's columns.
template <DType Element, class Left>
DEVICE void start_column_sums(Fragment<8>& result, const Left& left, const Ones& ones) {
  const ptx::Descriptor a = left.descriptor();
  const ptx::Descriptor b = ptx::Descriptor::make(shared_address(&ones), 32, sizeof(ones), sizeof(ones));
#pragma unroll
  for (int step = 0; step < Left::rows / 16; ++step)
    ptx::Wgmma<8>::from_shared<Element, 1, 0>(result.x, a + Left::offset(16 * step, 0), b, step > 0);
}

/// Starts result = left^T right[:, right_column : right_column + Columns]. That column must start a chunk.
template <DType Element, int Columns, class Left, class Right>
DEVICE void start_transposed_product(Fragment<Columns>& result, const Left& left, const Right& right,
                                     int right_column) {
  const ptx::Descriptor a = left.descriptor();
  const ptx::Descriptor b = right.descriptor() + Right::offset(0, right_column);
#pragma unroll
  for (int step = 0; step < Left::rows / 16; ++step) {
    ptx::Wgmma<Columns>::template from_shared<Element, 1, 1>(result.x, a + Left::offset(16 * step, 0),
                                                             b + Right::offset(16 * step, 0), step > 0);
  }
}

}  // namespace anyattn::kernels::hopper
