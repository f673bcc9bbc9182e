// Tiles in shared memory, how a block loads them, and a warp's products over them.
#pragma once

#include "attention/mma/engine.cuh"
#include "attention/mma/params.hpp"
#include "attention/quantise/quantised.cuh"
#include "ptx/copy.cuh"

namespace anyattn::kernels::mma {

/// Where `wanted`, copies 16 bytes, or writes zeros if the source is not `valid`. Before sm_80 the copy goes through
/// registers. It then has no branch, so that a tile's loads can all start before the first has arrived.
DEVICE void start_copy(void* destination, const void* source, bool wanted, bool valid) {
  if constexpr (kArchitecture >= 80) {
    if (wanted) ptx::copy_async(destination, source, valid);
  } else {
    ptx::store_shared_if(wanted, destination, ptx::load_global_if(wanted && valid, source));
  }
}

/// The same for a whole array or struct, with one thread for every 16 bytes.
template <int Threads, class T>
DEVICE void start_copying(T& destination, const void* source) {
  static_assert(sizeof(T) % 16 == 0 && sizeof(T) <= 16 * Threads);
  start_copy(reinterpret_cast<uint4*>(&destination) + threadIdx.x, static_cast<const uint4*>(source) + threadIdx.x,
             threadIdx.x < sizeof(T) / 16, true);
}

/// One head's bytes. They lie row after row, so that a load's addresses differ by constants.
template <int Pairs>
DEVICE View matrix_of(const QuantisedRows& rows, u32 matrix, u32 tokens) {
  return {.data = static_cast<u16*>(rows.bytes.data) + u64(matrix) * tokens * Pairs, .token_stride = Pairs};
}

/// Readies sums for products of Element.
template <DType Element, int Columns>
DEVICE void clear(Fragment<Columns>& sums) {
#pragma unroll
  for (float& element : sums.x) element = Element == DType::int8 ? kIntegerZero : 0.f;
}

template <class T, int Count>
struct OfFragments {
  T of[Count];
};

/// make(m) for each of a warp's fragments.
template <int Count, class Make>
DEVICE auto for_each_fragment(const Make& make) {
  static_assert(Count <= 2);
  using Result = OfFragments<decltype(make(0)), Count>;
  if constexpr (Count == 1) {
    return Result{{make(0)}};
  } else {
    return Result{{make(0), make(1)}};
  }
}

/// `Count` fragments, rounded to be the left side of a product.
template <class Engine, int Count, int Columns>
struct alignas(16) LeftOperand {
  typename Engine::Left step[Columns / Engine::depth][Count];

  template <int Width>  // twice as many in FP8
  DEVICE void set(int m, const Fragment<Width>& x) {
#pragma unroll
    for (int i = 0; i < Columns / Engine::depth; ++i) step[i][m] = Engine::round_left(x, i * Engine::depth);
  }

  DEVICE void add_row_sums(Fragment<8> (&sums)[Count]) const {
#pragma unroll
    for (int i = 0; i < Columns / Engine::depth * Count; ++i)
      Engine::add_row_sums(sums[i % Count], step[i / Count][i % Count]);
  }
};

template <DType Element, int RowCount, int ColumnCount,
          int RowBytes = row_bytes(ColumnCount, sizeof(typename EngineFor<Element>::Stored))>
struct alignas(16) Tile {
  using Engine = EngineFor<Element>;
  using Stored = typename Engine::Stored;
  static constexpr int rows = RowCount;
  static constexpr int columns = ColumnCount;
  static constexpr int pitch = RowBytes / sizeof(Stored);
  static constexpr int kSwizzleBytes = sizeof(Stored) == 2 ? RowBytes : 1;  // floats are never swizzled
  Stored data[rows * pitch];

  DEVICE const Stored* at(int row, int column) const { return data + row * pitch + column; }

  /// Of 16 bytes.
  DEVICE uint4& run(int row, int index) {
    const u32 address = swizzled<kSwizzleBytes>(shared_address(at(row, 0)) + 16 * index, row);
    return *static_cast<uint4*>(__cvta_shared_to_generic(address));
  }

  /// For StagedBiases.
  DEVICE u32 locate(u32 row, u32 byte, int more_rows, int more_bytes) const {
    constexpr int kRowBytes = pitch * sizeof(Stored);
    return ptx::indivisible(shared_address(data) + row * kRowBytes + byte) + more_rows * kRowBytes + more_bytes;
  }

  /// All `Threads` of the block load the tile, with zeros outside the place and for tokens that `keep` turns down.
  /// Each thread stays in one column, so that its addresses differ by constants.
  template <int Threads, class Keep>
  DEVICE void load(const View& view, const Place& place, const Keep& keep) {
    constexpr int kRun = 16 / sizeof(Stored);
    constexpr int kRuns = columns / kRun;
    constexpr int kRowsAtOnce = Threads / kRuns;
    const u32 thread = ptx::opaque(int(threadIdx.x));  // or the addresses are hoisted out of the loop and spill
    const int first_row = int(thread / kRuns);
    const int column = int(thread % kRuns) * kRun;
    const int token = place.tokens.first + first_row;
    const int rows_left = place.channels.first + column < place.channels.end ? place.tokens.end - token : 0;
    // Kept apart, the head's start is worked out once for all tiles, and a row's addresses take one addition.
    const auto* matrix = ptx::indivisible(row_of<Bits<Element>>(view, place.batch, place.head, 0));
    const u64 source_pitch = view.token_stride * sizeof(*matrix);
    const char* source =
        reinterpret_cast<const char*>(matrix + u32(place.channels.first + column)) + u32(token) * source_pitch;
    const u32 start = ptx::indivisible(shared_address(data) + first_row * RowBytes + column * sizeof(Stored));
    const bool idle = Threads % kRuns != 0 && first_row >= kRowsAtOnce;
    if (kArchitecture >= 80 && idle) return;
#pragma unroll
    for (int row = 0; row < rows; row += kRowsAtOnce, source = ptx::indivisible(source) + kRowsAtOnce * source_pitch) {
      const bool wanted = !idle && (row + kRowsAtOnce <= rows || first_row + row < rows);
      const bool valid = wanted && row < rows_left && keep(token + row);
      void* destination =
          __cvta_shared_to_generic(swizzled<kSwizzleBytes>(start, first_row + row % 8) + row * RowBytes);
      if constexpr (Engine::stored == Element) {
        start_copy(destination, source, wanted, valid);
      } else if (wanted) {
        const uint2 x = valid ? *reinterpret_cast<const uint2*>(source) : uint2{};
        *static_cast<float4*>(destination) = {ptx::widen<Element>(x.x, 0), ptx::widen<Element>(x.x, 1),
                                              ptx::widen<Element>(x.y, 0), ptx::widen<Element>(x.y, 1)};
      }
    }
  }

  template <int Threads>
  DEVICE void load(const View& view, const Place& place) {
    load<Threads>(view, place, [](int /*token*/) { return true; });
  }

  /// Writes a warp's rows.
  template <int Count>
  DEVICE void store(int first_row, const LeftOperand<Engine, Count, columns>& x) {
    Stored* start = data + (first_row + thread_row()) * pitch + thread_column();
#pragma unroll
    for (int i = 0; i < columns / Engine::depth * Count; ++i) {
      Engine::template store_left<pitch>(start + i % Count * 16 * pitch + i / Count * Engine::depth,
                                         x.step[i / Count][i % Count]);
    }
  }
};

/// A tile of Q, K, V or dO. It must start at a multiple of 128 bytes, and is as long as one.
template <DType Element, int Rows, int Columns>
using OperandTile =
    Tile<Element, Rows, Columns, operand_row_bytes(Columns, sizeof(typename EngineFor<Element>::Stored))>;

/// The stages of an additive dense mask, as a base of a kernel's shared memory.
template <class Config, int Stages = Config::bias_stages>
struct BiasStages {
  /// Tiles of float16 are never widened, so they hold either kind of 16 bits.
  Tile<Config::mask_element == DType::float32 ? DType::float32 : DType::float16, Config::tile_queries,
       Config::tile_keys>
      biases[Stages];

  template <int Threads>
  DEVICE void load_biases(int stage, bool wanted, const Scoring& scoring, int batch, int head, int first_query,
                          int first_key) {
    const Place place{batch, head, {first_query, wanted ? scoring.sizes.queries : 0}, {first_key, scoring.sizes.keys}};
    biases[stage].template load<Threads>(scoring.biases, place);
  }

  /// For ElementMask::dense_tile.
  DEVICE const auto* staged(int stage) const { return biases + stage; }
};

template <class Config>
struct BiasStages<Config, 0> {
  template <int Threads>
  DEVICE void load_biases(const auto&... /*arguments*/) {}
  DEVICE Nothing staged(int /*stage*/) const { return {}; }
};

/// sums[m] += (16 rows of left, from first_row + 16 m on) right^T
template <int Count, class Left, class Right>
DEVICE void add_row_products(Fragment<Right::rows>* sums, const Left& left, int first_row, const Right& right) {
  using Engine = typename Left::Engine;
  const auto step = [&]<int Depth>(int column) {
    typename Engine::Left a[Count];
#pragma unroll
    for (int m = 0; m < Count; ++m)
      a[m] =
          Engine::template load_left<false, Depth, Left::pitch>(left.at(first_row, 0), 16 * m * Left::pitch + column);
    Engine::template add<false, Depth, Right::pitch>(sums, a, right.data, column);
  };
  constexpr int kWhole = Left::columns / Engine::depth * Engine::depth;
#pragma unroll Engine::unroll
  for (int column = 0; column < kWhole; column += Engine::depth) step.template operator()<Engine::depth>(column);
  if constexpr (kWhole < Left::columns) step.template operator()<8>(kWhole);
}

/// sums[m] += left[m] right
template <class Engine, int Count, class Right>
DEVICE void add_products(Fragment<Right::columns> (&sums)[Count], const LeftOperand<Engine, Count, Right::rows>& left,
                         const Right& right) {
#pragma unroll
  for (int i = 0; i < Right::rows / Engine::depth; ++i) {
    Engine::template add<true, Engine::depth, Right::pitch>(sums, left.step[i], right.data,
                                                            i * Engine::depth * Right::pitch);
  }
}

/// sums[m] += (16 rows of left, from first_row + 16 m on) (right's columns from right_column on)
/// Calls any `also()` after each step.
template <int Count, int Columns, class Left, class Right>
DEVICE void add_stored_products(Fragment<Columns> (&sums)[Count], const Left& left, int first_row, const Right& right,
                                int right_column, const auto&... also) {
  using Engine = typename Left::Engine;
#pragma unroll
  for (int i = 0; i < Right::rows; i += Engine::depth) {
    typename Engine::Left a[Count];
#pragma unroll
    for (int m = 0; m < Count; ++m)
      a[m] = Engine::template load_left<false, Engine::depth, Left::pitch>(left.at(first_row, 0),
                                                                           16 * m * Left::pitch + i);
    Engine::template add<true, Engine::depth, Right::pitch>(sums, a, right.at(0, right_column), i * Right::pitch);
    (also(), ...);
  }
}

/// `add_products` in FP8, where `right` holds the transpose. The tensor cores keep only 13 bits of these sums, so each
/// tile's is added outside them.
template <class Engine, int Count, class Right>
DEVICE void add_float8_products(Fragment<Right::rows> (&sums)[Count],
                                const LeftOperand<Engine, Count, Right::columns>& left, const Right& right) {
#pragma unroll
  for (int row = 0; row < Right::rows; row += 8) {
    Fragment<8> part[Count] = {};
#pragma unroll
    for (int i = 0; i < Right::columns / Engine::depth; ++i)
      Engine::template add<false, Engine::depth, Right::pitch>(part, left.step[i], right.data,
                                                               row * Right::pitch + i * Engine::depth);
#pragma unroll
    for (int i = 0; i < 4 * Count; ++i) sums[i / 4][row / 2 + i % 4] += part[i / 4][i % 4];
  }
}

/// `add_products` with the sum over this tile in float16, which GeForce cards make twice as fast. In FP8 `right` holds
/// the transpose.
template <class Engine, int Count, int Columns, int Depth, class Right>
DEVICE void add_half_products(Fragment<Columns> (&sums)[Count], const LeftOperand<Engine, Count, Depth>& left,
                              const Right& right) {
  constexpr bool kTransposed = Engine::stored != DType::float8;
  const auto add_columns = [&]<int Width>(int column) {
    PackedSums<Width> part[Count] = {};
#pragma unroll
    for (int i = 0; i < Depth / Engine::depth; ++i) {
      const int along = i * Engine::depth;
      Engine::template add<kTransposed, Engine::depth, Right::pitch>(
          part, left.step[i], right.data, kTransposed ? along * Right::pitch + column : column * Right::pitch + along);
    }
#pragma unroll
    for (int m = 0; m < Count; ++m) {
#pragma unroll
      for (int i = 0; i < Width / 2; ++i)
        sums[m][column / 2 + i] += ptx::widen<DType::float16>(part[m].x[i / 2], i % 2);
    }
  };
#pragma unroll
  for (int column = 0; column + 16 <= Columns; column += 16) add_columns.template operator()<16>(column);
  if constexpr (Columns % 16 != 0) add_columns.template operator()<8>(Columns - 8);
}

/// sums[m] += (16 columns of left, from left_column + 16 m on)^T (right's columns from right_column on).
/// Calls `also(m, operand)` with each part of the left side. `edit` is as for HalfEngine::add.
template <int Count, int Columns, class Left, class Right, class Also, class... Edit>
DEVICE void add_column_products(Fragment<Columns> (&sums)[Count], const Left& left, int left_column, const Right& right,
                                int right_column, const Also& also, const Edit&... edit) {
  using Engine = typename Left::Engine;
#pragma unroll Engine::unroll
  for (int row = 0; row < Left::rows; row += Engine::depth) {
    typename Engine::Left a[Count];
#pragma unroll
    for (int m = 0; m < Count; ++m)
      a[m] = Engine::template load_left<true, Engine::depth, Left::pitch>(left.at(0, left_column),
                                                                          row * Left::pitch + 16 * m);
#pragma unroll
    for (int m = 0; m < Count; ++m) also(m, a[m]);
    Engine::template add<true, Engine::depth, Right::pitch>(sums, a, right.at(0, right_column), row * Right::pitch,
                                                            edit...);
  }
}

/// The channels of one split of a head.
template <int Width, int Splits>
DEVICE Span split_channels(int split) {
  constexpr int kColumns = split_width(Width, Splits);
  return {split * kColumns, min((split + 1) * kColumns, Width)};
}

/// Runs a block through a sequence of loads. With two stages, the next load runs beside the work on the last one.
/// `Load` is called as load(item, stage, wanted), and may write anything to the stage if it is not wanted.
/// If `Mixed`, its address arithmetic runs among the first product's instructions, which takes some registers.
template <int Stages, bool Mixed, class Load>
class Pipeline {
  static_assert(Stages <= 2);

 public:
  DEVICE Pipeline(int items, const Load& load) : items_(items), load_(load) {
    if (items > 0) load_(0, 0, true);
  }

  DEVICE int stage() const { return item_ % Stages; }

  /// Waits for the current item.
  DEVICE void begin() {
    if constexpr (kArchitecture >= 80) ptx::wait_copies();
    __syncthreads();
    if (!Mixed && Stages == 2 && item_ + 1 < items_) load_(item_ + 1, stage() ^ 1, true);
  }

  /// Must follow the item's first product, with no branch in between.
  DEVICE void load_next() const {
    if (Mixed && Stages == 2) load_(min(item_ + 1, items_ - 1), stage() ^ 1, item_ + 1 < items_);
  }

  /// Gives up its stage. `Synchronised` says that all warps are known to be done with it.
  template <bool Synchronised = false>
  DEVICE void end() {
    if (Stages == 1 && !Synchronised) __syncthreads();
    ++item_;
    if (Stages == 1 && item_ < items_) load_(item_, 0, true);
  }

 private:
  u32 item_ = 0;
  u32 items_;
  const Load& load_;
};

/// A forward's Pipeline for one stage, in which the keys and the values each load while the other is multiplied.
template <class LoadKeys, class LoadValues>
class StaggeredPipeline {
 public:
  DEVICE StaggeredPipeline(int items, const LoadKeys& keys, const LoadValues& values)
      : items_(items), load_keys_(keys), load_values_(values) {
    if (items > 0) load_keys_(0, 0, true);
  }

  DEVICE static int stage() { return 0; }

  DEVICE void begin() const {
    await();
    load_values_(item_, 0, true);
  }
  DEVICE static void load_next() {}

  /// Gives up the keys, and waits for the values.
  DEVICE void turn_to_values() {
    await();
    if (++item_ < items_) load_keys_(item_, 0, true);
  }
  DEVICE static void end() {}

 private:
  DEVICE static void await() {
    ptx::wait_copies();
    __syncthreads();
  }

  u32 item_ = 0;
  u32 items_;
  const LoadKeys& load_keys_;
  const LoadValues& load_values_;
};

}  // namespace anyattn::kernels::mma
